// Sets the packet's result to its IPv4 destination address.
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    const unsigned char *data = packet.data();
    if (packet.len() < 34 || data[12] != 8 || data[13] != 0) return gpudev::Verdict::Drop;
    unsigned destination = 0;
    for (int i = 30; i < 34; i++) destination = destination << 8 | data[i];
    packet.set_result(destination);
    return gpudev::Verdict::Forward;
}
