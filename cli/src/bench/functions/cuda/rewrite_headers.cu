// Swaps the MAC addresses, decrements the TTL, and updates the IPv4 checksum (RFC 1624).
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    unsigned char *data = packet.data();
    if (packet.len() < 34 || data[12] != 8 || data[13] != 0) return gpudev::Verdict::Drop;
    for (int i = 0; i < 6; i++) {
        const unsigned char destination = data[i];
        data[i] = data[i + 6];
        data[i + 6] = destination;
    }
    const unsigned old_word = data[22] << 8 | data[23];
    // The TTL wraps around, so that a packet can be replayed indefinitely.
    data[22]--;
    const unsigned new_word = data[22] << 8 | data[23];
    const unsigned checksum = data[24] << 8 | data[25];
    unsigned sum = (checksum ^ 0xffff) + (old_word ^ 0xffff) + new_word;
    sum = (sum & 0xffff) + (sum >> 16);
    sum += sum >> 16;
    data[24] = ~sum >> 8;
    data[25] = ~sum;
    return gpudev::Verdict::Forward;
}
