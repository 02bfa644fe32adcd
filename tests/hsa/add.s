// out[i] = in[i] + addend, for one block. It is assembly because SoftGPU runs only a few
// instructions, and always passes the arguments' address in s[4:5].
.text
.globl add
.p2align 8
.type add, @function
add:
    s_load_b64 s[0:1], s[4:5], 0
    s_load_b64 s[2:3], s[4:5], 8
    s_load_b64 s[6:7], s[4:5], 16
    s_waitcnt 0
    v_lshlrev_b32 v1, 2, v0
    global_load_b32 v2, v1, s[2:3]
    s_waitcnt 0
    v_add_nc_u32 v2, s6, v2
    global_store_b32 v1, v2, s[0:1]
    s_endpgm

.rodata
.p2align 6
.amdhsa_kernel add
    .amdhsa_user_sgpr_dispatch_ptr 1
    .amdhsa_user_sgpr_queue_ptr 1
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_kernarg_size 24
    .amdhsa_next_free_sgpr 8
    .amdhsa_next_free_vgpr 3
    .amdhsa_wavefront_size32 1
.end_amdhsa_kernel

.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.target: amdgcn-amd-amdhsa--gfx1201
amdhsa.kernels:
  - .name: add
    .symbol: add.kd
    .kernarg_segment_size: 24
    .kernarg_segment_align: 8
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: 0
    .wavefront_size: 32
    .sgpr_count: 8
    .vgpr_count: 3
    .max_flat_workgroup_size: 1024
    .args:
      - {.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}
      - {.offset: 8, .size: 8, .value_kind: global_buffer, .address_space: global}
      - {.offset: 16, .size: 4, .value_kind: by_value}
.end_amdgpu_metadata
