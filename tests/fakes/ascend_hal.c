/* A fake libascend_hal.so. Its state is in these files in the directory $FAKE_HAL, where N is a device:
 *
 *   devices     A line "ID CHIP" for each device.
 *   N.log       The device's task log. Only data appended while the channel is started can be read.
 *   N.buffered  Records that the device delivers only on a flush.
 *   N.last      Records that the device delivers only when the channel stops.
 *   N.lock      The owner of the channel holds an flock on this file.
 *   N.fault     "CALL hang", "CALL crash" or "CALL CODE".
 *   N.session   A byte for each session that ended: 'c' if the device closed it, 't' after a command timeout.
 *   calls       A line for each start and stop.
 *   loads       A line for each process that loaded this library.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_DEVICES = 64,
    MAX_POLL_RESULTS = 160,
    TASK_LOG_CHANNEL = 50,
    BUFFER_BYTES = (4 << 20) - 4096,
    NO_DEVICE = -1,
    NS_PER_TICK = 20,
    COUNTER_KHZ = 50000,
    STOP_TIMEOUT_MS = 1000,
};
enum { INFO_VERSION = 1, INFO_COUNTER = 13, INFO_COUNTER_KHZ = 25 };
enum {
    ERROR_INVALID_DEVICE = 2,
    ERROR_INVALID_VALUE = 3,
    ERROR_INNER = 7,
    ERROR_SESSION = 16,
    ERROR_STATUS_FAIL = 30,
    ERROR_NOT_SUPPORTED = 0xfffe,
    ERROR_STOPPED = -4,
};

struct start_parameters {
    uint32_t channel_type;
    uint32_t sample_period;
    uint32_t real_time;
    uint32_t *config;
    uint32_t config_size;
};

struct channel {
    int is_started;
    int log_fd;
    int lock_fd;
    off_t read_offset;
    off_t polled_offset; /* The end of the log when a poll last reported this channel. */
    unsigned read_count;
    off_t session_index; /* The offset in N.session of the byte that ends the current session. */
};

static struct channel channels[MAX_DEVICES];
/* The real library reuses a session that the device has closed, until the process exits. */
static int has_stale_session[MAX_DEVICES];
static pthread_mutex_t channels_mutex = PTHREAD_MUTEX_INITIALIZER;
/* The value of the device counter. If it is 0, the counter runs at 50 MHz on the monotonic clock. */
int64_t fake_ticks;

static int open_state_file(int device, const char *name, int flags) {
    char path[4096];
    if (device == NO_DEVICE) snprintf(path, sizeof path, "%s/%s", getenv("FAKE_HAL"), name);
    else snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_HAL"), device, name);
    return open(path, flags | O_CLOEXEC, 0600);
}

/* Hangs, crashes or returns an error code if a fault is injected for `call_name`. Otherwise returns 0. */
static int apply_fault(int device, const char *call_name) {
    char text[64] = "", faulty_call_name[32], action[32];
    int fd = open_state_file(device, "fault", O_RDONLY);
    if (fd < 0) return 0;
    ssize_t text_bytes = read(fd, text, sizeof text - 1);
    close(fd);
    if (text_bytes <= 0 || sscanf(text, "%31s %31s", faulty_call_name, action) != 2) return 0;
    if (strcmp(faulty_call_name, call_name)) return 0;
    if (!strcmp(action, "crash")) raise(SIGSEGV);
    while (!strcmp(action, "hang")) pause();
    return atoi(action);
}

#define RETURN_IF_FAULT(device, call_name)               \
    do {                                                 \
        int error_code = apply_fault(device, call_name); \
        if (error_code) return error_code;               \
    } while (0)

static void record_call(const char *call_name, int device) {
    int fd = open_state_file(NO_DEVICE, "calls", O_WRONLY | O_APPEND | O_CREAT);
    dprintf(fd, "%s %d\n", call_name, device);
    close(fd);
}

/* The real library opens the device nodes from a constructor. */
__attribute__((constructor)) static void record_load(void) {
    int fd = open_state_file(NO_DEVICE, "loads", O_WRONLY | O_APPEND | O_CREAT);
    dprintf(fd, "%d\n", getpid());
    close(fd);
}

/* Returns how the channel's session ended, or 0 if it is open. The channel stays started either way. */
static char get_session_end(struct channel *channel) {
    char cause = 0;
    int fd = open_state_file(channel - channels, "session", O_RDONLY);
    if (fd < 0) return 0;
    if (pread(fd, &cause, 1, channel->session_index) < 0) abort();
    close(fd);
    if (cause == 'c') has_stale_session[channel - channels] = 1;
    return cause;
}

