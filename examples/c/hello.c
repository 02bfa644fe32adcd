/* Sends a packet through a device and back. Usage: hello [cpu|N] */
#include <gpudev.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    gpudev_device *device;
    gpudev_function *swap;
    gpudev_pool *pool;
    gpudev_ring *ring;
    gpudev_packet packet;

    if (gpudev_open(argc > 1 ? argv[1] : "cpu", &device) ||
        gpudev_function_builtin(device, GPUDEV_SWAP, &swap) ||
        gpudev_pool_create(device, NULL, &pool) || gpudev_ring_create(swap, NULL, &ring) ||
        gpudev_pool_take(pool, &packet, 1) != 1)
        return fprintf(stderr, "%s\n", gpudev_last_error()), 1;

    packet.len = 14;
    memcpy(packet.data, "world hello !\n", packet.len); /* Two "MAC addresses" and an EtherType. */
    if (gpudev_ring_submit(ring, &packet, 1) != 1 || gpudev_ring_wait(ring, 5000000) ||
        gpudev_ring_collect(ring, &packet, 1) != 1)
        return fprintf(stderr, "%s\n", gpudev_last_error()), 1;
    fwrite(packet.data, 1, packet.len, stdout); /* hello world ! */

    return gpudev_pool_put(pool, &packet, 1) || gpudev_ring_destroy(ring) ||
           gpudev_pool_destroy(pool) || gpudev_function_destroy(swap) || gpudev_close(device);
}
