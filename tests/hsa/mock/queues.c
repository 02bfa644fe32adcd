/* Signals, and queues whose worker thread emulates the GPU. */
#include "mock.h"
#include <pthread.h>
#include <unistd.h>

typedef _Atomic hsa_signal_value_t signal_t;

struct queue {
    hsa_queue_t abi;
    uint64_t gpu;
    signal_t doorbell;
    _Atomic uint64_t read_index, write_index;
    atomic_bool is_closing;
    void (*on_error)(hsa_status_t, hsa_queue_t *, void *);
    void *data;
    pthread_t thread;
};

/* The arguments of `scale` in tests/images/kernels.cl. Here `key` selects the operation. */
struct scale {
    char *output;
    char key;
    struct { char tag; double value; } pair;
    short slot;
    uint64_t operand;
};

/* The arguments of `count` in tests/images/compute.cl. */
struct count {
    void *total;
    uint64_t first, items;
    uint32_t amount;
};

enum { REPORT, APPEND, WAIT, TRAP };

atomic_long mock_max_queue_depth, mock_live_queues, mock_init_launches;
static hsa_amd_system_event_callback_t on_event;

hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t handler,
                                                   void *data)
{
    MAY_FAIL();
    REQUIRE(!data && !on_event);
    on_event = handler;
    return HSA_STATUS_SUCCESS;
}

/* Returns whether the event handler handled the fault. */
bool mock_memory_fault(uint64_t gpu, uint64_t address)
{
    hsa_amd_event_t event = {HSA_AMD_GPU_MEMORY_FAULT_EVENT, {{{gpu}, address, 0}}};
    return on_event(&event, NULL) == HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count,
                               const hsa_agent_t *consumers, hsa_signal_t *signal)
{
    MAY_FAIL();
    REQUIRE(count == 0 && !consumers);
    signal->handle = (uint64_t)malloc(sizeof(signal_t));
    hsa_signal_store_screlease(*signal, value);
    mock_live_objects++;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_signal_destroy(hsa_signal_t signal)
{
    free((void *)signal.handle);
    mock_live_objects--;
    return get_next_status();
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value)
{
    *(signal_t *)signal.handle = value;
}

/* May return before the condition holds, as the specification allows. */
hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t value, uint64_t ticks,
                                             hsa_wait_state_t state)
{
    REQUIRE(condition == HSA_SIGNAL_CONDITION_LT && ticks > 0 && state == HSA_WAIT_STATE_BLOCKED);
    if (*(signal_t *)signal.handle >= value)
        usleep(20);
    return *(signal_t *)signal.handle;
}

static void write_report(void *output, const hsa_kernel_dispatch_packet_t *packet,
                         const void *arguments, uint32_t arguments_size)
{
    memcpy(output, packet, sizeof *packet);
    memcpy((char *)output + sizeof *packet, arguments, arguments_size);
}

/* Returns false if the kernel faulted. */
static bool run_scale(struct queue *queue, const hsa_kernel_dispatch_packet_t *packet,
                      const struct scale *arguments, uint32_t arguments_size)
{
    uint32_t *output = (uint32_t *)translate_address(queue->gpu, arguments->output, sizeof *output);
    if (!output) {
        REQUIRE(mock_memory_fault(queue->gpu, (uint64_t)arguments->output));
        return false;
    }
    switch (arguments->key) {
    case REPORT:
        write_report(output, packet, arguments, arguments_size);
        break;
    case APPEND:
        output[++output[0]] = arguments->operand;
        break;
    case WAIT:
        while (*(_Atomic uint32_t *)output != arguments->operand && !queue->is_closing)
            usleep(100);
        break;
    case TRAP:
        queue->on_error(HSA_STATUS_ERROR_EXCEPTION, &queue->abi, queue->data);
        return false;
    }
    return true;
}

static void run_count(struct queue *queue, uint64_t threads, const struct count *arguments)
{
    _Atomic uint32_t *total =
        (void *)translate_address(queue->gpu, arguments->total, sizeof *total);
    uint64_t end = threads < arguments->items ? threads : arguments->items;
    if (end > arguments->first)
        *total += (end - arguments->first) * arguments->amount;
}

static void run_gate(struct queue *queue, void *const *arguments)
{
    _Atomic uint32_t *flag = (void *)translate_address(queue->gpu, arguments[0], sizeof *flag);
    while (!*flag && !queue->is_closing)
        usleep(100);
}

