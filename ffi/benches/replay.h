/*
 * The loop of the C benchmarks, which matches the replay of `gpudev bench`: each queue's thread
 * submits its slots in order, and does not touch their bytes. Afterwards, the counters in every
 * packet must equal its number of passes through the ring.
 */
#ifndef REPLAY_H
#define REPLAY_H

#include "config.h"

#include <pthread.h>
#include <time.h>

struct queue {
    struct bench_config bench;
    gpudev_device *device;
    gpudev_ring *ring;
    /* The address of slot 0, and the benchmark's own state. */
    uint8_t *memory;
    void *private_data;
    /* Packet totals, and the first slots of the next bursts to submit and to collect. */
    uint64_t sent, received, packed;
    size_t send_slot, receive_slot;
    /* How many packets of those two bursts have been submitted and collected. */
    size_t burst_submitted, burst_collected;
    /* Set if a pool chooses the slots. Only the total number of passes is then known. */
    int has_any_slot_order;
    double start, end;
    pthread_t thread;
} __attribute__((aligned(128)));

/*
 * Each benchmark defines these. The first sets `memory` and `private_data`, and may change
 * `config`.
 */
static void allocate_slots(struct queue *queue, gpudev_ring_config *config);
static void free_slots(struct queue *queue);
/* Prepares the burst at `send_slot`. */
static void prepare_burst(struct queue *queue);
/* These transfer up to `count` packets of the current burst, and return how many. */
static int submit_burst(struct queue *queue, size_t count);
static int collect_burst(struct queue *queue, size_t count, const uint8_t **first_data);

static pthread_barrier_t start_barrier;

static double get_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static uint8_t *get_slot_data(const struct queue *queue, size_t slot)
{
    return queue->memory + slot * queue->bench.slot_size + HEADROOM;
}

static size_t get_next_burst_slot(const struct queue *queue, size_t slot)
{
    return slot + queue->bench.burst == queue->bench.slots ? 0 : slot + queue->bench.burst;
}

static inline void poll_queue(struct queue *queue, int may_start)
{
    const size_t burst = queue->bench.burst;
    const uint8_t *first_data;
    int transferred;

    if (queue->burst_submitted == burst && may_start && queue->sent - queue->received < queue->bench.slots) {
        prepare_burst(queue);
        queue->sent += burst;
        queue->burst_submitted = 0;
    }
    if (queue->burst_submitted < burst) {
        CHECK_OK(transferred = submit_burst(queue, burst - queue->burst_submitted));
        if ((queue->burst_submitted += transferred) == burst)
            queue->send_slot = get_next_burst_slot(queue, queue->send_slot);
    }
    CHECK_OK(transferred = collect_burst(queue, burst - queue->burst_collected, &first_data));
    CHECK(!transferred || queue->has_any_slot_order ||
          first_data == get_slot_data(queue, queue->receive_slot + queue->burst_collected));
    if ((queue->burst_collected += transferred) == burst) {
        queue->receive_slot = get_next_burst_slot(queue, queue->receive_slot);
        queue->received += burst;
        queue->burst_collected = 0;
    }
}

static void *run_queue(void *argument)
{
    struct queue *queue = argument;

    pthread_barrier_wait(&start_barrier);
    queue->start = get_seconds();
    while (get_seconds() - queue->start < queue->bench.milliseconds / 1e3)
        for (int i = 0; i < 256; i++)
            poll_queue(queue, 1);
    for (poll_queue(queue, 0); queue->received < queue->sent; poll_queue(queue, 0))
        CHECK_OK(gpudev_ring_wait(queue->ring, TIMEOUT_US));
    queue->end = get_seconds();
    return NULL;
}

struct header {
    struct {
        uint16_t prefix;
        uint32_t count;
    } __attribute__((packed)) addresses[2];
    uint32_t rest;
};

static struct header *get_header(void *slots, size_t offset)
{
    return (struct header *)((uint8_t *)slots + offset + HEADROOM);
}

/* Each pass increments the destination MAC address and swaps it with the source. Slots differ. */
static struct header get_expected_header(uint32_t slot, uint64_t pass_count)
{
    struct header header = {.rest = slot};

    header.addresses[pass_count % 2].prefix = 2;
    header.addresses[pass_count % 2].count = slot + (pass_count + 1) / 2;
    header.addresses[1 - pass_count % 2].prefix = 6;
    header.addresses[1 - pass_count % 2].count = (slot << 7) + pass_count / 2;
    return header;
}

/* The inverse of get_expected_header(): each pass adds 1 to one of the two counters. */
static uint32_t get_pass_count(uint32_t slot, const struct header *header)
{
    return header->addresses[0].count + header->addresses[1].count - slot - (slot << 7);
}

