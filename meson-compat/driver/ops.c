/* The rte_gpu_ops callbacks, implemented with the C library. */
#include "gpu_rs.h"

#include <errno.h>
#include <pthread.h>
#include <rte_atomic.h>
#include <stdlib.h>
#include <string.h>

/* The alignment of cuMemAlloc, which programs written for gpu/cuda rely on. */
#define MIN_ALIGN 256

struct state {
    gpudev_device *device;
    bool peer_memory;
    bool orders_writes;
    bool list_status_on_gpu;
};

/*
 * This thread's latest registration, by which is_list_status() detects a comm list being created.
 */
static __thread struct {
    void *start;
    size_t size;
} registered;

/* DPDK's array of all devices, which is allocated once and indexed by ID. */
static struct rte_gpu *devices;

/* The number of usable devices at the last scan. DPDK also counts those being added or closed. */
static uint16_t devices_seen;
static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;

static const struct state *get_state(const struct rte_gpu *dev)
{
    if (__atomic_load_n(&devices_seen, __ATOMIC_RELAXED) != rte_gpu_count_avail())
        gpu_rs_attach_children();
    return dev->process_private;
}

static int log_if_error(const struct rte_gpu *dev, int status)
{
    if (status < 0)
        GPU_RS_LOG(ERR, "%s: %s", dev->mpshared->name, gpudev_last_error());
    return status;
}

static int info_get(struct rte_gpu *dev, struct rte_gpu_info *info)
{
    gpu_rs_attach_children();
    *info = dev->mpshared->info;
    return 0;
}

static void detach_device(int16_t id, __rte_unused enum rte_gpu_event event, __rte_unused void *user)
{
    struct rte_gpu *dev = &devices[id];
    struct state *state = dev->process_private;

    pthread_mutex_lock(&attach_lock);
    dev->process_private = NULL;
    __atomic_store_n(&devices_seen, 0, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&attach_lock);
    log_if_error(dev, gpudev_close(state->device));
    free(state);
}

static int dev_close(struct rte_gpu *dev)
{
    int16_t id = dev->mpshared->info.dev_id;

    /* DPDK keeps a parent that has children, whatever this returns. */
    if (rte_gpu_find_next(0, id) != RTE_GPU_ID_NONE)
        return -EBUSY;
    /*
     * The program's removal callbacks run after this and may use the device, so detach after them.
     */
    return rte_gpu_callback_register(id, RTE_GPU_EVENT_DEL, detach_device, NULL);
}

static int mem_alloc(struct rte_gpu *dev, size_t size, unsigned int align, void **ptr)
{
    const struct state *state = get_state(dev);
    size_t page = dev->mpshared->info.page_size;
    /* A block of a page or more may be registered with a NIC, which maps whole pages. */
    bool for_nic = size >= page;
    uint32_t kind = for_nic && state->peer_memory ? GPUDEV_MEM_PLAIN : GPUDEV_MEM_POOLED;
    size_t min_align = for_nic ? page : MIN_ALIGN;

    return log_if_error(dev, gpudev_mem_alloc(state->device, kind, size, RTE_MAX(min_align, align), ptr));
}

static int mem_free(struct rte_gpu *dev, void *ptr)
{
    return log_if_error(dev, gpudev_mem_free(get_state(dev)->device, ptr));
}

static int mem_register(struct rte_gpu *dev, size_t size, void *ptr)
{
    int status = gpudev_mem_register(get_state(dev)->device, ptr, size);

    registered.start = status == 0 ? ptr : NULL;
    registered.size = size;
    return log_if_error(dev, status);
}

static int mem_unregister(struct rte_gpu *dev, void *ptr)
{
    return log_if_error(dev, gpudev_mem_unregister(get_state(dev)->device, ptr));
}

/* rte_gpu_comm_create_list() registers its items, stores a new block in the first, and maps it. */
static bool is_list_status(const void *block, size_t size)
{
    const struct rte_gpu_comm_list *list = registered.start;
    size_t items = size / sizeof(*list->status_d);
    gpudev_region region = {.struct_size = sizeof(region)};

    registered.start = NULL;
    return list && registered.size == items * sizeof(*list) &&
           gpudev_mem_lookup(list, &region) == 0 && region.start == list &&
           region.size == registered.size && list->status_d == block && !list->status_h &&
           !list->pkt_list;
}

