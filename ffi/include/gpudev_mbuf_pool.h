/*
 * DPDK mempools whose buffers a device can access. gpudev_mbuf.h includes this header, and its
 * conventions apply.
 */
#ifndef GPUDEV_MBUF_POOL_H
#define GPUDEV_MBUF_POOL_H

#include <errno.h>
#include <gpudev.h>
#include <rte_dev.h>
#include <rte_devargs.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_kvargs.h>
#include <rte_malloc.h>
#include <rte_mbuf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Older releases call rte_dev_dma_map() and rte_kvargs_get() experimental. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* MLX5_INLINE_MAX_TXQS: from this many Tx queues on, mlx5 inlines packets by default. */
#define GPUDEV_MLX5_INLINE_QUEUES_ 8

/** A mempool whose buffers are in GPU or pinned memory. The mbuf headers are in DPDK's memory. */
typedef struct gpudev_mbuf_pool {
    struct rte_mempool *mempool;
    /** The range that contains the buffers. Under IOVA=PA, only the mbufs have valid IOVAs. */
    struct rte_pktmbuf_extmem memory;
    gpudev_device *device_;
    struct rte_device *mapped_[RTE_MAX_ETHPORTS];
    unsigned int mapped_count_;
    size_t page_size_;
    /* Whether the buffers are from rte_malloc() and registered, rather than from the device. */
    int is_dpdk_memory_;
} gpudev_mbuf_pool;

/**
 * Frees a pool. Call it after its ports have stopped and its mbufs have left every ring, and before
 * those ports and the device are closed.
 *
 * @param pool The pool, or null.
 * @return 0 on success, or a negative errno:
 * - -EBADF if the pool's device was already closed.
 *
 * Threads: one at a time.
 */
static inline int gpudev_mbuf_pool_destroy(gpudev_mbuf_pool *pool)
{
    struct rte_pktmbuf_extmem *memory;
    int status;

    if (!pool || !pool->memory.buf_ptr)
        return 0;
    memory = &pool->memory;
    rte_mempool_free(pool->mempool);
    while (pool->mapped_count_)
        rte_dev_dma_unmap(pool->mapped_[--pool->mapped_count_], memory->buf_ptr, memory->buf_iova,
                          memory->buf_len);
    if (pool->is_dpdk_memory_) {
        status = gpudev_mem_unregister(pool->device_, memory->buf_ptr);
        /* DPDK must not reuse pages that the device still has pinned. */
        if (status == 0)
            rte_free(memory->buf_ptr);
    } else {
        rte_extmem_unregister(memory->buf_ptr, memory->buf_len);
        status = gpudev_mem_free(pool->device_, memory->buf_ptr);
    }
    memset(pool, 0, sizeof(*pool));
    return status;
}

static inline int gpudev_mbuf_fail_port_(int errnum, uint16_t port, const char *reason)
{
    char message[256];

    snprintf(message, sizeof(message), "port %u %s", port, reason);
    return gpudev_fail(errnum, message);
}

/* Returns the numeric devarg `key` of a port, or `default_value` if it is not set. */
static inline long gpudev_mbuf_get_devarg_(const struct rte_eth_dev_info *info, const char *key,
                                           long default_value)
{
    const struct rte_devargs *devargs = rte_dev_devargs(info->device);
    struct rte_kvargs *list = devargs && devargs->args ? rte_kvargs_parse(devargs->args, NULL) : NULL;
    const char *text = rte_kvargs_get(list, key);
    const long value = text ? strtol(text, NULL, 0) : default_value;

    rte_kvargs_free(list);
    return value;
}

/*
 * Returns why an mlx5 port could copy packet data into its Tx descriptors, or null. This follows
 * mlx5_set_min_inline() in mlx5.c, and txq_set_params() in mlx5_txq.c.
 */
