/* The Ascend back end. The tap is in LD_PRELOAD, and starts when the runtime notifies its profiling library
 * that it has opened a device. mspti then delivers activity records. The constants and offsets are from
 * mspti_activity.h. */
#include "tap.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { ACTIVITY_KERNEL = 2, ACTIVITY_MEMCPY = 7, ACTIVITY_COLLECTIVE = 9 };
enum { RESULT_MULTIPLE_SUBSCRIBERS = 2, RESULT_INTERNAL_ERROR = 999 };
enum { FLUSH_FINISHED = 0, FLUSH_FORCED = 1 };
/* Byte offsets in activity records. */
enum {
    KIND_OFFSET = 0,
    KERNEL_START_OFFSET = 4,
    KERNEL_END_OFFSET = 12,
    KERNEL_DEVICE_OFFSET = 20,
    KERNEL_STREAM_OFFSET = 24,
    KERNEL_CORRELATION_OFFSET = 28,
    KERNEL_TYPE_OFFSET = 36,
    KERNEL_NAME_OFFSET = 44,
    COLLECTIVE_DATA_TYPE_OFFSET = 4,
    COLLECTIVE_COUNT_OFFSET = 8,
    COLLECTIVE_DEVICE_OFFSET = 16,
    COLLECTIVE_STREAM_OFFSET = 20,
    COLLECTIVE_START_OFFSET = 24,
    COLLECTIVE_END_OFFSET = 32,
    COLLECTIVE_NAME_OFFSET = 48,
    COLLECTIVE_GROUP_OFFSET = 56,
    COLLECTIVE_CORRELATION_OFFSET = 64,
    MEMCPY_KIND_OFFSET = 4,
    MEMCPY_BYTES_OFFSET = 8,
    MEMCPY_START_OFFSET = 16,
    MEMCPY_END_OFFSET = 24,
    MEMCPY_DEVICE_OFFSET = 32,
    MEMCPY_STREAM_OFFSET = 36,
    MEMCPY_CORRELATION_OFFSET = 40,
    MEMCPY_IS_ASYNC_OFFSET = 48,
};

static const char OTHER_PROFILER_REASON[] = "another profiler has mspti";
static const char MSPROF_REASON[] = "msprof is profiling this job";

static struct {
    int (*Subscribe)(void **, void *, void *);
    int (*Unsubscribe)(void *);
    int (*ActivityRegisterCallbacks)(void *, void *);
    int (*ActivityEnable)(int);
    int (*ActivityDisable)(int);
    int (*ActivityFlushAll)(uint32_t);
    int (*ActivityGetNextRecord)(uint8_t *, size_t, void **);
} mspti;

static struct buffer_pool pool = {.buffer_size = (2 << 20) + BUFFER_SIZE_TAG};
static void *subscriber;
static int enabled_kinds[3];
static int enabled_kind_count;
static uint32_t visible_devices[MAX_DEVICES];

/* mspti fills one buffer at a time, and does not count the records that it drops when it has none. */
static void allocate_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = pool_allocate_buffer(&pool);
    *size = *buffer ? pool.buffer_size : 0;
    *max_records = 0;
    if (!*buffer && tap_is_running())
        frames_report_gap("there was no memory for mspti's buffer");
}

static uint64_t get_element_bytes(uint32_t data_type) {
    static const uint8_t sizes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16, 0, 1, 1, 1, 1};
    return data_type < ARRAY_LENGTH(sizes) ? sizes[data_type] : 0;
}

static struct task decode_kernel(const uint8_t *record) {
    return (struct task){
        .start_ns = READ_FIELD(uint64_t, record, KERNEL_START_OFFSET),
        .end_ns = READ_FIELD(uint64_t, record, KERNEL_END_OFFSET),
        .device = READ_FIELD(uint32_t, record, KERNEL_DEVICE_OFFSET),
        .stream = READ_FIELD(uint32_t, record, KERNEL_STREAM_OFFSET),
        .id = READ_FIELD(uint64_t, record, KERNEL_CORRELATION_OFFSET),
        .type = READ_FIELD(const char *, record, KERNEL_TYPE_OFFSET),
        .name = READ_FIELD(const char *, record, KERNEL_NAME_OFFSET),
    };
}

