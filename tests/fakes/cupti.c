/* A fake libcupti.so.13. It uses NVIDIA's declarations, so the tests check the tap's offsets against them.
 * As in CUPTI, a buffer is delivered only when all its records have finished, or by a forced flush. */
#include <cupti.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Copy;
typedef CUpti_ActivityMemcpyPtoP5 PeerCopy;
typedef CUpti_ActivityMemset5 Memset;

/* Earlier versions of CUPTI have the same fields at the same offsets. */
#define ASSERT_SAME_OFFSET(old, new, field) \
    _Static_assert(offsetof(old, field) == offsetof(new, field), #old " " #field)
#define ASSERT_SAME_LAYOUT(old, new, extra_field) \
    ASSERT_SAME_OFFSET(old, new, start); \
    ASSERT_SAME_OFFSET(old, new, end); \
    ASSERT_SAME_OFFSET(old, new, deviceId); \
    ASSERT_SAME_OFFSET(old, new, streamId); \
    ASSERT_SAME_OFFSET(old, new, correlationId); \
    ASSERT_SAME_OFFSET(old, new, extra_field)
#define ASSERT_SAME_KERNEL_LAYOUT(old) \
    ASSERT_SAME_LAYOUT(old, Kernel, name); \
    ASSERT_SAME_OFFSET(old, Kernel, gridX); \
    ASSERT_SAME_OFFSET(old, Kernel, gridY); \
    ASSERT_SAME_OFFSET(old, Kernel, gridZ); \
    ASSERT_SAME_OFFSET(old, Kernel, blockX); \
    ASSERT_SAME_OFFSET(old, Kernel, blockY); \
    ASSERT_SAME_OFFSET(old, Kernel, blockZ)
ASSERT_SAME_KERNEL_LAYOUT(CUpti_ActivityKernel8);
ASSERT_SAME_KERNEL_LAYOUT(CUpti_ActivityKernel9);
ASSERT_SAME_KERNEL_LAYOUT(CUpti_ActivityKernel10);
ASSERT_SAME_KERNEL_LAYOUT(CUpti_ActivityKernel11);
ASSERT_SAME_KERNEL_LAYOUT(CUpti_ActivityKernel12);
ASSERT_SAME_LAYOUT(CUpti_ActivityMemcpy5, Copy, dstKind);
ASSERT_SAME_LAYOUT(CUpti_ActivityMemcpyPtoP4, PeerCopy, dstKind);
ASSERT_SAME_LAYOUT(CUpti_ActivityMemset4, Memset, memoryKind);

struct buffer {
    struct buffer *next;
    uint8_t *bytes;
    size_t size, max_records, used_bytes, record_count;
    uint64_t finished_ns;
};

extern void (*fake_tracer)(int, uint32_t, const char *, uint64_t, uint64_t);
size_t fake_dropped;
int32_t fake_dimensions[6] = {128, 1, 1, 256, 1, 1}; /* The grid and the block of the next kernels. */
uint64_t fake_flushes, fake_request_ns, fake_worker_callback_ns;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER, delivery_lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static struct buffer *first_buffer, *current_buffer;
static uint64_t enabled_kind_mask;
static uint32_t correlation_id;
static int has_subscriber;

static uint64_t read_clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t get_timestamp_ns(void) {
    static int is_wsl = -1;
    if (is_wsl < 0)
        is_wsl = getenv("FAKE_WSL") != NULL;
    return read_clock_ns(is_wsl ? CLOCK_MONOTONIC_RAW : CLOCK_REALTIME);
}
static CUpti_TimestampCallbackFunc read_clock = get_timestamp_ns;

static size_t get_record_size(CUpti_ActivityKind kind) {
    return kind == CUPTI_ACTIVITY_KIND_MEMCPY    ? sizeof(Copy)
           : kind == CUPTI_ACTIVITY_KIND_MEMCPY2 ? sizeof(PeerCopy)
           : kind == CUPTI_ACTIVITY_KIND_MEMSET  ? sizeof(Memset)
                                                 : sizeof(Kernel);
}

static void *allocate_record(size_t size) {
    if (!current_buffer || current_buffer->used_bytes + size > current_buffer->size ||
        (current_buffer->max_records && current_buffer->record_count == current_buffer->max_records)) {
        struct buffer new_buffer = {0};
        struct buffer **end = &first_buffer;
        uint64_t before_ns = read_clock_ns(CLOCK_MONOTONIC);
        request_buffer(&new_buffer.bytes, &new_buffer.size, &new_buffer.max_records);
        fake_request_ns += read_clock_ns(CLOCK_MONOTONIC) - before_ns;
        if (!new_buffer.bytes) {
            current_buffer = NULL;
            return NULL;
        }
        while (*end)
            end = &(*end)->next;
        current_buffer = memcpy(malloc(sizeof new_buffer), &new_buffer, sizeof new_buffer);
        *end = current_buffer;
    }
    current_buffer->record_count++;
    void *record = current_buffer->bytes + current_buffer->used_bytes;
    current_buffer->used_bytes += size;
    return memset(record, 0xEE, size);
}

#define FILL_COMMON_FIELDS(type) \
    type *activity = record; \
    activity->kind = kind; \
    activity->start = start_ns; \
    activity->end = start_ns + duration_ns; \
    activity->deviceId = device; \
    activity->streamId = 7; \
    activity->correlationId = correlation_id

static void trace_activity(int kind, uint32_t device, const char *name, uint64_t bytes,
                           uint64_t duration_ns) {
    if (!(enabled_kind_mask >> kind & 1))
        return;
    pthread_mutex_lock(&lock);
    uint64_t start_ns = get_timestamp_ns();
    void *record = allocate_record(get_record_size(kind));
    correlation_id++;
    if (!record) {
        fake_dropped++;
    } else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        FILL_COMMON_FIELDS(Copy);
        activity->bytes = bytes;
        activity->copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
        activity->srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
        activity->dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    } else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
        FILL_COMMON_FIELDS(PeerCopy);
        activity->bytes = bytes;
        activity->copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
        activity->srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
        activity->dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    } else if (kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        FILL_COMMON_FIELDS(Memset);
        activity->bytes = bytes;
        activity->memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    } else {
        FILL_COMMON_FIELDS(Kernel);
        activity->name = name;
        activity->gridX = fake_dimensions[0];
        activity->gridY = fake_dimensions[1];
        activity->gridZ = fake_dimensions[2];
        activity->blockX = fake_dimensions[3];
        activity->blockY = fake_dimensions[4];
        activity->blockZ = fake_dimensions[5];
        /* This simulates a record that its thread has reserved, and not yet written. */
        if (name && !strcmp(name, "incomplete"))
            activity->kind = CUPTI_ACTIVITY_KIND_INVALID;
    }
    if (record && start_ns + duration_ns > current_buffer->finished_ns)
        current_buffer->finished_ns = start_ns + duration_ns;
    pthread_mutex_unlock(&lock);
}

