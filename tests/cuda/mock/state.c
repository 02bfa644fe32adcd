/* Objects, injected failures, devices and contexts. */
#include "mock.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct object *objects;
static long countdown;
static int failure_status;
static bool is_failure_sticky, is_capturing, is_capture_invalidated;
static struct { const char *name; long count; } call_counts[128];

enum { MAX_GPUS = 4, RELAXED = 2 };
static struct object *primary[MAX_GPUS];
static int retain_counts[MAX_GPUS];
static unsigned peers[MAX_GPUS];
static __thread struct object *stack[16];
static __thread int depth, capture_mode;

void report_misuse(const char *message) {
    fprintf(stderr, "the mock driver was misused: %s\n", message);
    abort();
}

struct object *create_object(enum kind kind) {
    struct object *object = malloc(sizeof *object);
    *object = (struct object){
        .next = objects, .kind = kind, .fd = -1, .device = get_current_device()};
    return objects = object;
}

struct object *require_object(enum kind kind, const void *handle) {
    for (struct object *object = objects; object; object = object->next)
        if (object == handle && object->kind == kind)
            return object;
    report_misuse("invalid handle");
}

void destroy_object(struct object *object) {
    struct object **link = &objects;
    while (object && *link && *link != object)
        link = &(*link)->next;
    if (*link != object || !object)
        report_misuse("released an object that the driver did not allocate");
    *link = object->next;
    if (object->fd >= 0)
        close(object->fd);
    if (object->bytes)
        munmap(object->bytes, object->size);
    free(object->text);
    free(object);
}

/* Returns an object that overlaps the range, or NULL. */
struct object *find_overlapping(enum kind kind, uint64_t address, size_t size) {
    for (struct object *o = objects; o; o = o->next)
        if (o->kind == kind && address < o->address + o->size && o->address < address + size)
            return o;
    return NULL;
}

size_t get_total_size(enum kind kind) {
    size_t total = 0;
    for (struct object *object = objects; object; object = object->next)
        total += object->kind == kind ? object->size : 0;
    return total;
}

void unmap_all(enum kind kind) {
    for (struct object *object = objects; object; object = object->next)
        if (object->kind == kind && object->bytes)
            munmap(object->bytes, object->size);
}

long get_setting(const char *name, long default_value) {
    const char *value = getenv(name);
    return value ? atol(value) : default_value;
}

