/*
 * The DPDK driver, through DPDK's public API. Usage: driver EAL-OPTIONS
 * Built with LINKED when the driver is linked in, and not loaded by -d.
 */
#include "check.h"

#include <pthread.h>
#include <rte_bus_vdev.h>
#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_gpudev.h>
#include <rte_malloc.h>

enum { GPU = 0 };

static int is_known(const void *address)
{
    gpudev_region region = {.struct_size = sizeof(region)};

    return gpudev_mem_lookup(address, &region) == 0;
}

static void blocks_can_be_freed_in_any_order(void)
{
    void *a = rte_gpu_mem_alloc(GPU, 100, 0), *b = rte_gpu_mem_alloc(GPU, 100, 0), *c;

    CHECK(a && b && rte_gpu_mem_free(GPU, b) == 0);
    CHECK((c = rte_gpu_mem_alloc(GPU, 100, 0)) && rte_gpu_mem_free(GPU, c) == 0);
    CHECK(rte_gpu_mem_free(GPU, a) == 0);
}

static void failures_have_dpdks_errno_values(void)
{
    void *block = rte_gpu_mem_alloc(GPU, 100, 0);

    CHECK(!rte_gpu_mem_alloc(GPU, 1ull << 50, 0) && rte_errno == ENOMEM);
    CHECK(rte_gpu_mem_unregister(GPU, block) == -EPERM);
    CHECK(rte_gpu_mem_cpu_unmap(GPU, block) == -EPERM);
    CHECK(!rte_gpu_mem_cpu_map(GPU, 101, block));
    CHECK(rte_gpu_mem_free(GPU, block) == 0);
    CHECK(rte_gpu_mem_free(GPU, (void *)256) == -EPERM && rte_errno == EPERM);
}

static void large_block_is_page_aligned_for_dma(void)
{
    struct rte_gpu_info info;
    size_t size;
    void *block;

    CHECK(rte_gpu_info_get(GPU, &info) == 0 && info.total_memory && info.processor_count);
    size = 3 * info.page_size;
    CHECK((block = rte_gpu_mem_alloc(GPU, size, 0)));
    CHECK(rte_extmem_register(block, size, NULL, 0, info.page_size) == 0);
    CHECK(rte_extmem_unregister(block, size) == 0 && rte_gpu_mem_free(GPU, block) == 0);
}

static void comm_lists_start_free_and_do_not_leak(void)
{
    enum { ITEMS = 3 };
    gpudev_mem_stats stats = {.struct_size = sizeof(stats)};
    gpudev_device *device = open_test_device();

    for (int round = 0; round < 100; round++) {
        struct rte_gpu_comm_list *list = rte_gpu_comm_create_list(GPU, ITEMS);

        CHECK(list);
        for (int item = 0; item < ITEMS; item++) {
            enum rte_gpu_comm_list_status status;

            CHECK(rte_gpu_comm_get_status(&list[item], &status) == 0);
            CHECK(status == RTE_GPU_COMM_LIST_FREE);
            CHECK(rte_gpu_comm_set_status(&list[item], RTE_GPU_COMM_LIST_DONE) == 0);
        }
        CHECK(rte_gpu_comm_destroy_list(list, ITEMS) == 0);
    }
    CHECK(gpudev_mem_stats_get(device, &stats) == 0 && stats.live_regions == 0);
    CHECK_OK(gpudev_close(device));
}

static void child_supports_every_operation(void)
{
    struct rte_gpu_info parent_info, child_info;
    struct rte_gpu_comm_flag flag;
    int16_t child;
    void *block;

    CHECK(rte_gpu_info_get(GPU, &parent_info) == 0);
    CHECK_OK(child = rte_gpu_add_child("child", GPU, parent_info.context));
#ifndef LINKED
    CHECK(rte_gpu_wmb(GPU) == 0);
#endif
    CHECK((block = rte_gpu_mem_alloc(child, 100, 0)) && rte_gpu_wmb(child) == 0);
    CHECK(rte_gpu_info_get(child, &child_info) == 0 && child_info.total_memory == parent_info.total_memory);
    CHECK(rte_gpu_comm_create_flag(child, &flag, RTE_GPU_COMM_FLAG_CPU) == 0);
    CHECK(rte_gpu_comm_destroy_flag(&flag) == 0);
    CHECK(rte_gpu_close(GPU) == -EPERM && rte_gpu_wmb(GPU) == 0);
    CHECK(rte_gpu_close(child) == 0 && !is_known(block));
}

