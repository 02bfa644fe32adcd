/*
 * A mock of libhsa-runtime64, built against the real headers. It is as strict as the real runtime
 * and its GPUs may be, and aborts when its caller violates the API.
 *
 * MOCK_HSA holds options: no_gpu, small_bar, old (behave as ROCm 5.2), failing_agent (every query
 * of the second GPU fails), failing_name (only its name query fails), and no_fine_grain
 * (GPUs have no fine-grained pool, as over PCIe by default).
 */
#pragma once
#define _GNU_SOURCE
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Agent handles. The last GPU has no peer access to the others. */
enum { FAR_CPU = 1, NEAR_CPU, GFX942, GFX90A, GFX1100 };

/* A pool's handle is its owner's handle times POOL_KINDS, plus one of these. */
enum { POOL_GROUP, POOL_KERNARG, POOL_FINE, POOL_COARSE, POOL_KINDS };

#define DEVICE_MEMORY ((size_t)4 << 30)
#define GROUP_MEMORY ((size_t)64 << 10)

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s requires %s\n", __func__, #condition), abort()))

/* Counts a call, and returns an error from it if it is the call selected to fail. */
#define MAY_FAIL() \
    if (get_next_status() != HSA_STATUS_SUCCESS) \
    return HSA_STATUS_ERROR

#define RETURN_VALUE(type, ...) return *(type *)value = (type){__VA_ARGS__}, HSA_STATUS_SUCCESS

/* The tests use these. */
extern atomic_long mock_calls, mock_failing_call, mock_live_objects;
extern atomic_long mock_max_queue_depth, mock_live_queues, mock_init_launches;
extern volatile uint32_t mock_flush_register;

hsa_status_t get_next_status(void);
bool has_option(const char *option);
bool is_gpu(uint64_t agent);
bool has_peer_access(uint64_t agent, uint64_t owner);
size_t get_free_bytes(uint64_t gpu);

/* Returns the address, which the CPU can access only if the pool belongs to a CPU agent. */
void *allocate_region(uint64_t pool, size_t size);
void release_region(void *address);
/* Returns the CPU address of the contents, or null if `gpu` has no access to the range. */
char *translate_address(uint64_t gpu, const void *address, size_t size);

/* Returns the name of the kernel that has this descriptor. */
const char *get_kernel_name(uint64_t gpu, uint64_t descriptor);
