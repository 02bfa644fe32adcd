// Parses Ethernet, IPv4 and TCP or UDP, and counts the packet under the hash of its 5-tuple.
#include <gpudev_function.cuh>

constexpr unsigned BUCKET_COUNT = 1 << 16;

// One step of the 32-bit FNV-1a hash.
static __device__ unsigned hash_byte(unsigned hash, unsigned char byte) {
    return (hash ^ byte) * 0x01000193;
}

GPUDEV_THREAD_FUNCTION(packet) {
    unsigned long long *counters = packet.state<unsigned long long>();
    if (!counters) return gpudev::Verdict::Failed;
    const unsigned char *data = packet.data();
    if (packet.len() < 34 || data[12] != 8 || data[13] != 0 || data[14] >> 4 != 4)
        return gpudev::Verdict::Drop;
    const unsigned protocol = data[23], l4_offset = 14 + (data[14] & 15) * 4;
    if ((protocol != 6 && protocol != 17) || packet.len() < l4_offset + 4)
        return gpudev::Verdict::Drop;
    unsigned hash = 0x811c9dc5;
    for (int i = 26; i < 34; i++) hash = hash_byte(hash, data[i]);
    for (int i = 0; i < 4; i++) hash = hash_byte(hash, data[l4_offset + i]);
    atomicAdd(&counters[hash_byte(hash, protocol) % BUCKET_COUNT], 1);
    return gpudev::Verdict::Forward;
}
