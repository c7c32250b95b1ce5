/* Encodes tasks as the frames of docs/reference/feed.md, and queues them. Dropped tasks are counted. */
#include "tap.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_QUEUED_BYTES (45 << 20) /* For all devices together: about 800,000 kernels. */
#define MAX_FRAME_BYTES (128 * 1024)
#define MAX_TYPE_BYTES 64
#define MAX_GROUP_BYTES 256
#define MAX_TASK_BYTES (MAX_NAME_BYTES + 1024)
#define RECORDS_PER_TASK 2
#define MAX_UINT64_DIGITS 20
#define MAX_NUMERIC_DETAILS_BYTES 32 /* The digits and the separators. */
#define TYPE_CACHE_SIZE 251
#define NO_VALUE (UINT64_C(1) << 63) /* An unknown attribute value. */

enum { ENTRY_TYPE_COMPLETE_TASK = 6 };

struct entry {
    uint64_t start_ns, end_ns;
    uint32_t stream, task, name, kernel, type;
    uint16_t subtask;
    uint8_t entry_type, kind;
};
_Static_assert(sizeof(struct entry) == 40 && sizeof(struct frame_header) == 48, "the feed's layouts");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8, "the vendors' layouts");

/* An entry's attribute values. A frame includes them only if it has FLAGS_DIMENSIONS. */
struct attributes {
    uint64_t grid, block;
};

struct type_cache_entry {
    uint64_t bytes;
    uint32_t plain_type_index, detailed_type_index;
};

struct channel {
    struct frame *head, *tail;
    struct name_table *names;
    uint32_t framed_name_count;
    bool has_queued_gap, has_queued_last_frame;
    struct type_cache_entry type_cache[TYPE_CACHE_SIZE]; /* By size, because a job repeats its copy sizes. */
    struct frame_header header; /* The header of the frame that is being filled. */
    struct entry entries[MAX_FRAME_BYTES / sizeof(struct entry)];
    struct attributes attributes[MAX_FRAME_BYTES / sizeof(struct entry)];
};

/* It is never held across a blocking system call, or a call into the vendor library. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(struct channel *) channels[MAX_CHANNELS];
static struct channel *latest_channel; /* Losses without a device are counted on this channel. */
static size_t queued_bytes;
static const char *gap_reason;
static bool is_shutting_down;
static atomic_bool has_tasks;

void frames_lock(void) {
    pthread_mutex_lock(&lock);
}

void frames_unlock(void) {
    pthread_mutex_unlock(&lock);
}

static struct channel *get_or_create_channel(uint32_t channel_index) {
    struct channel *channel = channels[channel_index];
    if (!channel && (channel = calloc(1, sizeof *channel))) {
        channel->names = names_create();
        if (!channel->names) {
            free(channel);
            return NULL;
        }
        channels[channel_index] = channel;
    }
    if (channel && channel_index < MAX_DEVICES)
        latest_channel = channel;
    return channel;
}

static size_t get_attributes_size(uint32_t flags, uint32_t entry_count) {
    return flags & FLAGS_DIMENSIONS ? entry_count * sizeof(struct attributes) : 0;
}

/* Returns the size that the current frame's body has if `added_flags` are set. */
static size_t get_body_size(const struct channel *channel, uint32_t added_flags) {
    const struct frame_header *header = &channel->header;
    uint32_t name_count = names_get_count(channel->names);
    size_t text_size = names_get_encoded_size(channel->names, channel->framed_name_count, name_count);
    size_t attributes_size = get_attributes_size(header->flags | added_flags, header->entry_count);
    return header->entry_count * sizeof(struct entry) + attributes_size + text_size;
}

static struct frame *create_frame(struct channel *channel, struct frame_header header, uint32_t after_index,
                                  uint32_t last_index) {
    size_t entries_size = header.entry_count * sizeof(struct entry);
    size_t attributes_size = get_attributes_size(header.flags, header.entry_count);
    size_t names_size = names_get_encoded_size(channel->names, after_index, last_index);
    size_t size = entries_size + attributes_size + names_size;
    struct frame *frame = malloc(sizeof *frame + size);
    if (!frame)
        return NULL;
    memcpy(header.magic, "TTF1", 4);
    header.name_count = last_index - after_index;
    *frame = (struct frame){.size = sizeof header + size, .header = header};
    char *attributes_start = mempcpy(frame->body, channel->entries, entries_size);
    char *names_start = mempcpy(attributes_start, channel->attributes, attributes_size);
    names_encode(channel->names, after_index, last_index, names_start);
    queued_bytes += frame->size;
    return frame;
}

