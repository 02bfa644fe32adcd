/* Rings and packet functions. */
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>

enum { SLOTS = 100, PACKET_COUNT = 3000 };

static gpudev_device *device;
static gpudev_pool *pool;

static void take_frames(gpudev_packet *packets, int count)
{
    CHECK(gpudev_pool_take(pool, packets, (size_t)count) == count);
    for (int i = 0; i < count; i++) {
        packets[i].len = 14;
        packets[i].cookie = (uint64_t)i;
        memcpy(packets[i].data, "DDDDDDSSSSSSty", 14);
    }
}

static int is_swapped(const gpudev_packet *packet)
{
    return packet->verdict == GPUDEV_FORWARD && !memcmp(packet->data, "SSSSSSDDDDDDty", 14);
}

static void full_ring_accepts_a_partial_burst(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 2);
    gpudev_ring_stats stats = {.struct_size = sizeof(stats)};
    gpudev_packet packets[SLOTS];

    take_frames(packets, SLOTS);
    CHECK_ERROR(gpudev_ring_wait(ring, 100), ETIMEDOUT, "packets");
    CHECK(gpudev_ring_submit(ring, packets, SLOTS) == 64 && gpudev_ring_room(ring) == 0);
    collect_all(ring, packets, 64);
    submit_and_collect(ring, packets + 64, SLOTS - 64);
    for (int i = 0; i < SLOTS; i++)
        CHECK(is_swapped(&packets[i]) && packets[i].cookie == (uint64_t)i);
    CHECK_OK(gpudev_ring_stats_get(ring, &stats));
    CHECK(stats.forwarded == SLOTS && stats.pushed_back == 36 && gpudev_ring_is_empty(ring) == 1);
    CHECK_OK(gpudev_pool_put(pool, packets, SLOTS));
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_ERROR(gpudev_ring_submit(ring, packets, 1), EBADF, "invalid ring handle");
    CHECK_ERROR(gpudev_ring_destroy(ring), EBADF, "invalid ring handle");
}

static void arrays_need_only_their_natural_alignment(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    uint64_t *words = malloc(33 * sizeof(gpudev_packet));

    for (int offset = 0; offset < 4; offset++) {
        gpudev_packet *packets = (gpudev_packet *)(words + offset);

        take_frames(packets, 32);
        submit_and_collect(ring, packets, 32);
        CHECK(is_swapped(&packets[31]) && gpudev_pool_put(pool, packets, 32) == 0);
    }
    free(words);
    CHECK_OK(gpudev_ring_destroy(ring));
}

static void ring_rejects_unregistered_memory(void)
{
    static uint8_t frame[14] = "DDDDDDSSSSSSty";
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    struct pollfd ready = {.fd = gpudev_ring_fd(ring), .events = POLLIN};
    gpudev_packet packet;

    gpudev_packet_init(&packet, frame + 1, 2, 3, 4, 5);
    CHECK(!memcmp(&packet, &(gpudev_packet){frame + 1, 2, 3, 4, 0, 0, 0, 5}, sizeof(packet)));
    gpudev_packet_init(&packet, frame, 14, 14, 0, 0);
    CHECK_ERROR(gpudev_ring_submit(ring, &packet, 1), EFAULT, "cannot reach");
    CHECK_ERROR(gpudev_ring_submit(ring, NULL, 1), EINVAL, "null");
    CHECK_ERROR(gpudev_ring_collect(NULL, &packet, 1), EINVAL, "the ring is null");
    CHECK_OK(gpudev_mem_register(device, frame, sizeof(frame)));
    CHECK(gpudev_ring_submit(ring, &packet, 1) == 1 && poll(&ready, 1, TIMEOUT_US / 1000) == 1);
    CHECK(gpudev_ring_collect(ring, &packet, 1) == 1 && is_swapped(&packet));
    CHECK_OK(gpudev_ring_stop(ring, TIMEOUT_US));
    CHECK_ERROR(gpudev_ring_submit(ring, &packet, 1), EINVAL, "stopped");
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_mem_unregister(device, frame));
}

