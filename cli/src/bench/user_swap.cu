// The built-in counted swap as a user would write it, for aligned frames.
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    if (packet.len() < 16 || reinterpret_cast<unsigned long long>(packet.data()) % 16 != 0)
        return gpudev::Verdict::Failed;
    uint4 *head = reinterpret_cast<uint4 *>(packet.data());
    const uint4 old = *head;
    const unsigned destination_end = old.x >> 16 | old.y << 16;
    *head = make_uint4(old.y >> 16 | old.z << 16, old.z >> 16 | old.x << 16, destination_end + 1, old.w);
    return gpudev::Verdict::Forward;
}