static bool finish_frame(struct channel *channel) {
    uint32_t name_count = names_get_count(channel->names);
    struct frame *frame = create_frame(channel, channel->header, channel->framed_name_count, name_count);
    if (!frame)
        return false;
    channel->framed_name_count += frame->header.name_count;
    channel->header = (struct frame_header){0};
    if (channel->head)
        channel->tail->next = frame;
    else
        channel->head = frame;
    channel->tail = frame;
    return true;
}

static void reset_names(struct channel *channel) {
    names_reset(channel->names);
    memset(channel->type_cache, 0, sizeof channel->type_cache);
    channel->framed_name_count = 0;
    channel->header.flags |= FLAG_RESET_NAMES;
}

static bool ensure_task_capacity(struct channel *channel, uint32_t attribute_flags) {
    bool needs_name_reset = names_are_full(channel->names);
    if (!needs_name_reset && get_body_size(channel, attribute_flags) + MAX_TASK_BYTES <= MAX_FRAME_BYTES)
        return true;
    if (queued_bytes >= MAX_QUEUED_BYTES || !finish_frame(channel))
        return false;
    if (needs_name_reset)
        reset_names(channel);
    return true;
}

/* The details follow the type, each after a zero byte: bytes, peer, group_rank, group_size and group.
 * No vendor reports the middle three, so they are empty. */
static uint32_t intern_type_with_details(struct name_table *names, const struct task *task) {
    char text[MAX_TYPE_BYTES + MAX_NUMERIC_DETAILS_BYTES + MAX_GROUP_BYTES];
    char digits[MAX_UINT64_DIGITS];
    char *end = text;
    if (task->type)
        end = mempcpy(end, task->type, strnlen(task->type, MAX_TYPE_BYTES));
    *end++ = 0;
    int digit_count = 0;
    for (uint64_t remainder = task->bytes; remainder; remainder /= 10)
        digits[digit_count++] = '0' + remainder % 10;
    while (digit_count)
        *end++ = digits[--digit_count];
    if (task->group) {
        end = mempcpy(end, "\0\0\0", 4);
        end = mempcpy(end, task->group, strnlen(task->group, MAX_GROUP_BYTES));
    }
    return names_intern(names, text, end - text);
}

static uint32_t intern_type(struct channel *channel, const struct task *task) {
    if (task->group || (task->type && strnlen(task->type, MAX_TYPE_BYTES) == MAX_TYPE_BYTES))
        return intern_type_with_details(channel->names, task);
    uint32_t plain_type_index = names_intern_string(channel->names, task->type);
    if (!task->bytes)
        return plain_type_index;
    struct type_cache_entry *cached = &channel->type_cache[task->bytes % ARRAY_LENGTH(channel->type_cache)];
    if (cached->bytes != task->bytes || cached->plain_type_index != plain_type_index) {
        cached->bytes = task->bytes;
        cached->plain_type_index = plain_type_index;
        cached->detailed_type_index = intern_type_with_details(channel->names, task);
    }
    return cached->detailed_type_index;
}

void frames_add_task(const struct task *task) {
    struct channel *channel = task->device < MAX_DEVICES ? get_or_create_channel(task->device) : NULL;
    uint32_t attribute_flags = task->grid || task->block ? FLAGS_DIMENSIONS : 0;
    if (!channel || !ensure_task_capacity(channel, attribute_flags)) {
        if (latest_channel || get_or_create_channel(0))
            latest_channel->header.dropped_record_count += RECORDS_PER_TASK;
        return;
    }
    uint32_t name_index = names_intern_string(channel->names, task->name);
    bool is_timed = task->start_ns && task->end_ns; /* The reader counts an untimed task as lost. */
    channel->header.flags |= attribute_flags;
    channel->attributes[channel->header.entry_count] = (struct attributes){
        .grid = task->grid ? task->grid : NO_VALUE,
        .block = task->block ? task->block : NO_VALUE,
    };
    channel->entries[channel->header.entry_count++] = (struct entry){
        .start_ns = is_timed ? task->start_ns : 0,
        .end_ns = is_timed ? task->end_ns : 0,
        .stream = task->stream,
        .task = task->id,
        .name = name_index,
        .kernel = task->kind == KIND_COMPUTE ? name_index : 0,
        .type = intern_type(channel, task),
        .entry_type = ENTRY_TYPE_COMPLETE_TASK,
        .kind = task->kind,
    };
    atomic_store_explicit(&has_tasks, true, memory_order_relaxed);
}