static int mem_cpu_map(struct rte_gpu *dev, size_t size, void *ptr, void **mapped)
{
    const struct state *state = get_state(dev);
    bool list_status = is_list_status(ptr, size);
    int status = -ENOTSUP;

    if (!list_status || state->list_status_on_gpu)
        status = log_if_error(dev, gpudev_mem_cpu_map(state->device, ptr, size, mapped));
    if (list_status && status == 0)
        memset(*mapped, RTE_GPU_COMM_LIST_FREE, size); /* DPDK never writes item 0. */
    else if (list_status)
        gpudev_mem_free(state->device, ptr); /* DPDK falls back to host memory and leaks this. */
    return status;
}

static int mem_cpu_unmap(struct rte_gpu *dev, void *ptr)
{
    /* Not an error to log: DPDK tries this to learn where a list's status words are. */
    int status = gpudev_mem_cpu_unmap(get_state(dev)->device, ptr);

    if (status < 0)
        GPU_RS_LOG(DEBUG, "%s: %s", dev->mpshared->name, gpudev_last_error());
    return status;
}

static int wmb(struct rte_gpu *dev)
{
    const struct state *state = get_state(dev);

    if (!state->orders_writes)
        return log_if_error(dev, gpudev_wmb(state->device));
    /* This runs for every burst, and checking a handle costs several times what the fence does. */
    rte_wmb();
    return 0;
}

int gpu_rs_attach(struct rte_gpu *dev, gpudev_device *device, bool list_status_on_gpu)
{
    struct rte_gpu_info *public = &dev->mpshared->info;
    gpudev_info info = {.struct_size = sizeof(info)};
    struct state *state;
    int status = log_if_error(dev, gpudev_info_get(device, &info));

    if (status < 0)
        return status;
    state = malloc(sizeof(*state));
    if (!state)
        return -ENOMEM;
    *state = (struct state){
        .device = device,
        .peer_memory = info.capabilities & GPUDEV_CAP_PEER_MEMORY,
        .orders_writes = info.write_ordering != 0,
        .list_status_on_gpu = list_status_on_gpu,
    };
    public->context = (uintptr_t)info.context;
    public->processor_count = info.processors;
    public->total_memory = info.total_memory;
    public->page_size = info.page_size;
    public->numa_node = info.numa_node;
    devices = dev - public->dev_id;
    dev->process_private = state;
    dev->ops = (struct rte_gpu_ops){
        .dev_info_get = info_get,
        .dev_close = dev_close,
        .mem_alloc = mem_alloc,
        .mem_free = mem_free,
        .mem_register = mem_register,
        .mem_unregister = mem_unregister,
        .mem_cpu_map = mem_cpu_map,
        .mem_cpu_unmap = mem_cpu_unmap,
        .wmb = wmb,
    };
    return 0;
}

static void attach_child(struct rte_gpu *child, const struct rte_gpu *parent)
{
    const struct state *state = parent->process_private;
    void *context = (void *)(uintptr_t)child->mpshared->info.context;
    gpudev_device *device;

    if (log_if_error(child, gpudev_open_child(state->device, context, &device)) < 0)
        return;
    child->device = parent->device;
    if (gpu_rs_attach(child, device, state->list_status_on_gpu) < 0)
        gpudev_close(device);
}

/*
 * Returns whether to count the device in `devices_seen`. Another thread may be adding or closing
 * it.
 */
static bool attach_if_new(int16_t id)
{
    struct rte_gpu *dev = &devices[id];
    rte_gpu_close_t *close_callback = __atomic_load_n(&dev->ops.dev_close, __ATOMIC_ACQUIRE);
    int16_t parent;

    if (close_callback)
        return close_callback != dev_close || dev->process_private;
    if (!rte_gpu_is_valid(id))
        return false;
    parent = dev->mpshared->info.parent;
    if (parent != RTE_GPU_ID_NONE && devices[parent].ops.dev_close == dev_close)
        attach_child(dev, &devices[parent]);
    return true;
}

void gpu_rs_attach_children(void)
{
    uint16_t seen = 0;
    int16_t id;

    pthread_mutex_lock(&attach_lock);
    RTE_GPU_FOREACH(id)
        seen += devices && attach_if_new(id);
    __atomic_store_n(&devices_seen, seen, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&attach_lock);
}
