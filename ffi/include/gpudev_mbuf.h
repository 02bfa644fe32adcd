/*
 * DPDK mbufs on gpudev rings. This adapter is header-only, so it is compiled against the caller's
 * DPDK. It follows the conventions of gpudev.h. Names that end in an underscore are private.
 */
#ifndef GPUDEV_MBUF_H
#define GPUDEV_MBUF_H

#include <errno.h>
#include <gpudev.h>
#include <gpudev_mbuf_pool.h>
#include <rte_log.h>
#include <rte_mbuf.h>
#include <rte_prefetch.h>
#include <string.h>

/* How many packets are converted at a time. */
#define GPUDEV_MBUF_CHUNK_ 64

/** The packet function's result for one mbuf. */
typedef struct gpudev_mbuf_result {
    /** GPUDEV_FORWARD, GPUDEV_DROP or GPUDEV_FAILED. */
    uint32_t verdict;
    uint32_t word;
} gpudev_mbuf_result;

static inline void gpudev_mbuf_describe_(gpudev_packet *packet, struct rte_mbuf *segment,
                                         uint32_t word)
{
    /* Two 16-byte stores, as in gpudev_packet_init(). */
    typedef uint64_t half __attribute__((vector_size(16), aligned(8), may_alias));
    const uint64_t start = segment->data_off, len = segment->data_len;
    const half first = {(uintptr_t)segment->buf_addr + start, len | (segment->buf_len - start) << 32};
    const half second = {start | (uint64_t)word << 32, (uintptr_t)segment};

    ((half *)packet)[0] = first;
    ((half *)packet)[1] = second;
}

/* A chain that is too long is truncated one segment past the limit, so that the ring rejects it. */
static inline int gpudev_mbuf_describe_chain_(gpudev_packet *head, const struct rte_mbuf *mbuf)
{
    int added = 0;

    while (mbuf->next && added < GPUDEV_MAX_SEGMENTS) {
        head[added++].flags = GPUDEV_CONTINUED;
        gpudev_mbuf_describe_(&head[added], mbuf->next, 0);
        mbuf = mbuf->next;
    }
    return added;
}

/* The fast path, with no branch per mbuf. Returns 0 if any mbuf is a chain. */
static inline int gpudev_mbuf_describe_unchained_(gpudev_packet *packets,
                                                  struct rte_mbuf *const *mbufs,
                                                  const uint32_t *words, int count)
{
    uint16_t segments = 0;
    int i;

    /* Overlaps the burst's cache misses. L2 tracks more outstanding misses than L1 does. */
#pragma GCC unroll 8
    for (i = 0; i < count; i++)
        rte_prefetch1(mbufs[i]);
#pragma GCC unroll 4
    for (i = 0; i < count; i++) {
        /* `next` lies on the mbuf's second cache line, and `nb_segs` on its first. */
        segments |= mbufs[i]->nb_segs;
        gpudev_mbuf_describe_(&packets[i], mbufs[i], words ? words[i] : 0);
    }
    return segments == 1;
}

/* Frees an mbuf that the ring rejected. The first is logged, since the cause may be a setup error. */
static inline void gpudev_mbuf_drop_rejected_(struct rte_mbuf *mbuf)
{
    static int has_logged;

    if (!__atomic_exchange_n(&has_logged, 1, __ATOMIC_RELAXED))
        rte_log(RTE_LOG_WARNING, RTE_LOGTYPE_USER1,
                "gpudev: dropped an mbuf: %s. Further ones are only counted, in "
                "gpudev_ring_stats.rejected\n", gpudev_last_error());
    rte_pktmbuf_free(mbuf);
}

/**
 * Submits mbufs, as gpudev_ring_submit() does packets. They may be direct, chained, or have
 * external buffers. The packet function may write the whole buffer, so do not submit an mbuf with a
 * shared buffer to a function that writes.
 *
 * An mbuf that the ring rejects (a chain of over GPUDEV_MAX_SEGMENTS segments, or a buffer that the
 * device cannot access) is freed, counted in `rejected` of gpudev_ring_stats, and included in the
 * result. The mbufs after it are still submitted.
 *
 * @param ring A ring of packets.
 * @param mbufs The mbufs.
 * @param words The input word for each mbuf, or null for zeros.
 * @param count The count of `mbufs`.
 * @return The number of mbufs consumed from the front of the array, which is less than `count` if
 *   the ring is full, or a negative errno:
 * - -EINVAL if `ring` or `mbufs` is null, or the ring has stopped.
 * - -EBADF if `ring` is stale.
 * - -ENOTRECOVERABLE if the packet function has crashed.
 *
 * Threads: the producer.
 */
