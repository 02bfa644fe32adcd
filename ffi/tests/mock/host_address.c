/* Host memory on a mock GPU that would give registered memory a second address. */
#include "../check.h"

enum { SIZE = 4096 };

static void host_allocation_has_one_address(void)
{
    gpudev_device *device = open_test_device();
    char *host = allocate_memory(device, GPUDEV_MEM_HOST, SIZE);
    void *mapped;

    memset(host, 0x5a, SIZE);
    CHECK_OK(gpudev_mem_cpu_map(device, host, SIZE, &mapped));
    CHECK(mapped == host);
    CHECK_OK(gpudev_mem_free(device, host));
    CHECK_OK(gpudev_close(device));
}

static void registration_is_unsupported(void)
{
    static char range[SIZE];
    gpudev_device *device = open_test_device();
    gpudev_region region = {.struct_size = sizeof(region)};

    CHECK_ERROR(gpudev_mem_register(device, range, SIZE), ENOTSUP, "at its CPU address");
    CHECK(gpudev_mem_lookup(range, &region) == -ENOENT);
    CHECK_OK(gpudev_close(device));
}

int main(void)
{
    RUN(host_allocation_has_one_address);
    RUN(registration_is_unsupported);
    return 0;
}
