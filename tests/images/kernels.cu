// Arguments and globals with unusual sizes and alignments.
struct Pair { char tag; double value; };
struct alignas(32) Wide { int lanes[8]; };
struct Large { char bytes[5000]; };

__device__ unsigned counter;
__device__ int table[64] = {1, 2};
__constant__ float weights[3][5];

extern "C" __device__ __noinline__ int look_up(int key) { return table[key & 63] + weights[key][1]; }

extern "C" __global__ void scale(float *out, char key, Pair pair, short slot, unsigned long long at)
{
    __shared__ int staged[32];
    staged[key] = slot;
    __syncthreads();
    out[at] = pair.value + look_up(staged[slot]);
}

extern "C" __global__ void wide(char lane, Wide wide) { counter = wide.lanes[lane]; }

extern "C" __global__ void large(int at, Large large, int add) { counter = large.bytes[at] + add; }

extern "C" __global__ void nothing() {}
