/*
 * gpudev_mbuf_pool_create() against mocks of IOVA=PA and of NICs, which follow DPDK's source.
 * Usage: mbuf_pool EAL-OPTIONS
 */
#include "check.h"

#include <rte_devargs.h>
#include <rte_ethdev.h>
#include <rte_malloc.h>

static struct mock_port {
    const char *driver, *devargs;
    uint16_t tx_queue_count;
    const char *bus_info;
} mock_port;
static enum rte_iova_mode mock_iova_mode = RTE_IOVA_VA;
static const char *mock_backend;

static int get_mock_port_info(__rte_unused uint16_t port, struct rte_eth_dev_info *info)
{
    *info = (struct rte_eth_dev_info){.driver_name = mock_port.driver,
                                      .nb_tx_queues = mock_port.tx_queue_count,
                                      .max_tx_queues = 1024};
    return 0;
}

static const struct rte_devargs *get_mock_devargs(void)
{
    static struct rte_devargs devargs;

    devargs.args = mock_port.devargs;
    return mock_port.devargs ? &devargs : NULL;
}

static int get_mock_device_info(gpudev_device *device, gpudev_info *info)
{
    const int status = gpudev_info_get(device, info);

    if (mock_backend)
        strcpy(info->backend, mock_backend);
    return status;
}

/* Like real huge pages, adjacent ones are not physically contiguous. */
static rte_iova_t get_mock_physical_address(const void *address)
{
    return (uintptr_t)address / RTE_PGSIZE_2M * 3 * RTE_PGSIZE_2M + (uintptr_t)address % RTE_PGSIZE_2M;
}

static const struct rte_memseg *get_mock_memseg(const void *address)
{
    static struct rte_memseg page;

    /* DPDK knows physical addresses only for its own memory. */
    CHECK(!rte_mem_virt2memseg_list(address)->external);
    page.addr = RTE_PTR_ALIGN_FLOOR((void *)address, RTE_PGSIZE_2M);
    page.iova = get_mock_physical_address(page.addr);
    return &page;
}

#define rte_eal_iova_mode() mock_iova_mode
#define rte_mem_virt2memseg(address, list) get_mock_memseg(address)
#define rte_eth_dev_info_get get_mock_port_info
#define rte_dev_devargs(device) ((void)(device), get_mock_devargs())
#define rte_dev_bus_info(device) mock_port.bus_info
#define rte_dev_dma_map(device, address, iova, size) ((void)(address), 0)
#define rte_dev_dma_unmap(device, address, iova, size) (void)(device)
#define gpudev_info_get get_mock_device_info
#include <gpudev_mbuf.h>

static gpudev_device *device;
static gpudev_mbuf_pool pool;

static int create_pool(uint32_t count, uint16_t buffer_size, uint32_t location)
{
    const uint16_t port = 0;

    return gpudev_mbuf_pool_create(device, "pool", count, buffer_size, location, SOCKET_ID_ANY,
                                   &port, mock_port.driver ? 1 : 0, &pool);
}

static void check_physical_address(__rte_unused struct rte_mempool *mempool,
                                   __rte_unused void *user, void *object, __rte_unused unsigned index)
{
    const struct rte_mbuf *mbuf = object;
    const size_t last = mbuf->buf_len - 1;

    CHECK(rte_mbuf_iova_get(mbuf) == get_mock_physical_address(mbuf->buf_addr));
    CHECK(rte_mbuf_iova_get(mbuf) + last == get_mock_physical_address((char *)mbuf->buf_addr + last));
}

static void host_pool_has_physical_addresses_under_iova_pa(void)
{
    gpudev_ring *ring = create_builtin_ring(device, GPUDEV_PASS, 0);
    struct rte_malloc_socket_stats before, after;
    struct rte_mbuf *mbuf;

    mock_iova_mode = RTE_IOVA_PA;
    mock_port = (struct mock_port){.driver = "net_ice"};
    CHECK_OK(rte_malloc_get_socket_stats(0, &before));
    CHECK_OK(create_pool(3000, 2176, GPUDEV_ON_HOST));
    CHECK(rte_mempool_obj_iter(pool.mempool, check_physical_address, NULL) == 3000);
    CHECK((mbuf = rte_pktmbuf_alloc(pool.mempool)) && gpudev_mbuf_submit(ring, &mbuf, NULL, 1) == 1);
    CHECK_OK(gpudev_ring_wait(ring, TIMEOUT_US));
    CHECK_OK(gpudev_mbuf_ring_destroy(ring));
    CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
    CHECK_OK(rte_malloc_get_socket_stats(0, &after));
    CHECK(after.heap_allocsz_bytes == before.heap_allocsz_bytes);
    CHECK_ERROR(create_pool(1000000, 2176, GPUDEV_ON_HOST), ENOMEM, "huge pages");
    mock_iova_mode = RTE_IOVA_VA;
}

static void device_pool_needs_mlx5_under_iova_pa(void)
{
    mock_iova_mode = RTE_IOVA_PA;
    mock_port = (struct mock_port){.driver = NULL};
    CHECK_ERROR(create_pool(100, 2176, GPUDEV_ON_DEVICE), ENOTSUP, "--iova-mode=va");
    mock_port = (struct mock_port){.driver = "net_ice"};
    CHECK_ERROR(create_pool(100, 2176, GPUDEV_ON_DEVICE), ENOTSUP, "--iova-mode=va");
    mock_port = (struct mock_port){.driver = "mlx5_pci", .tx_queue_count = 1};
    CHECK_OK(create_pool(100, 2176, GPUDEV_ON_DEVICE));
    CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
    mock_iova_mode = RTE_IOVA_VA;
}

