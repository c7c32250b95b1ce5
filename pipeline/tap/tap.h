/* The tap: the part of tasktap that runs inside a job. docs/reference/exec.md lists its guarantees.
 *
 *   vendor library -> cupti.c, mspti.c -> frames.c -> connections.c -> the feed socket
 *                     (vendor threads)    (queue)     (the tap thread, in thread.c)
 *
 * The library has no constructor, so a process that never opens a device runs none of this code. */
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#pragma GCC visibility push(hidden)
#define EXPORTED __attribute__((visibility("default")))
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof *(array))
/* Reads an unaligned field by offset. Vendor records are packed, and the build needs no vendor header. */
#define READ_FIELD(type, record, offset) \
    ({ type value_; memcpy(&value_, (const char *)(record) + (offset), sizeof value_); value_; })

#define NS_PER_MS INT64_C(1000000)
#define NS_PER_SECOND (1000 * NS_PER_MS)
#define MAX_DEVICES 64
/* Channel n carries the tasks of device n. Channel MAX_DEVICES + n carries none: it connects to the
 * supervisor in TASKTAP_OTHER_DIR, so that its driver source releases device n. */
#define MAX_CHANNELS (2 * MAX_DEVICES)

static inline int64_t read_clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

/* thread.c */

struct vendor {
    const char *source;
    const char *(*get_pci_address)(uint32_t device); /* It may be NULL, and may return NULL. */
    void (*flush)(void);         /* Makes the library deliver its finished records. */
    void (*detach)(void);        /* Makes the library deliver all of its records, for the last time. */
    bool discovers_devices_late; /* True if a device is known only from its first task. */
};

bool tap_start(const struct vendor *vendor); /* Returns false on failure, or if it was called before. */
bool tap_is_running(void);                   /* Returns false in a forked child. */
void tap_mark_attached(void);                /* Enables the calls of vendor->flush and vendor->detach. */
/* Disables those calls. `reason` becomes a gap's reason, and is not copied. */
void tap_stop_tracing(const char *reason);
/* Stops tracing, and closes the channels so that the driver source can use the devices. */
void tap_close_channels(const char *reason);
void tap_yield_to_profiler(const char *reason); /* Detaches, and then stops tracing. */
void tap_open_device(uint32_t device);          /* Sends the hello, and waits up to 2 s for the reply. */

/* frames.c */

enum task_kind { KIND_COMPUTE, KIND_COMMUNICATION, KIND_COPY };

struct task {
    uint64_t start_ns, end_ns;
    uint32_t device, stream, id;
    enum task_kind kind;
    const char *name, *type, *group; /* Each may be NULL. frames_add_task copies them. */
    uint64_t bytes;                  /* 0 if unknown. */
    uint64_t grid, block;            /* Results of pack_dimensions. 0 if unknown. */
};

/* Returns the feed's encoding of (x, y, z), or 0 if a size is out of range. */
static inline uint64_t pack_dimensions(int32_t x, int32_t y, int32_t z) {
    if (x < 1 || y < 1 || y > UINT16_MAX || z < 1 || z > UINT16_MAX)
        return 0;
    return (uint64_t)x | (uint64_t)y << 32 | (uint64_t)z << 48;
}

enum { FLAG_RESET_NAMES = 1, FLAG_LAST_FRAME = 2, FLAG_COVERAGE_GAP = 4, FLAG_UNREAD_FRAMES = 16 };
/* The attribute mask's bits for `grid` and `block`. */
enum { FLAGS_DIMENSIONS = 1 << 18 | 1 << 19 };

struct frame_header {
    char magic[4];
    uint32_t flags;
    uint64_t sequence;
    uint32_t entry_count, name_count;
    uint64_t dropped_record_count, dropped_registration_count, vendor_dropped_record_count;
};

struct frame {
    struct frame *next;
    size_t size; /* The bytes to send: `header` and `body`. */
    struct frame_header header;
    char body[];
};

void frames_lock(void);
void frames_unlock(void);
/* The caller must hold the lock. The other functions acquire it themselves. */
void frames_add_task(const struct task *task);
void frames_count_vendor_drops(uint64_t task_count);
void frames_open_channel(uint32_t channel_index);
/* Reports that some tasks are unobservable. Only the first `reason` is used, and it is not copied. */
void frames_report_gap(const char *reason);
void frames_begin_shutdown(void); /* Each channel sends FLAG_LAST_FRAME after its queued frames. */
bool frames_is_channel_open(uint32_t channel_index);
bool frames_have_tasks(void);
struct frame *frames_peek(uint32_t channel_index); /* Only the tap thread may peek and pop. */
void frames_pop(uint32_t channel_index);
void frames_prepare_reconnect(uint32_t channel_index); /* A new connection has an empty name table. */

/* names.c */

#define MAX_NAME_BYTES (32 * 1024)
struct name_table;
struct name_table *names_create(void);
void names_reset(struct name_table *names);
bool names_are_full(const struct name_table *names);
uint32_t names_get_count(const struct name_table *names);
/* Both return the name's index, and add the name if it is new. */
uint32_t names_intern(struct name_table *names, const char *text, size_t length);
uint32_t names_intern_string(struct name_table *names, const char *text);
/* Both cover the indexes from after_index + 1 to last_index, in a frame's encoding. */
size_t names_get_encoded_size(const struct name_table *names, uint32_t after_index, uint32_t last_index);
void names_encode(const struct name_table *names, uint32_t after_index, uint32_t last_index, char *output);

/* connections.c */

void connections_init(const struct vendor *vendor);
/* Call it before the tap thread starts. If the job then dies with no channel, that is reported as a gap. */
void connections_open_standby(void);
void connections_close_standby(void);
bool connections_have_other_supervisor(void);
/* Returns true if a connected supervisor has yet to reply, or to read queued frames. */
bool connections_send_frames(int timeout_ms);
/* Returns true if the hello has been answered, or if no supervisor is listening. */
bool connections_is_handshake_done(uint32_t channel_index);
void connections_reset_retry_delay(void);
void connections_close_all(void); /* It is safe in a forked child. */

/* buffers.c */

/* Added to a round size, so that the size distinguishes the tap's buffers from another profiler's. */
#define BUFFER_SIZE_TAG (8 * 37)

struct buffer_pool {
    const size_t buffer_size;
    atomic_int in_use_count;
    _Atomic(void *) free_buffers[4];
};

void *pool_allocate_buffer(struct buffer_pool *pool);
void pool_release_buffer(struct buffer_pool *pool, void *buffer, size_t size);

/* libraries.c */

void *library_get_loaded(const char *prefix);
void *library_find(const char *prefix, const char *const *file_names, const char *sibling_prefix);

#pragma GCC visibility pop
