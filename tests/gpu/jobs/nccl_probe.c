/* An NCCL profiler plugin (version 4) and an NVTX injection library. Both write a JSON line for each call to
 * the file in PROBE_LOG. PROBE_EVENT_MASK selects the plugin's events. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtPayload.h>

enum { COLLECTIVE_EVENT = 2, KERNEL_CHANNEL_EVENT = 64 };
#define EXTENDED_PAYLOAD_TYPE ((int32_t)0xDFBD0009)

/* The prefix of NCCL's event descriptor. The fields from `sequence` on are valid for COLLECTIVE_EVENT. */
struct descriptor {
    uint8_t type;
    struct event *parent;
    int rank;
    uint64_t sequence;
    const char *function;
    const void *buffers[2];
    size_t element_count;
};

struct event { /* Never freed: a kernel channel event starts after its parent has stopped. */
    int type;
    int64_t sequence;
};

static int log_fd;

__attribute__((constructor)) static void open_log(void) {
    log_fd = open(getenv("PROBE_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
}

static uint64_t get_unix_time_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

#define LOG_CALL(call, format, ...) \
    dprintf(log_fd, "{\"call\": \"%s\", \"time_ns\": %lu, " format "}\n", call, get_unix_time_ns(), __VA_ARGS__)

static int initialize_communicator(void **context, int *event_mask, const char *name, uint64_t hash,
                                   int node_count, int rank_count, int rank, void *logger) {
    *event_mask = atoi(getenv("PROBE_EVENT_MASK"));
    *context = &log_fd;
    LOG_CALL("init", "\"name\": \"%s\", \"hash\": %lu, \"rank_count\": %d, \"rank\": %d", name ? name : "", hash,
             rank_count, rank);
    return 0;
}

static int start_event(void *context, struct event **handle, const struct descriptor *descriptor) {
    struct event *event = malloc(sizeof *event);
    *event = (struct event){.type = descriptor->type, .sequence = -1};
    *handle = event;
    if (event->type == COLLECTIVE_EVENT) {
        event->sequence = descriptor->sequence;
        LOG_CALL("collective", "\"sequence\": %ld, \"function\": \"%s\", \"element_count\": %zu", event->sequence,
                 descriptor->function, descriptor->element_count);
    } else if (event->type == KERNEL_CHANNEL_EVENT) {
        if (descriptor->parent)
            event->sequence = descriptor->parent->sequence;
        LOG_CALL("kernel_start", "\"sequence\": %ld", event->sequence);
    }
    return 0;
}

static int stop_event(struct event *event) {
    if (event->type == COLLECTIVE_EVENT)
        LOG_CALL("collective_stop", "\"sequence\": %ld", event->sequence);
    else if (event->type == KERNEL_CHANNEL_EVENT)
        LOG_CALL("kernel_stop", "\"sequence\": %ld", event->sequence);
    return 0;
}

static int ignore_call(void) {
    return 0;
}

const void *ncclProfiler_v4[] = {"probe", initialize_communicator, start_event, stop_event, ignore_call, ignore_call};

static const char *register_string(nvtxDomainHandle_t domain, const char *text) {
    return strdup(text);
}

static int push_range(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *attributes) {
    if (attributes->payloadType != EXTENDED_PAYLOAD_TYPE)
        return 0;
    const nvtxPayloadData_t *data = (const void *)attributes->payload.ullValue;
    uint64_t words[2] = {0};
    memcpy(words, data->payload, data->size < sizeof words ? data->size : sizeof words);
    LOG_CALL("range", "\"name\": \"%s\", \"hash\": %lu, \"bytes\": %lu", attributes->message.ascii, words[0], words[1]);
    return 0;
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_export_table) {
    const NvtxExportTableCallbacks *callbacks = get_export_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainRegisterStringA] = (NvtxFunctionPointer)register_string;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push_range;
    return 1;
}
