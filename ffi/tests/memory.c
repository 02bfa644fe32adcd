/* Allocation, registration, maps, sharing and flags. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

static gpudev_device *device;

static void every_kind_is_aligned_and_found_by_lookup(void)
{
    for (uint32_t kind = GPUDEV_MEM_POOLED; kind <= GPUDEV_MEM_HOST; kind++) {
        gpudev_region region = {.struct_size = sizeof(region)};
        void *memory;

        CHECK_OK(gpudev_mem_alloc(device, kind, 1000, 65536, &memory));
        CHECK_OK(gpudev_mem_lookup((char *)memory + 999, &region));
        CHECK((uintptr_t)memory % 65536 == 0);
        CHECK(region.start == memory && region.size == 1000 && region.kind == kind);
        CHECK_OK(gpudev_mem_free(device, memory));
        CHECK_ERROR(gpudev_mem_lookup(memory, &region), ENOENT, "no region");
    }
}

static void invalid_allocations_report_their_cause(void)
{
    void *memory;

    CHECK_ERROR(gpudev_mem_alloc(device, GPUDEV_MEM_POOLED, 0, 0, &memory), EINVAL, "0 bytes");
    CHECK_ERROR(gpudev_mem_alloc(device, GPUDEV_MEM_POOLED, 1, 3, &memory), EINVAL, "power of two");
    CHECK_ERROR(gpudev_mem_alloc(device, GPUDEV_MEM_POOLED, SIZE_MAX, 0, &memory), EINVAL, "overflow");
    CHECK_ERROR(gpudev_mem_alloc(device, GPUDEV_MEM_POOLED, 1ull << 50, 0, &memory), ENOMEM, "memory");
    CHECK_ERROR(gpudev_mem_alloc(device, 77, 1, 0, &memory), EINVAL, "77");
    CHECK_ERROR(gpudev_mem_alloc(device, GPUDEV_MEM_POOLED, 1, 0, NULL), EINVAL, "null");
}

static void add_size(const gpudev_region *region, void *total)
{
    *(size_t *)total += region->size;
}

static void invalid_free_changes_nothing(void)
{
    static char host_memory[100];
    char *memory = allocate_memory(device, GPUDEV_MEM_POOLED, 100);
    gpudev_device *other;
    size_t total = 0;

    CHECK_OK(gpudev_open_child(device, NULL, &other));
    CHECK_OK(gpudev_mem_register(device, host_memory, 80));
    CHECK_OK(gpudev_mem_register(device, host_memory + 80, 20));
    CHECK_ERROR(gpudev_mem_register(device, host_memory + 79, 1), EEXIST, "overlap");
    CHECK_ERROR(gpudev_mem_free(device, memory + 1), EINVAL, "inside");
    CHECK_ERROR(gpudev_mem_free(other, memory), EINVAL, "another device");
    CHECK_ERROR(gpudev_mem_free(device, host_memory), EINVAL, "unregister");
    CHECK_ERROR(gpudev_mem_unregister(device, memory), EINVAL, "free it");
    CHECK(gpudev_mem_regions(device, add_size, &total) == 3 && total == 200);
    CHECK_OK(gpudev_fill(device, memory + 99, 0, 1));
    CHECK_OK(gpudev_mem_unregister(device, host_memory));
    CHECK_OK(gpudev_mem_unregister(device, host_memory + 80));
    CHECK_OK(gpudev_mem_free(device, memory));
    CHECK_ERROR(gpudev_mem_free(device, memory), ENOENT, "neither");
    CHECK_OK(gpudev_mem_free(device, NULL));
    CHECK_OK(gpudev_close(other));
}

static void cpu_mappings_alias_and_unmap_once(void)
{
    void *whole, *part;
    char *memory;

    if (skip_without_capability(device, GPUDEV_CAP_CPU_MAP))
        return;
    memory = allocate_memory(device, GPUDEV_MEM_POOLED, 100);
    CHECK_ERROR(gpudev_mem_cpu_unmap(device, memory), EINVAL, "not mapped");
    CHECK_ERROR(gpudev_mem_cpu_map(device, memory, 101, &whole), EINVAL, "do not fit");
    CHECK_OK(gpudev_mem_cpu_map(device, memory, 100, &whole));
    CHECK_OK(gpudev_mem_cpu_map(device, memory + 7, 4, &part));
    memcpy(part, "abc", 4);
    CHECK_OK(gpudev_wmb(device));
    CHECK(!memcmp((char *)whole + 7, "abc", 4));
    CHECK_OK(gpudev_mem_cpu_unmap(device, memory));
    CHECK_ERROR(gpudev_mem_cpu_unmap(device, memory), EINVAL, "not mapped");
    CHECK_OK(gpudev_mem_free(device, memory));
}

static void dma_buf_exports_unaligned_range(void)
{
    uint64_t offset;
    char *memory;
    int fd;

    if (skip_without_capability(device, GPUDEV_CAP_DMA_BUF))
        return;
    memory = allocate_memory(device, GPUDEV_MEM_DEDICATED, 65536);
    CHECK_OK(fd = gpudev_mem_dma_buf(device, memory + 4099, 10, &offset));
    CHECK(offset % 4096 == 3 && close(fd) == 0);
    CHECK_OK(gpudev_mem_free(device, memory));
}

static void import_aliases_shared_allocation(void)
{
    void *memory, *import;
    char text[7];
    int fd;

    if (skip_without_capability(device, GPUDEV_CAP_SHARE))
        return;
    memory = allocate_memory(device, GPUDEV_MEM_DEDICATED, 100);
    CHECK_OK(fd = gpudev_mem_share(device, memory));
    CHECK_ERROR(gpudev_mem_import(device, -1, 100, &import), EBADF, "fd=-1");
    CHECK_OK(gpudev_mem_import(device, fd, 100, &import));
    CHECK_OK(gpudev_write(device, memory, "shared", 7));
    CHECK_OK(gpudev_read(device, text, import, 7));
    CHECK(!strcmp(text, "shared"));
    CHECK(close(fd) == 0);
    CHECK_OK(gpudev_mem_free(device, import));
    CHECK_OK(gpudev_mem_free(device, memory));
}

static void *allocate_and_free(void *unused)
{
    for (size_t size = 1; size < 500; size++)
        CHECK_OK(gpudev_mem_free(device, allocate_memory(device, GPUDEV_MEM_POOLED, size * 17)));
    return unused;
}

static void statistics_are_exact_after_concurrent_use(void)
{
    gpudev_mem_stats stats = {.struct_size = sizeof(stats)};
    void *kept = allocate_memory(device, GPUDEV_MEM_HOST, 123);
    pthread_t threads[8];
    size_t total = 0;

    for (int i = 0; i < 8; i++)
        CHECK(!pthread_create(&threads[i], NULL, allocate_and_free, NULL));
    for (int i = 0; i < 8; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK_OK(gpudev_mem_trim(device));
    CHECK_OK(gpudev_mem_stats_get(device, &stats));
    CHECK(stats.host_in_use == 123 && stats.device_reserved == 0 && stats.quarantined == 0);
    CHECK(gpudev_mem_regions(device, add_size, &total) == 1 && total == 123);
    CHECK_OK(gpudev_mem_free(device, kept));
}

static void flag_supports_set_get_and_wait(void)
{
    gpudev_flag *flag;
    uint32_t value, *word;

    CHECK_ERROR(gpudev_flag_create(device, 2, &flag), EINVAL, "location");
    CHECK_OK(gpudev_flag_create(device, GPUDEV_ON_HOST, &flag));
    CHECK_ERROR(gpudev_flag_wait(flag, 5, 100), ETIMEDOUT, "5");
    CHECK_OK(gpudev_flag_set(flag, 5));
    CHECK_OK(gpudev_flag_wait(flag, 5, -1));
    CHECK_OK(gpudev_flag_get(flag, &value));
    CHECK_OK(gpudev_flag_address(flag, &word));
    CHECK(value == 5 && *word == 5);
    CHECK_OK(gpudev_flag_destroy(flag));
}

int main(void)
{
    device = open_test_device();
    RUN(every_kind_is_aligned_and_found_by_lookup);
    RUN(invalid_allocations_report_their_cause);
    RUN(invalid_free_changes_nothing);
    RUN(cpu_mappings_alias_and_unmap_once);
    RUN(dma_buf_exports_unaligned_range);
    RUN(import_aliases_shared_allocation);
    RUN(statistics_are_exact_after_concurrent_use);
    RUN(flag_supports_set_get_and_wait);
    return gpudev_close(device);
}