static inline int gpudev_mbuf_submit(gpudev_ring *ring, struct rte_mbuf *const *mbufs,
                                     const uint32_t *words, uint16_t count)
{
    gpudev_packet packets[GPUDEV_MBUF_CHUNK_ + GPUDEV_MAX_SEGMENTS] __attribute__((aligned(32)));
    int done = 0;

    if (!mbufs && count)
        return gpudev_fail(EINVAL, "the array of mbufs is null");
    while (done < count) {
        int segments = RTE_MIN(count - done, GPUDEV_MBUF_CHUNK_), next = done + segments, taken;

        if (unlikely(!gpudev_mbuf_describe_unchained_(packets, mbufs + done,
                                                      words ? words + done : NULL, segments))) {
            for (next = done, segments = 0; next < count && segments < GPUDEV_MBUF_CHUNK_; next++) {
                gpudev_mbuf_describe_(&packets[segments], mbufs[next], words ? words[next] : 0);
                segments += 1 + gpudev_mbuf_describe_chain_(&packets[segments], mbufs[next]);
            }
        }
        taken = gpudev_ring_submit(ring, packets, (size_t)segments);
        if (likely(taken == segments)) {
            done = next;
        } else if (taken == -EMSGSIZE || taken == -EFAULT) {
            gpudev_mbuf_drop_rejected_(mbufs[done++]);
        } else if (taken <= 0) {
            return done ? done : taken;
        } else {
            while (taken--)
                done += !packets[taken].flags;
            /* With capacity left, the ring stopped before an mbuf that the next pass rejects. */
            if (gpudev_ring_room(ring) <= 0)
                break;
        }
    }
    return done;
}

/* Applies the bounds that the packet function set. Most leave them, and the mbuf stays clean. */
static inline struct rte_mbuf *gpudev_mbuf_restore_(const gpudev_packet *packet)
{
    struct rte_mbuf *mbuf = (struct rte_mbuf *)(uintptr_t)packet->cookie;

    if (unlikely(packet->len != mbuf->data_len || packet->headroom != mbuf->data_off)) {
        mbuf->pkt_len += packet->len - mbuf->data_len;
        mbuf->data_len = (uint16_t)packet->len;
        mbuf->data_off = packet->headroom;
    }
    return mbuf;
}

/* The fast path. Returns 0 unless every packet is unchained, forwarded and has unchanged bounds. */
static inline int gpudev_mbuf_restore_unchanged_(struct rte_mbuf **mbufs,
                                                 const gpudev_packet *packets, int count)
{
    uint32_t changes = 0, headroom_flags_verdict;
    int i;

#pragma GCC unroll 4
    for (i = 0; i < count; i++) {
        struct rte_mbuf *mbuf = (struct rte_mbuf *)(uintptr_t)packets[i].cookie;

        memcpy(&headroom_flags_verdict, (const char *)&packets[i] + offsetof(gpudev_packet, headroom), 4);
        changes |= (packets[i].len ^ mbuf->data_len) | (headroom_flags_verdict ^ mbuf->data_off);
        mbufs[i] = mbuf;
    }
    return !changes;
}

/**
 * Collects mbufs with their new bounds, as gpudev_ring_collect() does packets.
 *
 * @param ring A ring to which only mbufs were submitted.
 * @param mbufs Receives up to `max_count` mbufs.
 * @param results Receives the result for each mbuf. If it is null, only the mbufs to forward are
 *   stored, and the others are freed.
 * @param max_count The count of `mbufs` and of `results`.
 * @return The number of mbufs stored, which may be 0, or a negative errno:
 * - -EINVAL if `ring` or `mbufs` is null, or the ring has stopped and is empty.
 * - -EBADF if `ring` is stale.
 * - -ENOTRECOVERABLE if the packet function has crashed, and the ring is empty.
 *
 * Threads: the consumer.
 */
