// The kernels of ../compute/kernels.ptx, for AMD GPUs.

// Waits until the flag is not zero, or for 20 seconds of the 100 MHz clock.
__kernel void gate(__global atomic_uint *flag)
{
    ulong start = __builtin_amdgcn_s_memrealtime();
    while (!__opencl_atomic_load(flag, memory_order_acquire, memory_scope_all_svm_devices) &&
           __builtin_amdgcn_s_memrealtime() - start < 2000000000)
        ;
}

__kernel __attribute__((amdgpu_flat_work_group_size(1, 1024)))
void count(__global atomic_uint *total, ulong first, ulong items, uint amount)
{
    ulong index = (ulong)__builtin_amdgcn_workgroup_id_x() * __builtin_amdgcn_workgroup_size_x() +
                  __builtin_amdgcn_workitem_id_x();
    if (index >= first && index < items)
        __opencl_atomic_fetch_add(total, amount, memory_order_relaxed, memory_scope_device);
}