static off_t count_ended_sessions(int device) {
    int fd = open_state_file(device, "session", O_RDONLY);
    if (fd < 0) return 0;
    off_t count = lseek(fd, 0, SEEK_END);
    close(fd);
    return count;
}

/* Fills `device_ids` and `chips`, and returns the number of devices. */
static int read_device_list(uint32_t *device_ids, int *chips) {
    FILE *file = fdopen(open_state_file(NO_DEVICE, "devices", O_RDONLY), "r");
    int count = 0;
    while (count < MAX_DEVICES && fscanf(file, "%u %d", &device_ids[count], &chips[count]) == 2) count++;
    fclose(file);
    return count;
}

static off_t count_unread_bytes(struct channel *channel) {
    struct stat log_status;
    if (!channel->is_started || get_session_end(channel)) return 0;
    if (fstat(channel->log_fd, &log_status)) return 0;
    return log_status.st_size - channel->read_offset;
}

/* Moves the contents of the state file `name` to the end of the device's log. */
static void deliver_records(int device, const char *name) {
    char buffer[4096];
    int fd = open_state_file(device, name, O_RDWR);
    if (fd < 0) return;
    off_t total_bytes = 0;
    ssize_t read_bytes;
    while ((read_bytes = read(fd, buffer, sizeof buffer)) > 0)
        total_bytes += write(channels[device].log_fd, buffer, read_bytes);
    if (total_bytes && ftruncate(fd, 0)) abort();
    close(fd);
}

int drvGetDevNum(uint32_t *device_count) {
    uint32_t device_ids[MAX_DEVICES];
    int chips[MAX_DEVICES];
    RETURN_IF_FAULT(NO_DEVICE, "count");
    *device_count = read_device_list(device_ids, chips);
    return 0;
}

int drvGetDevIDs(uint32_t *output_ids, uint32_t capacity) {
    uint32_t device_ids[MAX_DEVICES];
    int chips[MAX_DEVICES];
    uint32_t device_count = read_device_list(device_ids, chips);
    if (device_count > capacity) return ERROR_INVALID_VALUE;
    memcpy(output_ids, device_ids, device_count * sizeof *device_ids);
    return 0;
}

static int64_t read_counter(void) {
    if (fake_ticks) return fake_ticks;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1000000000LL + now.tv_nsec) / NS_PER_TICK;
}

int halGetDeviceInfo(uint32_t device, int32_t module, int32_t info_type, int64_t *value) {
    uint32_t device_ids[MAX_DEVICES];
    int chips[MAX_DEVICES];
    if (module) return ERROR_INVALID_VALUE;
    if (info_type == INFO_COUNTER_KHZ) {
        *value = COUNTER_KHZ;
        return 0;
    }
    if (info_type == INFO_COUNTER) {
        *value = read_counter();
        return 0;
    }
    if (info_type != INFO_VERSION) return ERROR_NOT_SUPPORTED;
    RETURN_IF_FAULT(device, "version");
    int device_count = read_device_list(device_ids, chips);
    for (int index = 0; index < device_count; index++) {
        if (device_ids[index] == device) {
            *value = 1 << 16 | chips[index] << 8 | 3; /* The other bytes are nonzero to test the masking. */
            return 0;
        }
    }
    return ERROR_INVALID_DEVICE;
}

int prof_drv_start(uint32_t device, uint32_t channel_id, struct start_parameters *parameters) {
    static const uint32_t expected_config[11] = {[0] = 1, [6] = 1};
    record_call("start", device);
    RETURN_IF_FAULT(device, "start");
    if (device >= MAX_DEVICES || channel_id != TASK_LOG_CHANNEL) return ERROR_INVALID_VALUE;
    if (parameters->channel_type || parameters->real_time != 1) return ERROR_INVALID_VALUE;
    if (parameters->config_size != sizeof expected_config) return ERROR_INVALID_VALUE;
    if (memcmp(parameters->config, expected_config, sizeof expected_config)) return ERROR_INVALID_VALUE;
    if (channels[device].is_started) return ERROR_STATUS_FAIL;
    if (has_stale_session[device]) return ERROR_SESSION;
    int lock_fd = open_state_file(device, "lock", O_RDWR | O_CREAT);
    if (flock(lock_fd, LOCK_EX | LOCK_NB)) {
        close(lock_fd);
        return ERROR_INNER;
    }
    int log_fd = open_state_file(device, "log", O_RDWR | O_APPEND | O_CREAT);
    off_t end_offset = lseek(log_fd, 0, SEEK_END);
    pthread_mutex_lock(&channels_mutex);
    channels[device] = (struct channel){
        .is_started = 1,
        .log_fd = log_fd,
        .lock_fd = lock_fd,
        .read_offset = end_offset,
        .polled_offset = end_offset,
        .session_index = count_ended_sessions(device),
    };
    pthread_mutex_unlock(&channels_mutex);
    return 0;
}

