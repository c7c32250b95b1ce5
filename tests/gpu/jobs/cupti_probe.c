/* Buffer callbacks that store CUPTI's kernel records unchanged, for cupti_probe.py. */
#include <cupti.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define BUFFER_BYTES (1 << 20)
#define RECORD_CAPACITY 4096

struct record {
    uint64_t start_ns;
    uint64_t end_ns;
    const char *name;
    const CUpti_ActivityKernel9 *original; /* In its buffer, which is never freed while records are stored. */
};

__typeof__(cuptiActivityGetNextRecord) *get_next_record;
size_t records_per_buffer; /* 0 for no limit. */
size_t stores_records;
struct record records[RECORD_CAPACITY];
atomic_size_t record_count;
atomic_size_t graph_count;
atomic_size_t requested_count;
atomic_size_t completed_count;
atomic_size_t invalid_count; /* Buffers whose iteration ended with an error. */

uint64_t get_unix_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

uint64_t get_current_end_ns(size_t index) {
    return records[index].original->end;
}

void request_buffer(uint8_t **buffer, size_t *size, size_t *record_limit) {
    *buffer = malloc(BUFFER_BYTES);
    *size = BUFFER_BYTES;
    *record_limit = records_per_buffer;
    requested_count++;
}

void complete_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid_size) {
    CUpti_Activity *activity = NULL;
    CUptiResult result;
    while ((result = get_next_record(buffer, valid_size, &activity)) == CUPTI_SUCCESS) {
        if (activity->kind == CUPTI_ACTIVITY_KIND_GRAPH_TRACE)
            graph_count++;
        if (activity->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
            continue;
        const CUpti_ActivityKernel9 *kernel = (const void *)activity;
        size_t index = record_count++;
        if (stores_records && index < RECORD_CAPACITY)
            records[index] = (struct record){
                .start_ns = kernel->start, .end_ns = kernel->end, .name = kernel->name, .original = kernel};
    }
    if (result != CUPTI_ERROR_MAX_LIMIT_REACHED)
        invalid_count++;
    completed_count++;
    if (!stores_records)
        free(buffer);
}
