/* The parts of libibverbs, NVML and DCMI that the endpoint monitor uses. Files in $FAKE_HEALTH control them:
 *   NAME.DEVICE      a number that a function reports
 *   FUNCTION.DEVICE  "hang", "crash", or a code for that function to return
 *   QUEUE.DEVICE     an append-only list of events, one per line */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int open_control_file(int flags, const char *name, long device) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%ld", getenv("FAKE_HEALTH"), name, device);
    return open(path, flags, 0600);
}

static int read_text(const char *name, long device, off_t offset, char buffer[256]) {
    int fd = open_control_file(O_RDONLY, name, device);
    int size = fd < 0 ? 0 : pread(fd, buffer, 255, offset);
    if (fd >= 0) close(fd);
    buffer[size] = 0;
    return size;
}

static long read_value(const char *name, long device) {
    char buffer[256];
    return read_text(name, device, 0, buffer) ? strtol(buffer, NULL, 0) : 0;
}

static int enter_call(const char *call, long device) {
    char buffer[256];
    int fd = open_control_file(O_WRONLY | O_APPEND, "calls", device);
    if (fd >= 0) {
        dprintf(fd, "%s\n", call);
        close(fd);
    }
    while (read_text(call, device, 0, buffer) && !strcmp(buffer, "hang")) usleep(10000);
    if (!strcmp(buffer, "crash")) raise(SIGKILL); /* No core file. */
    return atoi(buffer);
}
#define RETURN_IF_INJECTED(device) \
    do { int code = enter_call(__func__, device); if (code) return code; } while (0)

/* Appends this copy's path to loads.0. Loading the real libdcmi.so opens the device nodes. */
__attribute__((constructor)) static void record_load(void) {
    Dl_info library;
    int fd = open_control_file(O_WRONLY | O_APPEND | O_CREAT, "loads", 0);
    if (dladdr(record_load, &library)) dprintf(fd, "%s\n", library.dli_fname);
    close(fd);
}

typedef struct { long device; off_t offset; } Queue;

static Queue open_queue_at_end(const char *name, long device) {
    int fd = open_control_file(O_RDONLY | O_CREAT, name, device);
    Queue queue = {device, lseek(fd, 0, SEEK_END)};
    close(fd);
    return queue;
}

static int read_next_event(const char *name, Queue *queue, long fields[3]) {
    char line[256], *end;
    if (!read_text(name, queue->device, queue->offset, line) || !(end = strchr(line, '\n'))) return 0;
    *end = 0;
    queue->offset += end - line + 1;
    return sscanf(line, "%li %li %li", fields, fields + 1, fields + 2);
}

/* libibverbs: mlx5_N for each device. */
typedef struct {
    void *device, *ops[32];
    int cmd_fd, async_fd;
    Queue queue;
    int unacknowledged_count;
} Context;
typedef struct { union { void *object; int port; } element; int type; } AsyncEvent;

void **ibv_get_device_list(int *count) {
    *count = read_value("devices", 0);
    void **list = calloc(*count + 1, sizeof *list);
    for (long index = 0; index < *count; index++) list[index] = (void *)(index + 1);
    return list;
}

void ibv_free_device_list(void **list) { free(list); }
const char *ibv_get_device_name(void *device) {
    static __thread char name[32];
    sprintf(name, "mlx5_%ld", (long)device - 1);
    return name;
}

Context *ibv_open_device(void *device) {
    Context *context = calloc(1, sizeof *context);
    enter_call(__func__, (long)device - 1);
    context->async_fd = open("/dev/null", O_RDONLY);
    context->queue = open_queue_at_end("verbs", (long)device - 1);
    return context;
}

int ibv_close_device(Context *context) {
    return close(context->async_fd);
}

static __thread Context *last_context;
int ibv_get_async_event(Context *context, AsyncEvent *event) {
    long fields[3];
    if (context->unacknowledged_count) abort();
    while (!read_next_event("verbs", &context->queue, fields)) {
        if (fcntl(context->async_fd, F_GETFL) & O_NONBLOCK) {
            errno = EAGAIN;
            return -1;
        }
        usleep(10000);
    }
    event->type = fields[0];
    event->element.port = fields[1];
    last_context = context;
    context->unacknowledged_count++;
    return 0;
}

void ibv_ack_async_event(AsyncEvent *event) { last_context->unacknowledged_count--; }

/* NVML: a handle is the device plus 1, and device N is on bus 0x13 + 0x10 * N. */
typedef struct { uint32_t id, scope; int64_t time, latency; int type, code; uint64_t value; } Field;
typedef struct { long device; uint64_t type, data; unsigned instance, compute; } EventData;

int nvmlInitWithFlags(unsigned flags) {
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, long *handle) {
    *handle = strtol(address + 5, NULL, 16) / 0x10;
    return enter_call(__func__, *handle - 1);
}

int nvmlDeviceGetSupportedEventTypes(long handle, uint64_t *types) {
    *types = 0xF;
    return 0;
}

int nvmlEventSetCreate(Queue **set) {
    *set = calloc(1, sizeof **set);
    return 0;
}

int nvmlEventSetFree(Queue *set) {
    free(set);
    return 0;
}

int nvmlDeviceRegisterEvents(long handle, uint64_t types, Queue *set) {
    *set = open_queue_at_end("nvml", handle - 1);
    return types & 8 ? 0 : 2;
}