static void *open_queue(void *argument)
{
    gpudev_ring_config config = {.struct_size = sizeof(config)};
    struct queue *queue = argument;
    const size_t slots = queue->bench.slots, slot_size = queue->bench.slot_size;
    gpudev_function *function;
    void *image;

    allocate_slots(queue, &config);
    CHECK(image = calloc(slots, slot_size));
    for (size_t slot = 0; slot < slots; slot++)
        *get_header(image, slot * slot_size) = get_expected_header(slot, 0);
    CHECK_OK(gpudev_write(queue->device, queue->memory, image, slots * slot_size));
    free(image);
    CHECK_OK(gpudev_function_builtin(queue->device, GPUDEV_COUNTED_SWAP, &function));
    CHECK_OK(gpudev_ring_create(function, &config, &queue->ring));
    CHECK_OK(gpudev_function_destroy(function));
    return NULL;
}

/* GPU memory is copied out in chunks, since each read through a CPU mapping takes a microsecond. */
static void check_headers(const struct queue *queue)
{
    enum { CHUNK_SLOTS = 1024 };
    const size_t slots = queue->bench.slots, slot_size = queue->bench.slot_size;
    void *copy = allocate_memory(queue->device, GPUDEV_MEM_HOST, CHUNK_SLOTS * slot_size);
    uint64_t total_passes = 0;

    for (size_t first = 0; first < slots; first += CHUNK_SLOTS) {
        const size_t count = slots - first < CHUNK_SLOTS ? slots - first : CHUNK_SLOTS;
        void *chunk = queue->memory + first * slot_size;

        if (queue->bench.location == GPUDEV_ON_DEVICE) {
            CHECK_OK(gpudev_copy(queue->device, copy, chunk, count * slot_size));
            chunk = copy;
        }
        for (size_t slot = first; slot < first + count; slot++) {
            const struct header *actual = get_header(chunk, (slot - first) * slot_size);
            const uint64_t pass_count = queue->has_any_slot_order
                                            ? get_pass_count(slot, actual)
                                            : (queue->sent + slots - 1 - slot) / slots;
            const struct header expected = get_expected_header(slot, pass_count);

            CHECK(!memcmp(actual, &expected, sizeof(expected)));
            total_passes += pass_count;
        }
    }
    CHECK(total_passes == queue->sent);
    CHECK_OK(gpudev_mem_free(queue->device, copy));
}

static void *check_and_close_queue(void *argument)
{
    gpudev_ring_stats stats = {.struct_size = sizeof(stats)};
    struct queue *queue = argument;

    CHECK_OK(gpudev_ring_stats_get(queue->ring, &stats));
    CHECK(stats.forwarded == queue->sent);
    queue->packed = stats.packed;
    CHECK_OK(gpudev_ring_destroy(queue->ring));
    check_headers(queue);
    free_slots(queue);
    return NULL;
}

static void run_on_queue_threads(struct queue *queues, void *(*work)(void *))
{
    for (size_t i = 0; i < queues->bench.queues; i++)
        CHECK(!pthread_create(&queues[i].thread, NULL, work, &queues[i]));
    for (size_t i = 0; i < queues->bench.queues; i++)
        CHECK(!pthread_join(queues[i].thread, NULL));
}

static double measure_mpps(struct queue *queues)
{
    const struct queue *last = queues + queues->bench.queues;
    double start, end, packets = 0;

    for (const struct queue *queue = queues; queue < last; queue++)
        packets -= queue->received;
    run_on_queue_threads(queues, run_queue);
    start = queues->start, end = queues->end;
    for (const struct queue *queue = queues; queue < last; queue++) {
        packets += queue->received;
        start = queue->start < start ? queue->start : start;
        end = queue->end > end ? queue->end : end;
    }
    return packets / (end - start) / 1e6;
}

/* Prints a line of JSON, once the packets have been checked. */
static void run_benchmark(gpudev_device *device, const char *settings)
{
    static struct queue queues[MAX_QUEUES];
    const struct bench_config bench = parse_config(settings);
    double runs[MAX_RUNS], sent = 0, packed = 0;

    for (size_t i = 0; i < bench.queues; i++)
        queues[i] = (struct queue){.bench = bench, .device = device, .burst_submitted = bench.burst};
    CHECK(!pthread_barrier_init(&start_barrier, NULL, bench.queues));
    run_on_queue_threads(queues, open_queue);
    for (size_t run = 0; run < bench.runs; run++)
        runs[run] = measure_mpps(queues);
    run_on_queue_threads(queues, check_and_close_queue);
    CHECK(!pthread_barrier_destroy(&start_barrier));
    for (size_t i = 0; i < bench.queues; i++) {
        sent += queues[i].sent;
        packed += queues[i].packed;
    }
    qsort(runs, bench.runs, sizeof(*runs), compare_doubles);
    printf("{\"name\":\"%s\",\"unit\":\"Mpps\",\"median\":%.2f,\"min\":%.2f,\"max\":%.2f,\"packed\":%.2f}\n",
           settings, runs[bench.runs / 2], runs[0], runs[bench.runs - 1], packed / sent);
    fflush(stdout);
}

#endif