int prof_channel_read(uint32_t device, uint32_t channel_id, char *buffer, uint32_t buffer_bytes) {
    /* Reads cycle through these limits, so that they often end inside a record. */
    static const uint32_t read_limits[] = {1, 63, 100, 4099, 1 << 20};
    struct channel *channel = &channels[device];
    int result = ERROR_STOPPED;
    RETURN_IF_FAULT(device, "read");
    pthread_mutex_lock(&channels_mutex);
    if (channel->is_started && get_session_end(channel)) {
        result = 0;
    } else if (channel->is_started && channel_id == TASK_LOG_CHANNEL) {
        /* As in the real driver, each overrun loses exactly one buffer of records. */
        channel->read_offset += count_unread_bytes(channel) / BUFFER_BYTES * BUFFER_BYTES;
        uint32_t max_bytes = read_limits[channel->read_count++ % (sizeof read_limits / sizeof *read_limits)];
        if (buffer_bytes < max_bytes) max_bytes = buffer_bytes;
        result = pread(channel->log_fd, buffer, max_bytes, channel->read_offset);
        channel->read_offset += result;
    }
    pthread_mutex_unlock(&channels_mutex);
    return result;
}

/* Like the real function, this blocks until new data arrives, and reports each arrival once. */
int prof_channel_poll(uint32_t *device_channel_pairs, int max_pairs, int timeout_seconds) {
    if (max_pairs < 1 || max_pairs > MAX_POLL_RESULTS) return -1;
    static struct pollfd directory_watch = {.fd = -1, .events = POLLIN};
    if (directory_watch.fd < 0) {
        directory_watch.fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
        if (inotify_add_watch(directory_watch.fd, getenv("FAKE_HAL"), IN_MODIFY) < 0) abort();
    }
    do {
        char events[4096];
        while (read(directory_watch.fd, events, sizeof events) > 0) continue;
        int pair_count = 0;
        int started_count = 0;
        pthread_mutex_lock(&channels_mutex);
        for (int device = 0; device < MAX_DEVICES && pair_count < max_pairs; device++) {
            struct channel *channel = &channels[device];
            if (!channel->is_started) continue;
            started_count++;
            off_t end_offset = channel->read_offset + count_unread_bytes(channel);
            if (end_offset > channel->polled_offset) {
                channel->polled_offset = end_offset;
                device_channel_pairs[2 * pair_count] = device;
                device_channel_pairs[2 * pair_count + 1] = TASK_LOG_CHANNEL;
                pair_count++;
            }
        }
        pthread_mutex_unlock(&channels_mutex);
        if (!started_count) return ERROR_STOPPED;
        if (pair_count) return pair_count;
    } while (poll(&directory_watch, 1, 1000 * timeout_seconds));
    return 0;
}

int halProfDataFlush(uint32_t device, uint32_t channel_id, uint32_t *pending_bytes) {
    struct channel *channel = &channels[device];
    if (!channel->is_started || channel_id != TASK_LOG_CHANNEL) return ERROR_STOPPED;
    if (get_session_end(channel)) return ERROR_SESSION;
    RETURN_IF_FAULT(device, "flush");
    deliver_records(device, "buffered");
    *pending_bytes = count_unread_bytes(channel);
    return 0;
}

int prof_stop(uint32_t device, uint32_t channel_id) {
    struct channel *channel = &channels[device];
    record_call("stop", device);
    RETURN_IF_FAULT(device, "stop");
    if (!channel->is_started || channel_id != TASK_LOG_CHANNEL) return ERROR_STATUS_FAIL;
    deliver_records(device, "last");
    for (int waited_ms = 0; waited_ms < STOP_TIMEOUT_MS && count_unread_bytes(channel); waited_ms++)
        usleep(1000);
    pthread_mutex_lock(&channels_mutex);
    channel->is_started = 0;
    close(channel->log_fd);
    close(channel->lock_fd);
    pthread_mutex_unlock(&channels_mutex);
    return 0;
}
