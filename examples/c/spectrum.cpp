// Shuffled, lossy UDP samples -> gather -> cuFFT -> scatter. spectrum_traffic.hpp makes the
// samples, and checks every output spectrum against the CPU's.
// Build: nvcc spectrum.cpp $(pkg-config --cflags --libs gpudev) -lcufft -o spectrum
// Usage: spectrum [N]
#include <cufft.h>
#include <gpudev.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "spectrum_traffic.hpp"

constexpr int64_t TIMEOUT_US = 10000000;

static int check_status(int status, const char *message = nullptr)
{
    if (status < 0) {
        std::fprintf(stderr, "spectrum: %s\n", message ? message : gpudev_last_error());
        std::exit(EXIT_FAILURE);
    }
    return status;
}

static void require(bool condition, const char *message) { check_status(condition ? 0 : -1, message); }

static std::vector<gpudev_packet> take_packets(gpudev_pool *pool, int count)
{
    std::vector<gpudev_packet> packets(count);
    require(check_status(gpudev_pool_take(pool, packets.data(), count)) == count, "the pool is empty");
    return packets;
}

int main(int argc, char **argv)
{
    gpudev_device *device;
    gpudev_stream *stream;
    gpudev_pool *pool;
    gpudev_gather *gather;
    gpudev_ring *ring;
    gpudev_scatter *scatter;
    void *native;
    cufftHandle plan;
    Traffic traffic;

    const gpudev_gather_config in = {sizeof(in), SEQUENCE, HEADER, PAYLOAD, PACKETS, 100000, 0, 8, 0};
    const gpudev_scatter_config out = {sizeof(out), traffic.header, HEADER, PAYLOAD, SEQUENCE, 0};
    check_status(gpudev_open(argc > 1 ? argv[1] : "0", &device));
    check_status(gpudev_stream_create(device, &stream));
    check_status(gpudev_stream_native(stream, &native));
    check_status(gpudev_pool_create(device, nullptr, &pool));
    check_status(gpudev_gather_create(device, &in, &gather));
    check_status(gpudev_gather_ring(gather, nullptr, &ring));
    check_status(gpudev_scatter_create(device, &out, &scatter));
    require(!cufftPlan1d(&plan, POINTS, CUFFT_C2C, 1), "cufftPlan1d failed");
    require(!cufftSetStream(plan, cudaStream_t(native)), "cufftSetStream failed");

    auto packets = take_packets(pool, BATCHES * PACKETS);
    const int received = traffic.generate_packets(packets);
    require(check_status(gpudev_ring_submit(ring, packets.data(), received)) == received, "the ring is full");
    for (int collected = 0; collected < received;) {
        check_status(gpudev_ring_wait(ring, TIMEOUT_US));
        collected += check_status(gpudev_ring_collect(ring, &packets[collected], received - collected));
    }
    check_status(gpudev_pool_put(pool, packets.data(), packets.size()));

    // Nothing in this loop blocks: it is the stream that waits for each batch.
    for (size_t count = 0; count < BATCHES; count++) {
        gpudev_batch *batch;
        gpudev_batch_layout layout = {};
        layout.struct_size = sizeof(layout);
        check_status(gpudev_gather_next(gather, stream, &batch));
        check_status(gpudev_batch_layout_get(batch, &layout));
        auto *array = static_cast<cufftComplex *>(layout.data);
        require(!cufftExecC2C(plan, array, array, CUFFT_FORWARD), "cufftExecC2C failed");
        packets = take_packets(pool, PACKETS);
        check_status(gpudev_scatter_send(scatter, stream, array, layout.data_size, packets.data(), PACKETS));
        check_status(gpudev_batch_give_back(batch));
    }

    for (size_t count = 0; count < BATCHES * PACKETS; count++) {
        gpudev_packet packet;
        check_status(gpudev_scatter_wait(scatter, TIMEOUT_US));
        require(check_status(gpudev_scatter_collect(scatter, &packet, 1)) == 1, "a packet is missing");
        require(traffic.verify_packet(packet), "a spectrum is wrong");
        check_status(gpudev_pool_put(pool, &packet, 1));
    }
    std::printf("received %d packets, and verified %zu spectra\n", received, BATCHES);
    return cufftDestroy(plan) || gpudev_scatter_destroy(scatter) || gpudev_ring_destroy(ring) ||
           gpudev_gather_destroy(gather) || gpudev_pool_destroy(pool) ||
           gpudev_stream_destroy(stream) || gpudev_close(device);
}
