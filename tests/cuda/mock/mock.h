/* A mock of NVIDIA's libraries. It validates memory, contexts and handles as strictly as the driver
 * documents, and runs no kernels. Work on a stream completes synchronously. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    PEER_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712,
    NOT_SUPPORTED = 801,
    CAPTURE_INVALIDATED = 901,
};

enum { GRANULARITY = 2 << 20, GPU_PAGE = 64 << 10, HOST_PAGE = 4096 };

enum kind {
    CONTEXT, STREAM, EVENT, MODULE, LINK, PHYSICAL, RESERVED, MAPPED, PLAIN, PINNED, HOST, BAR
};

/* A resource that the library allocates and the caller must release. */
struct object {
    struct object *next;
    enum kind kind;
    int device;
    uint64_t address;
    size_t size;
    /* Device memory: its memfd, its CPU address, and a bit for each device that has access. */
    int fd;
    char *bytes;
    unsigned access;
    bool imported;
    /* A module's or link's code, and a link's error log. */
    char *text, *log;
};

struct object *create_object(enum kind kind);
/* Both abort the process if the handle is invalid. */
struct object *require_object(enum kind kind, const void *handle);
void destroy_object(struct object *object);
struct object *find_overlapping(enum kind kind, uint64_t address, size_t size);
size_t get_total_size(enum kind kind);
void unmap_all(enum kind kind);
void report_misuse(const char *message) __attribute__((noreturn));

long get_setting(const char *name, long default_value);
int get_attribute(int number);
bool can_use_host_pointer(int device);
int get_current_device(void);
bool has_peer(int device, int peer);
char *translate_address(uint64_t address, size_t size);
int open_backing_file(uint64_t address, off_t *offset);

/* The preconditions of a call. A release has none, and never fails. */
enum requirement { NO_REQUIREMENT, MAY_FAIL, IN_CONTEXT, OUTSIDE_CAPTURE };
int begin_call(const char *call, enum requirement requirement);
void end_call(const int *status);

/* Starts every entry point: takes the lock, counts the call, and returns an injected failure. */
#define CALL(requirement)                                       \
    const int entry_status __attribute__((cleanup(end_call))) = \
        begin_call(__func__, requirement);                      \
    if (entry_status)                                           \
    return entry_status
