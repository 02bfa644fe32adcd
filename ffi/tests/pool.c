/* Packet pools. */
#include "check.h"

#include <pthread.h>
#include <sched.h>

enum { SLOTS = 100 };

static gpudev_device *device;
static gpudev_pool *pool;

static void pool_rejects_foreign_and_double_put(void)
{
    gpudev_packet packets[SLOTS + 1], foreign = {.data = (uint8_t *)packets};

    CHECK(gpudev_pool_take(pool, packets, SLOTS + 1) == SLOTS);
    CHECK(packets[0].headroom == 128 && packets[0].capacity == 2048 && packets[0].len == 0);
    CHECK_ERROR(gpudev_pool_destroy(pool), EBUSY, "100");
    CHECK_ERROR(gpudev_pool_put(pool, &foreign, 1), EINVAL, "not from this pool");
    CHECK_OK(gpudev_pool_put(pool, packets, 1));
    CHECK_ERROR(gpudev_pool_put(pool, packets, SLOTS), EINVAL, "already");
    CHECK_ERROR(gpudev_pool_take(pool, NULL, 1), EINVAL, "null");
    CHECK(gpudev_pool_available(pool) == SLOTS);
}

enum { ITERATIONS = 2000, CONTENDED_COUNT = 32 };
static gpudev_packet contended[CONTENDED_COUNT];
static gpudev_pool *short_lived;
static unsigned int arrivals;

/* A spinning barrier for two threads. A sleeping barrier would not release them simultaneously. */
static void wait_at_barrier(void)
{
    const unsigned int both = (__atomic_fetch_add(&arrivals, 1, __ATOMIC_ACQ_REL) | 1) + 1;

    for (int spins = 0; __atomic_load_n(&arrivals, __ATOMIC_ACQUIRE) < both; spins++)
        if (spins > 10000)
            sched_yield();
}

/* Puts the packets in reverse order, so that the two threads collide. */
static void *put_in_reverse(void *unused)
{
    gpudev_packet reversed[CONTENDED_COUNT];

    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        wait_at_barrier();
        for (int i = 0; i < CONTENDED_COUNT; i++)
            reversed[i] = contended[CONTENDED_COUNT - 1 - i];
        wait_at_barrier();
        gpudev_pool_put(pool, reversed, CONTENDED_COUNT);
        wait_at_barrier();
    }
    return unused;
}

/* After this many calls in a row, a thread's takes and puts use no atomic instructions. */
static void bias_own_lock(void)
{
    for (int i = 0; i < 1100; i++)
        CHECK_OK(gpudev_pool_put(pool, NULL, 0));
}

static void concurrent_double_put_frees_once(void)
{
    pthread_t other;

    CHECK(!pthread_create(&other, NULL, put_in_reverse, NULL));
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        if (iteration % 100 == 0)
            bias_own_lock();
        CHECK(gpudev_pool_take(pool, contended, CONTENDED_COUNT) == CONTENDED_COUNT);
        wait_at_barrier();
        wait_at_barrier();
        gpudev_pool_put(pool, contended, CONTENDED_COUNT);
        wait_at_barrier();
        CHECK(gpudev_pool_available(pool) == SLOTS);
    }
    CHECK(!pthread_join(other, NULL));
}

static void *take_and_put(void *unused)
{
    bias_own_lock();
    wait_at_barrier();
    for (int taken; (taken = gpudev_pool_take(short_lived, contended, 1)) >= 0; sched_yield())
        CHECK(!taken || !gpudev_pool_put(short_lived, contended, 1));
    return unused;
}

static void pool_destroy_is_atomic_with_take(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = 4096, .slot_size = 192};
    pthread_t other;
    int status;

    for (int iteration = 0; iteration < ITERATIONS / 10; iteration++) {
        CHECK_OK(gpudev_pool_create(device, &config, &short_lived));
        CHECK(!pthread_create(&other, NULL, take_and_put, NULL));
        wait_at_barrier();
        while ((status = gpudev_pool_destroy(short_lived)) == -EBUSY)
            sched_yield();
        CHECK(status == 0 && !pthread_join(other, NULL));
    }
}

static void *take_half(void *packets)
{
    for (int i = 0; i < SLOTS; i += 2)
        CHECK(gpudev_pool_take(pool, (gpudev_packet *)packets + i, 1) == 1);
    return NULL;
}

static void put_accepts_a_burst_taken_by_several_threads(void)
{
    gpudev_packet packets[SLOTS];
    pthread_t other;

    CHECK(!pthread_create(&other, NULL, take_half, packets));
    take_half(packets + 1);
    CHECK(!pthread_join(other, NULL) && gpudev_pool_put(pool, packets, SLOTS) == 0);
    CHECK(gpudev_pool_available(pool) == SLOTS);
}

static void put_finds_the_slot_of_any_address(void)
{
    const size_t slot_sizes[] = {1, 2, 3, 64, 2176, 65537};

    for (size_t i = 0; i < sizeof(slot_sizes) / sizeof(*slot_sizes); i++) {
        const gpudev_pool_config config = {sizeof(config), SLOTS, slot_sizes[i], GPUDEV_NO_HEADROOM, 0};
        gpudev_packet packets[SLOTS], before = {0}, after = {0};
        gpudev_pool *other;
        void *start;
        size_t size;

        CHECK(!gpudev_pool_create(device, &config, &other) && !gpudev_pool_memory(other, &start, &size));
        for (size_t end = 0; end < 2; end++) {
            CHECK(gpudev_pool_take(other, packets, SLOTS) == SLOTS);
            before.data = (uint8_t *)((uintptr_t)start - 1);
            after.data = (uint8_t *)start + size;
            CHECK_ERROR(gpudev_pool_put(other, &before, 1), EINVAL, "not from this pool");
            CHECK_ERROR(gpudev_pool_put(other, &after, 1), EINVAL, "not from this pool");
            for (int slot = 0; slot < SLOTS; slot++)
                packets[slot].data += end * (slot_sizes[i] - 1);
            CHECK_OK(gpudev_pool_put(other, packets, SLOTS));
        }
        CHECK_OK(gpudev_pool_destroy(other));
    }
}

