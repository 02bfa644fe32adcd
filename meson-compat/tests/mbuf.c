/* The mbuf adapter. Usage: mbuf EAL-OPTIONS */
#include "check.h"

#include <gpudev_mbuf.h>

enum { MBUFS = 511, FRAME_COUNT = 150 };

static gpudev_device *device;
static struct rte_mempool *mempool;

/*
 * Builds a 14-byte frame in `segments` segments: one byte in each, and the remainder in the last.
 */
static struct rte_mbuf *create_frame(int segments)
{
    struct rte_mbuf *head = NULL;

    for (int i = 0; i < segments; i++) {
        struct rte_mbuf *segment = rte_pktmbuf_alloc(mempool);
        int length = i + 1 < segments || i > 13 ? 1 : 14 - i;

        CHECK(segment);
        memcpy(rte_pktmbuf_append(segment, length), &"DDDDDDSSSSSSty"[RTE_MIN(i, 13)], length);
        CHECK(head ? rte_pktmbuf_chain(head, segment) == 0 : !!(head = segment));
    }
    return head;
}

static int is_swapped(const struct rte_mbuf *mbuf)
{
    char copy[14];

    return !memcmp(rte_pktmbuf_read(mbuf, 0, 14, copy), "SSSSSSDDDDDDty", 14);
}

static int wait_and_collect(gpudev_ring *ring, struct rte_mbuf **mbufs, gpudev_mbuf_result *results, int max_count)
{
    int collected;

    CHECK_OK(gpudev_ring_wait(ring, TIMEOUT_US));
    CHECK_OK(collected = gpudev_mbuf_collect(ring, mbufs, results, max_count));
    return collected;
}

static void chains_pass_through_small_ring_in_order(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 4);
    struct rte_mbuf *sent[FRAME_COUNT], *received[FRAME_COUNT];
    int taken = 0, collected = 0;

    for (int i = 0; i < FRAME_COUNT; i++)
        sent[i] = create_frame(i % 50 == 9 ? GPUDEV_MAX_SEGMENTS : 1 + i % 3);
    for (int max_count = 1; collected < FRAME_COUNT; max_count = max_count * 3 % 101) {
        int accepted = gpudev_mbuf_submit(ring, sent + taken, NULL, FRAME_COUNT - taken);

        CHECK_OK(accepted);
        taken += accepted;
        collected += wait_and_collect(ring, received + collected, NULL, RTE_MIN(max_count, FRAME_COUNT - collected));
    }
    for (int i = 0; i < FRAME_COUNT; i++)
        CHECK(received[i] == sent[i] && is_swapped(received[i]));
    CHECK(gpudev_ring_is_empty(ring) == 1);
    rte_pktmbuf_free_bulk(received, FRAME_COUNT);
    CHECK_OK(gpudev_ring_destroy(ring));
}

static void stopped_ring_returns_every_mbuf(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    struct rte_mbuf *mbufs[FRAME_COUNT];
    int collected;

    for (int i = 0; i < FRAME_COUNT; i++)
        mbufs[i] = create_frame(1 + i % 3);
    CHECK(gpudev_mbuf_submit(ring, mbufs, NULL, FRAME_COUNT) == FRAME_COUNT);
    CHECK_OK(gpudev_ring_stop(ring, TIMEOUT_US));
    while ((collected = gpudev_mbuf_collect(ring, mbufs, NULL, 7)) > 0)
        rte_pktmbuf_free_bulk(mbufs, collected);
    CHECK(collected == -EINVAL && rte_mempool_full(mempool));
    CHECK_OK(gpudev_ring_destroy(ring));
}

static void keep_buffer(__rte_unused void *buffer, __rte_unused void *user) {}

static void registered_external_buffer_is_accepted(void)
{
    static char buffer[14] = "DDDDDDSSSSSSty";
    struct rte_mbuf_ext_shared_info shared = {.free_cb = keep_buffer, .refcnt = 1};
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    struct rte_mbuf *mbuf = rte_pktmbuf_alloc(mempool);

    rte_pktmbuf_attach_extbuf(mbuf, buffer, RTE_BAD_IOVA, sizeof(buffer), &shared);
    CHECK(rte_pktmbuf_append(mbuf, sizeof(buffer)));
    CHECK_OK(gpudev_mem_register(device, buffer, sizeof(buffer)));
    CHECK(gpudev_mbuf_submit(ring, &mbuf, NULL, 1) == 1 && wait_and_collect(ring, &mbuf, NULL, 1) == 1);
    CHECK(is_swapped(mbuf));
    rte_pktmbuf_free(mbuf);
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_mem_unregister(device, buffer));
}

static void rejected_mbufs_are_dropped_individually(void)
{
    static char unregistered[14];
    struct rte_mbuf_ext_shared_info shared = {.free_cb = keep_buffer, .refcnt = 1};
    gpudev_ring_stats stats = {.struct_size = sizeof(stats)};
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    struct rte_mbuf *sent[] = {create_frame(44), create_frame(1), create_frame(33), create_frame(1),
                               create_frame(32), create_frame(1), create_frame(44)};
    struct rte_mbuf *expected[] = {sent[1], sent[4], sent[5]}, *received;

    rte_pktmbuf_attach_extbuf(sent[3], unregistered, RTE_BAD_IOVA, sizeof(unregistered), &shared);
    CHECK(gpudev_mbuf_submit(ring, sent, NULL, RTE_DIM(sent)) == RTE_DIM(sent));
    for (size_t i = 0; i < RTE_DIM(expected); i++) {
        CHECK(wait_and_collect(ring, &received, NULL, 1) == 1);
        CHECK(received == expected[i] && is_swapped(received));
        rte_pktmbuf_free(received);
    }
    CHECK(gpudev_ring_stats_get(ring, &stats) == 0 && stats.rejected == 4);
    CHECK(gpudev_ring_is_empty(ring) == 1 && rte_mempool_full(mempool));
    CHECK_OK(gpudev_ring_destroy(ring));
}