static bool run_packet(struct queue *queue, const hsa_kernel_dispatch_packet_t *packet)
{
    REQUIRE(packet->header == (HSA_PACKET_TYPE_KERNEL_DISPATCH << HSA_PACKET_HEADER_TYPE |
                               1 << HSA_PACKET_HEADER_BARRIER |
                               HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE |
                               HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE));
    REQUIRE(packet->setup >= 1 && packet->setup <= 3 && !packet->reserved0 && !packet->reserved2);
    REQUIRE(packet->setup == 3 || packet->grid_size_z == 1);
    REQUIRE(packet->setup >= 2 || packet->grid_size_y == 1);
    REQUIRE(packet->group_segment_size <= GROUP_MEMORY);

    const char *name = get_kernel_name(queue->gpu, packet->kernel_object);
    const uint32_t *descriptor =
        (void *)translate_address(queue->gpu, (void *)packet->kernel_object, 64);
    REQUIRE(packet->group_segment_size >= descriptor[0]);
    REQUIRE(packet->private_segment_size >= descriptor[1]);
    const void *arguments = translate_address(queue->gpu, packet->kernarg_address, descriptor[2]);
    REQUIRE(arguments && (uintptr_t)packet->kernarg_address % 16 == 0);
    if (strstr(name, "amdgcn.device.init")) {
        REQUIRE(packet->setup == 1 && packet->grid_size_x == 1);
        mock_init_launches++;
    }
    if (!strcmp(name, "count.kd"))
        run_count(queue, packet->grid_size_x, arguments);
    if (!strcmp(name, "gate.kd"))
        run_gate(queue, arguments);
    if (!strcmp(name, "segments.kd"))
        write_report(translate_address(queue->gpu, *(void *const *)arguments, 1), packet, arguments,
                     descriptor[2]);
    return strcmp(name, "scale.kd") || run_scale(queue, packet, arguments, descriptor[2]);
}

static void *process_packets(void *pointer)
{
    struct queue *queue = pointer;
    hsa_kernel_dispatch_packet_t *ring = queue->abi.base_address;
    while (!queue->is_closing) {
        uint64_t index = queue->read_index;
        if (queue->doorbell < (hsa_signal_value_t)index) {
            usleep(50);
            continue;
        }
        REQUIRE(index < queue->write_index);
        hsa_kernel_dispatch_packet_t packet = ring[index % queue->abi.size];
        if (!run_packet(queue, &packet))
            break;
        ring[index % queue->abi.size].header = HSA_PACKET_TYPE_INVALID;
        queue->read_index++;
        REQUIRE((*(signal_t *)packet.completion_signal.handle)-- == 1);
    }
    return NULL;
}

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*on_error)(hsa_status_t, hsa_queue_t *, void *), void *data,
                              uint32_t private_size, uint32_t group_size, hsa_queue_t **created)
{
    MAY_FAIL();
    REQUIRE(size >= 64 && !(size & (size - 1)) && is_gpu(agent.handle));
    REQUIRE(private_size == UINT32_MAX && group_size == UINT32_MAX);
    struct queue *queue = malloc(sizeof *queue);
    *queue = (struct queue){
        .abi = {.type = type,
                .base_address = calloc(size, sizeof(hsa_kernel_dispatch_packet_t)),
                .doorbell_signal = {(uint64_t)&queue->doorbell},
                .size = size},
        .gpu = agent.handle, .doorbell = -1, .on_error = on_error, .data = data,
    };
    REQUIRE(!pthread_create(&queue->thread, NULL, process_packets, queue));
    mock_live_objects++;
    mock_live_queues++;
    *created = &queue->abi;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_queue_destroy(hsa_queue_t *abi)
{
    struct queue *queue = (struct queue *)abi;
    queue->is_closing = true;
    pthread_join(queue->thread, NULL);
    free(abi->base_address);
    free(queue);
    mock_live_queues--;
    mock_live_objects--;
    return get_next_status();
}

hsa_status_t hsa_amd_queue_set_priority(hsa_queue_t *queue, hsa_amd_queue_priority_t priority)
{
    REQUIRE(queue && priority == HSA_AMD_QUEUE_PRIORITY_HIGH);
    return get_next_status();
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t *abi)
{
    return ((const struct queue *)abi)->read_index;
}

void hsa_queue_store_write_index_screlease(const hsa_queue_t *abi, uint64_t index)
{
    struct queue *queue = (struct queue *)abi;
    long depth = index - queue->read_index;
    REQUIRE(index > queue->write_index && depth <= abi->size);
    queue->write_index = index;
    if (depth > mock_max_queue_depth)
        mock_max_queue_depth = depth;
}
