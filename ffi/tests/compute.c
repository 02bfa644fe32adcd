/* Streams, events, copies, modules and launches. */
#include "check.h"

static gpudev_device *device;
static gpudev_stream *stream;

/* add(words, count) adds the global `step` to each word. */
static const char ADD[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .global .align 4 .u32 step;\n"
    ".visible .entry add(.param .u64 words, .param .u32 count) {\n"
    "  .reg .u32 %r<5>; .reg .u64 %at; .reg .pred %inside;\n"
    "  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;\n"
    "  mad.lo.u32 %r0, %r0, %r1, %r2;\n"
    "  ld.param.u32 %r3, [count]; setp.lt.u32 %inside, %r0, %r3;\n"
    "  ld.param.u64 %at, [words]; mad.wide.u32 %at, %r0, 4, %at;\n"
    "  ld.global.u32 %r4, [step];\n"
    "  @%inside red.add.u32 [%at], %r4;\n"
    "  ret;\n}\n";

/* Strips a byte, and adds the state's first word to the packet's. */
static const char PACKET_FUNCTION[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .func (.param .b32 verdict) gpudev_thread_function_v1(.param .b64 packet) {\n"
    "  .reg .u64 %view, %at; .reg .u32 %a, %b;\n"
    "  ld.param.u64 %view, [packet];\n"
    "  ld.u64 %at, [%view]; add.u64 %at, %at, 1; st.u64 [%view], %at;\n"
    "  ld.u32 %a, [%view+24]; sub.u32 %a, %a, 1; st.u32 [%view+24], %a;\n"
    "  ld.u64 %at, [%view+8]; ld.u32 %a, [%at]; ld.u32 %b, [%view+36];\n"
    "  add.u32 %a, %a, %b; st.u32 [%view+36], %a;\n"
    "  st.param.b32 [verdict], 1;\n"
    "  ret;\n}\n";

static void copies_are_bounds_checked(void)
{
    char *memory = allocate_memory(device, GPUDEV_MEM_POOLED, 8), text[9] = {0};

    CHECK_OK(gpudev_fill(device, memory, '.', 8));
    CHECK_OK(gpudev_write(device, memory + 1, "ab", 2));
    CHECK_OK(gpudev_copy(device, memory + 5, memory + 1, 2));
    CHECK_ERROR(gpudev_write(device, memory + 7, "ab", 2), EINVAL, "do not fit");
    CHECK_ERROR(gpudev_write(device, memory, NULL, 2), EINVAL, "null");
    CHECK_ERROR(gpudev_copy(device, memory, memory + 1, 2), EINVAL, "overlaps");
    CHECK_ERROR(gpudev_fill(device, NULL, 0, 1), EFAULT, "no allocation");
    CHECK_OK(gpudev_read(device, text, memory, 8));
    CHECK(!strcmp(text, ".ab..ab."));
    CHECK_OK(gpudev_mem_free(device, memory));
    CHECK_ERROR(gpudev_read(device, text, memory, 8), EFAULT, "no allocation");
}

static void copies_access_pools_and_other_devices(void)
{
    gpudev_pool_config config = {.struct_size = sizeof(config), .slots = 1, .location = GPUDEV_ON_DEVICE};
    gpudev_device *cpu, *child;
    gpudev_packet packet;
    gpudev_pool *pool;
    char *peer_memory, *child_memory, text[4];

    CHECK_OK(gpudev_open("cpu", &cpu));
    CHECK_OK(gpudev_open_child(device, NULL, &child));
    CHECK_OK(gpudev_pool_create(device, &config, &pool));
    CHECK(gpudev_pool_take(pool, &packet, 1) == 1);
    peer_memory = allocate_memory(cpu, GPUDEV_MEM_POOLED, 4);
    child_memory = allocate_memory(child, GPUDEV_MEM_POOLED, 4);
    CHECK_OK(gpudev_write(cpu, peer_memory, "abc", 4));
    CHECK_OK(gpudev_copy_from_peer(device, packet.data, cpu, peer_memory, 4));
    CHECK_OK(gpudev_copy(device, child_memory, packet.data, 4));
    CHECK_OK(gpudev_read(child, text, child_memory, 4));
    CHECK(!strcmp(text, "abc"));
    CHECK_ERROR(gpudev_fill(device, packet.data, 0, 4096), EINVAL, "do not fit");
    CHECK_ERROR(gpudev_fill(child, packet.data, 0, 1), EINVAL, "another device");
    CHECK_OK(gpudev_pool_put(pool, &packet, 1));
    CHECK(!gpudev_pool_destroy(pool) && !gpudev_mem_free(cpu, peer_memory) && !gpudev_mem_free(child, child_memory));
    CHECK(!gpudev_close(child) && !gpudev_close(cpu));
}

static void events_order_work_across_streams(void)
{
    enum { SIZE = 1 << 20 };
    char *memory = allocate_memory(device, GPUDEV_MEM_POOLED, SIZE), text[4];
    char *pinned = allocate_memory(device, GPUDEV_MEM_HOST, 4);
    gpudev_stream *second;
    gpudev_event *filled;

    CHECK_OK(gpudev_stream_create(device, &second));
    CHECK_OK(gpudev_event_create(device, &filled));
    CHECK_OK(gpudev_stream_fill(stream, memory, 'x', SIZE));
    CHECK_OK(gpudev_stream_record(stream, filled));
    CHECK_OK(gpudev_stream_wait(second, filled));
    CHECK_OK(gpudev_stream_write(second, memory + SIZE - 2, "y", 2));
    CHECK_OK(gpudev_stream_copy(second, pinned, memory + SIZE - 4, 4));
    CHECK_OK(gpudev_stream_wait_for(stream, second));
    CHECK_OK(gpudev_stream_destroy(second));
    CHECK_OK(gpudev_stream_free(stream, memory));
    CHECK_OK(gpudev_stream_read(stream, text, pinned, 4));
    CHECK(!strcmp(text, "xxy") && gpudev_stream_is_idle(stream) == 1);
    CHECK(gpudev_event_synchronize(filled) == 0 && gpudev_event_is_complete(filled) == 1);
    CHECK_ERROR(gpudev_stream_synchronize(second), EBADF, "invalid stream handle");
    CHECK(gpudev_mem_free(device, memory) < 0);
    CHECK(!gpudev_event_destroy(filled) && !gpudev_mem_free(device, pinned));
}

static void check_image(const gpudev_image *image, void *unused)
{
    CHECK(!unused && !strcmp(image->target, "sm_70") && !strcmp(image->format, "PTX 7.0"));
    CHECK(image->kernel_count == 1 && !strcmp(image->kernels[0], "add"));
}

static void images_are_read_without_a_gpu(void)
{
    gpudev_module *module;

    CHECK(gpudev_image_read(ADD, sizeof(ADD), check_image, NULL) == 1);
    CHECK(gpudev_module_load(device, "\177ELF", 4, &module) == -ENOEXEC && !module);
    if (!strcmp(get_test_device_name(), "cpu"))
        CHECK_ERROR(gpudev_image_check(device, ADD, sizeof(ADD)), ENOEXEC, "sm_70");
}

static void launch_validates_arguments(void)
{
    uint32_t count = 1000, step = 7, last[2];
    gpudev_module *module;
    gpudev_stream *borrowed;
    gpudev_kernel *add;
    gpudev_grid grid;
    void *global, *native;
    size_t sizes[2], size;
    uint32_t *words = NULL;
    gpudev_argument arguments[] = {GPUDEV_ARGUMENT(words), GPUDEV_ARGUMENT(count)};

    if (skip_unless_gpu())
        return;
    words = allocate_memory(device, GPUDEV_MEM_POOLED, 4 * 1001);
    CHECK_OK(gpudev_image_check(device, ADD, sizeof(ADD)));
    CHECK_OK(gpudev_module_load(device, ADD, sizeof(ADD), &module));
    CHECK_ERROR(gpudev_kernel_find(module, "subtract", &add), ENOENT, "subtract");
    CHECK_OK(gpudev_kernel_find(module, "add", &add));
    CHECK_OK(gpudev_module_global(module, "step", &global, &size));
    CHECK_ERROR(gpudev_fill(device, global, 0, size + 1), EINVAL, "do not fit");
    CHECK_OK(gpudev_write(device, global, &step, size));
    CHECK_OK(gpudev_module_destroy(module));
    CHECK(gpudev_kernel_argument_sizes(add, sizes, 2) == 2 && sizes[0] == 8 && sizes[1] == 4);
    CHECK(gpudev_limit_get(device, GPUDEV_LIMIT_STACK, &size) == 0 && size > 0);
    CHECK_OK(gpudev_limit_set(device, GPUDEV_LIMIT_STACK, size));

    CHECK_OK(gpudev_stream_native(stream, &native));
    CHECK_OK(gpudev_stream_borrow(device, native, &borrowed));
    CHECK_OK(gpudev_kernel_grid_for(add, count, &grid));
    CHECK_OK(gpudev_stream_fill(stream, words, 0, 4 * 1001));
    CHECK_ERROR(gpudev_stream_launch(stream, add, &grid, arguments, 1), EINVAL, "2 arguments");
    CHECK_OK(gpudev_stream_launch(borrowed, add, &grid, arguments, 2));
    CHECK_OK(gpudev_stream_read(stream, last, words + 999, sizeof(last)));
    CHECK(last[0] == 7 && last[1] == 0);
    CHECK(!gpudev_stream_destroy(borrowed) && !gpudev_kernel_destroy(add));
    CHECK_OK(gpudev_mem_free(device, words));
}

static void mark_block(uint32_t block, const gpudev_argument *arguments, size_t length, void *marks)
{
    CHECK(length == 1 && arguments[0].size == 1);
    memcpy((char *)marks + block, arguments[0].value, 1);
}

static void host_function_runs_as_kernel(void)
{
    gpudev_grid grid = {{3, 1, 1}, {1, 1, 1}, 0};
    char marks[5] = "....", mark = '#';
    gpudev_argument argument = GPUDEV_ARGUMENT(mark);
    gpudev_kernel *kernel;

    if (skip_unless_cpu_device())
        return;
    CHECK_OK(gpudev_kernel_from_host(device, mark_block, marks, &kernel));
    CHECK_ERROR(gpudev_stream_launch(stream, kernel, NULL, &argument, 1), EINVAL, "gpudev_grid is null");
    CHECK_OK(gpudev_stream_launch(stream, kernel, &grid, &argument, 1));
    CHECK_OK(gpudev_stream_synchronize(stream));
    CHECK(!strcmp(marks, "###.") && !gpudev_kernel_destroy(kernel));
}

static void ptx_function_receives_view_and_state(void)
{
    gpudev_packet packet = {.len = 10, .capacity = 10, .word = 5};
    uint32_t addend = 100;
    gpudev_function *function;
    gpudev_ring *ring;
    void *state, *frame;

    if (skip_unless_gpu())
        return;
    state = allocate_memory(device, GPUDEV_MEM_POOLED, 4);
    packet.data = frame = allocate_memory(device, GPUDEV_MEM_HOST, 10);
    CHECK(gpudev_function_from_ptx(device, ADD, &function) == -ENOEXEC);
    CHECK_OK(gpudev_function_from_ptx(device, PACKET_FUNCTION, &function));
    CHECK_OK(gpudev_write(device, state, &addend, 4));
    CHECK_OK(gpudev_function_publish(function, state));
    CHECK_OK(gpudev_ring_create(function, NULL, &ring));
    submit_and_collect(ring, &packet, 1);
    CHECK(packet.verdict == GPUDEV_DROP && packet.word == 105 && packet.len == 9 && packet.headroom == 1);
    CHECK(!gpudev_ring_destroy(ring) && !gpudev_function_destroy(function));
    CHECK(!gpudev_mem_free(device, state) && !gpudev_mem_free(device, frame));
}

static void copies_reject_freed_and_internal_memory(void)
{
    gpudev_gather_config config = {.struct_size = sizeof(config), .sequence.width = 4,
                                   .payload_size = 8, .packets = 32, .timeout_us = 1000};
    gpudev_batch_layout layout = {.struct_size = sizeof(layout)};
    void *state = allocate_memory(device, GPUDEV_MEM_POOLED, 64);
    gpudev_function *function;
    gpudev_gather *gather;
    gpudev_batch *batch;
    gpudev_flag *flag;
    uint32_t *word;

    /* Freed, but not yet reusable. */
    CHECK_OK(gpudev_function_builtin(device, GPUDEV_PASS, &function));
    CHECK_OK(gpudev_function_publish(function, state));
    CHECK_OK(gpudev_mem_free(device, state));
    CHECK_ERROR(gpudev_fill(device, state, 0, 64), EFAULT, "no allocation");
    CHECK_OK(gpudev_function_destroy(function));

    CHECK_OK(gpudev_flag_create(device, GPUDEV_ON_HOST, &flag));
    CHECK_OK(gpudev_flag_address(flag, &word));
    CHECK_OK(gpudev_fill(device, word, 0, sizeof(*word)));
    CHECK(gpudev_fill(device, word, 0, sizeof(*word) + 1) == -EINVAL);
    CHECK_OK(gpudev_flag_destroy(flag));

    /* A batch shares its region with the other arrays, and with the gather's own state. */
    CHECK_OK(gpudev_gather_create(device, &config, &gather));
    CHECK_OK(gpudev_gather_next(gather, stream, &batch));
    CHECK_OK(gpudev_batch_layout_get(batch, &layout));
    CHECK_OK(gpudev_stream_fill(stream, layout.data, 0, layout.data_size));
    CHECK(gpudev_stream_fill(stream, layout.data, 0, layout.data_size + 1) == -EINVAL);
    CHECK_OK(gpudev_batch_give_back(batch));
    CHECK_ERROR(gpudev_stream_fill(stream, layout.data, 0, 1), EFAULT, "no allocation");
    CHECK_OK(gpudev_stream_synchronize(stream));
    CHECK_OK(gpudev_gather_destroy(gather));
}

static void empty_ranges_are_no_ops(void)
{
    const gpudev_scatter_config config = {.struct_size = sizeof(config), .payload_size = 4};
    char *memory = allocate_memory(device, GPUDEV_MEM_HOST, 8);
    char *const addresses[] = {memory, memory + 8, NULL};
    gpudev_scatter *scatter;
    void *mapped;

    CHECK_OK(gpudev_scatter_create(device, &config, &scatter));
    for (int i = 0; i < 3; i++) {
        char *address = addresses[i];

        CHECK_OK(gpudev_write(device, address, NULL, 0));
        CHECK_OK(gpudev_read(device, NULL, address, 0));
        CHECK_OK(gpudev_copy(device, address, address, 0));
        CHECK_OK(gpudev_fill(device, address, 0, 0));
        CHECK_OK(gpudev_copy_from_peer(device, address, device, address, 0));
        CHECK_OK(gpudev_stream_write(stream, address, NULL, 0));
        CHECK_OK(gpudev_stream_read(stream, NULL, address, 0));
        CHECK_OK(gpudev_stream_copy(stream, address, address, 0));
        CHECK_OK(gpudev_stream_fill(stream, address, 0, 0));
        CHECK(gpudev_scatter_send(scatter, stream, address, 0, NULL, 0) == 0);
    }
    CHECK(gpudev_mem_cpu_map(device, memory + 8, 0, &mapped) == 0 && mapped == memory + 8);
    CHECK_OK(gpudev_mem_cpu_unmap(device, memory + 8));
    CHECK(gpudev_fill(NULL, memory, 0, 0) == -EINVAL);
    CHECK(!gpudev_scatter_destroy(scatter) && !gpudev_mem_free(device, memory));
}

int main(void)
{
    device = open_test_device();
    CHECK_OK(gpudev_stream_create(device, &stream));
    RUN(copies_reject_freed_and_internal_memory);
    RUN(copies_are_bounds_checked);
    RUN(empty_ranges_are_no_ops);
    RUN(copies_access_pools_and_other_devices);
    RUN(events_order_work_across_streams);
    RUN(images_are_read_without_a_gpu);
    RUN(launch_validates_arguments);
    RUN(host_function_runs_as_kernel);
    RUN(ptx_function_receives_view_and_state);
    return gpudev_stream_destroy(stream) || gpudev_close(device);
}