static void deliver_buffers(int includes_current, int is_forced) {
    pthread_mutex_lock(&delivery_lock);
    pthread_mutex_lock(&lock);
    uint64_t time_ns = get_timestamp_ns();
    struct buffer *ready_list = NULL;
    struct buffer **ready_tail = &ready_list;
    for (struct buffer **link = &first_buffer; *link;) {
        struct buffer *buffer = *link;
        if (is_forced || (buffer->finished_ns <= time_ns && (includes_current || buffer != current_buffer))) {
            if (buffer == current_buffer)
                current_buffer = NULL;
            *link = buffer->next;
            *ready_tail = buffer;
            ready_tail = &buffer->next;
            buffer->next = NULL;
        } else {
            link = &buffer->next;
        }
    }
    pthread_mutex_unlock(&lock);
    while (ready_list) {
        struct buffer *buffer = ready_list;
        CUpti_Activity *record = NULL;
        while (is_forced && !cuptiActivityGetNextRecord(buffer->bytes, buffer->used_bytes, &record))
            if (((Copy *)record)->end > time_ns + 1000000000)
                ((Copy *)record)->end = CUPTI_TIMESTAMP_UNKNOWN;
        uint64_t before_ns = read_clock_ns(CLOCK_THREAD_CPUTIME_ID);
        complete_buffer(NULL, 0, buffer->bytes, buffer->size, buffer->used_bytes);
        if (!includes_current)
            fake_worker_callback_ns += read_clock_ns(CLOCK_THREAD_CPUTIME_ID) - before_ns;
        ready_list = buffer->next;
        free(buffer);
    }
    pthread_mutex_unlock(&delivery_lock);
}

static void *run_worker(void *unused) {
    for (;; usleep(5000))
        deliver_buffers(0, 0);
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    *version = getenv("FAKE_VERSION") ? atoi(getenv("FAKE_VERSION")) : CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *time_ns) {
    *time_ns = read_clock();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
    if (has_subscriber)
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    *handle = (void *)&has_subscriber;
    has_subscriber = 1;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    if (handle == (void *)&has_subscriber)
        has_subscriber = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc new_request,
                                           CUpti_BuffersCallbackCompleteFunc new_complete) {
    pthread_t worker;
    request_buffer = new_request;
    complete_buffer = new_complete;
    if (!fake_tracer)
        pthread_create(&worker, NULL, run_worker, NULL);
    fake_tracer = trace_activity;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (kind == CUPTI_ACTIVITY_KIND_KERNEL)
        abort(); /* This kind would serialize the job's kernels. */
    enabled_kind_mask |= 1ull << kind;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetEnabledKinds(CUpti_SubscriberHandle handle, CUpti_ActivityKind *kinds,
                                         uint32_t *size, uint32_t *count) {
    if (getenv("FAKE_VERSION"))
        return CUPTI_ERROR_NOT_SUPPORTED;
    *count = 0;
    for (int kind = 0; kind < 64; kind++)
        if (enabled_kind_mask >> kind & 1)
            kinds[(*count)++] = kind;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    deliver_buffers(1, flag == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fake_flushes++;
    while (getenv("FAKE_HANGS"))
        pause();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid_bytes, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + get_record_size((*record)->kind) : buffer;
    if (next >= buffer + valid_bytes)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    const CUpti_Activity *activity = (const void *)next;
    if (activity->kind == CUPTI_ACTIVITY_KIND_INVALID)
        return CUPTI_ERROR_INVALID_KIND;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped) {
    pthread_mutex_lock(&lock);
    *dropped = fake_dropped;
    fake_dropped = 0;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

/* Another profiler. Like NVIDIA's samples, it frees every buffer that it receives. */

uint64_t fake_other_profiler_records;

static void other_profiler_request_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *size = 1 << 20;
    *buffer = malloc(*size);
    *max_records = 0;
}

static void other_profiler_complete_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size,
                                           size_t valid_bytes) {
    for (CUpti_Activity *record = NULL; !cuptiActivityGetNextRecord(buffer, valid_bytes, &record);)
        fake_other_profiler_records++;
    free(buffer);
}

static uint64_t read_other_profiler_clock(void) {
    return 42;
}

int fake_start_other_profiler(int sets_clock) {
    CUpti_SubscriberHandle handle;
    CUptiResult result = cuptiSubscribe(&handle, NULL, NULL);
    if (sets_clock)
        read_clock = read_other_profiler_clock;
    cuptiActivityRegisterCallbacks(other_profiler_request_buffer, other_profiler_complete_buffer);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_RUNTIME);
    return result;
}
