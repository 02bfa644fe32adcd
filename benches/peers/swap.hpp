// The kernels that serve a DPDK communication list. Each pass swaps a packet's MAC addresses and
// increments the following word, because two swaps alone would be undetectable.
#pragma once

#include <cuda_runtime_api.h>
#include <rte_gpudev.h>

constexpr unsigned MAX_QUEUES = 8;
constexpr unsigned LIST_ITEMS = 512;

struct Lists {
    rte_gpu_comm_list *by_queue[MAX_QUEUES];
};

// Starts `blocks` blocks for each queue, which take its items in turn. `blocks` divides
// LIST_ITEMS. A block ends at an item whose status is ERROR, or after ten seconds.
void start_persistent(Lists lists, unsigned queues, unsigned blocks, unsigned burst, cudaStream_t);

// Serves one item that is already READY.
void launch_burst(const rte_gpu_comm_list &item, cudaStream_t);