static inline const char *gpudev_mbuf_find_mlx5_inlining_(const struct rte_eth_dev_info *info)
{
    const char *bus_info = rte_dev_bus_info(info->device);
    const char *id_text = bus_info ? strstr(bus_info, "device_id=") : NULL;
    const long id = id_text ? strtol(id_text + strlen("device_id="), NULL, 16) : 0;
    const int is_connectx4_lx = id == 0x1015 || id == 0x1016;
    const long max_inline = gpudev_mbuf_get_devarg_(info, "txq_inline_max",
                                                    gpudev_mbuf_get_devarg_(info, "txq_inline", -1));
    /* A port that is not configured yet may still get any number of queues. */
    const long queue_count = info->nb_tx_queues ? info->nb_tx_queues : info->max_tx_queues;

    if (id == 0x1013 || id == 0x1014)
        return "is a ConnectX-4, whose driver always reads packet headers with the CPU: use "
               "GPUDEV_ON_HOST";
    if (gpudev_mbuf_get_devarg_(info, "txq_inline_min", is_connectx4_lx) != 0)
        return "would read GPU memory with the CPU to inline headers: set its devarg txq_inline_min=0";
    if (max_inline != 0 &&
        queue_count >= gpudev_mbuf_get_devarg_(info, "txqs_min_inline", GPUDEV_MLX5_INLINE_QUEUES_))
        return "could read GPU memory with the CPU to inline packets: set its devarg "
               "txq_inline_max=0, or configure it with fewer than 8 Tx queues before creating the pool";
    return NULL;
}

/* Returns why a port cannot use a pool in the memory of `device`, or null if it can. */
static inline const char *gpudev_mbuf_find_port_conflict_(const struct rte_eth_dev_info *info,
                                                          const gpudev_info *device)
{
    static const char *const software_drivers[] = {"net_af_packet", "net_af_xdp", "net_memif",
                                                   "net_pcap",      "net_tap",    "net_tun",
                                                   "net_vhost"};
    size_t i;

    if (strstr(info->driver_name, "mlx5"))
        return gpudev_mbuf_find_mlx5_inlining_(info);
    if (rte_eal_iova_mode() != RTE_IOVA_VA)
        return "may use IOVAs, which device memory lacks under IOVA=PA: use --iova-mode=va or "
               "GPUDEV_ON_HOST";
    for (i = 0; i < RTE_DIM(software_drivers); i++)
        if (!strcmp(info->driver_name, software_drivers[i]) && strcmp(device->backend, "cpu"))
            return "copies packets with the CPU, which cannot access GPU memory: use GPUDEV_ON_HOST";
    return NULL;
}

static inline int gpudev_mbuf_check_ports_(const gpudev_info *device, uint32_t location,
                                           const uint16_t *ports, uint16_t port_count)
{
    struct rte_eth_dev_info info;
    const char *conflict;
    uint16_t i;

    if (location == GPUDEV_ON_DEVICE && !port_count && rte_eal_iova_mode() != RTE_IOVA_VA)
        return gpudev_fail(ENOTSUP, "device memory has no IOVAs under IOVA=PA: pass the pool's mlx5 "
                                    "ports, or use --iova-mode=va or GPUDEV_ON_HOST");
    for (i = 0; i < port_count; i++) {
        if (rte_eth_dev_info_get(ports[i], &info) != 0)
            return gpudev_mbuf_fail_port_(ENODEV, ports[i], "does not exist");
        if (location == GPUDEV_ON_DEVICE && (conflict = gpudev_mbuf_find_port_conflict_(&info, device)))
            return gpudev_mbuf_fail_port_(ENOTSUP, ports[i], conflict);
    }
    return 0;
}

static inline int gpudev_mbuf_map_port_(gpudev_mbuf_pool *pool, uint16_t port)
{
    struct rte_pktmbuf_extmem *memory = &pool->memory;
    struct rte_eth_dev_info info;
    unsigned int i;

    if (rte_eth_dev_info_get(port, &info) != 0)
        return gpudev_mbuf_fail_port_(ENODEV, port, "does not exist");
    for (i = 0; i < pool->mapped_count_; i++)
        if (pool->mapped_[i] == info.device)
            return 0;
    if (rte_dev_dma_map(info.device, memory->buf_ptr, memory->buf_iova, memory->buf_len) == 0)
        pool->mapped_[pool->mapped_count_++] = info.device;
    else if (rte_errno != ENOTSUP) /* ENOTSUP means that the bus needs no mapping. */
        return gpudev_mbuf_fail_port_(rte_errno, port, "cannot access the pool: rte_dev_dma_map failed");
    return 0;
}

