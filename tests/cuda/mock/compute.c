/* Streams, events, modules and flushes. */
#include "mock.h"

static size_t limits[3] = {1024, 0, 8 << 20};
static int dynamic_shared = 49152;

static int check_stream(struct object *stream) { return !require_object(STREAM, stream); }

int cuCtxSynchronize(void) {
    CALL(OUTSIDE_CAPTURE);
    return 0;
}

int cuCtxGetLimit(size_t *value, int limit) {
    CALL(IN_CONTEXT);
    *value = limits[limit];
    return 0;
}

int cuCtxSetLimit(int limit, size_t value) {
    CALL(OUTSIDE_CAPTURE);
    limits[limit] = value;
    return 0;
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    CALL(IN_CONTEXT);
    *least = 0;
    *greatest = -5;
    return 0;
}

int cuStreamCreateWithPriority(struct object **stream, unsigned flags, int priority) {
    CALL(IN_CONTEXT);
    if (flags != 1 || priority > 0)
        report_misuse("a stream was created without CU_STREAM_NON_BLOCKING");
    *stream = create_object(STREAM);
    return 0;
}

int cuStreamDestroy_v2(struct object *stream) {
    CALL(NO_REQUIREMENT);
    destroy_object(require_object(STREAM, stream));
    return 0;
}

int cuStreamQuery(struct object *stream) {
    CALL(OUTSIDE_CAPTURE);
    return check_stream(stream);
}

int cuStreamSynchronize(struct object *stream) {
    CALL(OUTSIDE_CAPTURE);
    return check_stream(stream);
}

int cuStreamWaitEvent(struct object *stream, struct object *event, unsigned flags) {
    CALL(IN_CONTEXT);
    return check_stream(stream) || !require_object(EVENT, event) || flags;
}

int cuMemcpyAsync(uint64_t destination, uint64_t source, size_t size, struct object *stream) {
    CALL(IN_CONTEXT);
    memcpy(translate_address(destination, size), translate_address(source, size), size);
    return check_stream(stream);
}

int cuMemsetD8Async(uint64_t destination, unsigned char byte, size_t size, struct object *stream) {
    CALL(IN_CONTEXT);
    memset(translate_address(destination, size), byte, size);
    return check_stream(stream);
}

int cuStreamWriteValue32_v2(struct object *stream, uint64_t word, uint32_t value, unsigned flags) {
    CALL(IN_CONTEXT);
    *(volatile uint32_t *)translate_address(word, 4) = value;
    return check_stream(stream) || flags;
}

int cuStreamBatchMemOp_v2(struct object *stream, unsigned count, int *operations, unsigned flags) {
    CALL(IN_CONTEXT);
    if (check_stream(stream) || count != 1 || operations[0] != 3 || flags)
        return INVALID_VALUE;
    return get_attribute(117) & 2 ? 0 : NOT_SUPPORTED;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    CALL(IN_CONTEXT);
    return target || scope != 100 ? INVALID_VALUE : get_attribute(117) & 1 ? 0 : NOT_SUPPORTED;
}

int cuEventCreate(struct object **event, unsigned flags) {
    CALL(IN_CONTEXT);
    if (flags != 2)
        report_misuse("an event was created without CU_EVENT_DISABLE_TIMING");
    *event = create_object(EVENT);
    return 0;
}

int cuEventDestroy_v2(struct object *event) {
    CALL(NO_REQUIREMENT);
    destroy_object(require_object(EVENT, event));
    return 0;
}

int cuEventRecord(struct object *event, struct object *stream) {
    CALL(IN_CONTEXT);
    return require_object(EVENT, event)->device != require_object(STREAM, stream)->device;
}

int cuCtxRecordEvent(struct object *context, struct object *event) {
    CALL(IN_CONTEXT);
    return require_object(EVENT, event)->device != require_object(CONTEXT, context)->device;
}

int cuEventQuery(struct object *event) {
    CALL(OUTSIDE_CAPTURE);
    return !require_object(EVENT, event);
}

int cuEventSynchronize(struct object *event) {
    CALL(OUTSIDE_CAPTURE);
    return !require_object(EVENT, event);
}

static char *find_error_log(unsigned count, const int *options, void **values) {
    for (unsigned i = 0; i < count; i++)
        if (options[i] == 5)
            return values[i];
    report_misuse("CU_JIT_ERROR_LOG_BUFFER is missing");
}

static int compile(const char *text, char *log) {
    if (!strstr(text, "nonsense"))
        return 0;
    strcpy(log, "ptxas: nonsense is not an instruction");
    return INVALID_PTX;
}

int cuLinkCreate_v2(unsigned count, int *options, void **values, struct object **link) {
    CALL(IN_CONTEXT);
    *link = create_object(LINK);
    (*link)->text = strdup("");
    (*link)->log = find_error_log(count, options, values);
    return 0;
}

int cuLinkAddData_v2(struct object *link, int type, char *text, size_t size) {
    CALL(IN_CONTEXT);
    char *before = require_object(LINK, link)->text;
    if (type != 1 || text[size - 1] || asprintf(&link->text, "%s%s", before, text) < 0)
        report_misuse("the PTX is not NUL-terminated");
    free(before);
    return compile(text, link->log);
}

int cuLinkComplete(struct object *link, char **image, size_t *size) {
    CALL(IN_CONTEXT);
    *size = strlen(*image = require_object(LINK, link)->text);
    return 0;
}

int cuLinkDestroy(struct object *link) {
    CALL(NO_REQUIREMENT);
    destroy_object(require_object(LINK, link));
    return 0;
}

int cuModuleLoadDataEx(struct object **module, char *image, unsigned n, int *keys, void **values) {
    CALL(OUTSIDE_CAPTURE);
    int status = compile(image, find_error_log(n, keys, values));
    if (!status)
        (*module = create_object(MODULE))->text = strdup(image);
    return status;
}

int cuModuleUnload(struct object *module) {
    CALL(NO_REQUIREMENT);
    destroy_object(require_object(MODULE, module));
    return 0;
}

int cuModuleGetFunction(struct object **function, struct object *module, const char *name) {
    CALL(IN_CONTEXT);
    *function = require_object(MODULE, module);
    return strstr(module->text, name) ? 0 : NOT_FOUND;
}

int cuModuleGetGlobal_v2(void) {
    CALL(IN_CONTEXT);
    return NOT_FOUND;
}

int cuFuncLoad(struct object *function) {
    CALL(IN_CONTEXT);
    return !require_object(MODULE, function);
}

int cuFuncGetAttribute(int *value, int which, struct object *function) {
    CALL(IN_CONTEXT);
    *value = which == 0 ? 1024 : 0;
    return !require_object(MODULE, function);
}

int cuFuncSetAttribute(struct object *function, int which, int value) {
    CALL(IN_CONTEXT);
    dynamic_shared = value;
    return !require_object(MODULE, function) || which != 8 || value > get_attribute(97);
}

int cuLaunchKernel(struct object *function, int bx, int by, int bz, int tx, int ty, int tz,
                   int shared, struct object *stream) {
    CALL(IN_CONTEXT);
    if (!bx || !by || !bz || tx * ty * tz > 1024 || shared > dynamic_shared)
        return INVALID_VALUE;
    return !require_object(MODULE, function) || check_stream(stream);
}