static void ring_validates_config_and_runs_in_launch_mode(void)
{
    gpudev_ring_config config = {.struct_size = sizeof(config), .pool = pool};
    gpudev_function *swap;
    gpudev_packet packet;
    gpudev_ring *ring;

    CHECK_ERROR(gpudev_function_builtin(device, 99, &swap), EINVAL, "99");
    CHECK_OK(gpudev_function_builtin(device, GPUDEV_SWAP, &swap));
    CHECK_ERROR(gpudev_ring_create(swap, &config, &ring), EINVAL, "too small");
    config.bursts = 2;
    config.header_bytes = 14;
    CHECK_ERROR(gpudev_ring_create(swap, &config, &ring), EINVAL, "not 14");
    config.header_bytes = GPUDEV_WHOLE_PACKETS;
    config.staging = 3;
    CHECK_ERROR(gpudev_ring_create(swap, &config, &ring), EINVAL, "staging");
    config.staging = GPUDEV_STAGING_OFF;
    config.read_bytes = 16;
    CHECK_ERROR(gpudev_ring_create(swap, &config, &ring), EINVAL, "read_bytes");
    config.staging = GPUDEV_STAGING_ON;
    config.max_multiprocessors = 2;
    config.mode = GPUDEV_RING_LAUNCH;
    CHECK_OK(gpudev_ring_create(swap, &config, &ring));
    take_frames(&packet, 1);
    submit_and_collect(ring, &packet, 1);
    CHECK(is_swapped(&packet));

    /* A copy of an uncollected packet can still be put back. */
    CHECK(gpudev_ring_submit(ring, &packet, 1) == 1);
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_pool_put(pool, &packet, 1));
    CHECK_OK(gpudev_function_destroy(swap));
}

static void *run_producer(void *ring)
{
    for (uint64_t index = 0; index < PACKET_COUNT; index++) {
        gpudev_packet packet;

        while (gpudev_pool_take(pool, &packet, 1) == 0)
            sched_yield();
        packet.cookie = index;
        CHECK(gpudev_ring_submit(ring, &packet, 1) == 1);
    }
    return NULL;
}

static void producer_and_consumer_run_on_two_threads(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_PASS, 0);
    pthread_t producer;

    CHECK(!pthread_create(&producer, NULL, run_producer, ring));
    for (uint64_t index = 0; index < PACKET_COUNT; index++) {
        gpudev_packet packet;

        collect_all(ring, &packet, 1);
        CHECK(packet.cookie == index && gpudev_pool_put(pool, &packet, 1) == 0);
    }
    CHECK(!pthread_join(producer, NULL));
    CHECK_OK(gpudev_ring_destroy(ring));
}

/* Strips a byte, adds the state and the next segment's length to the word, and drops word 1. */
static uint32_t strip_and_add(gpudev_view *packet)
{
    uint32_t verdict = packet->word == 1 ? GPUDEV_DROP : GPUDEV_FORWARD;

    packet->data++;
    packet->len--;
    packet->word += (packet->state ? *(uint32_t *)packet->state : 0);
    packet->word += (packet->next ? packet->next->len : 0);
    return verdict;
}

