/* Memory. The CPU faults on the GPU address of locked memory, and of device memory that it has not
 * been granted access to. */
#include "mock.h"
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

struct region {
    struct region *next;
    char *address, *bytes;
    size_t size;
    uint64_t pool;
    /* A bit for each agent that has access. */
    unsigned agents;
    bool is_locked;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;
static atomic_size_t used_bytes[GFX1100 + 1];

static uint64_t get_owner(const struct region *region)
{
    return region->pool / POOL_KINDS;
}

static void add_region(struct region region)
{
    struct region *added = malloc(sizeof *added);
    pthread_mutex_lock(&lock);
    *added = region;
    added->next = regions;
    regions = added;
    pthread_mutex_unlock(&lock);
    mock_live_objects++;
}

/* The key of an allocation is its address, and that of locked memory is the host pointer. */
static struct region remove_region(void *key, bool is_locked)
{
    pthread_mutex_lock(&lock);
    struct region **link = &regions;
    while (*link && (is_locked ? (*link)->bytes : (*link)->address) != key)
        link = &(*link)->next;
    REQUIRE(*link && (*link)->is_locked == is_locked);
    struct region *found = *link, region = *found;
    *link = found->next;
    pthread_mutex_unlock(&lock);
    free(found);
    mock_live_objects--;
    return region;
}

static struct region *find_region(const char *address, size_t size)
{
    pthread_mutex_lock(&lock);
    struct region *region = regions;
    while (region && (address < region->address || address + size > region->address + region->size))
        region = region->next;
    pthread_mutex_unlock(&lock);
    return region;
}

size_t get_free_bytes(uint64_t gpu)
{
    return DEVICE_MEMORY - used_bytes[gpu];
}

char *translate_address(uint64_t gpu, const void *address, size_t size)
{
    struct region *region = find_region(address, size);
    if (!region || !(region->agents & 1u << gpu))
        return NULL;
    return region->bytes + ((const char *)address - region->address);
}

void *allocate_region(uint64_t pool, size_t size)
{
    struct region region = {.size = size, .pool = pool, .agents = 1u << pool / POOL_KINDS};
    if (size > get_free_bytes(get_owner(&region)))
        return NULL;
    used_bytes[get_owner(&region)] += size;
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
    region.bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    region.address = mremap(region.bytes, 0, size, MREMAP_MAYMOVE);
    REQUIRE(region.address != MAP_FAILED);
    if (is_gpu(get_owner(&region)))
        mprotect(region.address, size, PROT_NONE);
    add_region(region);
    return region.address;
}

void release_region(void *address)
{
    struct region region = remove_region(address, false);
    munmap(region.address, region.size);
    munmap(region.bytes, region.size);
    used_bytes[get_owner(&region)] -= region.size;
}

/* For the tests: returns the pool that contains an address. */
uint64_t mock_get_pool(const char *address)
{
    return find_region(address, 1)->pool;
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags,
                                          void **address)
{
    MAY_FAIL();
    REQUIRE(size > 0 && flags == 0);
    *address = allocate_region(pool.handle, size);
    return *address ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

/* Every release function frees its resource even when it fails, so any leak is the caller's. */
hsa_status_t hsa_amd_memory_pool_free(void *address)
{
    release_region(address);
    return get_next_status();
}

hsa_status_t hsa_amd_agents_allow_access(uint32_t count, const hsa_agent_t *agents,
                                         const uint32_t *flags, const void *address)
{
    MAY_FAIL();
    struct region *region = find_region(address, 1);
    REQUIRE(region && region->address == address && count > 0 && !flags);
    unsigned allowed = 1u << get_owner(region);
    for (uint32_t i = 0; i < count; i++) {
        REQUIRE(has_peer_access(agents[i].handle, get_owner(region)));
        allowed |= 1u << agents[i].handle;
    }
    region->agents = allowed;
    bool for_cpu = allowed & (1u << FAR_CPU | 1u << NEAR_CPU);
    mprotect(region->address, region->size, for_cpu ? PROT_READ | PROT_WRITE : PROT_NONE);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock_to_pool(void *start, size_t size, hsa_agent_t *agents, int count,
                                         hsa_amd_memory_pool_t pool, uint32_t flags, void **address)
{
    MAY_FAIL();
    REQUIRE(size > 0 && !agents && count == 0 && flags == 0 && !is_gpu(pool.handle / POOL_KINDS));
    size_t page_offset = (uintptr_t)start % 4096;
    if (msync((char *)start - page_offset, page_offset + size, MS_ASYNC))
        return HSA_STATUS_ERROR;
    char *pages = mmap(NULL, page_offset + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    *address = pages + page_offset;
    add_region((struct region){NULL, *address, start, size, pool.handle, ~0u, true});
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_unlock(void *start)
{
    struct region region = remove_region(start, true);
    size_t page_offset = (uintptr_t)start % 4096;
    munmap(region.address - page_offset, page_offset + region.size);
    return get_next_status();
}

hsa_status_t hsa_memory_copy(void *destination, const void *source, size_t size)
{
    MAY_FAIL();
    struct region *output = find_region(destination, size), *input = find_region(source, size);
    /* The real runtime copies between host ranges at the addresses that it is given. */
    if ((output && is_gpu(get_owner(output))) || (input && is_gpu(get_owner(input)))) {
        if (output)
            destination = translate_address(get_owner(output), destination, size);
        if (input)
            source = translate_address(get_owner(input), source, size);
    }
    memcpy(destination, source, size);
    return HSA_STATUS_SUCCESS;
}

/* The descriptor holds a copy of the range, at the range's offset in its allocation. */
hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *fd,
                                            uint64_t *offset)
{
    MAY_FAIL();
    struct region *region = find_region(address, size);
    REQUIRE(region && is_gpu(get_owner(region)) && !has_option("old"));
    int created = memfd_create("dmabuf", MFD_CLOEXEC);
    if (created < 0)
        return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
    *fd = created;
    *offset = (const char *)address - region->address;
    REQUIRE(pwrite(created, region->bytes + *offset, size, *offset) == (ssize_t)size);
    return HSA_STATUS_SUCCESS;
}
