/* Internal declarations of the DPDK driver. */
#ifndef GPU_RS_H
#define GPU_RS_H

#include <gpudev.h>
#include <gpudev_driver.h>
#include <rte_log.h>

extern int gpu_rs_logtype;
#define GPU_RS_LOG(level, format, ...) \
    rte_log(RTE_LOG_##level, gpu_rs_logtype, "gpu_rs: " format "\n", __VA_ARGS__)

/* Binds `dev` to this driver. On success, `dev` owns `device`. */
int gpu_rs_attach(struct rte_gpu *dev, gpudev_device *device, bool list_status_on_gpu);

/* Attaches the children that rte_gpu_add_child() created. DPDK does not notify drivers of them. */
void gpu_rs_attach_children(void);

#endif