static void frame_ring_carries_only_frames(void)
{
    gpudev_ring_config config = {.struct_size = sizeof(config), .frame_capacity = 65536 + 14};
    gpudev_function *function;
    gpudev_packet packet;
    gpudev_frame frame;
    gpudev_ring *ring;

    CHECK_OK(gpudev_function_builtin(device, GPUDEV_CHECKSUM, &function));
    CHECK_ERROR(gpudev_ring_create(function, &config, &ring), EINVAL, "over the limit");
    config.frame_capacity = 2048;
    CHECK_OK(gpudev_ring_create(function, &config, &ring));
    take_frames(&packet, 1);
    CHECK_ERROR(gpudev_ring_submit(ring, &packet, 1), EINVAL, "carries frames");
    frame = gpudev_frame_of(packet.data, 16384 + 14);
    CHECK(gpudev_ring_submit_frames(ring, &frame, 1) == -EMSGSIZE);
    for (int bit = 48; bit < 64; bit++) {
        frame = gpudev_frame_of((void *)((uintptr_t)packet.data | (uintptr_t)1 << bit), 14);
        CHECK(gpudev_ring_submit_frames(ring, &frame, 1) == -EFAULT);
    }

    /* An IPv4 header whose checksum is wrong. */
    memset(packet.data, 0, 34);
    memcpy(packet.data + 12, "\x08\x00\x45\x00\x00\x14", 6);
    frame = gpudev_frame_of(packet.data, 34);
    CHECK(gpudev_ring_submit_frames(ring, &frame, 1) == 1 && !gpudev_ring_wait(ring, TIMEOUT_US));
    CHECK(gpudev_ring_collect_frames(ring, &frame, 1) == 1 && gpudev_frame_len(frame) == 34);
    CHECK(gpudev_frame_data(frame) == packet.data && gpudev_frame_verdict(frame) == GPUDEV_DROP);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_function_destroy(function));
    CHECK_OK(gpudev_pool_put(pool, &packet, 1));
}

static void host_function_receives_state_and_chains(void)
{
    uint32_t *state;
    gpudev_packet packets[3];
    gpudev_function *function;
    gpudev_ring *ring;

    if (skip_unless_cpu_device())
        return;
    state = allocate_memory(device, GPUDEV_MEM_HOST, 8);
    *state = 1000;
    CHECK_ERROR(gpudev_function_from_host(device, NULL, &function), EINVAL, "null");
    CHECK_OK(gpudev_function_from_host(device, strip_and_add, &function));
    CHECK_OK(gpudev_ring_create(function, NULL, &ring));
    CHECK_ERROR(gpudev_function_publish(function, state + 1), EINVAL, "not the start");
    CHECK_OK(gpudev_function_publish(function, state));
    take_frames(packets, 3);
    packets[0].word = 1;
    packets[1].flags = GPUDEV_CONTINUED;
    submit_and_collect(ring, packets, 3);
    CHECK(packets[0].verdict == GPUDEV_DROP && packets[0].word == 1001);
    CHECK(packets[1].len == 13 && packets[1].headroom == 129 && packets[1].word == 1014);
    CHECK(packets[2].len == 14 && packets[2].verdict == GPUDEV_FORWARD);

    CHECK_OK(gpudev_function_publish(function, NULL));
    CHECK_OK(gpudev_mem_free(device, state));
    submit_and_collect(ring, packets, 1);
    CHECK(packets[0].word == 1001 && packets[0].verdict == GPUDEV_FORWARD);
    CHECK_OK(gpudev_pool_put(pool, packets, 3));
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_function_destroy(function));
}

static void published_state_cannot_be_unregistered(void)
{
    static uint64_t state;
    gpudev_region region = {.struct_size = sizeof(region)};
    gpudev_function *function;
    gpudev_packet packet;
    gpudev_ring *ring;

    CHECK_OK(gpudev_function_builtin(device, GPUDEV_SWAP, &function));
    CHECK_OK(gpudev_mem_register(device, &state, sizeof(state)));
    CHECK_OK(gpudev_function_publish(function, &state));
    CHECK_ERROR(gpudev_mem_unregister(device, &state), EBUSY, "state");
    CHECK_OK(gpudev_function_publish(function, NULL));
    CHECK_OK(gpudev_mem_unregister(device, &state));

    /* A ring holds the state of a function whose handle is gone. */
    CHECK_OK(gpudev_mem_register(device, &state, sizeof(state)));
    CHECK_OK(gpudev_function_publish(function, &state));
    CHECK_OK(gpudev_ring_create(function, NULL, &ring));
    CHECK_OK(gpudev_function_destroy(function));
    take_frames(&packet, 1);
    submit_and_collect(ring, &packet, 1);
    CHECK_ERROR(gpudev_mem_unregister(device, &state), EBUSY, "state");
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_pool_put(pool, &packet, 1));
    CHECK_OK(gpudev_mem_unregister(device, &state));
    CHECK_ERROR(gpudev_mem_lookup(&state, &region), ENOENT, "no region");
}

