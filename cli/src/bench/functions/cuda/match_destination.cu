// Forwards the packet if its IPv4 destination address equals its input word.
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    if (packet.len() < 34) return gpudev::Verdict::Drop;
    unsigned destination = 0;
    for (int i = 30; i < 34; i++) destination = destination << 8 | packet.data()[i];
    return destination == packet.word() ? gpudev::Verdict::Forward : gpudev::Verdict::Drop;
}
