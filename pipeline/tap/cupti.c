/* The NVIDIA back end. The driver loads the tap from CUDA_INJECTION64_PATH during its initialization, and
 * CUPTI delivers activity records. The constants and offsets are from cupti_activity.h. The tests check them
 * with a fake library that is compiled against that header. */
#include "tap.h"

#include <dlfcn.h>
#include <stdio.h>

enum {
    ACTIVITY_MEMCPY = 1,
    ACTIVITY_MEMSET = 2,
    ACTIVITY_SERIAL_KERNEL = 3,
    ACTIVITY_DRIVER_CALL = 4,
    ACTIVITY_RUNTIME_CALL = 5,
    ACTIVITY_KERNEL = 10,
    ACTIVITY_PEER_COPY = 22,
};
enum { FLUSH_FINISHED = 0, FLUSH_FORCED = 1 };
enum { RESULT_END_OF_BUFFER = 12, RESULT_MULTIPLE_SUBSCRIBERS = 39 };
/* Byte offsets in activity records. COPY_ covers memcpy, peer copy and memset records. */
enum {
    KIND_OFFSET = 0,
    START_OFFSET = 16,
    END_OFFSET = 24,
    KERNEL_DEVICE_OFFSET = 40,
    KERNEL_STREAM_OFFSET = 48,
    KERNEL_GRID_OFFSET = 52,
    KERNEL_BLOCK_OFFSET = 64,
    KERNEL_CORRELATION_OFFSET = 92,
    KERNEL_NAME_OFFSET = 104,
    COPY_BYTES_OFFSET = 8,
    COPY_DEVICE_OFFSET = 32,
    COPY_STREAM_OFFSET = 40,
    COPY_CORRELATION_OFFSET = 44,
    PEER_COPY_CORRELATION_OFFSET = 60,
    MEMCPY_KIND_OFFSET = 4,
    MEMCPY_SOURCE_OFFSET = 5,
    MEMCPY_DESTINATION_OFFSET = 6,
    MEMSET_MEMORY_KIND_OFFSET = 50,
};
/* CUPTI 12.1 reports the version of 11.8, whose records have the same offsets. */
enum { VERSION_11_8 = 18, VERSION_12_9 = 27, VERSION_14_0 = 140000 };

#define BIT(kind) (UINT64_C(1) << (kind))
#define OTHER_PROFILER_KINDS \
    (BIT(ACTIVITY_SERIAL_KERNEL) | BIT(ACTIVITY_DRIVER_CALL) | BIT(ACTIVITY_RUNTIME_CALL))
#define CHECKED_KINDS (OTHER_PROFILER_KINDS | BIT(ACTIVITY_KERNEL))
#define REQUESTS_PER_DOUBLING 8
#define MAX_BUFFERS 512
#define MIN_RECORDS_PER_BUFFER 4
#define MAX_RECORDS_PER_BUFFER 1024
#define OTHER_PROFILER_REASON "another profiler has CUPTI"

static struct {
    int (*GetVersion)(uint32_t *);
    int (*GetTimestamp)(uint64_t *);
    int (*Subscribe)(void **, void (*)(void), void *);
    int (*Unsubscribe)(void *);
    int (*ActivityRegisterCallbacks)(void *, void *);
    int (*ActivityEnable)(int);
    int (*ActivityFlushAll)(uint32_t);
    int (*ActivityGetNextRecord)(uint8_t *, size_t, void **);
    int (*ActivityGetNumDroppedRecords)(void *, uint32_t, size_t *);
    int (*ActivityGetEnabledKinds)(void *, int *, uint32_t *, uint32_t *); /* Only in newer versions. */
} cupti;

static struct buffer_pool pool = {.buffer_size = 256 * 1024 + BUFFER_SIZE_TAG};
static uint32_t version;
static clockid_t cupti_clock = CLOCK_REALTIME;
static bool reports_enabled_kinds;
static char pci_addresses[MAX_DEVICES][32];
static atomic_uint records_per_buffer = MIN_RECORDS_PER_BUFFER;
static atomic_uint request_count; /* Since the last flush. */
static atomic_uint completion_count;

/* One unfinished record delays its whole buffer, and a busy GPU always has one. The record limit therefore
 * adapts, so that the job fills several buffers in each flush interval. */
