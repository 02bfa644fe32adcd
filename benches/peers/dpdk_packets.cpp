// Packet rates and round trips of DPDK's rte_gpu_comm_list, on any driver of gpudev.
// Usage: peer-dpdk-packets EAL-OPTIONS [-- dpdk.host.persistent], with a worker core for each of
// up to eight queues. The name picks one family of cases.
//
// One core per queue submits and collects. It does not touch packet data while timing, and every
// packet is verified afterwards.
#include "report.hpp"
#include "swap.hpp"

#include <rte_eal.h>
#include <rte_launch.h>
#include <rte_lcore.h>

#include <array>
#include <functional>

constexpr int GPU = 0;
constexpr size_t SLOTS = 65536, SLOT_BYTES = 2176, HEADROOM = 128, PACKET_BYTES = 64;
constexpr double RUN_NS = 30e6, TIMEOUT_NS = 5e9;

// The kernel that serves a list. `blocks == 0` means one launch per burst.
struct KernelConfig {
    const char *name;
    unsigned blocks;
};
constexpr KernelConfig PERSISTENT{"persistent", 1}, WIDE{"persistent_16_blocks", 16}, LAUNCH{"launch", 0};

using Header = std::array<uint32_t, 4>;

static void check_cuda(cudaError_t status)
{
    require(status == cudaSuccess, cudaGetErrorString(status));
}

static Header get_expected_header(uint32_t slot, uint32_t pass_count)
{
    Header header{slot, 0x04030201, ~slot, pass_count};
    auto *bytes = reinterpret_cast<uint8_t *>(header.data());
    if (pass_count % 2)
        std::swap_ranges(bytes, bytes + 6, bytes + 6);
    return header;
}

static char *allocate_packet_memory(bool on_gpu)
{
    size_t size = SLOTS * SLOT_BYTES;
    if (on_gpu) {
        void *memory = rte_gpu_mem_alloc(GPU, size, 0);
        require(memory, "rte_gpu_mem_alloc");
        return static_cast<char *>(memory);
    }
    char *memory = allocate_host_array<char>(size);
    require(rte_gpu_mem_register(GPU, size, memory) == 0, "rte_gpu_mem_register");
    return memory;
}

class alignas(128) Queue {
    char *memory = nullptr;
    rte_mbuf *mbufs = allocate_host_array<rte_mbuf>(SLOTS);
    std::vector<rte_mbuf *> pointers{SLOTS};
    uint64_t submitted = 0, collected = 0;
    unsigned burst = 0;
    KernelConfig kernel_config{};

    void submit()
    {
        rte_gpu_comm_list &item = list[submitted % LIST_ITEMS];
        rte_mbuf **first = &pointers[submitted++ * burst % SLOTS];
        require(rte_gpu_comm_populate_list_pkts(&item, first, burst) == 0, "rte_gpu_comm_populate_list_pkts");
        if (!kernel_config.blocks)
            launch_burst(item, stream);
    }

    bool collect()
    {
        rte_gpu_comm_list &item = list[collected % LIST_ITEMS];
        rte_gpu_comm_list_status status;
        rte_gpu_comm_get_status(&item, &status);
        if (status != RTE_GPU_COMM_LIST_DONE)
            return false;
        require(rte_gpu_comm_cleanup_list(&item) == 0, "rte_gpu_comm_cleanup_list");
        collected++;
        return true;
    }

    void drain(double start_ns)
    {
        for (unsigned polls = 1; collected < submitted; polls++)
            if (!collect() && polls % 4096 == 0)
                require(now_ns() - start_ns < TIMEOUT_NS, "the GPU completes a burst within TIMEOUT_NS");
    }

public:
    rte_gpu_comm_list *list = rte_gpu_comm_create_list(GPU, LIST_ITEMS);
    cudaStream_t stream;

    Queue()
    {
        require(list, "rte_gpu_comm_create_list");
        check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    }

    void attach_memory(char *packets)
    {
        memory = packets;
        for (size_t slot = 0; slot < SLOTS; slot++) {
            rte_mbuf &mbuf = *(pointers[slot] = &mbufs[slot]);
            mbuf.buf_addr = memory + slot * SLOT_BYTES;
            mbuf.data_off = HEADROOM;
            mbuf.pkt_len = mbuf.data_len = PACKET_BYTES;
            mbuf.nb_segs = 1;
        }
    }

    void set_all_statuses(rte_gpu_comm_list_status status)
    {
        for (unsigned item = 0; item < LIST_ITEMS; item++)
            rte_gpu_comm_set_status(&list[item], status);
        rte_mb();
    }

    void reset(KernelConfig new_kernel_config, unsigned new_burst)
    {
        kernel_config = new_kernel_config;
        burst = new_burst;
        submitted = collected = 0;
        set_all_statuses(RTE_GPU_COMM_LIST_FREE);
        std::vector<Header> headers(SLOTS);
        for (uint32_t slot = 0; slot < SLOTS; slot++)
            headers[slot] = get_expected_header(slot, 0);
        check_cuda(cudaMemcpy2DAsync(memory + HEADROOM, SLOT_BYTES, headers.data(), sizeof(Header),
                               sizeof(Header), SLOTS, cudaMemcpyDefault, stream));
        check_cuda(cudaStreamSynchronize(stream));
    }

