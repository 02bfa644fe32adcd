// Inserts an 802.1Q tag after the MAC addresses.
#include <gpudev_function.cuh>

GPUDEV_THREAD_FUNCTION(packet) {
    if (packet.len() < 14 || !packet.prepend(4)) return gpudev::Verdict::Drop;
    unsigned char *data = packet.data();
    for (int i = 0; i < 12; i++) data[i] = data[i + 4];
    // Derived from the source MAC address, so that every replay of a slot writes new bytes.
    const unsigned vlan_id = ((data[10] << 8 | data[11]) + 1) & 0xfff;
    data[12] = 0x81;
    data[13] = 0;
    data[14] = vlan_id >> 8;
    data[15] = vlan_id;
    return gpudev::Verdict::Forward;
}
