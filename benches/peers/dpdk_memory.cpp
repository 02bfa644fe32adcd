// Allocation, registration and list creation through DPDK's gpudev, on any driver of it.
// Usage: peer-dpdk-memory EAL-OPTIONS
//
// gpu/cuda loses its next block once the newest has been freed while older ones live, so each
// case frees the newest block last.
#include "report.hpp"

#include <rte_eal.h>
#include <rte_gpudev.h>
#include <rte_malloc.h>

#include <random>
#include <utility>

constexpr int GPU = 0;
constexpr size_t SMALL = 1024;

static void *allocate(size_t size)
{
    void *block = rte_gpu_mem_alloc(GPU, size, 0);
    require(block, "rte_gpu_mem_alloc");
    return block;
}

static void release(void *block)
{
    require(rte_gpu_mem_free(GPU, block) == 0, "rte_gpu_mem_free");
}

static double measure_alloc_free(size_t size)
{
    return measure_ns_per_call(200, [=] { release(allocate(size)); });
}

// The best case of gpu/cuda: CUDA keeps its page, and the block is first in the list.
static double measure_with_live_block()
{
    void *live = allocate(SMALL);
    double ns = measure_ns_per_call(10000, [&] { release(std::exchange(live, allocate(SMALL))); });
    release(live);
    return ns;
}

static double measure_free_among_10000()
{
    std::vector<void *> blocks(10000);
    std::generate(blocks.begin(), blocks.end(), [] { return allocate(SMALL); });
    std::shuffle(blocks.begin(), blocks.end() - 1, std::minstd_rand());
    auto next = blocks.begin();
    double ns = measure_ns_per_call(1000, [&] { release(*next++); });
    std::sort(next, blocks.end() - 1);
    std::for_each(next, blocks.end(), release);
    return ns;
}

static double measure_register_unregister()
{
    constexpr size_t SIZE = 16384;
    void *range = rte_zmalloc(nullptr, SIZE, 4096);
    require(range, "rte_zmalloc");
    double ns = measure_ns_per_call(200, [=] {
        require(rte_gpu_mem_register(GPU, SIZE, range) == 0, "rte_gpu_mem_register");
        require(rte_gpu_mem_unregister(GPU, range) == 0, "rte_gpu_mem_unregister");
    });
    rte_free(range);
    return ns;
}

static double measure_create_list_ms()
{
    return measure_ns_per_call(1, [] { require(rte_gpu_comm_create_list(GPU, 4096), "rte_gpu_comm_create_list"); }) / 1e6;
}

int main(int argc, char **argv)
{
    require(rte_eal_init(argc, argv) >= 0 && rte_gpu_is_valid(GPU), "DPDK finds a GPU");
    measure("dpdk.alloc_free.small", "ns", [] { return measure_alloc_free(SMALL); });
    measure("dpdk.alloc_free.small_beside_live", "ns", measure_with_live_block);
    measure("dpdk.alloc_free.64MiB", "ns", [] { return measure_alloc_free(64 << 20); });
    measure("dpdk.free_among_10000", "ns", measure_free_among_10000);
    measure("dpdk.register_unregister.16KiB", "ns", measure_register_unregister);
    measure("dpdk.wmb", "ns",
            [] { return measure_ns_per_call(10000, [] { require(rte_gpu_wmb(GPU) == 0, "rte_gpu_wmb"); }); });
    report("dpdk.create_list.4096", "ms", {measure_create_list_ms(), measure_create_list_ms(), measure_create_list_ms()});
}
