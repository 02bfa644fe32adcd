/*
 * Forwards packets from the first DPDK port to the last, swapping their MAC addresses on a device.
 * Usage: forward EAL-OPTIONS -- cpu|N [SECONDS]
 * It ends on Ctrl-C, or when no packet has arrived for SECONDS.
 */
#include <gpudev_mbuf.h>
#include <signal.h>

enum { BURST = 32, DESCRIPTORS = 1024, MBUFS = 16383, TX_TRIES = 1000 };

static volatile sig_atomic_t interrupted;
static unsigned long received, forwarded;

static void handle_interrupt(int signal)
{
    interrupted = signal;
}

static int check_status(int status)
{
    if (status < 0)
        rte_exit(EXIT_FAILURE, "%s\n", gpudev_last_error());
    return status;
}

static void start_port(uint16_t port, struct rte_mempool *mempool)
{
    struct rte_eth_dev_info info;
    struct rte_eth_conf config = {0};

    if (rte_eth_dev_info_get(port, &info) == 0) { /* Jumbo frames are mbuf chains. */
        config.rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER;
        config.txmode.offloads = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
    }
    if (rte_eth_dev_configure(port, 1, 1, &config) ||
        rte_eth_rx_queue_setup(port, 0, DESCRIPTORS, SOCKET_ID_ANY, NULL, mempool) ||
        rte_eth_tx_queue_setup(port, 0, DESCRIPTORS, SOCKET_ID_ANY, NULL) || rte_eth_dev_start(port))
        rte_exit(EXIT_FAILURE, "failed to start port %u\n", port);
    rte_eth_promiscuous_enable(port);
}

/* Collects up to two bursts for each one received, so that a backlog drains. */
static void transmit_burst(gpudev_ring *ring, uint16_t port)
{
    struct rte_mbuf *mbufs[2 * BURST];
    int count = check_status(gpudev_mbuf_collect(ring, mbufs, NULL, RTE_DIM(mbufs))), sent = 0;

    for (int tries = 0; sent < count && tries < TX_TRIES; tries++)
        sent += rte_eth_tx_burst(port, 0, mbufs + sent, count - sent);
    rte_pktmbuf_free_bulk(mbufs + sent, count - sent);
    forwarded += sent;
}

static void forward_packets(gpudev_ring *ring, uint16_t rx_port, uint16_t tx_port, double idle_seconds)
{
    uint64_t last_packet = rte_get_timer_cycles();

    while (!interrupted &&
           (!idle_seconds || rte_get_timer_cycles() - last_packet < idle_seconds * rte_get_timer_hz())) {
        struct rte_mbuf *mbufs[BURST];
        int count = rte_eth_rx_burst(rx_port, 0, mbufs, BURST), taken = 0;

        /* A full ring accepts part of the burst. Transmitting frees capacity for the rest. */
        do {
            taken += check_status(gpudev_mbuf_submit(ring, mbufs + taken, NULL, count - taken));
            transmit_burst(ring, tx_port);
        } while (taken < count);
        received += count;
        if (count)
            last_packet = rte_get_timer_cycles();
    }
    while (!check_status(gpudev_ring_is_empty(ring)))
        transmit_burst(ring, tx_port);
}

int main(int argc, char **argv)
{
    int used = rte_eal_init(argc, argv);
    uint16_t ports[2] = {0, rte_eth_dev_count_avail() - 1};
    gpudev_device *device;
    gpudev_function *swap;
    gpudev_ring *ring;
    gpudev_mbuf_pool pool;

    if (used < 0 || argc - used < 2 || !rte_eth_dev_count_avail())
        rte_exit(EXIT_FAILURE, "usage: forward EAL-OPTIONS -- cpu|N [SECONDS], with a port or two\n");
    check_status(gpudev_open(argv[used + 1], &device));
    check_status(gpudev_function_builtin(device, GPUDEV_SWAP, &swap));
    check_status(gpudev_ring_create(swap, NULL, &ring));
    /* With an mlx5 NIC and its devarg txq_inline_max=0, GPUDEV_ON_DEVICE bypasses host memory. */
    check_status(gpudev_mbuf_pool_create(device, "packets", MBUFS, RTE_MBUF_DEFAULT_BUF_SIZE,
                                  GPUDEV_ON_HOST, SOCKET_ID_ANY, ports, 2, &pool));
    start_port(ports[0], pool.mempool);
    if (ports[1] != ports[0])
        start_port(ports[1], pool.mempool);

    signal(SIGINT, handle_interrupt);
    forward_packets(ring, ports[0], ports[1], argc - used > 2 ? atof(argv[used + 2]) : 0);
    printf("received %lu, forwarded %lu, dropped %lu\n", received, forwarded, received - forwarded);

    rte_eth_dev_stop(ports[0]);
    if (ports[1] != ports[0])
        rte_eth_dev_stop(ports[1]);
    check_status(gpudev_mbuf_ring_destroy(ring));
    check_status(gpudev_mbuf_pool_destroy(&pool));
    check_status(gpudev_function_destroy(swap));
    check_status(gpudev_close(device));
    return rte_eal_cleanup();
}