static struct task decode_collective(const uint8_t *record) {
    return (struct task){
        .bytes = READ_FIELD(uint64_t, record, COLLECTIVE_COUNT_OFFSET) *
                 get_element_bytes(READ_FIELD(uint32_t, record, COLLECTIVE_DATA_TYPE_OFFSET)),
        .device = READ_FIELD(uint32_t, record, COLLECTIVE_DEVICE_OFFSET),
        .stream = READ_FIELD(uint32_t, record, COLLECTIVE_STREAM_OFFSET),
        .start_ns = READ_FIELD(uint64_t, record, COLLECTIVE_START_OFFSET),
        .end_ns = READ_FIELD(uint64_t, record, COLLECTIVE_END_OFFSET),
        .name = READ_FIELD(const char *, record, COLLECTIVE_NAME_OFFSET),
        .group = READ_FIELD(const char *, record, COLLECTIVE_GROUP_OFFSET),
        .id = READ_FIELD(uint64_t, record, COLLECTIVE_CORRELATION_OFFSET),
        .type = "COMMUNICATION",
        .kind = KIND_COMMUNICATION,
    };
}

/* A copy record has the job's device ordinal. The other records have the driver's device number. */
static struct task decode_copy(const uint8_t *record) {
    static const char *const names[] = {"Memcpy", "Memcpy HtoH", "Memcpy HtoD", "Memcpy DtoH", "Memcpy DtoD"};
    uint32_t copy_kind = READ_FIELD(uint32_t, record, MEMCPY_KIND_OFFSET);
    uint32_t device = READ_FIELD(uint32_t, record, MEMCPY_DEVICE_OFFSET);
    return (struct task){
        .bytes = READ_FIELD(uint64_t, record, MEMCPY_BYTES_OFFSET),
        .start_ns = READ_FIELD(uint64_t, record, MEMCPY_START_OFFSET),
        .end_ns = READ_FIELD(uint64_t, record, MEMCPY_END_OFFSET),
        .device = device < MAX_DEVICES ? visible_devices[device] : device,
        .stream = READ_FIELD(uint32_t, record, MEMCPY_STREAM_OFFSET),
        .id = READ_FIELD(uint64_t, record, MEMCPY_CORRELATION_OFFSET),
        .name = names[copy_kind < ARRAY_LENGTH(names) ? copy_kind : 0],
        .type = record[MEMCPY_IS_ASYNC_OFFSET] ? "MEMCPY_ASYNC_CALL" : "MEMCPY_CALL",
        .kind = KIND_COPY,
    };
}

static void process_buffer(uint8_t *buffer, size_t size, size_t valid_bytes) {
    void *record;
    bool has_more = buffer && valid_bytes && tap_is_running();
    while (has_more) {
        struct task tasks[128];
        size_t task_count = 0;
        while (task_count < ARRAY_LENGTH(tasks)) {
            has_more = !mspti.ActivityGetNextRecord(buffer, valid_bytes, &record);
            if (!has_more)
                break;
            switch (READ_FIELD(uint32_t, record, KIND_OFFSET)) {
            case ACTIVITY_KERNEL: tasks[task_count++] = decode_kernel(record); break;
            case ACTIVITY_COLLECTIVE: tasks[task_count++] = decode_collective(record); break;
            case ACTIVITY_MEMCPY: tasks[task_count++] = decode_copy(record); break;
            }
        }
        frames_lock();
        for (size_t index = 0; index < task_count; index++)
            frames_add_task(&tasks[index]);
        frames_unlock();
    }
    pool_release_buffer(&pool, buffer, size);
}

static void flush_mspti(void) {
    mspti.ActivityFlushAll(FLUSH_FINISHED);
}

static void detach_mspti(void) {
    while (enabled_kind_count)
        mspti.ActivityDisable(enabled_kinds[--enabled_kind_count]); /* This drains the device. */
    mspti.ActivityFlushAll(FLUSH_FORCED);
    mspti.Unsubscribe(subscriber);
}

static void read_visible_devices(void) {
    char *text = getenv("ASCEND_RT_VISIBLE_DEVICES");
    for (uint32_t device = 0; device < MAX_DEVICES; device++) {
        bool is_listed = text && *text >= '0' && *text <= '9';
        visible_devices[device] = is_listed ? strtoul(text, &text, 10) : device;
        if (is_listed && *text == ',')
            text++;
    }
}

static bool enable_activity(int kind) {
    if (mspti.ActivityEnable(kind))
        return false;
    enabled_kinds[enabled_kind_count++] = kind;
    return true;
}