    void check() const
    {
        std::vector<Header> headers(SLOTS);
        check_cuda(cudaMemcpy2D(headers.data(), sizeof(Header), memory + HEADROOM, SLOT_BYTES,
                          sizeof(Header), SLOTS, cudaMemcpyDefault));
        for (uint32_t slot = 0; slot < SLOTS; slot++) {
            uint32_t pass_count = (packets() + SLOTS - 1 - slot) / SLOTS;
            require(headers[slot] == get_expected_header(slot, pass_count), "each packet was processed once per submission");
        }
    }

    uint64_t packets() const { return collected * burst; }

    void saturate(double deadline_ns)
    {
        uint64_t in_flight = std::min<uint64_t>(LIST_ITEMS, SLOTS / burst);
        while (now_ns() < deadline_ns)
            for (int step = 0; step < 16; step++) {
                if (submitted - collected < in_flight)
                    submit();
                collect();
            }
        drain(deadline_ns);
    }

    double measure_round_trip_us()
    {
        double start = now_ns();
        submit();
        drain(start);
        return (now_ns() - start) / 1e3;
    }
};

// Runs `work` with the first `count` queues in service, then checks their packets.
template <class Work>
static void run_with_kernels(std::vector<Queue> &queues, unsigned count, KernelConfig kernel_config, unsigned burst, Work work)
{
    Lists lists{};
    for (unsigned q = 0; q < count; q++) {
        queues[q].reset(kernel_config, burst);
        lists.by_queue[q] = queues[q].list;
    }
    if (kernel_config.blocks)
        start_persistent(lists, count, kernel_config.blocks, burst, queues[0].stream);
    check_cuda(cudaGetLastError());
    work();
    for (unsigned q = 0; q < count; q++)
        queues[q].set_all_statuses(RTE_GPU_COMM_LIST_ERROR);
    check_cuda(cudaDeviceSynchronize());
    for (unsigned q = 0; q < count; q++)
        queues[q].check();
}

static double measure_mpps(std::vector<Queue> &queues, unsigned count)
{
    using Job = std::function<void()>;
    std::vector<Job> jobs(count);
    uint64_t before = 0, after = 0;
    double start = now_ns();
    for (unsigned q = 0, core = -1; q < count; q++) {
        before += queues[q].packets();
        jobs[q] = [&, q] { queues[q].saturate(start + RUN_NS); };
        core = rte_get_next_lcore(core, true, false);
        auto run = [](void *job) { return (*static_cast<Job *>(job))(), 0; };
        require(rte_eal_remote_launch(run, &jobs[q], core) == 0, "rte_eal_remote_launch");
    }
    rte_eal_mp_wait_lcore();
    for (unsigned q = 0; q < count; q++)
        after += queues[q].packets();
    return (after - before) * 1e3 / (now_ns() - start);
}

static void report_round_trips(Queue &queue, const std::string &name)
{
    std::vector<double> medians, p99_values, latencies(3000);
    for (int run = 0; run < RUNS; run++) {
        std::generate(latencies.begin(), latencies.end(), [&] { return queue.measure_round_trip_us(); });
        medians.push_back(get_quantile(latencies, 0.5));
        p99_values.push_back(get_quantile(latencies, 0.99));
    }
    report(name + ".round_trip.p50", "us", medians);
    report(name + ".round_trip.p99", "us", p99_values);
}

int main(int argc, char **argv)
{
    int eal_argument_count = rte_eal_init(argc, argv);
    require(eal_argument_count >= 0 && rte_gpu_is_valid(GPU), "DPDK finds a GPU");
    require(rte_lcore_count() > 1, "there is a worker core");
    unsigned max_queue_count = std::min(rte_lcore_count() - 1, MAX_QUEUES);
    std::vector<unsigned> counts{1};
    if (max_queue_count > 1)
        counts.push_back(max_queue_count);

    std::vector<Queue> queues(max_queue_count);
    for (bool on_gpu : {false, true}) {
        for (Queue &queue : queues)
            queue.attach_memory(allocate_packet_memory(on_gpu));
        for (KernelConfig kernel_config : {PERSISTENT, WIDE, LAUNCH}) {
            std::string name = std::string(on_gpu ? "dpdk.gpu." : "dpdk.host.") + kernel_config.name;
            if (argc > eal_argument_count + 1 && name != argv[eal_argument_count + 1])
                continue;
            if (kernel_config.blocks <= 1)
                run_with_kernels(queues, 1, kernel_config, 32, [&] { report_round_trips(queues[0], name); });
            for (unsigned count : counts)
                for (unsigned burst : {32, 256, 1024})
                    run_with_kernels(queues, count, kernel_config, burst, [&] {
                        measure(name + ".q" + std::to_string(count) + ".b" + std::to_string(burst),
                                "Mpps", [&] { return measure_mpps(queues, count); });
                    });
        }
    }
}