static void hotplug_removes_device_and_children(void)
{
    void *block;

    CHECK(rte_dev_probe("gpu_rs9,device=unknown") < 0 && rte_dev_probe("gpu_rs9,colour=red") < 0);
    CHECK(rte_dev_probe("gpu_rs9,device=cpu,list_status=unknown") < 0 && rte_gpu_count_avail() == 1);
    CHECK(rte_dev_probe("gpu_rs9,device=cpu") == 0 && rte_gpu_add_child("child", 1, 0) == 2);
    CHECK((block = rte_gpu_mem_alloc(1, 100, 0)) && rte_gpu_mem_free(1, block) == 0);
    CHECK(rte_eal_hotplug_remove("vdev", "gpu_rs9") == 0 && rte_gpu_count_avail() == 1);
}

static void free_at_close(int16_t id, __rte_unused enum rte_gpu_event event, void *block)
{
    CHECK(rte_gpu_wmb(id) == 0 && rte_gpu_mem_free(id, *(void **)block) == 0);
    *(void **)block = NULL;
}

static void device_is_usable_in_removal_callback(void)
{
    void *block, *leaked;

    CHECK(rte_dev_probe("gpu_rs9,device=cpu") == 0 && rte_gpu_add_child("child", 1, 0) == 2);
    CHECK(rte_gpu_wmb(1) == 0 && (block = rte_gpu_mem_alloc(2, 100, 0)));
    CHECK((leaked = rte_gpu_mem_alloc(2, 100, 0)));
    CHECK(rte_gpu_callback_register(2, RTE_GPU_EVENT_DEL, free_at_close, &block) == 0);
    CHECK(rte_eal_hotplug_remove("vdev", "gpu_rs9") == 0 && !block && !is_known(leaked));
}

static void *run_wmb_until_done(void *is_done)
{
    while (!__atomic_load_n((int *)is_done, __ATOMIC_RELAXED))
        CHECK(rte_gpu_wmb(GPU) == 0);
    return NULL;
}

static void children_are_added_and_closed_during_wmb(void)
{
    cpu_set_t any_core;
    pthread_t traffic;
    int is_done = 0;

    CHECK(pthread_create(&traffic, NULL, run_wmb_until_done, &is_done) == 0);
    /* It would inherit the one core that EAL gave this thread. */
    memset(&any_core, 0xff, sizeof(any_core));
    CHECK(pthread_setaffinity_np(traffic, sizeof(any_core), &any_core) == 0);
    for (int round = 0; round < 20000; round++) {
        int16_t child = rte_gpu_add_child("child", GPU, 0);

        CHECK(child >= 0 && rte_gpu_wmb(GPU) == 0);
        CHECK(rte_gpu_wmb(child) == 0 && rte_gpu_close(child) == 0);
    }
    __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
    CHECK(pthread_join(traffic, NULL) == 0);
}

#ifndef LINKED
static enum rte_proc_type_t mock_process_type = RTE_PROC_PRIMARY;

/* Interposes EAL's function, since a real secondary process needs huge pages. */
enum rte_proc_type_t rte_eal_process_type(void)
{
    return mock_process_type;
}

static void secondary_process_is_reported_as_unsupported(void)
{
    char log[1024] = "";
    FILE *stream = fmemopen(log, sizeof(log) - 1, "w");

    CHECK(stream && rte_openlog_stream(stream) == 0 && rte_log_set_level_pattern("pmd.gpu.rs", RTE_LOG_ERR) == 0);
    rte_log_set_global_level(RTE_LOG_ERR);
    mock_process_type = RTE_PROC_SECONDARY;
    /* As vdev_action() in DPDK's vdev.c does, this passes the name without its devargs. */
    CHECK(rte_vdev_init("gpu_rs9", NULL) == 0 && rte_gpu_count_avail() == 1);
    CHECK(rte_vdev_uninit("gpu_rs9") == 0);
    mock_process_type = RTE_PROC_PRIMARY;
    CHECK(rte_openlog_stream(NULL) == 0 && fclose(stream) == 0);
    CHECK(strstr(log, "secondary processes are not supported"));
}
#endif

int main(int argc, char **argv)
{
    CHECK(rte_eal_init(argc, argv) >= 0 && rte_gpu_count_avail() == 1);
    RUN(blocks_can_be_freed_in_any_order);
    RUN(failures_have_dpdks_errno_values);
    RUN(large_block_is_page_aligned_for_dma);
    RUN(comm_lists_start_free_and_do_not_leak);
    RUN(child_supports_every_operation);
    RUN(hotplug_removes_device_and_children);
    RUN(children_are_added_and_closed_during_wmb);
    RUN(device_is_usable_in_removal_callback);
#ifndef LINKED
    RUN(secondary_process_is_reported_as_unsupported);
#endif
    CHECK(rte_gpu_close(GPU) == 0);
    return rte_eal_cleanup();
}
