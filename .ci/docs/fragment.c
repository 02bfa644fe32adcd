/* The headers and variables that a C fragment in docs/ may use without declaring them. */
#include <stdio.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <rte_ethdev.h>
#include <rte_gpudev.h>

#include <gpudev.h>
#include <gpudev_mbuf.h>

gpudev_device *device;
gpudev_function *function;
gpudev_kernel *kernel;
gpudev_module *module;
gpudev_ring *ring;
gpudev_stream *stream;
void *file, *memory, *result;
size_t file_size, size;
uint32_t *words, *quit_flag;
uint64_t count;
const char *my_function_ptx;
int n, running, sent, taken;

struct ibv_pd *pd;

enum { ITEMS = 1024 };
int16_t gpu;
uint16_t port;
struct rte_mbuf *mbufs[32];
struct rte_mempool *mempool;
enum rte_gpu_comm_list_status status;
void launch_my_polling_kernel(struct rte_gpu_comm_list *list, int item_count, uint32_t *quit);

void run_fragment(void)
{
    /* FRAGMENT */
}