static size_t get_page_index(const char *address)
{
    return (address - (char *)pool.memory.buf_ptr) / rte_mem_virt2memseg_list(pool.memory.buf_ptr)->page_sz;
}

/* What mlx5_mempool_get_extmem_cb() in mlx5_common_mr.c registers: the page of each `buf_addr`. */
static void register_page(__rte_unused struct rte_mempool *mempool, void *is_registered,
                          void *object, __rte_unused unsigned index)
{
    ((char *)is_registered)[get_page_index(((struct rte_mbuf *)object)->buf_addr)] = 1;
}

static void check_buffer(__rte_unused struct rte_mempool *mempool, void *is_registered, void *object,
                         unsigned index)
{
    static const char *previous_end;
    const struct rte_mbuf *mbuf = object;
    const char *start = mbuf->buf_addr, *end = start + mbuf->buf_len;

    for (size_t page = get_page_index(start); page <= get_page_index(end - 1); page++)
        CHECK(((char *)is_registered)[page]);
    CHECK((!index || start >= previous_end) && end <= (char *)pool.memory.buf_ptr + pool.memory.buf_len);
    CHECK(rte_mbuf_iova_get(mbuf) == (uintptr_t)start);
    previous_end = end;
}

static void every_buffer_is_inside_the_mlx5_registration(void)
{
    const uint32_t shapes[][2] = {{10000, 2176}, {31, 2176}, {964, 2176}, {1, 64}, {8, 9216}, {33, 65472}};

    mock_port = (struct mock_port){.driver = "mlx5_pci", .tx_queue_count = 1};
    for (size_t i = 0; i < 2 * RTE_DIM(shapes); i++) {
        char *is_registered;

        CHECK_OK(create_pool(shapes[i / 2][0], shapes[i / 2][1], i % 2 ? GPUDEV_ON_DEVICE : GPUDEV_ON_HOST));
        CHECK(is_registered = calloc(pool.memory.buf_len / 4096, 1));
        rte_mempool_obj_iter(pool.mempool, register_page, is_registered);
        CHECK(rte_mempool_obj_iter(pool.mempool, check_buffer, is_registered) == shapes[i / 2][0]);
        free(is_registered);
        CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
    }
}

static void device_pool_rejects_ports_that_read_packets(void)
{
    /* `fix` is null where txq_set_params() in mlx5_txq.c leaves `inlen_send` at 0. */
    const struct {
        struct mock_port port;
        const char *fix;
    } cases[] = {
        {{"mlx5_pci", NULL, 7, "vendor_id=15b3, device_id=101d"}, NULL},
        {{"mlx5_pci", NULL, 8, NULL}, "txq_inline_max=0"},
        {{"mlx5_auxiliary", "", 0, NULL}, "txq_inline_max=0"},
        {{"mlx5_pci", "representor=[0,1],txq_inline_max=0", 0, NULL}, NULL},
        {{"mlx5_pci", "txq_inline=0", 16, NULL}, NULL},
        {{"mlx5_pci", "txq_inline_max=128", 16, NULL}, "txq_inline_max=0"},
        {{"mlx5_pci", "txqs_min_inline=17", 16, NULL}, NULL},
        {{"mlx5_pci", "txqs_min_inline=0", 1, NULL}, "txq_inline_max=0"},
        {{"mlx5_pci", "txq_inline_max=0,txq_inline_min=18", 1, NULL}, "txq_inline_min=0"},
        {{"mlx5_pci", NULL, 1, "vendor_id=15b3, device_id=1015"}, "txq_inline_min=0"},
        {{"mlx5_pci", "txq_inline_min=0", 1, "vendor_id=15b3, device_id=1015"}, NULL},
        {{"mlx5_pci", "txq_inline_min=0", 1, "vendor_id=15b3, device_id=1013"}, "GPUDEV_ON_HOST"},
        {{"net_pcap", NULL, 1, NULL}, "GPUDEV_ON_HOST"},
        {{"net_ice", NULL, 16, NULL}, NULL},
    };

    mock_backend = "cuda";
    for (size_t i = 0; i < RTE_DIM(cases); i++) {
        mock_port = cases[i].port;
        if (cases[i].fix)
            CHECK_ERROR(create_pool(10, 2176, GPUDEV_ON_DEVICE), ENOTSUP, cases[i].fix);
        CHECK_OK(create_pool(10, 2176, cases[i].fix ? GPUDEV_ON_HOST : GPUDEV_ON_DEVICE));
        CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
    }
    mock_backend = NULL;
}

static void new_pool_is_zeroed(void)
{
    mock_port = (struct mock_port){.driver = NULL};
    CHECK_ERROR(create_pool(0, 2176, GPUDEV_ON_HOST), EINVAL, "count");
    CHECK_ERROR(create_pool(10, 0, GPUDEV_ON_HOST), EINVAL, "buffer_size");
    for (int round = 0; round < 100; round++) {
        CHECK_OK(create_pool(10, 2176, GPUDEV_ON_HOST));
        CHECK(!memchr(pool.memory.buf_ptr, 0xff, pool.memory.buf_len));
        memset(pool.memory.buf_ptr, 0xff, pool.memory.buf_len);
        CHECK_OK(gpudev_mbuf_pool_destroy(&pool));
        CHECK_OK(gpudev_synchronize(device));
    }
}

int main(int argc, char **argv)
{
    CHECK_OK(rte_eal_init(argc, argv));
    device = open_test_device();
    RUN(every_buffer_is_inside_the_mlx5_registration);
    RUN(host_pool_has_physical_addresses_under_iova_pa);
    RUN(device_pool_needs_mlx5_under_iova_pa);
    RUN(device_pool_rejects_ports_that_read_packets);
    RUN(new_pool_is_zeroed);
    CHECK_OK(gpudev_close(device));
    return rte_eal_cleanup();
}