static void allocate_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    uint32_t record_limit = records_per_buffer;
    if (++request_count % REQUESTS_PER_DOUBLING == 0 && record_limit < MAX_RECORDS_PER_BUFFER)
        records_per_buffer = 2 * record_limit;
    /* A NULL buffer can crash versions before 12.9. */
    bool is_refused = pool.in_use_count >= MAX_BUFFERS && version >= VERSION_12_9;
    *buffer = is_refused ? NULL : pool_allocate_buffer(&pool);
    *size = *buffer ? pool.buffer_size : 0;
    *max_records = record_limit;
}

/* Returns the name that torch.profiler uses. The caller holds the frames lock, which guards the cache. */
static const char *get_copy_name(unsigned copy_kind, unsigned source_kind, unsigned destination_kind,
                                 bool is_memset) {
    static const char *const copy_kinds[] = {
        "Unknown", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP",
    };
    static const char *const memory_kinds[] = {
        "Unknown", "Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static",
    };
    enum { MEMORY_KIND_COUNT = ARRAY_LENGTH(memory_kinds) };
    static char names[ARRAY_LENGTH(copy_kinds) + 1][MEMORY_KIND_COUNT][MEMORY_KIND_COUNT][64];
    copy_kind = copy_kind < ARRAY_LENGTH(copy_kinds) ? copy_kind : 0;
    source_kind = source_kind < ARRAY_LENGTH(memory_kinds) ? source_kind : 0;
    destination_kind = destination_kind < ARRAY_LENGTH(memory_kinds) ? destination_kind : 0;
    char *name = names[is_memset ? ARRAY_LENGTH(copy_kinds) : copy_kind][source_kind][destination_kind];
    if (!*name && is_memset)
        sprintf(name, "Memset (%s)", memory_kinds[destination_kind]);
    else if (!*name)
        sprintf(name, "Memcpy %s (%s -> %s)", copy_kinds[copy_kind],
                memory_kinds[source_kind], memory_kinds[destination_kind]);
    return name;
}

static uint64_t read_dimensions(const uint8_t *record, size_t offset) {
    int32_t sizes[3];
    memcpy(sizes, record + offset, sizeof sizes);
    return pack_dimensions(sizes[0], sizes[1], sizes[2]);
}

/* A kernel record has no launch time unless latency timestamps are enabled, which the tap does not do. */
static void add_record(const uint8_t *record, int64_t offset_ns) {
    uint32_t kind = READ_FIELD(uint32_t, record, KIND_OFFSET);
    struct task task = {0};
    if (kind == ACTIVITY_KERNEL) {
        task.device = READ_FIELD(uint32_t, record, KERNEL_DEVICE_OFFSET);
        task.stream = READ_FIELD(uint32_t, record, KERNEL_STREAM_OFFSET);
        task.id = READ_FIELD(uint32_t, record, KERNEL_CORRELATION_OFFSET);
        task.name = READ_FIELD(const char *, record, KERNEL_NAME_OFFSET);
        task.grid = read_dimensions(record, KERNEL_GRID_OFFSET);
        task.block = read_dimensions(record, KERNEL_BLOCK_OFFSET);
        task.type = "kernel";
    } else if (kind == ACTIVITY_MEMCPY || kind == ACTIVITY_PEER_COPY || kind == ACTIVITY_MEMSET) {
        task.device = READ_FIELD(uint32_t, record, COPY_DEVICE_OFFSET);
        task.stream = READ_FIELD(uint32_t, record, COPY_STREAM_OFFSET);
        int id_offset = kind == ACTIVITY_PEER_COPY ? PEER_COPY_CORRELATION_OFFSET : COPY_CORRELATION_OFFSET;
        task.id = READ_FIELD(uint32_t, record, id_offset);
        task.bytes = READ_FIELD(uint64_t, record, COPY_BYTES_OFFSET);
        task.kind = KIND_COPY;
        if (kind == ACTIVITY_MEMSET) {
            task.type = "memset";
            task.name = get_copy_name(0, 0, READ_FIELD(uint16_t, record, MEMSET_MEMORY_KIND_OFFSET), true);
        } else {
            task.type = "memcpy";
            task.name = get_copy_name(record[MEMCPY_KIND_OFFSET], record[MEMCPY_SOURCE_OFFSET],
                                      record[MEMCPY_DESTINATION_OFFSET], false);
        }
    } else {
        return;
    }
    uint64_t start_ns = READ_FIELD(uint64_t, record, START_OFFSET);
    uint64_t end_ns = READ_FIELD(uint64_t, record, END_OFFSET);
    task.start_ns = start_ns ? start_ns + offset_ns : 0;
    task.end_ns = end_ns ? end_ns + offset_ns : 0;
    frames_add_task(&task);
}