/* Returns an H100's value, unless MOCK_<number> overrides it. */
int get_attribute(int number) {
    static const int defaults[153] = {
        [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [5] = INT32_MAX, [6] = 65535, [7] = 65535,
        [8] = 49152, [10] = 32, [16] = 132, [19] = 1, [39] = 2048, [41] = 1, [75] = 9,
        [91] = 1, [97] = 232448, [99] = 1, [102] = 1, [103] = 1, [110] = 1, [116] = 1, [117] = 1,
        [118] = 100, [124] = 1, [152] = -1,
    };
    char name[32];
    snprintf(name, sizeof name, "MOCK_%d", number);
    return get_setting(name, number < 153 ? defaults[number] : -1);
}

/* Attribute 91, which MOCK_NO_HOST_POINTER_GPU clears for a single GPU. */
bool can_use_host_pointer(int device) {
    return get_attribute(91) && device != get_setting("MOCK_NO_HOST_POINTER_GPU", -1);
}

int get_current_device(void) { return depth ? stack[depth - 1]->device : -1; }

bool has_peer(int device, int peer) { return peers[device] >> peer & 1; }

static long *find_call_counter(const char *name, bool add) {
    int i = 0;
    while (call_counts[i].name && strcmp(call_counts[i].name, name))
        i++;
    if (add)
        call_counts[i].name = name;
    return &call_counts[i].count;
}

int begin_call(const char *call, enum requirement requirement) {
    pthread_mutex_lock(&lock);
    ++*find_call_counter(call, true);
    if (requirement == NO_REQUIREMENT)
        return 0;
    if (requirement >= IN_CONTEXT && !depth)
        return INVALID_CONTEXT;
    if (requirement == OUTSIDE_CAPTURE && is_capturing && capture_mode != RELAXED) {
        is_capture_invalidated = true;
        return CAPTURE_INVALIDATED;
    }
    if (is_failure_sticky)
        return requirement >= IN_CONTEXT ? failure_status : 0;
    return countdown && --countdown == 0 ? failure_status : 0;
}

void end_call(const int *status) {
    (void)status;
    pthread_mutex_unlock(&lock);
}

/* Control functions for the tests. */

/* Fails the nth call from now, or none for 0. Returns the remainder of the previous countdown. */
long mock_inject_failure(long nth, int status) {
    CALL(NO_REQUIREMENT);
    long remaining = countdown;
    countdown = nth;
    failure_status = status;
    return remaining;
}

long mock_inject_sticky_error(int status) {
    CALL(NO_REQUIREMENT);
    failure_status = status;
    return is_failure_sticky = true;
}

long mock_get_call_count(const char *name) {
    CALL(NO_REQUIREMENT);
    return *find_call_counter(name, false);
}

long mock_get_object_count(void) {
    CALL(NO_REQUIREMENT);
    long count = 0;
    for (struct object *object = objects; object; object = object->next)
        count++;
    return count;
}

/* The driver API. */

int cuInit(unsigned flags) {
    CALL(MAY_FAIL);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return flags ? INVALID_VALUE : visible && !*visible ? 100 : get_setting("MOCK_INIT", 0);
}

int cuDriverGetVersion(int *version) {
    usleep(get_setting("MOCK_VERSION_DELAY_US", 0));
    CALL(MAY_FAIL);
    *version = get_setting("MOCK_VERSION", 13000);
    return 0;
}

int cuGetErrorString(int status, const char **text) {
    *text = status < 1000 ? "mock failure" : NULL;
    return *text ? 0 : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    CALL(MAY_FAIL);
    *count = get_setting("MOCK_GPUS", 1);
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    CALL(MAY_FAIL);
    *device = ordinal;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    CALL(MAY_FAIL);
    if (device == get_setting("MOCK_FAILING_GPU", -1))
        return INVALID_VALUE;
    snprintf(name, size, "Mock \"%d\"", device);
    return 0;
}

int cuDeviceGetPCIBusId(char *text, int size, int device) {
    CALL(MAY_FAIL);
    snprintf(text, size, "ABCD:%02X:00.0", 0xA0 + device);
    return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    CALL(MAY_FAIL);
    memset(uuid, 0x10 + device, 16);
    return 0;
}

int cuDeviceGetAttribute(int *value, int number, int device) {
    CALL(MAY_FAIL);
    *value = number == 91 ? can_use_host_pointer(device) : get_attribute(number);
    return *value < 0 || device < 0 ? INVALID_VALUE : 0;
}

int cuDevicePrimaryCtxRetain(struct object **context, int device) {
    CALL(MAY_FAIL);
    if (retain_counts[device]++ == 0)
        (primary[device] = create_object(CONTEXT))->device = device;
    *context = primary[device];
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    CALL(NO_REQUIREMENT);
    if (--retain_counts[device] <= 0) {
        destroy_object(primary[device]);
        primary[device] = NULL;
        peers[device] = 0;
    }
    return 0;
}

int cuCtxCreate_v2(struct object **context, unsigned flags, int device) {
    CALL(NO_REQUIREMENT);
    (*context = create_object(CONTEXT))->device = device;
    stack[depth++] = *context;
    return flags ? INVALID_VALUE : 0;
}

int cuCtxDestroy_v2(struct object *context) {
    CALL(NO_REQUIREMENT);
    depth -= depth && stack[depth - 1] == context;
    destroy_object(context);
    return 0;
}

/* The tests call this too, so it never fails. */
int cuCtxGetCurrent(struct object **context) {
    *context = depth ? stack[depth - 1] : NULL;
    return 0;
}

int cuCtxPushCurrent_v2(struct object *context) {
    CALL(MAY_FAIL);
    stack[depth++] = require_object(CONTEXT, context);
    return 0;
}

int cuCtxPopCurrent_v2(struct object **context) {
    if (!depth)
        report_misuse("popped an empty stack");
    *context = stack[--depth];
    return 0;
}

int cuCtxGetDevice(int *device) {
    CALL(IN_CONTEXT);
    *device = get_current_device();
    return 0;
}

int cuDeviceCanAccessPeer(int *can_access, int device, int peer) {
    CALL(MAY_FAIL);
    *can_access = device != peer && get_setting("MOCK_PEERS", 1);
    return 0;
}

int cuCtxEnablePeerAccess(struct object *peer, unsigned flags) {
    CALL(IN_CONTEXT);
    if (has_peer(get_current_device(), require_object(CONTEXT, peer)->device))
        return PEER_ALREADY_ENABLED;
    peers[get_current_device()] |= 1u << peer->device;
    return flags ? INVALID_VALUE : 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    CALL(*mode == RELAXED && capture_mode != RELAXED ? MAY_FAIL : NO_REQUIREMENT);
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

int cuStreamBeginCapture_v2(struct object *stream, int mode) {
    CALL(IN_CONTEXT);
    require_object(STREAM, stream);
    is_capturing = mode == 0;
    is_capture_invalidated = false;
    return 0;
}

int cuStreamEndCapture(struct object *stream, void **graph) {
    CALL(IN_CONTEXT);
    *graph = require_object(STREAM, stream);
    is_capturing = false;
    return is_capture_invalidated ? CAPTURE_INVALIDATED : 0;
}
