/* Forking while other threads are inside the library. */
#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FORKS = 40, WORKERS = 3 };

static gpudev_scatter *inherited_scatter;
static char memory[WORKERS + 1][64];
static int is_done;

static void ignore_device(uint32_t what, const gpudev_info *info, void *user)
{
    (void)what, (void)info, (void)user;
}

static void ignore_line(int level, const char *line, void *user)
{
    (void)level, (void)line, (void)user;
}

/*
 * Takes every process-wide lock. It uses the CPU device, since GPU drivers do not survive a fork.
 */
static void use_the_cpu_device(void *range)
{
    const gpudev_pool_config config = {.struct_size = sizeof(config), .slots = 1};
    gpudev_subscription *subscription;
    gpudev_stream *stream;
    gpudev_device *device;
    gpudev_packet packet;
    gpudev_pool *pool;
    void *mapped;

    CHECK_OK(gpudev_set_log(GPUDEV_LOG_DEBUG, ignore_line, NULL));
    CHECK_OK(gpudev_subscribe(ignore_device, NULL, &subscription));
    CHECK_OK(gpudev_open("cpu", &device));
    CHECK_OK(gpudev_mem_register(device, range, sizeof(*memory)));
    CHECK_OK(gpudev_mem_cpu_map(device, range, 1, &mapped));
    CHECK_OK(gpudev_stream_create(device, &stream));
    CHECK_OK(gpudev_stream_fill(stream, range, 7, 1));
    CHECK_OK(gpudev_stream_synchronize(stream));
    CHECK(*(char *)mapped == 7);
    CHECK_OK(gpudev_stream_destroy(stream));
    CHECK(!gpudev_pool_create(device, &config, &pool) && gpudev_pool_take(pool, &packet, 1) == 1);
    CHECK(!gpudev_pool_put(pool, &packet, 1) && !gpudev_pool_destroy(pool));
    CHECK_OK(gpudev_mem_unregister(device, range));
    CHECK_OK(gpudev_close(device));
    CHECK_OK(gpudev_unsubscribe(subscription));
}

static void *run_worker(void *range)
{
    while (!__atomic_load_n(&is_done, __ATOMIC_RELAXED)) {
        use_the_cpu_device(range);
        for (int i = 0; i < 100; i++)
            CHECK_OK(gpudev_scatter_in_flight(inherited_scatter));
    }
    return NULL;
}

static void run_in_child(void (*body)(void))
{
    int status;

    if (fork() == 0) {
        alarm(TIMEOUT_US / 1000000);
        body();
        /*
         * Valgrind would report the parent's objects as leaks at exit, so the child ends with an
         * exec.
         */
        _exit(execlp("true", "true", (char *)NULL));
    }
    CHECK(wait(&status) > 0 && status == 0);
}

static void reopen_device(void)
{
    use_the_cpu_device(memory[WORKERS]);
}

static void reopen_device_and_use_inherited_scatter(void)
{
    reopen_device();
    CHECK_ERROR(gpudev_scatter_in_flight(inherited_scatter), ECHILD, "fork");
}

static void child_does_not_block_on_inherited_locks(void)
{
    const gpudev_scatter_config config = {.struct_size = sizeof(config), .payload_size = 1};
    pthread_t workers[WORKERS];
    gpudev_device *device;

    CHECK_OK(gpudev_open("cpu", &device));
    CHECK_OK(gpudev_scatter_create(device, &config, &inherited_scatter));
    for (int i = 0; i < WORKERS; i++)
        CHECK(!pthread_create(&workers[i], NULL, run_worker, memory[i]));
    for (int i = 1; i <= FORKS; i++)
        run_in_child(i < FORKS ? reopen_device : reopen_device_and_use_inherited_scatter);
    __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < WORKERS; i++)
        CHECK(!pthread_join(workers[i], NULL));
    CHECK(!gpudev_scatter_destroy(inherited_scatter) && !gpudev_close(device));
}

static void fork_while_logging(int level, const char *line, void *forks)
{
    (void)level, (void)line;
    run_in_child(reopen_device);
    ++*(int *)forks;
}

static void child_sets_log_after_fork_in_log_callback(void)
{
    gpudev_device *device;
    int forks = 0;

    CHECK_OK(gpudev_open("cpu", &device));
    allocate_memory(device, GPUDEV_MEM_POOLED, 1);
    CHECK_OK(gpudev_set_log(GPUDEV_LOG_WARNING, fork_while_logging, &forks));
    CHECK_OK(gpudev_close(device));
    CHECK_OK(gpudev_set_log(0, NULL, NULL));
    CHECK(forks == 1);
}

static void child_registers_range_that_parent_registered(void)
{
    gpudev_device *device;

    CHECK_OK(gpudev_open("cpu", &device));
    CHECK_OK(gpudev_mem_register(device, memory[WORKERS], sizeof(*memory)));
    run_in_child(reopen_device);
    CHECK(!gpudev_mem_unregister(device, memory[WORKERS]) && !gpudev_close(device));
}

int main(void)
{
    RUN(child_sets_log_after_fork_in_log_callback);
    RUN(child_registers_range_that_parent_registered);
    RUN(child_does_not_block_on_inherited_locks);
    return 0;
}
