#include "swap.hpp"

constexpr unsigned long long LIFETIME_NS = 10'000'000'000;

static __device__ unsigned long long read_clock_ns()
{
    unsigned long long ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

static __device__ unsigned load_acquire(const rte_gpu_comm_list_status *status)
{
    unsigned value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(status) : "memory");
    return value;
}

static __device__ void swap_mac_addresses(const rte_gpu_comm_pkt *packets, unsigned count,
                             rte_gpu_comm_list_status *status)
{
    auto *header = reinterpret_cast<uint4 *>(packets[threadIdx.x].addr);
    if (threadIdx.x < count) {
        uint4 old = *header;
        *header = {__funnelshift_r(old.y, old.z, 16), __funnelshift_r(old.z, old.x, 16),
                   __funnelshift_r(old.x, old.y, 16), old.w + 1};
    }
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(status),
                     "r"(unsigned{RTE_GPU_COMM_LIST_DONE})
                     : "memory");
}

static __global__ void serve_persistent(Lists lists)
{
    unsigned long long deadline = read_clock_ns() + LIFETIME_NS;
    for (unsigned next = blockIdx.x;; next = (next + gridDim.x) % LIST_ITEMS) {
        // The pointers are constant, so they are read over PCIe before polling and not after.
        const rte_gpu_comm_list &item = lists.by_queue[blockIdx.y][next];
        const rte_gpu_comm_pkt *packets = item.pkt_list;
        rte_gpu_comm_list_status *status = item.status_d;
        unsigned status_value = RTE_GPU_COMM_LIST_READY;
        if (threadIdx.x == 0) {
            do
                status_value = load_acquire(status);
            while (status_value != RTE_GPU_COMM_LIST_READY && status_value != RTE_GPU_COMM_LIST_ERROR &&
                   read_clock_ns() < deadline);
        }
        if (__syncthreads_or(status_value != RTE_GPU_COMM_LIST_READY))
            return;
        swap_mac_addresses(packets, item.num_pkts, status);
    }
}

static __global__ void serve_burst(const rte_gpu_comm_pkt *packets, rte_gpu_comm_list_status *status)
{
    swap_mac_addresses(packets, blockDim.x, status);
}

void start_persistent(Lists lists, unsigned queues, unsigned blocks, unsigned burst,
                      cudaStream_t stream)
{
    serve_persistent<<<dim3(blocks, queues), burst, 0, stream>>>(lists);
}

void launch_burst(const rte_gpu_comm_list &item, cudaStream_t stream)
{
    serve_burst<<<1, item.num_pkts, 0, stream>>>(item.pkt_list, item.status_d);
}