static void process_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid_bytes) {
    int64_t offset_ns = 0;
    if (cupti_clock != CLOCK_REALTIME)
        offset_ns = read_clock_ns(CLOCK_REALTIME) - read_clock_ns(cupti_clock);
    void *record = NULL;
    void *records[256];
    completion_count++;
    int result = buffer && valid_bytes && tap_is_running() ? 0 : RESULT_END_OF_BUFFER;
    while (!result) {
        size_t count = 0;
        while (count < ARRAY_LENGTH(records)) {
            result = cupti.ActivityGetNextRecord(buffer, valid_bytes, &record);
            if (result)
                break;
            records[count++] = record;
            __builtin_prefetch((char *)record + KERNEL_NAME_OFFSET); /* Another core wrote it. */
        }
        frames_lock();
        for (size_t index = 0; index < count; index++)
            add_record(records[index], offset_ns);
        frames_unlock();
    }
    if (result != RESULT_END_OF_BUFFER)
        frames_report_gap("CUPTI returned an incomplete record, and the rest of its buffer is unreadable");
    pool_release_buffer(&pool, buffer, size);
}

static uint64_t get_enabled_kinds(void) {
    int kinds[128];
    uint32_t size = ARRAY_LENGTH(kinds);
    uint32_t count = 0;
    uint64_t kind_mask = 0;
    if (cupti.ActivityGetEnabledKinds && !cupti.ActivityGetEnabledKinds(NULL, kinds, &size, &count))
        for (uint32_t index = 0; index < count && index < ARRAY_LENGTH(kinds); index++)
            if ((unsigned)kinds[index] < 64)
                kind_mask |= BIT(kinds[index]);
    return kind_mask;
}

/* Returns false only if CUPTI's timestamp is at least a second away from `clock`. */
static bool cupti_uses_clock(clockid_t clock) {
    uint64_t time_ns;
    int64_t before_ns = read_clock_ns(clock);
    if (cupti.GetTimestamp(&time_ns))
        return true;
    int64_t after_ns = read_clock_ns(clock);
    return after_ns < before_ns ||
           ((int64_t)time_ns > before_ns - NS_PER_SECOND && (int64_t)time_ns < after_ns + NS_PER_SECOND);
}

/* CUPTI does not report that a later profiler has replaced the callbacks. That profiler is detected by the
 * activity kinds that it enables, or by the clock that it sets. */
static bool is_other_profiler_active(void) {
    return (reports_enabled_kinds && (get_enabled_kinds() & CHECKED_KINDS) != BIT(ACTIVITY_KERNEL)) ||
           !cupti_uses_clock(cupti_clock);
}

static bool flush_buffers(uint32_t flag) {
    if (is_other_profiler_active()) {
        tap_stop_tracing(OTHER_PROFILER_REASON);
        return false;
    }
    size_t dropped_count = 0;
    cupti.ActivityFlushAll(flag);
    if (!cupti.ActivityGetNumDroppedRecords(NULL, 0, &dropped_count) && dropped_count)
        frames_count_vendor_drops(dropped_count);
    return true;
}

/* It is called as early as possible, because the driver rejects the queries once the job begins to exit. */
static void query_pci_addresses(void) {
    void *driver = *pci_addresses[0] ? NULL : library_get_loaded("libcuda.so");
    if (!driver)
        return;
    int (*get_device)(int *, int) = dlsym(driver, "cuDeviceGet");
    int device;
    int (*get_address)(char *, int, int) = dlsym(driver, "cuDeviceGetPCIBusId");
    if (!get_device || !get_address)
        return;
    for (int index = 0; index < MAX_DEVICES && !get_device(&device, index); index++)
        get_address(pci_addresses[index], sizeof *pci_addresses, device);
}

static const char *get_pci_address(uint32_t device) {
    query_pci_addresses();
    return *pci_addresses[device] ? pci_addresses[device] : NULL;
}

