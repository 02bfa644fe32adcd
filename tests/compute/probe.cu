// Uses every part of the header, so that a test can compare its view with the host's.
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    unsigned sum = packet.word() + packet.headroom() + 3 * packet.tailroom();
    for (unsigned index = 0; index < packet.len(); index++) sum += packet.data()[index];
    for (const gpudev::Segment *segment = packet.next(); segment; segment = segment->next())
        for (unsigned index = 0; index < segment->len(); index++) sum += segment->data()[index];
    packet.set_result(sum);
    if (unsigned *call_count = packet.state<unsigned>()) atomicAdd(call_count, 1);

    const bool rejects_invalid_bounds = !packet.strip(packet.len() + 1) && !packet.prepend(packet.headroom() + 1) &&
                         !packet.set_len(packet.len() + packet.tailroom() + 1);
    const bool has_moved = packet.strip(5) && packet.prepend(2) && packet.set_len(packet.len() + 1);
    if (!rejects_invalid_bounds) return gpudev::Verdict::Failed;
    return has_moved ? gpudev::Verdict::Forward : gpudev::Verdict::Drop;
}