static void pool_limits_are_rejected(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = 1ul << 31, .slot_size = 1,
                                 .headroom = GPUDEV_NO_HEADROOM};
    gpudev_pool *oversized;

    CHECK(gpudev_pool_create(device, &config, &oversized) == -EINVAL && !oversized);
}

/* Submits every packet of `source`, and destroys the ring without collecting. */
static void fill_and_destroy_ring(gpudev_pool *source, gpudev_ring *ring, int uses_frames)
{
    gpudev_packet packet;

    for (int i = 0; i < SLOTS; i++) {
        CHECK(gpudev_pool_take(source, &packet, 1) == 1);
        const gpudev_frame frame = gpudev_frame_of(packet.data, 0);
        CHECK((uses_frames ? gpudev_ring_submit_frames(ring, &frame, 1)
                           : gpudev_ring_submit(ring, &packet, 1)) == 1);
    }
    CHECK(gpudev_ring_destroy(ring) == 0 && gpudev_pool_available(source) == SLOTS);
}

static void ring_destroy_returns_packets_to_their_pool(void)
{
    const gpudev_pool_config pool_config = {.struct_size = sizeof(pool_config), .slots = SLOTS};
    const gpudev_gather_config gather_config = {.struct_size = sizeof(gather_config),
                                                .sequence.width = 4, .payload_size = 8};
    const gpudev_ring_config frame_config = {.struct_size = sizeof(frame_config), .frame_capacity = 64};
    gpudev_function *function;
    gpudev_gather *gather;
    gpudev_pool *source;
    gpudev_ring *ring;

    CHECK_OK(gpudev_pool_create(device, &pool_config, &source));
    fill_and_destroy_ring(source, create_builtin_ring(device, GPUDEV_SWAP, 0), 0);
    CHECK_OK(gpudev_function_builtin(device, GPUDEV_PASS, &function));
    CHECK_OK(gpudev_ring_create(function, &frame_config, &ring));
    fill_and_destroy_ring(source, ring, 1);
    CHECK_OK(gpudev_gather_create(device, &gather_config, &gather));
    CHECK_OK(gpudev_gather_ring(gather, NULL, &ring));
    fill_and_destroy_ring(source, ring, 0);
    CHECK(!gpudev_gather_destroy(gather) && !gpudev_function_destroy(function));
    CHECK_OK(gpudev_pool_destroy(source));
}

static void scatter_destroy_returns_packets_to_their_pool(void)
{
    const gpudev_scatter_config config = {.struct_size = sizeof(config), .payload_size = 4};
    void *array = allocate_memory(device, GPUDEV_MEM_POOLED, 8);
    gpudev_packet packets[SLOTS];
    gpudev_scatter *scatter;
    gpudev_stream *stream;

    CHECK(!gpudev_stream_create(device, &stream) && !gpudev_scatter_create(device, &config, &scatter));
    CHECK(gpudev_fill(device, array, 0, 8) == 0 && gpudev_pool_take(pool, packets, 2) == 2);
    CHECK(gpudev_scatter_send(scatter, stream, array, 8, packets, 2) == 2);
    CHECK(gpudev_scatter_destroy(scatter) == 0 && gpudev_pool_available(pool) == SLOTS);
    CHECK(gpudev_pool_take(pool, packets, SLOTS) == SLOTS && !gpudev_pool_put(pool, packets, SLOTS));
    CHECK(!gpudev_stream_destroy(stream) && !gpudev_mem_free(device, array));
}

static void packet_left_in_a_destroyed_ring_can_be_put_once(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_PASS, 0);
    gpudev_packet copy, others[SLOTS - 1];

    CHECK(gpudev_pool_take(pool, &copy, 1) == 1 && gpudev_ring_submit(ring, &copy, 1) == 1);
    CHECK(gpudev_ring_destroy(ring) == 0 && gpudev_pool_take(pool, others, SLOTS - 1) == SLOTS - 1);
    CHECK_OK(gpudev_pool_put(pool, &copy, 1));
    CHECK(gpudev_pool_put(pool, &copy, 1) == -EINVAL);
    CHECK(!gpudev_pool_put(pool, others, SLOTS - 1) && gpudev_pool_available(pool) == SLOTS);
}

int main(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = SLOTS};

    device = open_test_device();
    CHECK_OK(gpudev_pool_create(device, &config, &pool));
    RUN(pool_rejects_foreign_and_double_put);
    RUN(concurrent_double_put_frees_once);
    RUN(pool_destroy_is_atomic_with_take);
    RUN(put_accepts_a_burst_taken_by_several_threads);
    RUN(put_finds_the_slot_of_any_address);
    RUN(pool_limits_are_rejected);
    RUN(ring_destroy_returns_packets_to_their_pool);
    RUN(scatter_destroy_returns_packets_to_their_pool);
    RUN(packet_left_in_a_destroyed_ring_can_be_put_once);
    CHECK_OK(gpudev_pool_destroy(pool));
    return gpudev_close(device);
}
