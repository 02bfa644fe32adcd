/*
 * Interposes rte_gpu_add_child(), so that a new child is usable at once. This takes effect when the
 * driver is linked or preloaded. Under -d, a child is attached at the next call on its parent.
 */
#include "gpu_rs.h"

#ifdef GPU_RS_STATIC
/* Reached through the linker's --wrap. */
__typeof__(rte_gpu_add_child) __real_rte_gpu_add_child, __wrap_rte_gpu_add_child;
#define WRAPPER_FUNCTION __wrap_rte_gpu_add_child
#define REAL_FUNCTION __real_rte_gpu_add_child
#else
#include <dlfcn.h>
#define WRAPPER_FUNCTION rte_gpu_add_child
#define REAL_FUNCTION ((__typeof__(&rte_gpu_add_child))dlsym(RTLD_NEXT, "rte_gpu_add_child"))
#endif

__attribute__((visibility("default"))) int16_t WRAPPER_FUNCTION(const char *name, int16_t parent,
                                                    uint64_t context)
{
    int16_t child = REAL_FUNCTION(name, parent, context);

    if (child >= 0)
        gpu_rs_attach_children();
    return child;
}