static void ring_destroy_frees_uncollected_mbufs(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    struct rte_mbuf *mbufs[FRAME_COUNT];

    for (int i = 0; i < FRAME_COUNT; i++)
        mbufs[i] = create_frame(1 + i % 3);
    CHECK(gpudev_mbuf_submit(ring, mbufs, NULL, FRAME_COUNT) == FRAME_COUNT);
    CHECK(gpudev_mbuf_ring_destroy(ring) == 0 && rte_mempool_full(mempool));
    CHECK(gpudev_mbuf_ring_destroy(ring) == -EBADF && gpudev_mbuf_ring_destroy(NULL) == 0);
}

static uint32_t prepend_and_return_word(gpudev_view *packet)
{
    packet->data -= 4;
    packet->len += 4;
    return packet->word++;
}

static void collect_applies_bounds_and_verdicts(void)
{
    const uint32_t words[2] = {GPUDEV_DROP, GPUDEV_FORWARD};
    struct rte_mbuf *sent[2], *received[2];
    gpudev_mbuf_result results[2];
    gpudev_function *function;
    gpudev_ring *ring;

    if (skip_unless_cpu_device())
        return;
    CHECK_OK(gpudev_function_from_host(device, prepend_and_return_word, &function));
    CHECK_OK(gpudev_ring_create(function, NULL, &ring));
    sent[0] = create_frame(3);
    sent[1] = create_frame(2);
    CHECK(gpudev_mbuf_submit(ring, sent, words, 2) == 2 && wait_and_collect(ring, received, results, 2) == 2);
    CHECK(results[0].verdict == GPUDEV_DROP && results[0].word == 2 && results[1].word == 1);
    CHECK(received[1]->pkt_len == 18 && received[1]->data_len == 5);
    CHECK(received[1]->data_off == RTE_PKTMBUF_HEADROOM - 4);

    CHECK(gpudev_mbuf_submit(ring, sent, words, 2) == 2 && wait_and_collect(ring, received, NULL, 2) == 1);
    CHECK(received[0] == sent[1] && rte_mempool_in_use_count(mempool) == 2);
    rte_pktmbuf_free(received[0]);
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_function_destroy(function));
}

static void device_memory_pool_feeds_ring(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    const uint16_t invalid_port = 7;
    gpudev_region region = {.struct_size = sizeof(region)};
    gpudev_mbuf_pool pool;
    struct rte_mbuf *mbuf;
    void *data, *mapped;

    CHECK_ERROR(gpudev_mbuf_pool_create(device, "gpu", 100, 2176, GPUDEV_ON_DEVICE, 0, &invalid_port, 1, &pool),
          ENODEV, "port");
    CHECK_ERROR(gpudev_mbuf_pool_create(device, "plain", 100, 2176, GPUDEV_ON_DEVICE, 0, NULL, 0, &pool),
          EEXIST, "name");
    CHECK_OK(gpudev_mbuf_pool_create(device, "gpu", 100, 2176, GPUDEV_ON_DEVICE, 0, NULL, 0, &pool));
    CHECK((mbuf = rte_pktmbuf_alloc(pool.mempool)) && (data = rte_pktmbuf_append(mbuf, 14)));
    CHECK(gpudev_mem_lookup(data, &region) == 0 && region.kind != GPUDEV_MEM_HOST);
    if (!skip_without_capability(device, GPUDEV_CAP_CPU_MAP)) {
        CHECK_OK(gpudev_mem_cpu_map(device, data, 14, &mapped));
        memcpy(mapped, "DDDDDDSSSSSSty", 14);
        CHECK_OK(gpudev_wmb(device));
        CHECK(gpudev_mbuf_submit(ring, &mbuf, NULL, 1) == 1 && wait_and_collect(ring, &mbuf, NULL, 1) == 1);
        CHECK(!memcmp(mapped, "SSSSSSDDDDDDty", 14));
    }
    rte_pktmbuf_free(mbuf);
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
    CHECK(gpudev_mem_lookup(data, &region) == -ENOENT);
}

int main(int argc, char **argv)
{
    CHECK_OK(rte_eal_init(argc, argv));
    device = open_test_device();
    mempool = rte_pktmbuf_pool_create("plain", MBUFS, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY);
    CHECK_OK(gpudev_mbuf_register(device, mempool));
    RUN(chains_pass_through_small_ring_in_order);
    RUN(stopped_ring_returns_every_mbuf);
    RUN(registered_external_buffer_is_accepted);
    RUN(rejected_mbufs_are_dropped_individually);
    RUN(ring_destroy_frees_uncollected_mbufs);
    RUN(collect_applies_bounds_and_verdicts);
    RUN(device_memory_pool_feeds_ring);
    CHECK(rte_mempool_full(mempool));
    CHECK_OK(gpudev_mbuf_unregister(device, mempool));
    CHECK_OK(gpudev_close(device));
    return rte_eal_cleanup();
}