static void invalid_packet_and_stopped_ring_have_distinct_errors(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_SWAP, 0);
    gpudev_ring_stats stats = {.struct_size = sizeof(stats)};
    gpudev_packet packets[44];

    take_frames(packets, 44);
    packets[1].len = packets[1].capacity + 1;
    CHECK(gpudev_ring_submit(ring, packets, 3) == 1);
    CHECK(gpudev_ring_submit(ring, packets + 1, 2) == -EMSGSIZE);
    collect_all(ring, packets, 1);
    packets[1].len = 14;
    for (int i = 0; i < 43; i++)
        packets[i].flags = GPUDEV_CONTINUED;
    CHECK(gpudev_ring_submit(ring, packets, 44) == -EMSGSIZE);
    CHECK(gpudev_ring_submit(ring, packets, 2) == -EMSGSIZE);
    submit_and_collect(ring, packets + 43, 1);
    CHECK(is_swapped(&packets[43]) && gpudev_ring_stop(ring, TIMEOUT_US) == 0);
    CHECK(gpudev_ring_submit(ring, packets + 43, 1) == -EINVAL);
    CHECK(gpudev_ring_stats_get(ring, &stats) == 0 && stats.rejected == 3);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_pool_put(pool, packets, 44));
}

static void collect_does_not_split_a_chain_that_fits(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_PASS, 0);
    gpudev_packet packets[4];

    take_frames(packets, 4);
    packets[1].flags = packets[2].flags = GPUDEV_CONTINUED;
    CHECK(gpudev_ring_submit(ring, packets, 4) == 4 && !gpudev_ring_wait(ring, TIMEOUT_US));
    CHECK(gpudev_ring_collect(ring, packets, 3) == 1);
    CHECK(gpudev_ring_collect(ring, packets + 1, 3) == 3);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_pool_put(pool, packets, 4));
}

static uint32_t move_data_by_3_gib(gpudev_view *packet)
{
    packet->data = (uint8_t *)((uintptr_t)packet->data + (3ull << 30));
    return GPUDEV_FORWARD;
}

static void bounds_moved_past_2_gib_fail_the_packet(void)
{
    gpudev_packet packet, original;
    gpudev_function *function;
    gpudev_ring *ring;

    if (skip_unless_cpu_device())
        return;
    CHECK_OK(gpudev_function_from_host(device, move_data_by_3_gib, &function));
    CHECK_OK(gpudev_ring_create(function, NULL, &ring));
    take_frames(&packet, 1);
    original = packet;
    submit_and_collect(ring, &packet, 1);
    CHECK(packet.verdict == GPUDEV_FAILED && packet.data == original.data);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_function_destroy(function));
    CHECK_OK(gpudev_pool_put(pool, &packet, 1));
}

int main(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = SLOTS};

    device = open_test_device();
    CHECK_OK(gpudev_pool_create(device, &config, &pool));
    RUN(full_ring_accepts_a_partial_burst);
    RUN(arrays_need_only_their_natural_alignment);
    RUN(ring_rejects_unregistered_memory);
    RUN(ring_validates_config_and_runs_in_launch_mode);
    RUN(producer_and_consumer_run_on_two_threads);
    RUN(frame_ring_carries_only_frames);
    RUN(host_function_receives_state_and_chains);
    RUN(invalid_packet_and_stopped_ring_have_distinct_errors);
    RUN(collect_does_not_split_a_chain_that_fits);
    RUN(bounds_moved_past_2_gib_fail_the_packet);
    RUN(published_state_cannot_be_unregistered);
    CHECK_OK(gpudev_pool_destroy(pool));
    return gpudev_close(device);
}
