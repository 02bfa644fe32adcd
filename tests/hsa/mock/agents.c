/* The system, its agents and their pools. */
#include "mock.h"

/* These constants are newer than Debian's headers. */
enum { DMABUF_SUPPORTED = 0x204, MEMORY_AVAIL = 0xa015, NEAREST_CPU = 0xa113 };

atomic_long mock_calls, mock_failing_call, mock_live_objects;
volatile uint32_t mock_flush_register;

static const char *const isa_names[] = {
    [GFX942] = "amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-",
    [GFX90A] = "amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-",
    [GFX1100] = "amdgcn-amd-amdhsa--gfx1100",
};

hsa_status_t get_next_status(void)
{
    return ++mock_calls == mock_failing_call ? HSA_STATUS_ERROR : HSA_STATUS_SUCCESS;
}

bool has_option(const char *option)
{
    const char *options = getenv("MOCK_HSA");
    return options && strstr(options, option);
}

bool is_gpu(uint64_t agent)
{
    REQUIRE(agent >= FAR_CPU && agent <= GFX1100);
    return agent >= GFX942;
}

bool has_peer_access(uint64_t agent, uint64_t owner)
{
    if (agent == owner || !is_gpu(owner))
        return true;
    return is_gpu(agent) ? agent != GFX1100 && owner != GFX1100 : !has_option("small_bar");
}

hsa_status_t hsa_init(void)
{
    return get_next_status();
}

hsa_status_t hsa_status_string(hsa_status_t status, const char **text)
{
    if (status != HSA_STATUS_ERROR && status != HSA_STATUS_ERROR_EXCEPTION)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    *text = status == HSA_STATUS_ERROR ? "injected failure" : "hardware exception";
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_get_info(hsa_system_info_t which, void *value)
{
    MAY_FAIL();
    switch ((int)which) {
    case HSA_SYSTEM_INFO_VERSION_MAJOR: RETURN_VALUE(uint16_t, 1);
    case HSA_SYSTEM_INFO_VERSION_MINOR: RETURN_VALUE(uint16_t, 14);
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: RETURN_VALUE(uint64_t, 1000000);
    case DMABUF_SUPPORTED: RETURN_VALUE(bool, !has_option("old"));
    }
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data)
{
    MAY_FAIL();
    uint64_t last = has_option("no_gpu") ? NEAR_CPU : GFX1100;
    for (uint64_t agent = FAR_CPU; agent <= last; agent++)
        REQUIRE(visit((hsa_agent_t){agent}, data) == HSA_STATUS_SUCCESS);
    return HSA_STATUS_SUCCESS;
}

static hsa_status_t return_string(void *value, size_t size, const char *text)
{
    strncpy(value, text, size);
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t which, void *value)
{
    static const uint16_t max_block[3] = {1024, 1024, 1024};
    uint64_t id = agent.handle;
    MAY_FAIL();
    if (id == GFX90A && has_option("failing_agent"))
        return HSA_STATUS_ERROR;
    if (id == GFX90A && has_option("failing_name") && which == HSA_AGENT_INFO_NAME)
        return HSA_STATUS_ERROR;
    if (has_option("old") && (int)which >= MEMORY_AVAIL)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    switch ((int)which) {
    case HSA_AGENT_INFO_DEVICE:
        RETURN_VALUE(hsa_device_type_t, is_gpu(id) ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU);
    case HSA_AGENT_INFO_NAME: return return_string(value, 64, "gfx");
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: return return_string(value, 64, "Mock GPU");
    case HSA_AMD_AGENT_INFO_UUID:
        return return_string(value, 21, id == GFX942 ? "GPU-0123456789abcdef" : "GPU-XX");
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM:
        memcpy(value, max_block, sizeof max_block);
        return HSA_STATUS_SUCCESS;
    case HSA_AGENT_INFO_ISA: RETURN_VALUE(hsa_isa_t, id);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE: RETURN_VALUE(uint32_t, 64);
    case HSA_AGENT_INFO_QUEUE_MIN_SIZE: RETURN_VALUE(uint32_t, 64);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT: RETURN_VALUE(uint32_t, 304);
    case HSA_AMD_AGENT_INFO_DOMAIN: RETURN_VALUE(uint32_t, 0xab);
    case HSA_AMD_AGENT_INFO_BDFID: RETURN_VALUE(uint32_t, id << 8 | 0x1f << 3 | 2);
    case HSA_AMD_AGENT_INFO_HDP_FLUSH:
        RETURN_VALUE(hsa_amd_hdp_flush_t, (uint32_t *)&mock_flush_register, NULL);
    case MEMORY_AVAIL: RETURN_VALUE(uint64_t, get_free_bytes(id));
    case NEAREST_CPU: RETURN_VALUE(hsa_agent_t, NEAR_CPU);
    }
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t which, void *value)
{
    MAY_FAIL();
    const char *name = isa_names[isa.handle];
    if (which == HSA_ISA_INFO_NAME_LENGTH)
        RETURN_VALUE(uint32_t, strlen(name));
    REQUIRE(which == HSA_ISA_INFO_NAME);
    memcpy(value, name, strlen(name));
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_agent_iterate_memory_pools(
    hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void *), void *data)
{
    MAY_FAIL();
    for (int kind = 0; kind < POOL_KINDS; kind++) {
        hsa_amd_memory_pool_t pool = {agent.handle * POOL_KINDS + kind};
        if (kind == POOL_FINE && is_gpu(agent.handle) && has_option("no_fine_grain"))
            continue;
        if (kind != (is_gpu(agent.handle) ? POOL_KERNARG : POOL_GROUP))
            REQUIRE(visit(pool, data) == HSA_STATUS_SUCCESS);
    }
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool,
                                          hsa_amd_memory_pool_info_t which, void *value)
{
    static const uint32_t flags[POOL_KINDS] = {
        [POOL_KERNARG] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT |
                         HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
        [POOL_FINE] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
        [POOL_COARSE] = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
    };
    int kind = pool.handle % POOL_KINDS;
    bool is_group = kind == POOL_GROUP;
    MAY_FAIL();
    switch ((int)which) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
        RETURN_VALUE(hsa_amd_segment_t, is_group ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: RETURN_VALUE(uint32_t, flags[kind]);
    case HSA_AMD_MEMORY_POOL_INFO_SIZE:
        RETURN_VALUE(size_t, is_group ? GROUP_MEMORY : DEVICE_MEMORY);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED: RETURN_VALUE(bool, !is_group);
    case HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT: RETURN_VALUE(size_t, 4096);
    case HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL:
        RETURN_VALUE(bool, !is_gpu(pool.handle / POOL_KINDS));
    }
    return HSA_STATUS_ERROR_INVALID_ARGUMENT;
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t which, void *value)
{
    MAY_FAIL();
    REQUIRE(which == HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS);
    if (has_peer_access(agent.handle, pool.handle / POOL_KINDS))
        RETURN_VALUE(hsa_amd_memory_pool_access_t,
                     HSA_AMD_MEMORY_POOL_ACCESS_DISALLOWED_BY_DEFAULT);
    RETURN_VALUE(hsa_amd_memory_pool_access_t, HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED);
}
