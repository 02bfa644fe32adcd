/* Gather and scatter. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

static gpudev_device *device;
static gpudev_stream *stream;
static gpudev_pool *pool;

/* Takes the sequence number from the word that the caller set. */
static const char KEEP_WORD[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .func (.param .b32 verdict) gpudev_thread_function_v1(.param .b64 packet) {\n"
    "  st.param.b32 [verdict], 0;\n  ret;\n}\n";

static uint32_t keep_word(gpudev_view *packet)
{
    return packet ? GPUDEV_FORWARD : GPUDEV_FAILED;
}

/* Each packet has a 2-byte big-endian sequence number and a 2-byte payload. */
static void take_numbered(gpudev_packet *packets, const char *numbers)
{
    int count = (int)strlen(numbers);

    CHECK(gpudev_pool_take(pool, packets, (size_t)count) == count);
    for (int i = 0; i < count; i++) {
        const uint8_t bytes[4] = {0, (uint8_t)(numbers[i] - '0'), 'p', (uint8_t)numbers[i]};

        memcpy(packets[i].data, bytes, packets[i].len = 4);
        packets[i].word = bytes[1];
    }
}

/* Submits a batch of four payloads out of order, with one duplicate and one missing. */
static void gather_with_a_gap(gpudev_gather *gather)
{
    gpudev_batch_layout layout = {.struct_size = sizeof(layout)};
    gpudev_batch_summary summary = {.struct_size = sizeof(summary)};
    gpudev_gather_stats stats = {.struct_size = sizeof(stats)};
    gpudev_packet packets[4];
    gpudev_batch *batch;
    gpudev_ring *ring;
    uint32_t bitmap;
    char data[8];

    CHECK_OK(gpudev_gather_ring(gather, NULL, &ring));
    take_numbered(packets, "3013");
    submit_and_collect(ring, packets, 3);
    submit_and_collect(ring, packets + 3, 1);
    CHECK(packets[0].verdict == GPUDEV_FORWARD);
    CHECK(packets[3].verdict == GPUDEV_DROP && packets[3].word == GPUDEV_DUPLICATE);

    CHECK_OK(gpudev_gather_next(gather, stream, &batch));
    CHECK_OK(gpudev_batch_layout_get(batch, &layout));
    CHECK(layout.number == 0 && layout.data_size == 8 && layout.bitmap_size == 4);
    CHECK_OK(gpudev_stream_read(stream, data, layout.data, 8));
    CHECK_OK(gpudev_stream_read(stream, &bitmap, layout.bitmap, 4));
    CHECK(!memcmp(data, "p0p1\0\0p3", 8) && bitmap == 0xb);
    CHECK(gpudev_batch_wait(batch, &summary) == 0 && gpudev_batch_is_ready(batch) == 1);
    CHECK(summary.is_numbered && summary.first == 0 && summary.present == 3);
    CHECK_OK(gpudev_batch_give_back(batch));
    CHECK_ERROR(gpudev_batch_give_back(batch), EBADF, "invalid batch handle");
    CHECK_OK(gpudev_gather_stats_get(gather, &stats));
    CHECK(stats.placed == 3 && stats.missing == 1 && stats.duplicate == 1);
    CHECK_OK(gpudev_gather_restart(gather));

    CHECK_OK(gpudev_gather_destroy(gather));
    submit_and_collect(ring, packets, 1);
    CHECK(packets[0].verdict == GPUDEV_FAILED);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_pool_put(pool, packets, 4));
}

static const gpudev_gather_config GATHER_CONFIG = {
    .struct_size = sizeof(GATHER_CONFIG), .sequence.width = 2, .payload_offset = 2, .payload_size = 2, .packets = 4};

static void gather_orders_by_sequence_field(void)
{
    gpudev_gather *gather;

    CHECK_ERROR(gpudev_gather_create(device, NULL, &gather), EINVAL, "payload_size");
    CHECK_OK(gpudev_gather_create(device, &GATHER_CONFIG, &gather));
    gather_with_a_gap(gather);
}

static void gather_orders_by_packet_function(void)
{
    static uint64_t state;
    gpudev_gather *gather;

    CHECK(gpudev_gather_create_by(device, &GATHER_CONFIG, NULL, NULL, NULL, &gather) == -EINVAL);
    CHECK_OK(gpudev_mem_register(device, &state, sizeof(state)));
    CHECK_OK(gpudev_gather_create_by(device, &GATHER_CONFIG, keep_word, KEEP_WORD, &state, &gather));
    CHECK_ERROR(gpudev_mem_unregister(device, &state), EBUSY, "state");
    gather_with_a_gap(gather);
    CHECK_OK(gpudev_mem_unregister(device, &state));
}

static void scattered_udp_passes_the_checksum_function(void)
{
    enum { UDP_END = 42, HEADER = UDP_END + 2 };
    const uint8_t header[HEADER] = {[12] = 8, [14] = 0x45, [22] = 64, [23] = 17};
    const gpudev_scatter_config config = {sizeof(config), header, HEADER, 4, {UDP_END, 2, 1}, 7};
    gpudev_ring *checker = create_builtin_ring(device, GPUDEV_CHECKSUM, 0);
    void *array = allocate_memory(device, GPUDEV_MEM_POOLED, 7);
    gpudev_packet empty[3], sent[2];
    gpudev_scatter *scatter;

    CHECK_OK(gpudev_scatter_create(device, &config, &scatter));
    take_numbered(empty, "000");
    empty[1].cookie = 99;
    CHECK_OK(gpudev_stream_write(stream, array, "scatter", 7));
    CHECK_ERROR(gpudev_scatter_send(scatter, stream, array, 7, empty, 1), EINVAL, "need 2 packets");
    CHECK(gpudev_scatter_send(scatter, stream, array, 7, empty, 3) == 2);
    CHECK(gpudev_scatter_in_flight(scatter) == 2 && gpudev_scatter_wait(scatter, TIMEOUT_US) == 0);
    CHECK(gpudev_scatter_collect(scatter, sent, 2) == 2 && sent[1].cookie == 99);
    CHECK(sent[0].len == HEADER + 4 && !memcmp(sent[0].data + UDP_END, "\7\0scat", 6));
    CHECK(sent[1].len == HEADER + 3 && !memcmp(sent[1].data + UDP_END, "\10\0ter", 5));

    sent[1].data[HEADER] ^= 1;
    submit_and_collect(checker, sent, 2);
    CHECK(sent[0].verdict == GPUDEV_FORWARD && sent[1].verdict == GPUDEV_DROP);
    CHECK(!gpudev_pool_put(pool, empty, 3) && !gpudev_mem_free(device, array));
    CHECK(!gpudev_scatter_destroy(scatter) && !gpudev_ring_destroy(checker));
}

static void block_stream(uint32_t block, const gpudev_argument *arguments, size_t length, void *flag)
{
    (void)block, (void)arguments, (void)length;
    CHECK_OK(gpudev_flag_wait(flag, 1, 2 * TIMEOUT_US));
}

static void *wait_for_packets(void *scatter)
{
    CHECK_OK(gpudev_scatter_wait(scatter, TIMEOUT_US));
    return NULL;
}

static void scatter_wait_blocks_no_other_call(void)
{
    const gpudev_scatter_config config = {.struct_size = sizeof(config), .payload_size = 4};
    const gpudev_grid grid = {{1, 1, 1}, {1, 1, 1}, 0};
    gpudev_packet packets[2];
    gpudev_scatter *scatter;
    gpudev_kernel *kernel;
    gpudev_flag *flag;
    pthread_t waiter;
    void *array;

    if (skip_unless_cpu_device())
        return;
    array = allocate_memory(device, GPUDEV_MEM_POOLED, 4);
    CHECK_OK(gpudev_fill(device, array, 0, 4));
    CHECK_OK(gpudev_scatter_create(device, &config, &scatter));
    CHECK_OK(gpudev_flag_create(device, GPUDEV_ON_HOST, &flag));
    CHECK_OK(gpudev_kernel_from_host(device, block_stream, flag, &kernel));
    CHECK_OK(gpudev_stream_launch(stream, kernel, &grid, NULL, 0));
    take_numbered(packets, "00");
    CHECK(gpudev_scatter_send(scatter, stream, array, 4, packets, 1) == 1);
    CHECK(!pthread_create(&waiter, NULL, wait_for_packets, scatter));
    usleep(100000);

    CHECK(gpudev_scatter_send(scatter, stream, array, 4, packets + 1, 1) == 1);
    CHECK(gpudev_scatter_collect(scatter, packets, 2) == 0 && gpudev_scatter_in_flight(scatter) == 2);
    CHECK_ERROR(gpudev_scatter_wait(scatter, 0), ETIMEDOUT, "packets");
    CHECK_OK(gpudev_flag_set(flag, 1));
    CHECK(!pthread_join(waiter, NULL) && !gpudev_stream_synchronize(stream));
    CHECK(gpudev_scatter_collect(scatter, packets, 2) == 2 && !gpudev_pool_put(pool, packets, 2));
    CHECK(!gpudev_scatter_destroy(scatter) && !gpudev_kernel_destroy(kernel));
    CHECK(!gpudev_flag_destroy(flag) && !gpudev_mem_free(device, array));
}

static void default_ring_capacity_matches_gather_depth(void)
{
    gpudev_gather_config config = {.struct_size = sizeof(config), .sequence.width = 4,
                                   .payload_size = 8, .packets = 64, .depth = 4};
    gpudev_gather *gather;
    gpudev_ring *ring;

    CHECK_OK(gpudev_gather_create(device, &config, &gather));
    CHECK_OK(gpudev_gather_ring(gather, NULL, &ring));
    CHECK(gpudev_ring_room(ring) == 64 * 4 / 32);
    CHECK_OK(gpudev_ring_destroy(ring));
    CHECK_OK(gpudev_gather_destroy(gather));
}

int main(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = 8};

    device = open_test_device();
    CHECK_OK(gpudev_stream_create(device, &stream));
    CHECK_OK(gpudev_pool_create(device, &config, &pool));
    RUN(default_ring_capacity_matches_gather_depth);
    RUN(gather_orders_by_sequence_field);
    RUN(gather_orders_by_packet_function);
    RUN(scattered_udp_passes_the_checksum_function);
    RUN(scatter_wait_blocks_no_other_call);
    return gpudev_pool_destroy(pool) || gpudev_stream_destroy(stream) || gpudev_close(device);
}
