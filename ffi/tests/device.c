/* Devices, handles, messages and the other conventions of the ABI. */
#include "check.h"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void open_reports_invalid_and_missing_devices(void)
{
    gpudev_info info = {.struct_size = sizeof(info)};
    gpudev_device *device = (gpudev_device *)&info;
    int gpus = gpudev_count();

    CHECK_ERROR(gpudev_open("999", &device), ENODEV, "no GPU 999");
    CHECK(device == NULL);
    CHECK_ERROR(gpudev_open("unknown", &device), EINVAL, "unknown");
    CHECK_ERROR(gpudev_open("\xff", &device), EINVAL, "UTF-8");
    CHECK_ERROR(gpudev_open(NULL, &device), EINVAL, "null");
    CHECK_ERROR(gpudev_open("cpu", NULL), EINVAL, "null");
    CHECK_ERROR(gpudev_probe((size_t)gpus, &info), ENODEV, "no GPU");
    CHECK(gpus == 0 || (gpudev_probe(0, &info) == 0 && info.pci[0] && info.total_memory));
}

static void stale_and_mistyped_handles_are_rejected(void)
{
    gpudev_device *old = open_test_device(), *device;
    gpudev_flag *flag;

    CHECK_OK(gpudev_close(old));
    device = open_test_device();
    CHECK_OK(gpudev_flag_create(device, GPUDEV_ON_HOST, &flag));
    CHECK_ERROR(gpudev_wmb(old), EBADF, "destroyed");
    CHECK_ERROR(gpudev_close(old), EBADF, "destroyed");
    CHECK_ERROR(gpudev_wmb((gpudev_device *)flag), EBADF, "invalid device handle");
    CHECK_ERROR(gpudev_wmb((gpudev_device *)&old), EBADF, "invalid device handle");
    CHECK_ERROR(gpudev_wmb(NULL), EINVAL, "the device is null");
    CHECK_OK(gpudev_wmb(device));
    CHECK_OK(gpudev_close(device));
    CHECK_OK(gpudev_flag_set(flag, 1));
    CHECK_OK(gpudev_flag_destroy(flag));
    CHECK_OK(gpudev_close(NULL));
}

static void older_and_newer_struct_sizes_are_accepted(void)
{
    gpudev_device *device = open_test_device();
    gpudev_info info;
    struct {
        gpudev_mem_limits known;
        uint64_t newer;
    } limits = {.known.struct_size = sizeof(limits)};

    memset(&info, 0x55, sizeof(info));
    info.struct_size = offsetof(gpudev_info, page_size);
    CHECK_OK(gpudev_info_get(device, &info));
    CHECK(info.total_memory > 0 && info.capabilities == 0x55555555);
    info.struct_size = 0;
    CHECK_ERROR(gpudev_info_get(device, &info), EINVAL, "struct_size");
    CHECK_ERROR(gpudev_info_get(device, NULL), EINVAL, "gpudev_info is null");

    CHECK_OK(gpudev_mem_limits_set(device, &limits.known));
    limits.newer = 1;
    CHECK_ERROR(gpudev_mem_limits_set(device, &limits.known), E2BIG, "newer");
    CHECK_OK(gpudev_attributes(device, NULL, 0));
    CHECK_ERROR(gpudev_require(device, 1u << 30), ENOTSUP, "lacks");
    CHECK_OK(gpudev_close(device));
}

static void *set_other_error(void *unused)
{
    CHECK(gpudev_last_error()[0] == 0);
    CHECK_ERROR(gpudev_fail(EPERM, "worker"), EPERM, "worker");
    return unused;
}

static void error_message_is_thread_local(void)
{
    pthread_t thread;

    gpudev_fail(EIO, "main");
    CHECK(!pthread_create(&thread, NULL, set_other_error, NULL) && !pthread_join(thread, NULL));
    CHECK(!strcmp(gpudev_last_error(), "main"));
}

static gpudev_subscription *subscription;

static void count_until_removed(uint32_t event_type, const gpudev_info *info, void *counts)
{
    CHECK(info->id != 0);
    ((int *)counts)[event_type]++;
    if (event_type == GPUDEV_DEVICE_REMOVED)
        CHECK_OK(gpudev_unsubscribe(subscription));
}

static void child_device_outlives_parent_handle_and_raises_events(void)
{
    gpudev_info parent_info = {.struct_size = sizeof(parent_info)}, child_info = parent_info;
    gpudev_device *parent, *child;
    int counts[2] = {0};

    CHECK_OK(gpudev_subscribe(count_until_removed, counts, &subscription));
    parent = open_test_device();
    CHECK_OK(gpudev_open_child(parent, NULL, &child));
    CHECK_OK(gpudev_info_get(parent, &parent_info));
    CHECK_OK(gpudev_close(parent));
    CHECK_OK(gpudev_info_get(child, &child_info));
    CHECK(child_info.parent_id == parent_info.id && !strcmp(child_info.name, parent_info.name));
    CHECK_OK(gpudev_mem_free(child, allocate_memory(child, GPUDEV_MEM_POOLED, 1)));
    CHECK_OK(gpudev_close(child));
    CHECK(counts[GPUDEV_DEVICE_NEW] == 2 && counts[GPUDEV_DEVICE_REMOVED] == 1);
}

static void count_leaks(int level, const char *line, void *leaks)
{
    *(int *)leaks += level == GPUDEV_LOG_WARNING && strstr(line, "still allocated");
}

static void close_frees_and_logs_leaks(void)
{
    gpudev_device *device = open_test_device();
    void *memory = allocate_memory(device, GPUDEV_MEM_POOLED, 100);
    gpudev_region region = {.struct_size = sizeof(region)};
    int leaks = 0;

    CHECK_OK(gpudev_set_log(GPUDEV_LOG_WARNING, count_leaks, &leaks));
    CHECK_OK(gpudev_close(device));
    CHECK_OK(gpudev_set_log(0, NULL, NULL));
    CHECK(leaks == 1 && gpudev_mem_lookup(memory, &region) == -ENOENT);
}

static gpudev_device *closed_at_exit;

static void close_at_exit(void)
{
    CHECK_OK(gpudev_close(closed_at_exit));
    CHECK(gpudev_close(closed_at_exit) == -EBADF);
}

static void forked_child_gets_echild_and_can_close(void)
{
    int status;

    closed_at_exit = open_test_device();
    CHECK(atexit(close_at_exit) == 0);
    if (fork() == 0) {
        CHECK_ERROR(gpudev_synchronize(closed_at_exit), ECHILD, "fork");
        close_at_exit();
        /*
         * Valgrind would report the parent's objects as leaks at exit, so the child ends with an
         * exec.
         */
        _exit(execlp("true", "true", (char *)NULL));
    }
    CHECK(wait(&status) > 0 && status == 0);
    CHECK_OK(gpudev_synchronize(closed_at_exit));
}

int main(void)
{
    RUN(open_reports_invalid_and_missing_devices);
    RUN(stale_and_mistyped_handles_are_rejected);
    RUN(older_and_newer_struct_sizes_are_accepted);
    RUN(error_message_is_thread_local);
    RUN(child_device_outlives_parent_handle_and_raises_events);
    RUN(close_frees_and_logs_leaks);
    RUN(forked_child_gets_echild_and_can_close);
    return 0;
}
