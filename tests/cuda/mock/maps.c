/* GDRCopy, and the subset of Vulkan that a CPU mapping uses. They share a BAR of MOCK_BAR bytes. */
#include "mock.h"

static bool fits_bar(size_t size) {
    return get_total_size(BAR) + size <= (size_t)get_setting("MOCK_BAR", 1L << 40);
}

void *gdr_open(void) { return get_setting("MOCK_GDRDRV", 1) ? (void *)gdr_open : NULL; }

int gdr_close(void *gdr) { return !gdr; }

int gdr_pin_buffer(void *gdr, uint64_t address, size_t size, uint64_t token, uint32_t space,
                   struct object **pin) {
    CALL(MAY_FAIL);
    if (!gdr || token || space || address % GPU_PAGE || size % GPU_PAGE)
        return EINVAL;
    if (!fits_bar(size))
        return ENOMEM;
    translate_address(address, size);
    *pin = create_object(BAR);
    (*pin)->address = address;
    (*pin)->size = size;
    return 0;
}

int gdr_map(void *gdr, struct object *pin, char **start, size_t size) {
    CALL(MAY_FAIL);
    off_t offset;
    int fd = open_backing_file(require_object(BAR, pin)->address, &offset);
    *start = pin->bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    return close(fd) || !gdr;
}

int gdr_unmap(void *gdr, struct object *pin, char *start, size_t size) {
    CALL(NO_REQUIREMENT);
    require_object(BAR, pin)->bytes = NULL;
    return munmap(start, size) || !gdr;
}

int gdr_unpin_buffer(void *gdr, struct object *pin) {
    CALL(NO_REQUIREMENT);
    if (require_object(BAR, pin)->bytes)
        report_misuse("unpinned memory that is still mapped");
    destroy_object(pin);
    return !gdr;
}

enum { VK_MAP_FAILED = -5, VK_INVALID_EXTERNAL_HANDLE = -1000072003, MAPPABLE_TYPE = 2 };

struct chain { int type; void *next; };
struct id_properties { struct chain chain; char uuid[16]; };
struct import_fd { struct chain chain; int handle_type, fd; };
struct allocate { struct chain chain; uint64_t size; uint32_t memory_type; };
struct memory_properties { uint32_t count; struct { uint32_t flags, heap; } types[32]; };

static bool torn_down;

/* Unmaps everything shortly after exit has begun, as NVIDIA's driver does. */
static void tear_down(void) {
    usleep(50000);
    torn_down = true;
    unmap_all(BAR);
}

static int vkCreateInstance(void *create_info, void *allocator, void **instance) {
    atexit(tear_down);
    *instance = (void *)vkCreateInstance;
    return !create_info || allocator;
}

static int vkCreateDevice(void *physical, void *create_info, void *allocator, void **device) {
    *device = physical;
    return !create_info || allocator;
}

static void vkDestroyInstance(void) {}
static void vkDestroyDevice(void) {}

/* Lists another vendor's GPU first, and then the mock GPU. */
static int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, intptr_t *devices) {
    *count = 2;
    if (devices) {
        devices[0] = 0x77;
        devices[1] = 0x10;
    }
    return !instance;
}

static void vkGetPhysicalDeviceProperties2(intptr_t device, struct chain *properties) {
    memset(((struct id_properties *)properties->next)->uuid, device, 16);
}

/* Device-local, host-visible, and both. */
static void vkGetPhysicalDeviceMemoryProperties(intptr_t device, struct memory_properties *memory) {
    *memory = (struct memory_properties){device ? 3 : 0, {{1, 0}, {6, 1}, {7, 0}}};
}

static int vkAllocateMemory(intptr_t device, struct allocate *requested, void *allocator,
                            struct object **memory) {
    CALL(MAY_FAIL);
    struct import_fd *import = requested->chain.next;
    if (device != 0x10 || allocator || requested->memory_type != MAPPABLE_TYPE ||
        import->handle_type != 1)
        return VK_INVALID_EXTERNAL_HANDLE;
    (*memory = create_object(BAR))->fd = import->fd;
    return 0;
}

static int vkMapMemory(void *device, struct object *memory, uint64_t offset, uint64_t size,
                       int flags, char **start) {
    CALL(MAY_FAIL);
    size = lseek(require_object(BAR, memory)->fd, 0, SEEK_END);
    if (!device || offset || flags || !fits_bar(size))
        return VK_MAP_FAILED;
    memory->size = size;
    *start = memory->bytes = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
    return 0;
}

static int vkFreeMemory(void *device, struct object *memory) {
    CALL(NO_REQUIREMENT);
    if (torn_down)
        report_misuse("Vulkan was called after its exit handler");
    destroy_object(require_object(BAR, memory));
    return !device;
}

static void *vkGetDeviceProcAddr(void *device, const char *name);

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    (void)instance;
#define EXPORT(function) if (!strcmp(name, #function)) return (void *)function
    EXPORT(vkCreateInstance);
    EXPORT(vkDestroyInstance);
    EXPORT(vkEnumeratePhysicalDevices);
    EXPORT(vkGetPhysicalDeviceProperties2);
    EXPORT(vkGetPhysicalDeviceMemoryProperties);
    EXPORT(vkCreateDevice);
    EXPORT(vkDestroyDevice);
    EXPORT(vkGetDeviceProcAddr);
    EXPORT(vkAllocateMemory);
    EXPORT(vkMapMemory);
    EXPORT(vkFreeMemory);
    return NULL;
}

static void *vkGetDeviceProcAddr(void *device, const char *name) {
    return vkGetInstanceProcAddr(device, name);
}
