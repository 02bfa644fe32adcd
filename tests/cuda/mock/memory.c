/* Memory. A device address is a PROT_NONE range; the contents are in a memfd. */
#include "mock.h"

struct location { int type, id; };
struct properties { int type, handle_types; struct location location; };
struct access { struct location location; int flags; };

static size_t get_memory_size(void) { return get_setting("MOCK_MEMORY", 1L << 30); }

static size_t get_free_size(void) {
    return get_memory_size() - get_total_size(PHYSICAL) - get_total_size(PLAIN);
}

static int create_file(size_t size) {
    int fd = memfd_create("mock", 0);
    if (fd < 0 || ftruncate(fd, size))
        report_misuse("no file descriptor is available");
    return fd;
}

static uint64_t reserve_range(size_t size, size_t alignment) {
    char *range = mmap(0, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t skip = -(uintptr_t)range % alignment;
    munmap(range, skip);
    munmap(range + skip + size, alignment - skip);
    return (uintptr_t)range + skip;
}

static void attach_file(struct object *memory, int fd, size_t size) {
    memory->fd = fd;
    memory->size = size;
    memory->bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

static struct object *find_device_memory(uint64_t address) {
    struct object *mapped = find_overlapping(MAPPED, address, 1);
    return mapped ? mapped : find_overlapping(PLAIN, address, 1);
}

/* The offset of a plain allocation in its first page: the driver guarantees no larger alignment. */
enum { PLAIN_OFFSET = 256 };

/* Returns the CPU address of a range. An address outside device memory is a host address. */
char *translate_address(uint64_t address, size_t size) {
    struct object *memory = find_device_memory(address);
    if (memory && address + size > memory->address + memory->size)
        report_misuse("a range exceeds its allocation");
    return memory ? memory->bytes + (address - memory->address) : (char *)address;
}

/* Returns a new descriptor for the device memory at `address`, and the offset in that file. */
int open_backing_file(uint64_t address, off_t *offset) {
    struct object *memory = find_device_memory(address);
    *offset = address - memory->address;
    return dup(memory->fd);
}

long mock_can_access(int device, uint64_t address) {
    CALL(NO_REQUIREMENT);
    struct object *memory = find_device_memory(address);
    /* For host memory, these are the rules of cuMemHostAlloc and cuMemHostRegister in cuda.h. */
    if (find_overlapping(HOST, address, 1))
        return get_attribute(41);
    if (!memory)
        return find_overlapping(PINNED, address, 1) && can_use_host_pointer(device);
    if (memory->kind == MAPPED)
        return memory->access >> device & 1;
    return memory->device == device || has_peer(device, memory->device);
}

long mock_read_byte(uint64_t address) {
    CALL(NO_REQUIREMENT);
    return *(unsigned char *)translate_address(address, 1);
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    CALL(MAY_FAIL);
    *bytes = get_memory_size();
    return device < 0;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    CALL(IN_CONTEXT);
    *free_bytes = get_free_size();
    *total_bytes = get_memory_size();
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    CALL(OUTSIDE_CAPTURE);
    if (size > get_free_size() || size + PLAIN_OFFSET > get_free_size())
        return OUT_OF_MEMORY;
    struct object *memory = create_object(PLAIN);
    attach_file(memory, create_file(size + PLAIN_OFFSET), size + PLAIN_OFFSET);
    memory->address = reserve_range((memory->size + GPU_PAGE - 1) / GPU_PAGE * GPU_PAGE, GPU_PAGE);
    *address = memory->address + PLAIN_OFFSET;
    return 0;
}

int cuMemFree_v2(uint64_t address) {
    CALL(NO_REQUIREMENT);
    struct object *memory = find_overlapping(PLAIN, address, 1);
    if (!memory || memory->address + PLAIN_OFFSET != address ||
        find_overlapping(BAR, address, memory->size - PLAIN_OFFSET))
        report_misuse("cuMemFree of an invalid address, or of pinned memory");
    munmap((void *)memory->address, (memory->size + GPU_PAGE - 1) / GPU_PAGE * GPU_PAGE);
    destroy_object(memory);
    return 0;
}

int cuPointerSetAttribute(const unsigned *value, int which, uint64_t address) {
    CALL(IN_CONTEXT);
    return *value == 1 && which == 6 && find_overlapping(PLAIN, address, 1) ? 0 : NOT_SUPPORTED;
}

int cuMemHostRegister_v2(char *start, size_t size, unsigned flags) {
    CALL(OUTSIDE_CAPTURE);
    if (flags != 3)
        report_misuse("a registration is not portable and mapped");
    if (find_overlapping(PINNED, (uintptr_t)start, size))
        return ALREADY_REGISTERED;
    struct object *pinned = create_object(PINNED);
    pinned->address = (uintptr_t)start;
    pinned->size = size;
    return 0;
}

int cuMemHostUnregister(char *start) {
    CALL(NO_REQUIREMENT);
    destroy_object(find_overlapping(PINNED, (uintptr_t)start, 1));
    return 0;
}

int cuMemHostAlloc(char **start, size_t size, unsigned flags) {
    CALL(OUTSIDE_CAPTURE);
    if (flags != 3)
        report_misuse("a host allocation is not portable and mapped");
    size += PLAIN_OFFSET;
    char *bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return OUT_OF_MEMORY;
    struct object *memory = create_object(HOST);
    memory->address = (uintptr_t)(memory->bytes = bytes);
    memory->size = size;
    *start = bytes + PLAIN_OFFSET;
    return 0;
}

int cuMemFreeHost(char *start) {
    CALL(NO_REQUIREMENT);
    struct object *memory = find_overlapping(HOST, (uintptr_t)start, 1);
    if (!memory || memory->bytes + PLAIN_OFFSET != start)
        report_misuse("cuMemFreeHost of an invalid address");
    destroy_object(memory);
    return 0;
}

int cuMemGetAllocationGranularity(size_t *granularity, const struct properties *requested,
                                  int which) {
    CALL(MAY_FAIL);
    *granularity = GRANULARITY;
    return requested->type == 1 && which == 0 && get_attribute(102) ? 0 : NOT_SUPPORTED;
}

int cuMemCreate(struct object **handle, size_t size, const struct properties *requested,
                long flags) {
    CALL(MAY_FAIL);
    if (!get_attribute(102) || (requested->handle_types && !get_attribute(103)))
        return NOT_SUPPORTED;
    if (flags || size % GRANULARITY || requested->location.type != 1)
        return INVALID_VALUE;
    if (size > get_free_size())
        return OUT_OF_MEMORY;
    attach_file(*handle = create_object(PHYSICAL), create_file(size), size);
    return 0;
}

int cuMemRelease(struct object *handle) {
    CALL(NO_REQUIREMENT);
    destroy_object(require_object(PHYSICAL, handle));
    return 0;
}

int cuMemAddressReserve(uint64_t *address, size_t size, size_t align, uint64_t hint, long flags) {
    CALL(MAY_FAIL);
    if (hint || flags)
        return INVALID_VALUE;
    struct object *range = create_object(RESERVED);
    range->size = size;
    *address = range->address = reserve_range(size, align ? align : GRANULARITY);
    return 0;
}

int cuMemAddressFree(uint64_t address, size_t size) {
    CALL(NO_REQUIREMENT);
    if (find_overlapping(MAPPED, address, size))
        report_misuse("freed addresses that are still mapped");
    destroy_object(find_overlapping(RESERVED, address, size));
    return munmap((void *)address, size);
}

int cuMemMap(uint64_t address, size_t size, size_t offset, struct object *handle, long flags) {
    CALL(MAY_FAIL);
    if (offset || flags || size != require_object(PHYSICAL, handle)->size ||
        !find_overlapping(RESERVED, address, 1))
        return INVALID_VALUE;
    struct object *mapped = create_object(MAPPED);
    mapped->address = address;
    attach_file(mapped, dup(handle->fd), size);
    return 0;
}

int cuMemUnmap(uint64_t address, size_t size) {
    CALL(NO_REQUIREMENT);
    if (find_overlapping(BAR, address, size))
        report_misuse("unmapped memory that is still pinned");
    destroy_object(find_overlapping(MAPPED, address, size));
    return 0;
}

int cuMemSetAccess(uint64_t address, size_t size, const struct access *access, size_t count) {
    CALL(MAY_FAIL);
    struct object *mapped = find_overlapping(MAPPED, address, size);
    if (!mapped || mapped->size != size || count != 1 || access->flags != 3)
        return INVALID_VALUE;
    mapped->access |= 1u << access->location.id;
    return 0;
}

int cuMemExportToShareableHandle(int *fd, struct object *handle, int type, long flags) {
    CALL(MAY_FAIL);
    if (type != 1 || flags || require_object(PHYSICAL, handle)->imported)
        return INVALID_VALUE;
    return (*fd = dup(handle->fd)) < 0 ? OUT_OF_MEMORY : 0;
}

int cuMemImportFromShareableHandle(struct object **handle, void *fd, int type) {
    CALL(MAY_FAIL);
    struct stat file;
    if (type != 1 || !fd || fstat((intptr_t)fd, &file) || !file.st_size ||
        file.st_size % GRANULARITY)
        return INVALID_VALUE;
    attach_file(*handle = create_object(PHYSICAL), dup((intptr_t)fd), file.st_size);
    (*handle)->imported = true;
    return 0;
}

/* A memfd cannot alias part of another, so a partial range is exported as a copy. */
int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t size, int type, long flags) {
    CALL(IN_CONTEXT);
    struct object *memory = find_device_memory(address);
    if (!memory || type != 1 || flags || address % HOST_PAGE || size % HOST_PAGE)
        return INVALID_VALUE;
    if (size > (size_t)get_setting("MOCK_BAR", get_memory_size()))
        return OUT_OF_MEMORY;
    if (address == memory->address && size == memory->size &&
        !get_setting("MOCK_INCOHERENT_MMAP", 0))
        return (*fd = dup(memory->fd)) < 0;
    return pwrite(*fd = create_file(size), translate_address(address, size), size, 0) < 0;
}
