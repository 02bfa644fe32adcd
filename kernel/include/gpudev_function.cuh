// Packet functions in CUDA C++. This header includes nothing, so NVRTC also accepts it.
//
//     #include <gpudev_function.cuh>
//
//     GPUDEV_THREAD_FUNCTION(packet) {
//         return packet.len() < 60 ? gpudev::Verdict::Drop : gpudev::Verdict::Forward;
//     }
//
// Compile it with `nvcc -ptx -rdc=true`, and pass the PTX to the library.
#ifndef GPUDEV_FUNCTION_CUH
#define GPUDEV_FUNCTION_CUH

namespace gpudev {

// A packet function's decision for one packet.
enum class Verdict : unsigned { Forward = 0, Drop = 1, Failed = 2 };

// One segment of a chained packet.
class Segment {
public:
    __device__ unsigned char *data() const { return data_; }
    __device__ unsigned len() const { return len_; }
    // The segment after this one, or null.
    __device__ const Segment *next() const { return flags_ & 1 ? this + 1 : nullptr; }

private:
    unsigned char *data_;
    unsigned len_, capacity_;
    unsigned short headroom_;
    unsigned char flags_, verdict_;
    unsigned word_;
    unsigned long long owner_;
};

// A packet function's view of a packet: the first segment, with its headroom and tailroom.
//
// In the warp shape each lane has its own copy of this object, pointing to the same data. Lanes
// must write disjoint bytes. The ring uses the verdict, bounds and word of lane 0.
class Packet {
public:
    // The address may be unaligned. Access bytes outside the packet only after checking headroom()
    // or tailroom(), as prepend() and set_len() do: otherwise the ring does not stage them.
    __device__ unsigned char *data() const { return data_; }
    __device__ unsigned len() const { return len_; }
    __device__ unsigned headroom() const { return headroom_; }
    __device__ unsigned tailroom() const { return capacity_ - len_; }
    // The second segment, or null.
    __device__ const Segment *next() const { return next_; }

    // The state that was published for this function, or null. Modify it only with atomics.
    template <class State> __device__ State *state() const { return static_cast<State *>(state_); }

    // The 32-bit value that the host attached, and the one that it reads when it collects the packet.
    __device__ unsigned word() const { return word_; }
    __device__ void set_result(unsigned result) { word_ = result; }

    // These three return false, and change nothing, if the new bounds are out of range.
    // One call cannot move the start by 2 GiB or more.
    __device__ bool set_len(unsigned len) {
        if (len > capacity_) return false;
        len_ = len;
        return true;
    }
    __device__ bool prepend(unsigned bytes) {
        if (bytes > headroom_ || bytes > MAX_START_OFFSET) return false;
        move_start(-static_cast<int>(bytes));
        return true;
    }
    __device__ bool strip(unsigned bytes) {
        if (bytes > len_ || bytes > MAX_START_OFFSET) return false;
        move_start(static_cast<int>(bytes));
        return true;
    }

private:
    static constexpr unsigned MAX_START_OFFSET = 0x7fffffff;

    __device__ void move_start(int offset) {
        data_ += offset;
        headroom_ += offset;
        len_ -= offset;
        capacity_ -= offset;
    }

    unsigned char *data_;
    void *state_;
    const Segment *next_;
    unsigned len_, capacity_, headroom_, word_;
};

// The number of threads in a warp. All lanes call a warp function together, so the mask for
// warp intrinsics is 0xffffffff.
constexpr unsigned LANES = 32;

// This thread's index in its warp.
__device__ inline unsigned lane() { return threadIdx.x % LANES; }

} // namespace gpudev

// Begins the definition of a file's only packet function: one thread per packet, for headers, or
// one warp per packet, for payloads. The symbol ends in the version of the layout above.
#define GPUDEV_THREAD_FUNCTION(packet) \
    extern "C" __device__ gpudev::Verdict gpudev_thread_function_v1(gpudev::Packet &packet)
#define GPUDEV_WARP_FUNCTION(packet) \
    extern "C" __device__ gpudev::Verdict gpudev_warp_function_v1(gpudev::Packet &packet)

#endif