int nvmlEventSetWait_v2(Queue *set, EventData *event, unsigned timeout_ms) {
    long fields[3];
    RETURN_IF_INJECTED(set->device);
    if (!read_next_event("nvml", set, fields)) return 10;
    *event = (EventData){set->device + 1, fields[0], fields[1], -1, -1};
    return 0;
}

int nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned *is_active) {
    *is_active = !(read_value("links_down", handle - 1) >> link & 1);
    return 0;
}

int nvmlDeviceGetFieldValues(long handle, int count, Field *fields) {
    long device = handle - 1;
    long links_down_mask = read_value("links_down", device);
    long crc_error_count = read_value("crc", device);
    long field_error = read_value("field_error", device);
    for (Field *field = fields; field < fields + count; field++) {
        field->type = 3;
        field->code = 0;
        switch (field->id) {
        case 3: case 161: case 162: field->value = 0; break;
        case 4: field->value = read_value("double_bit", device); break;
        case 91: field->type = 1; field->value = 0xDEAD00000000 | 18; break;
        case 163: field->value = field->scope == 2 ? crc_error_count : 0; break;
        case 165:
            field->code = device == 1 ? 3 : 0;
            field->value =
                links_down_mask >> field->scope & 1 ? read_value("inactive_link_state", device) : 1;
            break;
        case 230: field->type = 1; field->value = read_value("recovery_action", device); break;
        default: field->code = 3;
        }
        if (field_error) field->code = field_error; /* The call as a whole still succeeds. */
    }
    return 0;
}

/* DCMI: device N is chip 0 of card N + FIRST_CARD, on the same bus as GPU N. */
enum { FIRST_CARD = 4 };
typedef struct { uint64_t flags; unsigned id; unsigned char severity, node, reserved[32]; } Filter;
typedef struct {
    int type;
    struct {
        unsigned id;
        unsigned short device;
        unsigned char nodes[4], severity, assertion;
        int serial, notified;
        uint64_t time;
        char name[256], additional_info[32], reserved[32];
    } fault;
} FaultEvent;
static void (*fault_handler)(FaultEvent *);
static Queue fault_queue;

static void *deliver_faults(void *unused) {
    for (long fields[3];; usleep(50000))
        while (read_next_event("faults", &fault_queue, fields)) {
            FaultEvent event = {
                .fault = {.id = fields[0], .device = fault_queue.device, .severity = fields[1],
                          .assertion = fields[2], .name = "HBM"},
            };
            fault_handler(&event);
        }
    return NULL;
}

int dcmi_init(void) {
    return read_value("is_950", 0) ? -8255 : enter_call(__func__, 0);
}

int dcmi_get_card_list(int *count, int *ids, int capacity) {
    *count = read_value("devices", 0);
    for (int index = 0; index < *count; index++) ids[index] = index + FIRST_CARD;
    return 0;
}

int dcmi_get_device_id_in_card(int card, int *chips, int *mcu, int *cpu) {
    RETURN_IF_INJECTED(card - FIRST_CARD);
    *chips = 1;
    return 0;
}

int dcmi_get_device_logic_id(int *id, int card, int chip) {
    *id = card - FIRST_CARD;
    return 0;
}

int dcmi_get_device_pcie_info_v2(int card, int chip, unsigned info[16]) {
    memset(info, 0, 64);
    info[5] = 0x13 + 0x10 * (card - FIRST_CARD);
    return 0;
}

int dcmi_get_device_health(int card, int chip, unsigned *health) {
    RETURN_IF_INJECTED(card - FIRST_CARD);
    *health = read_value("health", card - FIRST_CARD);
    return 0;
}

int dcmi_get_device_errorcode_v2(int card, int chip, int *count, unsigned *codes, unsigned capacity) {
    codes[0] = read_value("code", card - FIRST_CARD);
    *count = codes[0] ? 1 : 0;
    return 0;
}

int dcmi_get_device_network_health(int card, int chip, int *result) {
    RETURN_IF_INJECTED(card - FIRST_CARD);
    *result = read_value("network", card - FIRST_CARD);
    return 0;
}

int dcmi_subscribe_fault_event(int card, int chip, Filter filter, void (*callback)(FaultEvent *)) {
    pthread_t thread;
    RETURN_IF_INJECTED(card - FIRST_CARD);
    if (fault_handler || filter.flags) return -8020;
    fault_handler = callback;
    fault_queue = open_queue_at_end("faults", card - FIRST_CARD);
    return pthread_create(&thread, NULL, deliver_faults, NULL);
}

/* Ascend 950. */
int dcmiv2_init(void) {
    return read_value("is_950", 0) ? enter_call(__func__, 0) : -8255;
}

int dcmiv2_get_device_list(int *ids, int *count, int capacity) {
    *count = read_value("devices", 0);
    for (int index = 0; index < *count; index++) ids[index] = index;
    return 0;
}

int dcmiv2_get_device_health(int id, unsigned *health) {
    return dcmi_get_device_health(id + FIRST_CARD, 0, health);
}

int dcmiv2_get_device_error_code_list(int id, int *count, unsigned *codes, unsigned capacity) {
    return dcmi_get_device_errorcode_v2(id + FIRST_CARD, 0, count, codes, capacity);
}

int dcmiv2_subscribe_fault_event(int id, Filter filter, void (*callback)(FaultEvent *)) {
    return dcmi_subscribe_fault_event(id + FIRST_CARD, 0, filter, callback);
}