static bool is_under_msprof(void) {
    const char *settings = getenv("PROFILER_SAMPLECONFIG");
    const char *mode = getenv("PROFILING_MODE");
    return (settings && *settings) || (mode && (!strcmp(mode, "true") || !strcmp(mode, "dynamic")));
}

static void *find_mspti(void) {
    return library_find("libmspti.so", (const char *const[]){"libmspti.so", NULL}, "libprofapi.so");
}

/* Returns NULL on success, and otherwise the reason. */
static const char *attach_mspti(void) {
    if (is_under_msprof())
        return MSPROF_REASON;
    void *library = find_mspti();
    if (!library)
        return "there is no libmspti.so; put its directory in TASKTAP_LIBRARY_PATH";
#define LOAD_FUNCTION(name) (mspti.name = dlsym(library, "mspti" #name))
    if (!(LOAD_FUNCTION(Subscribe) && LOAD_FUNCTION(Unsubscribe) &&
          LOAD_FUNCTION(ActivityRegisterCallbacks) && LOAD_FUNCTION(ActivityEnable) &&
          LOAD_FUNCTION(ActivityDisable) && LOAD_FUNCTION(ActivityFlushAll) &&
          LOAD_FUNCTION(ActivityGetNextRecord)))
        return "this libmspti.so lacks the activity API";
    read_visible_devices();
    int result = mspti.Subscribe(&subscriber, NULL, NULL);
    if (result)
        return result == RESULT_MULTIPLE_SUBSCRIBERS ? OTHER_PROFILER_REASON : "msptiSubscribe failed";
    if (mspti.ActivityRegisterCallbacks(allocate_buffer, process_buffer) ||
        !enable_activity(ACTIVITY_KERNEL)) {
        mspti.Unsubscribe(subscriber);
        return "mspti does not report kernels here";
    }
    if (!enable_activity(ACTIVITY_COLLECTIVE))
        frames_report_gap("this mspti does not report collectives");
    const char *preloaded = getenv("LD_PRELOAD");
    /* mspti observes copies only by interposing the job's calls, so it must be preloaded. */
    if (preloaded && strstr(preloaded, "libmspti.so"))
        enable_activity(ACTIVITY_MEMCPY);
    return NULL;
}

/* The hello is sent first, so that tasktap's driver source releases the device before mspti claims it. */
static void open_device(uint32_t device) {
    static const struct vendor ascend = {.source = "mspti", .flush = flush_mspti, .detach = detach_mspti};
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static atomic_bool has_started;
    if (has_started && !tap_is_running())
        return; /* This is a forked child, in which `lock` may never be released. */
    pthread_mutex_lock(&lock);
    bool is_first = !atomic_exchange(&has_started, true) && tap_start(&ascend);
    if (tap_is_running())
        tap_open_device(device);
    if (is_first) {
        const char *reason = attach_mspti();
        if (!reason)
            tap_mark_attached();
        else if (reason == OTHER_PROFILER_REASON || reason == MSPROF_REASON)
            tap_stop_tracing(reason); /* The open channels keep the driver source off the device. */
        else
            tap_close_channels(reason);
    }
    pthread_mutex_unlock(&lock);
}

/* `device` is the driver's number: the runtime has already applied ASCEND_RT_VISIBLE_DEVICES. */
EXPORTED int32_t MsprofNotifySetDevice(uint32_t chip, uint32_t device, bool is_open) {
    static _Thread_local bool is_reentrant_call; /* Starting mspti may itself open a device. */
    void *library = library_get_loaded("libprofapi.so");
    int32_t (*next_notify)(uint32_t, uint32_t, bool) = dlsym(library ? library : RTLD_NEXT, __func__);
    if (is_open && !is_reentrant_call) {
        is_reentrant_call = true;
        open_device(device);
        is_reentrant_call = false;
    }
    return next_notify ? next_notify(chip, device, is_open) : 0;
}

/* mspti allows one subscriber, and the job's own subscriber has priority over the tap. */
EXPORTED int msptiSubscribe(void **handle, void *callback, void *data) {
    tap_yield_to_profiler(OTHER_PROFILER_REASON);
    void *library = find_mspti();
    int (*next_subscribe)(void **, void *, void *) = library ? dlsym(library, __func__) : NULL;
    return next_subscribe ? next_subscribe(handle, callback, data) : RESULT_INTERNAL_ERROR;
}
