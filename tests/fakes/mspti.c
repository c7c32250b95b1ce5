/* A fake libmspti.so. No package has its header. If CANN's is on the include path, that one is used. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __has_include(<mspti_activity.h>)
#define msptiActivityEnable declared_enable
#define msptiActivityDisable declared_disable
#define msptiActivityFlushAll declared_flush
#define msptiActivityGetNextRecord declared_next
#define msptiActivityRegisterCallbacks declared_register
#include <mspti_activity.h>
#undef msptiActivityEnable
#undef msptiActivityDisable
#undef msptiActivityFlushAll
#undef msptiActivityGetNextRecord
#undef msptiActivityRegisterCallbacks
#else
#define PACKED_RECORD typedef struct __attribute__((packed, aligned(8)))
struct device_stream {
    uint32_t deviceId, streamId;
};
PACKED_RECORD {
    uint32_t kind;
    uint64_t start, end;
    struct device_stream ds;
    uint64_t correlationId;
    const char *type, *name;
} msptiActivityKernel;
PACKED_RECORD {
    uint32_t kind, dataType;
    uint64_t count;
    struct device_stream ds;
    uint64_t start, end;
    const char *algType, *name, *commName;
    uint64_t correlationId;
} msptiActivityCommunication;
PACKED_RECORD {
    uint32_t kind, copyKind;
    uint64_t bytes, start, end;
    uint32_t deviceId, streamId;
    uint64_t correlationId;
    uint8_t isAsync;
} msptiActivityMemcpy;
#endif

enum { KERNEL = 2, MEMCPY = 7, COLLECTIVE = 9, BFLOAT16 = 11, HOST_TO_DEVICE = 2 };

uint64_t fake_enabled_kind_mask;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void (*request_buffer)(uint8_t **, size_t *, size_t *);
static void (*complete_buffer)(uint8_t *, size_t, size_t);
static uint8_t *buffer;
static size_t size, used_bytes;
static uint64_t correlation_id;
static int has_subscriber;

static size_t get_record_size(uint32_t kind) {
    return kind == KERNEL   ? sizeof(msptiActivityKernel)
           : kind == MEMCPY ? sizeof(msptiActivityMemcpy)
                            : sizeof(msptiActivityCommunication);
}

static void deliver_buffer(void) {
    if (buffer)
        complete_buffer(buffer, size, used_bytes);
    buffer = NULL;
    used_bytes = 0;
}

static void add_record(uint32_t kind, const void *record) {
    pthread_mutex_lock(&lock);
    if (fake_enabled_kind_mask >> kind & 1) {
        if (used_bytes >= 0.8 * size)
            deliver_buffer();
        if (!buffer)
            request_buffer(&buffer, &size, &(size_t){0});
        memcpy(buffer + used_bytes, record, get_record_size(kind));
        used_bytes += get_record_size(kind);
    }
    pthread_mutex_unlock(&lock);
}

/* Adds a kernel, a collective and a copy. Only the copy has the job's device ordinal. */
void fake_step(uint32_t driver_device, uint32_t job_device) {
    uint64_t id = ++correlation_id;
    uint64_t base_ns = 1800000000000000000 + 1000 * id;
    msptiActivityKernel kernel = {
        .kind = KERNEL, .start = base_ns, .end = base_ns + 10, .ds = {driver_device, 3},
        .correlationId = id, .type = "KERNEL_AIVEC", .name = "Add",
    };
    msptiActivityCommunication collective = {
        .kind = COLLECTIVE, .dataType = BFLOAT16, .count = 512, .ds = {driver_device, 4},
        .start = base_ns + 20, .end = base_ns + 30, .algType = "MESH", .name = "hcom_allReduce_",
        .commName = "group_name_0", .correlationId = id,
    };
    msptiActivityMemcpy copy = {
        .kind = MEMCPY, .copyKind = HOST_TO_DEVICE, .bytes = 64, .start = base_ns + 40, .end = base_ns + 50,
        .deviceId = job_device, .streamId = 5, .correlationId = id, .isAsync = 1,
    };
    add_record(KERNEL, &kernel);
    add_record(COLLECTIVE, &collective);
    add_record(MEMCPY, &copy);
}

int msptiSubscribe(void **handle, void *callback, void *data) {
    if (has_subscriber)
        return 2;
    *handle = &has_subscriber;
    has_subscriber = 1;
    return 0;
}

int msptiUnsubscribe(void *handle) {
    if (handle != &has_subscriber)
        return 1;
    has_subscriber = 0;
    return 0;
}

int msptiActivityRegisterCallbacks(void *new_request, void *new_complete) {
    request_buffer = new_request;
    complete_buffer = new_complete;
    return 0;
}

int msptiActivityEnable(int kind) {
    if (kind >= 4 && kind <= 7 && !strstr(getenv("LD_PRELOAD") ?: "", "libmspti.so"))
        return 6;
    fake_enabled_kind_mask |= 1ull << kind;
    return 0;
}

int msptiActivityDisable(int kind) {
    fake_enabled_kind_mask &= ~(1ull << kind);
    return 0;
}

int msptiActivityFlushAll(uint32_t flag) {
    pthread_mutex_lock(&lock);
    deliver_buffer();
    pthread_mutex_unlock(&lock);
    return 0;
}

int msptiActivityGetNextRecord(uint8_t *bytes, size_t valid_bytes, void **record) {
    static _Thread_local size_t offset;
    if (offset >= valid_bytes) {
        offset = 0;
        return 3;
    }
    *record = bytes + offset;
    offset += get_record_size(*(uint32_t *)*record);
    return 0;
}
