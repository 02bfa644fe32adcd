/* Helpers for the C tests and benchmarks, which run on the device named by GPUDEV_TEST_DEVICE. */
#ifndef CHECK_H
#define CHECK_H

#include <errno.h>
#include <gpudev.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TIMEOUT_US 60000000

#define CHECK(condition) check_condition(!!(condition), #condition, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) >= 0)
/* Checks that the call fails with `errnum`, and that its message contains `text`. */
#define CHECK_ERROR(call, errnum, text) CHECK((call) == -(errnum) && strstr(gpudev_last_error(), text))
#define RUN(test) run_test(test, #test)

/* The name of the running test, or null once it has been skipped. */
static const char *current_test;

static inline void run_test(void (*test)(void), const char *name)
{
    current_test = name;
    test();
    if (current_test)
        printf("ok %s\n", name);
    fflush(stdout);
}

static inline int skip_test(const char *reason)
{
    fprintf(stderr, "skipped %s: %s\n", current_test, reason);
    current_test = NULL;
    return 1;
}

static inline void check_condition(int is_true, const char *condition, const char *file, int line)
{
    if (!is_true) {
        fprintf(stderr, "%s:%d: %s\n  last error: %s\n", file, line, condition, gpudev_last_error());
        _Exit(1);
    }
}

static inline const char *get_test_device_name(void)
{
    const char *name = getenv("GPUDEV_TEST_DEVICE");
    return name ? name : "cpu";
}

static inline gpudev_device *open_test_device(void)
{
    gpudev_device *device;
    CHECK_OK(gpudev_open(get_test_device_name(), &device));
    return device;
}

static inline int skip_without_capability(gpudev_device *device, uint32_t capability)
{
    return gpudev_require(device, capability) && skip_test(gpudev_last_error());
}

static inline int skip_unless_cpu_device(void)
{
    return strcmp(get_test_device_name(), "cpu") && skip_test("needs the CPU device");
}

static inline int skip_unless_gpu(void)
{
    return !strcmp(get_test_device_name(), "cpu") && skip_test("needs a GPU");
}

static inline void *allocate_memory(gpudev_device *device, uint32_t kind, size_t size)
{
    void *memory;
    CHECK_OK(gpudev_mem_alloc(device, kind, size, 0, &memory));
    return memory;
}

/* Creates a ring that is_true the only reference to its function. */
static inline gpudev_ring *create_builtin_ring(gpudev_device *device, uint32_t builtin, uint32_t bursts)
{
    gpudev_ring_config config = {.struct_size = sizeof(config), .bursts = bursts};
    gpudev_function *function;
    gpudev_ring *ring;

    CHECK_OK(gpudev_function_builtin(device, builtin, &function));
    CHECK_OK(gpudev_ring_create(function, &config, &ring));
    CHECK_OK(gpudev_function_destroy(function));
    return ring;
}

static inline void collect_all(gpudev_ring *ring, gpudev_packet *packets, int count)
{
    for (int collected; count > 0; packets += collected, count -= collected) {
        CHECK_OK(gpudev_ring_wait(ring, TIMEOUT_US));
        CHECK_OK(collected = gpudev_ring_collect(ring, packets, (size_t)count));
    }
}

static inline void submit_and_collect(gpudev_ring *ring, gpudev_packet *packets, int count)
{
    CHECK(gpudev_ring_submit(ring, packets, (size_t)count) == count);
    collect_all(ring, packets, count);
}

#endif
