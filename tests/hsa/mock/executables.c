/* Loads code objects into a GPU's memory, and finds their dynamic symbols. */
#include "mock.h"
#include <elf.h>

/* Like the real reader, this keeps the caller's pointer and does not copy the file. */
struct reader {
    const char *file;
    atomic_int users;
};

struct executable {
    struct reader *reader;
    uint64_t gpu;
    char *base;
    bool is_frozen;
};

/* The mock stores a kernel's name in these reserved bytes of its descriptor. */
enum { NAME_IN_DESCRIPTOR = 24, MAX_NAME_SIZE = 20 };

const char *get_kernel_name(uint64_t gpu, uint64_t descriptor)
{
    const char *bytes = translate_address(gpu, (void *)descriptor, 64);
    REQUIRE(bytes);
    return bytes + NAME_IN_DESCRIPTOR;
}

static uint64_t allocate_handle(size_t size)
{
    mock_live_objects++;
    return (uint64_t)calloc(1, size);
}

static hsa_status_t free_handle(uint64_t handle)
{
    free((void *)handle);
    mock_live_objects--;
    return get_next_status();
}

hsa_status_t hsa_code_object_reader_create_from_memory(const void *file, size_t size,
                                                       hsa_code_object_reader_t *reader)
{
    MAY_FAIL();
    REQUIRE(size > sizeof(Elf64_Ehdr) && !memcmp(file, ELFMAG, SELFMAG));
    reader->handle = allocate_handle(sizeof(struct reader));
    ((struct reader *)reader->handle)->file = file;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t reader)
{
    REQUIRE(((struct reader *)reader.handle)->users == 0);
    return free_handle(reader.handle);
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t profile,
                                       hsa_default_float_rounding_mode_t rounding,
                                       const char *options, hsa_executable_t *executable)
{
    MAY_FAIL();
    REQUIRE(profile == HSA_PROFILE_FULL && !options);
    REQUIRE(rounding == HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT);
    executable->handle = allocate_handle(sizeof(struct executable));
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t handle, hsa_agent_t agent,
                                                   hsa_code_object_reader_t reader,
                                                   const char *options,
                                                   hsa_loaded_code_object_t *loaded)
{
    MAY_FAIL();
    struct executable *executable = (void *)handle.handle;
    REQUIRE(!executable->reader && !options && !loaded);
    const char *file = ((struct reader *)reader.handle)->file;
    const Elf64_Ehdr *header = (const void *)file;
    if (has_option("old") && header->e_ident[EI_ABIVERSION] > 2)
        return HSA_STATUS_ERROR_INVALID_CODE_OBJECT;

    const size_t size = 1 << 20;
    executable->reader = (void *)reader.handle;
    executable->reader->users++;
    executable->gpu = agent.handle;
    executable->base = allocate_region(agent.handle * POOL_KINDS + POOL_COARSE, size);
    char *bytes = translate_address(agent.handle, executable->base, size);
    const Elf64_Phdr *segment = (const void *)(file + header->e_phoff);
    for (int remaining = header->e_phnum; remaining > 0; remaining--, segment++) {
        REQUIRE(segment->p_vaddr + segment->p_memsz <= size);
        if (segment->p_type == PT_LOAD)
            memcpy(bytes + segment->p_vaddr, file + segment->p_offset, segment->p_filesz);
    }
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t handle, const char *options)
{
    MAY_FAIL();
    REQUIRE(!options);
    ((struct executable *)handle.handle)->is_frozen = true;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_destroy(hsa_executable_t handle)
{
    struct executable *executable = (void *)handle.handle;
    if (executable->reader) {
        executable->reader->users--;
        release_region(executable->base);
    }
    return free_handle(handle.handle);
}

/* A symbol's handle is its address. */
hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t handle, const char *name,
                                               const hsa_agent_t *agent,
                                               hsa_executable_symbol_t *found)
{
    MAY_FAIL();
    struct executable *executable = (void *)handle.handle;
    REQUIRE(executable->is_frozen && agent && agent->handle == executable->gpu);
    const char *file = executable->reader->file;
    const Elf64_Shdr *sections = (const void *)(file + ((const Elf64_Ehdr *)file)->e_shoff);
    const Elf64_Shdr *table = sections;
    while (table->sh_type != SHT_DYNSYM)
        table++;
    const char *names = file + sections[table->sh_link].sh_offset;
    const Elf64_Sym *symbol = (const void *)(file + table->sh_offset);
    for (size_t remaining = table->sh_size / sizeof *symbol; remaining > 0; remaining--, symbol++) {
        if (ELF64_ST_TYPE(symbol->st_info) != STT_OBJECT || strcmp(names + symbol->st_name, name))
            continue;
        found->handle = (uint64_t)executable->base + symbol->st_value;
        if (strstr(name, ".kd"))
            snprintf((char *)get_kernel_name(executable->gpu, found->handle), MAX_NAME_SIZE, "%s",
                     name);
        return HSA_STATUS_SUCCESS;
    }
    return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol,
                                            hsa_executable_symbol_info_t which, void *value)
{
    MAY_FAIL();
    REQUIRE(which == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT ||
            which == HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS);
    RETURN_VALUE(uint64_t, symbol.handle);
}
