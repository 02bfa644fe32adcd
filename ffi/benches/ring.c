/*
 * Measures ring throughput from C.
 * Usage: bench-ring frames|packets|pool CONFIG... (see config.h)
 * With `pool`, every burst is taken from a gpudev_pool, and put back once it is collected.
 */
#include "replay.h"

union burst {
    gpudev_packet packets[MAX_BURST];
    gpudev_frame frames[MAX_BURST];
};

struct bursts {
    union burst submitting, collecting;
    gpudev_pool *pool;
} __attribute__((aligned(128)));

static int uses_frames, uses_pool;

static void allocate_slots(struct queue *queue, gpudev_ring_config *config)
{
    const struct bench_config *bench = &queue->bench;
    const uint32_t kind = bench->location == GPUDEV_ON_HOST ? GPUDEV_MEM_HOST : GPUDEV_MEM_POOLED;
    struct bursts *bursts = aligned_alloc(128, sizeof(*bursts));

    CHECK(queue->private_data = bursts);
    if (uses_pool) {
        const gpudev_pool_config pool_config = {sizeof(pool_config), bench->slots, bench->slot_size,
                                                HEADROOM, bench->location};
        void *start;
        size_t size;

        CHECK_OK(gpudev_pool_create(queue->device, &pool_config, &bursts->pool));
        CHECK_OK(gpudev_pool_memory(bursts->pool, &start, &size));
        queue->memory = start;
        queue->has_any_slot_order = 1;
        return;
    }
    queue->memory = allocate_memory(queue->device, kind, bench->slots * bench->slot_size);
    if (uses_frames) {
        config->frame_headroom = HEADROOM;
        config->frame_capacity = bench->slot_size - HEADROOM;
    }
}

static void free_slots(struct queue *queue)
{
    struct bursts *bursts = queue->private_data;

    CHECK_OK(uses_pool ? gpudev_pool_destroy(bursts->pool) : gpudev_mem_free(queue->device, queue->memory));
    free(bursts);
}

static void prepare_burst(struct queue *queue)
{
    const size_t count = queue->bench.burst, size = queue->bench.size, slot_size = queue->bench.slot_size;
    union burst *burst = &((struct bursts *)queue->private_data)->submitting;
    uint8_t *data = get_slot_data(queue, queue->send_slot);

    if (uses_pool) {
        CHECK(gpudev_pool_take(((struct bursts *)queue->private_data)->pool, burst->packets, count) == (int)count);
        for (size_t i = 0; i < count; i++)
            burst->packets[i].len = size;
    } else if (uses_frames) {
        for (size_t i = 0; i < count; i++, data += slot_size)
            burst->frames[i] = gpudev_frame_of(data, size);
    } else {
        for (size_t i = 0; i < count; i++, data += slot_size)
            gpudev_packet_init(&burst->packets[i], data, size, slot_size - HEADROOM, HEADROOM, 0);
    }
}

static int submit_burst(struct queue *queue, size_t count)
{
    const union burst *burst = &((struct bursts *)queue->private_data)->submitting;

    return uses_frames ? gpudev_ring_submit_frames(queue->ring, burst->frames + queue->burst_submitted, count)
                       : gpudev_ring_submit(queue->ring, burst->packets + queue->burst_submitted, count);
}

static int collect_burst(struct queue *queue, size_t count, const uint8_t **first_data)
{
    union burst *burst = &((struct bursts *)queue->private_data)->collecting;
    int collected = uses_frames ? gpudev_ring_collect_frames(queue->ring, burst->frames, count)
                          : gpudev_ring_collect(queue->ring, burst->packets, count);

    if (collected > 0)
        *first_data = uses_frames ? gpudev_frame_data(burst->frames[0]) : burst->packets[0].data;
    if (collected > 0 && uses_pool)
        CHECK_OK(gpudev_pool_put(((struct bursts *)queue->private_data)->pool, burst->packets, collected));
    return collected;
}

int main(int argc, char **argv)
{
    gpudev_device *device;

    if (argc < 3 || (strcmp(argv[1], "frames") && strcmp(argv[1], "packets") && strcmp(argv[1], "pool")))
        return fputs("usage: bench-ring frames|packets|pool CONFIG..., such as host gpu,burst=23\n", stderr), 2;
    uses_frames = !strcmp(argv[1], "frames");
    uses_pool = !strcmp(argv[1], "pool");
    device = open_test_device();
    for (int i = 2; i < argc; i++)
        run_benchmark(device, argv[i]);
    return gpudev_close(device);
}
