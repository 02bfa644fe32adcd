// Allocation and blocking copies through LLVM's offload plug-in. Usage: peer-omp [DEVICE]
#include "report.hpp"

#include <omp.h>

#include <random>

// A program with no target region loads the plug-ins itself, as llvm-omp-device-info does.
extern "C" void __tgt_register_lib(void *images);
extern "C" void __tgt_init_all_rtls();

constexpr size_t LARGE = 64 << 20;

static void *allocate(int device, size_t size)
{
    void *block = omp_target_alloc(size, device);
    require(block, "omp_target_alloc");
    return block;
}

static void report_alloc_free(int device, const char *name, size_t size, int calls)
{
    measure(name, "ns", [=] {
        return measure_ns_per_call(calls, [=] { omp_target_free(allocate(device, size), device); });
    });
}

static void report_copies(int device, const std::string &name, size_t size, int calls, bool on_huge_pages)
{
    char *sent = allocate_host_array<char>(LARGE, on_huge_pages), *received = allocate_host_array<char>(LARGE, on_huge_pages);
    std::generate(sent, sent + size, std::minstd_rand());
    void *block = allocate(device, size);
    auto time = [=](const char *direction, void *to, int to_device, void *from, int from_device) {
        bool small = size < 4096;
        measure("llvm.copy." + name + direction, small ? "us" : "GB/s", [=] {
            double ns = measure_ns_per_call(calls, [=] {
                int status = omp_target_memcpy(to, from, size, 0, 0, to_device, from_device);
                require(status == 0, "omp_target_memcpy");
            });
            return small ? ns / 1e3 : size / ns;
        });
    };
    time(".to_gpu", block, device, sent, omp_get_initial_device());
    time(".from_gpu", received, omp_get_initial_device(), block, device);
    require(std::equal(sent, sent + size, received), "the data read back equals the data written");
    omp_target_free(block, device);
}

int main(int argc, char **argv)
{
    static void *no_images[4];
    __tgt_register_lib(no_images);
    __tgt_init_all_rtls();
    int device = argc > 1 ? std::atoi(argv[1]) : 0;
    require(device >= 0 && device < omp_get_num_devices(), "the offload device exists");

    report_alloc_free(device, "llvm.alloc_free.small", 1024, 200000);
    report_alloc_free(device, "llvm.alloc_free.64MiB", LARGE, 200);
    report_copies(device, "64B", 64, 2000, false);
    report_copies(device, "64MiB", LARGE, 5, false);
    report_copies(device, "64MiB_huge_pages", LARGE, 5, true);
}
