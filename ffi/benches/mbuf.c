/* The rate of rings that carry mbufs. Usage: bench-mbuf EAL-OPTIONS -- CONFIG... (see config.h) */
#include "replay.h"

#include <gpudev_mbuf.h>
#include <rte_malloc.h>

struct mbufs {
    gpudev_mbuf_pool pool;
    struct rte_mbuf *collecting[MAX_BURST], *by_slot[];
};

static int heap_socket;

static void allocate_slots(struct queue *queue, gpudev_ring_config *config __rte_unused)
{
    const struct bench_config *bench = &queue->bench;
    struct mbufs *mbufs = malloc(sizeof(*mbufs) + (bench->slots + 1) * sizeof(*mbufs->by_slot));
    char name[RTE_MEMPOOL_NAMESIZE];

    CHECK(queue->private_data = mbufs);
    snprintf(name, sizeof(name), "%p", (void *)queue);
    /* One spare mbuf, since the last buffer of a pool may be placed apart from the others. */
    CHECK_OK(gpudev_mbuf_pool_create(queue->device, name, bench->slots + 1, bench->slot_size, bench->location,
                               heap_socket, NULL, 0, &mbufs->pool));
    queue->memory = mbufs->pool.memory.buf_ptr;
    for (size_t i = 0; i <= bench->slots; i++) {
        struct rte_mbuf *mbuf = rte_pktmbuf_alloc(mbufs->pool.mempool);

        CHECK(mbuf && rte_pktmbuf_append(mbuf, bench->size));
        mbufs->by_slot[((uint8_t *)mbuf->buf_addr - queue->memory) / bench->slot_size] = mbuf;
    }
}

static void free_slots(struct queue *queue)
{
    struct mbufs *mbufs = queue->private_data;

    CHECK_OK(gpudev_mbuf_pool_destroy(&mbufs->pool));
    free(mbufs);
}

/* The mbufs describe their packets already. */
static void prepare_burst(struct queue *queue __rte_unused)
{
}

static int submit_burst(struct queue *queue, size_t count)
{
    struct mbufs *mbufs = queue->private_data;

    return gpudev_mbuf_submit(queue->ring, mbufs->by_slot + queue->send_slot + queue->burst_submitted, NULL, count);
}

static int collect_burst(struct queue *queue, size_t count, const uint8_t **first_data)
{
    struct mbufs *mbufs = queue->private_data;
    int got = gpudev_mbuf_collect(queue->ring, mbufs->collecting, NULL, count);

    if (got > 0)
        *first_data = rte_pktmbuf_mtod(mbufs->collecting[0], uint8_t *);
    return got;
}

/* Creates a DPDK heap on huge pages, as in production, without needing reserved huge pages. */
static int create_huge_page_heap(gpudev_device *device, size_t mbufs)
{
    enum { PAGE = 2 << 20, BYTES_PER_MBUF = 256 };
    const size_t size = RTE_ALIGN_CEIL(mbufs * BYTES_PER_MBUF, PAGE) + MAX_QUEUES * PAGE;
    void *memory;

    CHECK_OK(gpudev_mem_alloc(device, GPUDEV_MEM_HOST, size, PAGE, &memory));
    CHECK_OK(rte_malloc_heap_create("huge"));
    CHECK_OK(rte_malloc_heap_memory_add("huge", memory, size, NULL, 0, PAGE));
    return rte_malloc_heap_get_socket("huge");
}

int main(int argc, char **argv)
{
    gpudev_device *device;
    size_t max_mbufs = 0;
    cpu_set_t cores;
    int first;

    /* The EAL pins this thread to one core, which the queues' threads would inherit. */
    CHECK_OK(sched_getaffinity(0, sizeof(cores), &cores));
    first = rte_eal_init(argc, argv) + 1;
    CHECK_OK(sched_setaffinity(0, sizeof(cores), &cores));
    if (first < 1 || first >= argc)
        return fputs("usage: bench-mbuf EAL-OPTIONS -- CONFIG..., such as host gpu,burst=23\n", stderr), 2;
    for (int i = first; i < argc; i++) {
        const struct bench_config bench = parse_config(argv[i]);

        max_mbufs = RTE_MAX(max_mbufs, bench.queues * bench.slots);
    }
    device = open_test_device();
    heap_socket = create_huge_page_heap(device, max_mbufs);
    for (int i = first; i < argc; i++)
        run_benchmark(device, argv[i]);
    return rte_eal_cleanup() || gpudev_close(device);
}