/* Returns the offset of buffer `index` in a pool of `count` buffers. */
static inline size_t gpudev_mbuf_get_buffer_offset_(const gpudev_mbuf_pool *pool, size_t index,
                                                    size_t count)
{
    const size_t stride = pool->memory.elt_size, page_size = pool->page_size_;
    const size_t per_page = page_size / stride, offset = index * stride;

    /* Adjacent pages need not be physically contiguous, so no buffer may span two. */
    if (pool->is_dpdk_memory_)
        return index / per_page * page_size + index % per_page * stride;
    /*
     * mlx5 registers only the pages in which a buffer starts (mlx5_mempool_get_extmem_cb), so the
     * last buffer must not extend into a further page.
     */
    if (index + 1 == count && offset % page_size + stride > page_size)
        return RTE_ALIGN_CEIL(offset, page_size);
    return offset;
}

static inline void gpudev_mbuf_assign_buffer_(struct rte_mempool *mempool, void *argument,
                                              void *object, unsigned int index)
{
    const gpudev_mbuf_pool *pool = (const gpudev_mbuf_pool *)argument;
    const size_t offset = gpudev_mbuf_get_buffer_offset_(pool, index, mempool->size);
    struct rte_mbuf *mbuf = (struct rte_mbuf *)object;

    mbuf->buf_addr = RTE_PTR_ADD(pool->memory.buf_ptr, offset);
    if (pool->is_dpdk_memory_) {
        const struct rte_memseg *page = rte_mem_virt2memseg(mbuf->buf_addr, NULL);

        rte_mbuf_iova_set(mbuf, page->iova + RTE_PTR_DIFF(mbuf->buf_addr, page->addr));
    } else if (pool->memory.buf_iova != RTE_BAD_IOVA) {
        rte_mbuf_iova_set(mbuf, pool->memory.buf_iova + offset);
    }
}

/* Takes the buffers from DPDK's huge pages, whose physical addresses are known and stable. */
static inline int gpudev_mbuf_allocate_from_dpdk_(gpudev_mbuf_pool *pool, int socket)
{
    struct rte_pktmbuf_extmem *memory = &pool->memory;
    void *start = rte_zmalloc_socket("gpudev_mbuf_pool", memory->buf_len, pool->page_size_, socket);
    int status;

    if (!start)
        return gpudev_fail(ENOMEM, "DPDK has too few huge pages for the pool's buffers, which it "
                                   "supplies under IOVA=PA");
    if (rte_malloc_virt2iova(start) == RTE_BAD_IOVA)
        status = gpudev_fail(ENOTSUP, "DPDK has no physical addresses for the memory of `socket`");
    else
        status = gpudev_mem_register(pool->device_, start, memory->buf_len);
    if (status < 0)
        rte_free(start);
    else
        memory->buf_ptr = start;
    return status;
}

static inline int gpudev_mbuf_allocate_from_device_(gpudev_mbuf_pool *pool, uint32_t kind,
                                                    const uint16_t *ports, uint16_t port_count)
{
    struct rte_pktmbuf_extmem *memory = &pool->memory;
    int status = gpudev_mem_alloc(pool->device_, kind, memory->buf_len, pool->page_size_,
                                  &memory->buf_ptr);

    if (rte_eal_iova_mode() == RTE_IOVA_VA)
        memory->buf_iova = (uintptr_t)memory->buf_ptr;
    if (status == 0)
        status = gpudev_fill(pool->device_, memory->buf_ptr, 0, memory->buf_len);
    if (status == 0 && rte_extmem_register(memory->buf_ptr, memory->buf_len, NULL, 0, pool->page_size_))
        status = gpudev_fail(rte_errno, "rte_extmem_register failed for the pool's memory");
    while (status == 0 && port_count)
        status = gpudev_mbuf_map_port_(pool, ports[--port_count]);
    return status;
}

