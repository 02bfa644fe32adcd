// Timing and output, shared by the programs that measure other libraries.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

constexpr int RUNS = 5;

inline void require(bool condition, const char *description)
{
    if (!condition) {
        std::fprintf(stderr, "failed: %s\n", description);
        std::_Exit(1);
    }
}

// Zeroed, pageable memory that is never freed. `count` elements fill whole huge pages.
template <class T> T *allocate_host_array(size_t count, bool on_huge_pages = true)
{
    size_t size = count * sizeof(T);
    void *memory = std::aligned_alloc(2 << 20, size);
    require(memory && madvise(memory, size, on_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE) == 0,
            "host memory");
    return static_cast<T *>(std::memset(memory, 0, size));
}

inline double now_ns()
{
    using namespace std::chrono;
    return duration<double, std::nano>(steady_clock::now().time_since_epoch()).count();
}

inline double get_quantile(std::vector<double> samples, double fraction)
{
    std::sort(samples.begin(), samples.end());
    return samples[static_cast<size_t>(fraction * (samples.size() - 1))];
}

inline void report(const std::string &name, const char *unit, const std::vector<double> &runs)
{
    std::printf("{\"name\":\"%s\",\"unit\":\"%s\",\"median\":%.5g,\"min\":%.5g,\"max\":%.5g}\n",
                name.c_str(), unit, get_quantile(runs, 0.5), get_quantile(runs, 0), get_quantile(runs, 1));
    std::fflush(stdout);
}

// Reports what `run` returns, leaving out a first run that warms up.
template <class Run> void measure(const std::string &name, const char *unit, Run run)
{
    run();
    std::vector<double> runs(RUNS);
    std::generate(runs.begin(), runs.end(), run);
    report(name, unit, runs);
}

template <class Call> double measure_ns_per_call(int calls, Call call)
{
    double start = now_ns();
    for (int i = 0; i < calls; i++)
        call();
    return (now_ns() - start) / calls;
}