static inline int gpudev_mbuf_collect(gpudev_ring *ring, struct rte_mbuf **mbufs,
                                      gpudev_mbuf_result *results, uint16_t max_count)
{
    gpudev_packet packets[GPUDEV_MBUF_CHUNK_] __attribute__((aligned(32)));
    int stored = 0, in_chain = 0, requested, collected, i;

    if (!mbufs && max_count)
        return gpudev_fail(EINVAL, "the array of mbufs is null");
    /* A chain finishes whole, so the rest of one is always there to collect. */
    do {
        requested = RTE_MIN(max_count - stored + in_chain, GPUDEV_MBUF_CHUNK_);
        collected = gpudev_ring_collect(ring, packets, (size_t)requested);
        if (collected > 0 && !results && !in_chain &&
            likely(gpudev_mbuf_restore_unchanged_(mbufs + stored, packets, collected))) {
            stored += collected;
            continue;
        }
        for (i = 0; i < collected; in_chain = packets[i++].flags & GPUDEV_CONTINUED) {
            const gpudev_packet *packet = &packets[i];

            if (unlikely(in_chain))
                continue;
            if (results) {
                results[stored].verdict = packet->verdict;
                results[stored].word = packet->word;
            }
            if (likely(results || packet->verdict == GPUDEV_FORWARD))
                mbufs[stored++] = gpudev_mbuf_restore_(packet);
            else
                rte_pktmbuf_free(gpudev_mbuf_restore_(packet));
        }
            /* A short collect does not mean that the ring is empty: it may stop before a chain. */
    } while (collected > 0 && (in_chain || stored < max_count));
    return collected < 0 && !stored ? collected : stored;
}

/**
 * Stops a ring, frees the mbufs that are still in it, and destroys it. gpudev_ring_destroy() would
 * leak them, since it does not know that they are mbufs.
 *
 * @param ring A ring to which only mbufs were submitted, or null.
 * @return 0 on success, or a negative errno:
 * - -EBADF if `ring` is stale.
 * - -ETIMEDOUT if the packet function has not returned after 5 s. The ring and its mbufs remain.
 *
 * Threads: one, once the producer and the consumer are done.
 */
static inline int gpudev_mbuf_ring_destroy(gpudev_ring *ring)
{
    struct rte_mbuf *mbufs[GPUDEV_MBUF_CHUNK_];
    int count;

    if (ring && gpudev_ring_stop(ring, 5000000) == -ETIMEDOUT)
        return -ETIMEDOUT;
    while (ring && (count = gpudev_mbuf_collect(ring, mbufs, NULL, RTE_DIM(mbufs))) > 0)
        rte_pktmbuf_free_bulk(mbufs, (unsigned int)count);
    return gpudev_ring_destroy(ring);
}

/* Undoes the registration of a mempool's chunks before `end`. */
static inline int gpudev_mbuf_unregister_(gpudev_device *device, struct rte_mempool *mempool,
                                          const struct rte_mempool_memhdr *end)
{
    const struct rte_mempool_memhdr *chunk = mempool->mem_list.stqh_first;
    int status = 0;

    for (; chunk != end && status == 0; chunk = chunk->next.stqe_next)
        status = gpudev_mem_unregister(device, chunk->addr);
    return status;
}

/**
 * Makes the mbufs of an ordinary mempool accessible to a device. For external buffers, register
 * their memory with gpudev_mem_register().
 *
 * @param device The device.
 * @param mempool The mempool.
 * @return 0 on success, or a negative errno, with nothing registered:
 * - -EINVAL if `device` or `mempool` is null.
 * - -EBADF if `device` is stale.
 * - -EEXIST if the mempool is already registered.
 * - -ENOTSUP if the device lacks GPUDEV_CAP_REGISTER.
 *
 * Threads: any.
 */
static inline int gpudev_mbuf_register(gpudev_device *device, struct rte_mempool *mempool)
{
    const struct rte_mempool_memhdr *chunk;

    if (!mempool)
        return gpudev_fail(EINVAL, "the mempool is null");
    for (chunk = mempool->mem_list.stqh_first; chunk; chunk = chunk->next.stqe_next) {
        int status = gpudev_mem_register(device, chunk->addr, chunk->len);

        if (status < 0) {
            gpudev_mbuf_unregister_(device, mempool, chunk);
            return status;
        }
    }
    return 0;
}

/**
 * Unregisters a mempool. Call it before the mempool is freed.
 *
 * @param device The device that was passed to gpudev_mbuf_register().
 * @param mempool The mempool.
 * @return 0 on success, or a negative errno:
 * - -EINVAL if `device` or `mempool` is null.
 * - -EBADF if `device` is stale.
 * - -ENOENT if the mempool is not registered.
 *
 * Threads: any.
 */
static inline int gpudev_mbuf_unregister(gpudev_device *device, struct rte_mempool *mempool)
{
    return mempool ? gpudev_mbuf_unregister_(device, mempool, NULL)
                   : gpudev_fail(EINVAL, "the mempool is null");
}

#endif