void frames_count_vendor_drops(uint64_t task_count) {
    frames_lock();
    if (latest_channel || get_or_create_channel(0))
        latest_channel->header.vendor_dropped_record_count += task_count * RECORDS_PER_TASK;
    frames_unlock();
}

void frames_open_channel(uint32_t channel_index) {
    frames_lock();
    get_or_create_channel(channel_index);
    frames_unlock();
}

void frames_report_gap(const char *reason) {
    frames_lock();
    if (!gap_reason && (latest_channel || get_or_create_channel(0)))
        gap_reason = reason;
    frames_unlock();
}

void frames_begin_shutdown(void) {
    frames_lock();
    is_shutting_down = true;
    frames_unlock();
}

bool frames_is_channel_open(uint32_t channel_index) {
    return channels[channel_index];
}

bool frames_have_tasks(void) {
    return has_tasks;
}

/* It is called only when the queue is empty, so that frames stay large while the reader is behind. */
static void queue_next_frame(struct channel *channel, bool has_gap) {
    struct frame_header *header = &channel->header;
    if (header->entry_count || header->dropped_record_count || header->vendor_dropped_record_count) {
        finish_frame(channel);
    } else if (has_gap && !channel->has_queued_gap) {
        reset_names(channel);
        names_intern_string(channel->names, gap_reason);
        header->flags |= FLAG_COVERAGE_GAP;
        channel->has_queued_gap = finish_frame(channel);
    } else if (is_shutting_down) {
        header->flags |= FLAG_LAST_FRAME;
        channel->has_queued_last_frame = finish_frame(channel);
    }
}

struct frame *frames_peek(uint32_t channel_index) {
    struct channel *channel = channels[channel_index];
    frames_lock();
    if (!channel->head && !channel->has_queued_last_frame)
        queue_next_frame(channel, gap_reason && channel_index < MAX_DEVICES);
    struct frame *frame = channel->head;
    frames_unlock();
    return frame;
}

static struct frame *dequeue_frame(struct channel *channel) {
    struct frame *frame = channel->head;
    channel->head = frame->next;
    queued_bytes -= frame->size;
    return frame;
}

void frames_pop(uint32_t channel_index) {
    frames_lock();
    struct frame *frame = dequeue_frame(channels[channel_index]);
    frames_unlock();
    free(frame);
}

static void drop_frames_before(struct channel *channel, const struct frame *retained_frame) {
    while (channel->head != retained_frame) {
        struct frame *frame = dequeue_frame(channel);
        channel->header.dropped_record_count +=
            frame->header.dropped_record_count + frame->header.entry_count * RECORDS_PER_TASK;
        channel->header.vendor_dropped_record_count += frame->header.vendor_dropped_record_count;
        free(frame);
    }
}

/* Inserts frames with the names from 1 to `last_index` at the head of the queue. */
static bool prepend_name_frames(struct channel *channel, uint32_t last_index) {
    for (uint32_t after_index = last_index; last_index; last_index = after_index) {
        while (after_index &&
               names_get_encoded_size(channel->names, after_index, last_index) + MAX_TASK_BYTES <=
                   MAX_FRAME_BYTES)
            after_index--;
        struct frame *frame = create_frame(channel, (struct frame_header){0}, after_index, last_index);
        if (!frame)
            return false;
        frame->next = channel->head;
        if (!frame->next)
            channel->tail = frame;
        channel->head = frame;
    }
    return true;
}

/* Queued frames are retained, unless they use names from before the latest reset of the name table. */
void frames_prepare_reconnect(uint32_t channel_index) {
    struct channel *channel = channels[channel_index];
    frames_lock();
    struct frame *latest_reset_frame = NULL;
    uint32_t queued_name_count = 0;
    for (struct frame *frame = channel->head; frame; frame = frame->next) {
        if (frame->header.flags & FLAG_RESET_NAMES)
            latest_reset_frame = frame;
        queued_name_count += frame->header.name_count;
    }
    if (channel->header.flags & FLAG_RESET_NAMES) {
        drop_frames_before(channel, NULL);
    } else if (latest_reset_frame) {
        drop_frames_before(channel, latest_reset_frame);
    } else if (!prepend_name_frames(channel, channel->framed_name_count - queued_name_count)) {
        drop_frames_before(channel, NULL);
        channel->header.dropped_record_count += channel->header.entry_count * RECORDS_PER_TASK;
        channel->header.entry_count = 0;
        reset_names(channel);
    }
    channel->has_queued_gap = false;
    channel->has_queued_last_frame = false;
    frames_unlock();
}
