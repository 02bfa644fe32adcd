/* Probes GPUs on DPDK's PCI bus, and any device on its vdev bus. */
#include "gpu_rs.h"

#include <bus_pci_driver.h>
#include <bus_vdev_driver.h>
#include <dlfcn.h>
#include <errno.h>
#include <rte_devargs.h>
#include <rte_errno.h>
#include <rte_kvargs.h>
#include <rte_version.h>
#include <stdio.h>
#include <string.h>

#define VENDOR_NVIDIA 0x10de
#define VENDOR_AMD 0x1002
#define CLASS_DISPLAY 0x03
#define CLASS_ACCELERATOR 0x12
/* The return value with which a probe passes the device to the next driver. */
#define PROBE_DECLINED 1

RTE_LOG_REGISTER(gpu_rs_logtype, pmd.gpu.rs, NOTICE);

static int add_device(struct rte_device *bus_device, const char *selector, const char *list_status)
{
    bool on_gpu = list_status && strcmp(list_status, "gpu") == 0;
    gpudev_device *device;
    struct rte_gpu *dev;
    int status;

    if (list_status && !on_gpu && strcmp(list_status, "host") != 0) {
        GPU_RS_LOG(ERR, "%s: list_status is host or gpu, not %s", bus_device->name, list_status);
        return -EINVAL;
    }
    status = gpudev_open(selector, &device);
    if (status < 0) {
        GPU_RS_LOG(ERR, "%s: %s", bus_device->name, gpudev_last_error());
        return status;
    }
    dev = rte_gpu_allocate(bus_device->name);
    status = dev ? gpu_rs_attach(dev, device, on_gpu) : -rte_errno;
    if (status < 0) {
        if (dev)
            rte_gpu_release(dev);
        gpudev_close(device);
        return status;
    }
    dev->device = bus_device;
    rte_gpu_complete_new(dev);
    return 0;
}

/* A PCI device is selected by its address, which is its name. */
static int probe_device(struct rte_device *bus_device, bool on_pci)
{
    static const char *const keys[] = {"device", "list_status", NULL};
    const char *text = bus_device->devargs ? bus_device->devargs->args : NULL;
    struct rte_kvargs *options = rte_kvargs_parse(text ? text : "", on_pci ? keys + 1 : keys);
    const char *selector;
    int status;

    /* A secondary process gets no devargs for a vdev, and cannot use the primary's GPU context. */
    if (rte_eal_process_type() != RTE_PROC_PRIMARY) {
        GPU_RS_LOG(ERR, "%s: secondary processes are not supported, so this process has no such GPU",
                   bus_device->name);
        rte_kvargs_free(options);
        /* An error would abort the start of tools such as dpdk-dumpcap, which need no GPU. */
        return on_pci ? PROBE_DECLINED : 0;
    }
    if (!options) {
        GPU_RS_LOG(ERR, "%s: cannot use \"%s\": the options are %slist_status=host|gpu",
                   bus_device->name, text, on_pci ? "" : "device=cpu|N and ");
        return -EINVAL;
    }
    selector = on_pci ? bus_device->name : rte_kvargs_get(options, "device");
    status = add_device(bus_device, selector ? selector : "0", rte_kvargs_get(options, "list_status"));
    rte_kvargs_free(options);
    return status;
}

static int close_with_children(int16_t id)
{
    int16_t child;

    RTE_GPU_FOREACH_CHILD(child, id)
        close_with_children(child);
    return rte_gpu_close(id);
}

static int remove_device(const struct rte_device *bus_device)
{
    const struct rte_gpu *dev = rte_gpu_get_by_name(bus_device->name);

    /* The program may have closed it already. */
    return dev ? close_with_children(dev->mpshared->info.dev_id) : 0;
}

static int pci_probe(__rte_unused struct rte_pci_driver *driver, struct rte_pci_device *pci)
{
    uint32_t class = pci->id.class_id >> 16;
    int status;

    if (class != CLASS_DISPLAY && class != CLASS_ACCELERATOR)
        return PROBE_DECLINED;
    status = probe_device(&pci->device, true);
    return status == -ENODEV ? PROBE_DECLINED : status;
}

static int pci_remove(struct rte_pci_device *pci)
{
    return remove_device(&pci->device);
}

static int vdev_probe(struct rte_vdev_device *vdev)
{
    return probe_device(&vdev->device, false);
}

static int vdev_remove(struct rte_vdev_device *vdev)
{
    return remove_device(&vdev->device);
}

static const struct rte_pci_id vendors[] = {
    {RTE_PCI_DEVICE(VENDOR_NVIDIA, RTE_PCI_ANY_ID)},
    {RTE_PCI_DEVICE(VENDOR_AMD, RTE_PCI_ANY_ID)},
    {.vendor_id = 0},
};

static struct rte_pci_driver pci_driver = {
    .driver.name = "gpu_rs",
    .id_table = vendors,
    .probe = pci_probe,
    .remove = pci_remove,
};

static struct rte_vdev_driver vdev_driver = {
    .driver.name = "gpu_rs",
    .probe = vdev_probe,
    .remove = vdev_remove,
};

/*
 * Calls the program's copy of a version function. The loader may have bound `linked` to another
 * DPDK.
 */
static unsigned int get_runtime_version(const char *name, unsigned int (*linked)(void))
{
    unsigned int (*program_function)(void) = dlsym(RTLD_DEFAULT, name);

    return program_function ? program_function() : linked();
}

/* The bus structures differ between releases that share a soname, so the loader's check is not enough. */
RTE_INIT(gpu_rs_register)
{
    unsigned int year = get_runtime_version("rte_version_year", rte_version_year);
    unsigned int month = get_runtime_version("rte_version_month", rte_version_month);

    if (year != RTE_VER_YEAR || month != RTE_VER_MONTH) {
        fprintf(stderr, "gpu_rs: built for DPDK %d.%02d, but this program runs %u.%02u: rebuild the driver\n",
                RTE_VER_YEAR, RTE_VER_MONTH, year, month);
        return;
    }
    rte_pci_register(&pci_driver);
    rte_vdev_register(&vdev_driver);
}
