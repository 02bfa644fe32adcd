/*
 * The settings of one measurement, parsed from an argument such as "gpu,burst=23,queues=3". The
 * keys are the fields of `struct bench_config`, and the defaults are those of `gpudev bench`.
 */
#ifndef CONFIG_H
#define CONFIG_H

#include "check.h"

enum { MAX_BURST = 1024, MAX_QUEUES = 64, MAX_RUNS = 1000, HEADROOM = 128 };

struct bench_config {
    /* "host" or "gpu". */
    uint32_t location;
    /* `slots` is per queue, and is rounded down to a multiple of `burst`. */
    size_t burst, size, queues, slots, runs, milliseconds;
    size_t slot_size;
};

static void exit_out_of_range(const char *bench, const char *key, size_t min_value, size_t max_value)
{
    fprintf(stderr, "%s: %s takes a number from %zu to %zu\n", bench, key, min_value, max_value);
    exit(2);
}

static struct bench_config parse_config(const char *text)
{
    struct bench_config bench = {GPUDEV_ON_HOST, 32, 64, 1, 65536, 5, 200, 0};
    char *const keys[] = {"burst", "size", "queues", "slots", "runs", "milliseconds", "host", "gpu", NULL};
    const struct {
        size_t *value, min_value, max_value;
    } numbers[] = {
        {&bench.burst, 1, MAX_BURST},         {&bench.size, 16, 16000},   {&bench.queues, 1, MAX_QUEUES},
        {&bench.slots, MAX_BURST, 1u << 24}, {&bench.runs, 1, MAX_RUNS}, {&bench.milliseconds, 1, 60000},
    };
    const int host = sizeof(numbers) / sizeof(*numbers);
    char *copy = strdup(text), *rest = copy, *value;

    CHECK(copy);
    while (*rest) {
        int key = getsubopt(&rest, keys, &value);

        if (key < 0) {
            fprintf(stderr, "%s: unknown setting %s\n", text, value);
            exit(2);
        } else if (key >= host) {
            bench.location = key == host ? GPUDEV_ON_HOST : GPUDEV_ON_DEVICE;
        } else {
            size_t number = value ? strtoul(value, &value, 10) : 0;

            if (number < numbers[key].min_value || number > numbers[key].max_value || *value)
                exit_out_of_range(text, keys[key], numbers[key].min_value, numbers[key].max_value);
            *numbers[key].value = number;
        }
    }
    free(copy);
    bench.slots -= bench.slots % bench.burst;
    bench.slot_size = bench.size <= 2048 ? 2176 : (HEADROOM + bench.size + 127) / 128 * 128;
    return bench;
}

#endif