/**
 * Creates a mempool with zeroed, pinned external buffers, and maps them for DMA.
 *
 * Under IOVA=PA, a host pool takes its buffers from DPDK's huge pages. The physical addresses of
 * device memory are unknown, so a device pool then needs mlx5 ports, which do not use IOVAs.
 *
 * The CPU cannot access packets in GPU memory. A device pool therefore rejects ports that copy in
 * software, and mlx5 ports that could inline packets on transmit: give those the devarg
 * `txq_inline_max=0`, or first configure them with fewer than 8 Tx queues.
 *
 * @param device The device that allocates the buffers.
 * @param name The name of the mempool.
 * @param count The number of mbufs.
 * @param buffer_size The size of each buffer in bytes, including headroom.
 * @param location GPUDEV_ON_DEVICE or GPUDEV_ON_HOST.
 * @param socket The NUMA socket for the mbuf headers, or SOCKET_ID_ANY.
 * @param ports Every port that will receive into the pool or transmit from it.
 * @param port_count The count of `ports`.
 * @param pool Receives the pool.
 * @return 0 on success, or a negative errno:
 * - -EINVAL if a pointer is null, or `count`, `buffer_size` or `location` is out of range.
 * - -EBADF if `device` is stale.
 * - -ENODEV if a port does not exist.
 * - -ENOTSUP if a port cannot use a device pool. The message gives the fix.
 * - -EEXIST if `name` is in use.
 * - -ENOMEM if the device or DPDK is out of memory.
 * - The `rte_errno` of a failed rte_extmem_register() or rte_dev_dma_map().
 *
 * Threads: one at a time.
 */
static inline int gpudev_mbuf_pool_create(gpudev_device *device, const char *name, uint32_t count,
                                          uint16_t buffer_size, uint32_t location, int socket,
                                          const uint16_t *ports, uint16_t port_count,
                                          gpudev_mbuf_pool *pool)
{
    struct rte_pktmbuf_extmem *memory;
    uint32_t kind = GPUDEV_MEM_HOST;
    gpudev_info info;
    int status;

    if (!pool || !name || (!ports && port_count))
        return gpudev_fail(EINVAL, "`pool`, `name` or `ports` is null");
    memset(pool, 0, sizeof(*pool));
    if (location > GPUDEV_ON_DEVICE)
        return gpudev_fail(EINVAL, "`location` must be GPUDEV_ON_HOST or GPUDEV_ON_DEVICE");
    if (!count || !buffer_size || buffer_size > UINT16_MAX - RTE_CACHE_LINE_SIZE + 1)
        return gpudev_fail(EINVAL, "`count` must be positive, and `buffer_size` between 1 and 64 KiB "
                                   "less one cache line");
    info.struct_size = sizeof(info);
    status = gpudev_info_get(device, &info);
    if (status == 0)
        status = gpudev_mbuf_check_ports_(&info, location, ports, port_count);
    if (status < 0)
        return status;
    if (location == GPUDEV_ON_DEVICE)
        kind = info.capabilities & GPUDEV_CAP_PEER_MEMORY ? GPUDEV_MEM_PLAIN : GPUDEV_MEM_POOLED;

    pool->device_ = device;
    pool->is_dpdk_memory_ = location == GPUDEV_ON_HOST && rte_eal_iova_mode() != RTE_IOVA_VA;
    /* A page holds at least two buffers, so one starts in every page even if the last is moved. */
    pool->page_size_ = pool->is_dpdk_memory_ ? (size_t)RTE_PGSIZE_2M
                                             : RTE_MAX(info.page_size, (size_t)RTE_PGSIZE_256K);
    memory = &pool->memory;
    memory->elt_size = (uint16_t)RTE_CACHE_LINE_ROUNDUP(buffer_size);
    memory->buf_iova = RTE_BAD_IOVA;
    memory->buf_len = gpudev_mbuf_get_buffer_offset_(pool, count - 1, count) + memory->elt_size;
    memory->buf_len = RTE_ALIGN_CEIL(memory->buf_len, pool->page_size_);
    status = pool->is_dpdk_memory_ ? gpudev_mbuf_allocate_from_dpdk_(pool, socket)
                                   : gpudev_mbuf_allocate_from_device_(pool, kind, ports, port_count);
    if (status == 0) {
        pool->mempool = rte_pktmbuf_pool_create_extbuf(name, count, RTE_MIN(count / 16, 256u), 0,
                                                       buffer_size, socket, memory, 1);
        if (pool->mempool)
            rte_mempool_obj_iter(pool->mempool, gpudev_mbuf_assign_buffer_, pool);
        else
            status = gpudev_fail(rte_errno, "rte_pktmbuf_pool_create_extbuf failed: DPDK lacks "
                                            "memory for the mbufs, or the name is taken or too long");
    }
    if (status < 0)
        gpudev_mbuf_pool_destroy(pool);
    return status;
}

#pragma GCC diagnostic pop

#endif
