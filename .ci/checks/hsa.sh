#!/usr/bin/env bash
# Runs the backend-independent tests on two HSA runtimes: our mock, and the independent SoftGPU.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch"/{mock,softgpu}
runtime=libhsa-runtime64.so.1

# Hide NVIDIA GPUs, so that GPU 0 belongs to the HSA runtime.
export GPUDEV_TEST_DEVICE=0 CUDA_VISIBLE_DEVICES=''

cc -shared -fPIC -O1 -pthread -Wall -Wextra -Werror tests/hsa/mock/*.c -o "$scratch/mock/$runtime"
LD_LIBRARY_PATH=$scratch/mock cargo test --test memory --test compute

cargo init -q --lib --vcs none --name fetch "$scratch/fetch"
(
    cd "$scratch/fetch"
    cargo add -q softgpu-hsa@=0.8.0
    cargo vendor -q
    cargo build -q --package softgpu-hsa --target-dir target
    cp target/debug/libhsa_runtime64.so "$scratch/softgpu/$runtime"
)
# SoftGPU ships newer headers than Debian's.
HSA_INCLUDE=$scratch/fetch/vendor/softgpu-hsa/include cargo test --lib hsa::header_check

clang-19 -target amdgcn-amd-amdhsa -mcpu=gfx1201 tests/hsa/add.s -o "$scratch/add.co"
export LD_LIBRARY_PATH=$scratch/softgpu SOFTGPU_PROFILE=$PWD/tests/hsa/softgpu.json
GPUDEV_TEST_CODE_OBJECT=$scratch/add.co cargo test --test hsa -- --ignored softgpu

unsupported_on_softgpu=(
    # It cannot lock host memory.
    registration::ranges_may_share_a_page_but_not_a_byte
    owner_is_returned_after_unregister_and_after_error
    registration_errors_convert_to_boxed_errors
    copies_run_between_host_registered_device_and_foreign_memory
    allocator_and_registry_match_the_model
    concurrent_allocations_keep_registry_consistent
    # It has 256 MiB, and at most 64 MiB in one allocation.
    large_escaped_buffer_is_released_immediately_on_idle_device
    # It cannot run compiled kernels.
    small_write_keeps_stream_order_and_copies_its_source
    a_grid_covers_every_work_item
    synchronized_launches_use_own_arguments_and_do_not_block_other_streams
    grids_outside_device_limits_are_rejected
    item_count_above_u32_is_covered_or_rejected
    stream_free_waits_only_for_its_stream
    event_blocks_waiting_stream
    stream_write_backlog_is_bounded
    queued_work_retains_buffers_after_stream_is_dropped
    pooled_streams_and_events_have_no_stale_state
)
cargo test --test memory --test compute -- --test-threads=1 "${unsupported_on_softgpu[@]/#/--skip=}"