static void flush_cupti(void) {
    query_pci_addresses();
    uint32_t record_limit = records_per_buffer;
    if (atomic_exchange(&request_count, 0) < 2 && record_limit > MIN_RECORDS_PER_BUFFER)
        records_per_buffer = record_limit / 2;
    flush_buffers(FLUSH_FINISHED);
}

static void detach_cupti(void) {
    uint32_t initial_completion_count = completion_count;
    if (flush_buffers(FLUSH_FORCED) && pool.in_use_count > 0 && completion_count == initial_completion_count)
        tap_stop_tracing("CUPTI kept its last buffers, as it does when another profiler has it");
}

static const char *describe_failure(const char *call, int result) {
    static char text[128];
    snprintf(text, sizeof text, "%s failed with CUPTI error %d", call, result);
    return text;
}

static void ignore_callback(void) {}

/* Returns NULL on success, and otherwise the reason. */
static const char *attach_cupti(void) {
    static const char *const file_names[] = {"libcupti.so.13", "libcupti.so.12", "libcupti.so", NULL};
    void *library = library_find("libcupti", file_names, "libcudart");
    void *subscriber;
    if (!library)
        return "there is no libcupti.so; put its directory in TASKTAP_LIBRARY_PATH";
#define LOAD_FUNCTION(name) (cupti.name = dlsym(library, "cupti" #name))
    if (!LOAD_FUNCTION(ActivityGetEnabledKinds))
        dlerror();
    if (!(LOAD_FUNCTION(GetVersion) && LOAD_FUNCTION(GetTimestamp) && LOAD_FUNCTION(Subscribe) &&
          LOAD_FUNCTION(Unsubscribe) && LOAD_FUNCTION(ActivityRegisterCallbacks) &&
          LOAD_FUNCTION(ActivityEnable) && LOAD_FUNCTION(ActivityFlushAll) &&
          LOAD_FUNCTION(ActivityGetNextRecord) && LOAD_FUNCTION(ActivityGetNumDroppedRecords)))
        return "this libcupti.so lacks the activity API";
    int result = cupti.GetVersion(&version);
    if (result)
        return describe_failure("cuptiGetVersion", result);
    if (version < VERSION_11_8 || version >= VERSION_14_0)
        return "only the records of CUPTI 12 and 13 are known";

    /* Subscribe only to detect another profiler. A permanent subscription would lock out torch.profiler. */
    result = cupti.Subscribe(&subscriber, ignore_callback, NULL);
    if (result)
        return result == RESULT_MULTIPLE_SUBSCRIBERS ? OTHER_PROFILER_REASON
                                                     : describe_failure("cuptiSubscribe", result);
    cupti.Unsubscribe(subscriber);
    if (!cupti_uses_clock(cupti_clock))
        cupti_clock = CLOCK_MONOTONIC_RAW; /* CUPTI uses this clock on WSL. */
    if (!cupti_uses_clock(cupti_clock) || get_enabled_kinds() & CHECKED_KINDS)
        return OTHER_PROFILER_REASON;

    result = cupti.ActivityRegisterCallbacks(allocate_buffer, process_buffer);
    if (result)
        return describe_failure("cuptiActivityRegisterCallbacks", result);
    result = cupti.ActivityEnable(ACTIVITY_KERNEL);
    if (result)
        return describe_failure("cuptiActivityEnable", result);
    if (cupti.ActivityEnable(ACTIVITY_MEMCPY) | cupti.ActivityEnable(ACTIVITY_MEMSET) |
        cupti.ActivityEnable(ACTIVITY_PEER_COPY))
        frames_report_gap("CUPTI does not report all copies here");
    reports_enabled_kinds = (get_enabled_kinds() & CHECKED_KINDS) == BIT(ACTIVITY_KERNEL);
    return NULL;
}

/* It always returns success, because the job must start even if the tap cannot. */
EXPORTED int InitializeInjection(void) {
    static const struct vendor nvidia = {
        .source = "cupti",
        .get_pci_address = get_pci_address,
        .flush = flush_cupti,
        .detach = detach_cupti,
        .discovers_devices_late = true,
    };
    if (tap_start(&nvidia)) {
        const char *reason = attach_cupti();
        if (reason)
            tap_stop_tracing(reason);
        else
            tap_mark_attached();
    }
    return 1;
}
