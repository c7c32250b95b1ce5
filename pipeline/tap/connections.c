/* One connection to the feed socket per channel. Only the tap thread uses them, so the job never blocks. */
#include "tap.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define RETRY_DELAY_NS (200 * NS_PER_MS)
#define REFUSAL_RETRY_DELAY_NS (5000 * NS_PER_MS)
#define MIN_FD 256 /* Above the descriptor numbers that programs hard-code. */
#define SEND_BUFFER_BYTES (2 << 20)

enum connection_state { STATE_NOT_ATTEMPTED, STATE_DISCONNECTED, STATE_AWAITING_REPLY, STATE_CONNECTED };

static struct connection {
    _Atomic enum connection_state state;
    int fd;
    dev_t filesystem;
    ino_t inode;
    uint64_t sequence;
    int64_t retry_at_ns;
    bool has_unreported_loss; /* A connection ended with unread frames, and no supervisor knows yet. */
    bool is_finished;
} connections[MAX_CHANNELS], standby_connection;

static const struct vendor *vendor;
static char run_directory[PATH_MAX];
static char other_run_directory[PATH_MAX];
static char default_run_directory[32];
static char hello[6144];
static size_t hello_size;

/* Appends at offset `size`, unless `value` is NULL, and returns the new size. */
static size_t append_hello_field(size_t size, const char *key, const char *value) {
    if (!value)
        return size;
    return size + 1 + sprintf(hello + size + 1, "%s=%.200s", key, value);
}

/* It runs on the job's thread, because getenv on the tap thread could race with the job's setenv. */
void connections_init(const struct vendor *selected_vendor) {
    static const char *const variables[] = {
        "RANK",        "RANK_ID",  "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID",
        "TASKTAP_JOB", "POD_NAME", "SLURM_JOB_ID",         "HOSTNAME", "KUBERNETES_SERVICE_HOST",
        "WORLD_SIZE",  "RANK_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS",
        "MASTER_ADDR", "MASTER_PORT",
    };
    vendor = selected_vendor;
    const char *directory_variable = secure_getenv("TASKTAP_DIR");
    const char *other_directory_variable = secure_getenv("TASKTAP_OTHER_DIR");
    sprintf(default_run_directory, "/tmp/tasktap-%u", geteuid());
    snprintf(run_directory, sizeof run_directory, "%s",
             directory_variable && *directory_variable ? directory_variable : default_run_directory);
    snprintf(other_run_directory, sizeof other_run_directory, "%s",
             other_directory_variable ? other_directory_variable : "");

    char pid_text[16];
    sprintf(pid_text, "%d", getpid());
    hello_size = sprintf(hello, "tasktap-feed=1");
    hello_size = append_hello_field(hello_size, "source", vendor->source);
    hello_size = append_hello_field(hello_size, "mangled", "1");
    hello_size = append_hello_field(hello_size, "pid", pid_text);
    for (size_t index = 0; index < ARRAY_LENGTH(variables); index++)
        hello_size = append_hello_field(hello_size, variables[index], getenv(variables[index]));
}

bool connections_have_other_supervisor(void) {
    return *other_run_directory && strcmp(other_run_directory, run_directory);
}

/* A job may close every descriptor, and then reuse the number for a file of its own. */
static bool owns_descriptor(const struct connection *connection) {
    struct stat file_status;
    return connection->state >= STATE_AWAITING_REPLY && !fstat(connection->fd, &file_status) &&
           file_status.st_ino == connection->inode && file_status.st_dev == connection->filesystem;
}

static void close_connection(struct connection *connection) {
    if (owns_descriptor(connection))
        close(connection->fd);
    connection->state = STATE_DISCONNECTED;
}

static void schedule_reconnect(uint32_t channel_index, int64_t delay_ns) {
    struct connection *connection = &connections[channel_index];
    close_connection(connection);
    if (connection->sequence)
        frames_prepare_reconnect(channel_index);
    connection->sequence = 0;
    connection->retry_at_ns = read_clock_ns(CLOCK_MONOTONIC) + delay_ns;
}

/* It reads errno. Linux returns ECONNRESET only if the peer closed the connection with unread data. */
static void handle_socket_error(uint32_t channel_index) {
    if (errno == ECONNRESET && connections[channel_index].sequence && channel_index < MAX_DEVICES)
        connections[channel_index].has_unreported_loss = true;
    schedule_reconnect(channel_index, RETRY_DELAY_NS);
}

static int create_socket(int min_fd) {
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int high_fd = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, min_fd);
    if (high_fd < 0)
        return fd;
    close(fd);
    return high_fd;
}

static int connect_to_feed(const char *directory, int min_fd) {
    char path[PATH_MAX + 32];
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct stat directory_status;
    size_t length = sprintf(path, "%s/tasktap.feed", directory);
    /* Any user can create the default directory to impersonate the supervisor, so check its owner. */
    if (lstat(path, &directory_status) ||
        (!strcmp(directory, default_run_directory) && directory_status.st_uid != geteuid()))
        return -1;
    int directory_fd = -1;
    if (length + sizeof "/socket" > sizeof address.sun_path) {
        directory_fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
        sprintf(path, "/proc/thread-self/fd/%d", directory_fd); /* The main thread may have exited. */
    }
    strcpy(stpcpy(address.sun_path, path), "/socket");
    int fd = create_socket(min_fd);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address)) {
        close(fd);
        fd = -1;
    }
    if (directory_fd >= 0)
        close(directory_fd);
    return fd;
}

static bool open_connection(struct connection *connection, const char *directory, int min_fd) {
    struct stat socket_status;
    connection->fd = connect_to_feed(directory, min_fd);
    if (connection->fd < 0 || fstat(connection->fd, &socket_status))
        return false;
    connection->filesystem = socket_status.st_dev;
    connection->inode = socket_status.st_ino;
    connection->state = STATE_AWAITING_REPLY;
    return true;
}

static bool send_message(struct connection *connection, const void *message, size_t size) {
    errno = EBADF;
    return owns_descriptor(connection) &&
           send(connection->fd, message, size, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

static bool send_flag_frame(struct connection *connection, uint32_t flag) {
    struct frame_header header = {.magic = "TTF1", .flags = flag, .sequence = connection->sequence + 1};
    if (!send_message(connection, &header, sizeof header))
        return false;
    connection->sequence++;
    return true;
}

void connections_open_standby(void) {
    if (!open_connection(&standby_connection, run_directory, MIN_FD + MAX_CHANNELS))
        return;
    size_t size = append_hello_field(hello_size, "device", "0");
    size = append_hello_field(size, "standby", "1");
    send_message(&standby_connection, hello, size);
}

void connections_close_standby(void) {
    send_flag_frame(&standby_connection, FLAG_LAST_FRAME);
    close_connection(&standby_connection);
}

static bool send_hello(uint32_t channel_index) {
    struct connection *connection = &connections[channel_index];
    const char *directory = channel_index < MAX_DEVICES ? run_directory : other_run_directory;
    if (!open_connection(connection, directory, MIN_FD))
        return false;
    setsockopt(connection->fd, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));

    char device_text[32];
    sprintf(device_text, "%u", channel_index % MAX_DEVICES);
    size_t size = append_hello_field(hello_size, "device", device_text);
    if (vendor->get_pci_address)
        size = append_hello_field(size, "pci", vendor->get_pci_address(channel_index % MAX_DEVICES));
    if (!send_message(connection, hello, size))
        return false;
    connections_close_standby();
    return true;
}

static void read_hello_reply(uint32_t channel_index) {
    struct connection *connection = &connections[channel_index];
    char reply_prefix[8];
    ssize_t size = recv(connection->fd, reply_prefix, sizeof reply_prefix, MSG_DONTWAIT);
    if (size == sizeof reply_prefix && !memcmp(reply_prefix, "channel=", sizeof reply_prefix))
        connection->state = STATE_CONNECTED;
    else if (size >= 0)
        schedule_reconnect(channel_index, size > 0 ? REFUSAL_RETRY_DELAY_NS : RETRY_DELAY_NS);
    else if (errno != EAGAIN)
        handle_socket_error(channel_index);
}

/* Connects and sends without blocking. Returns the poll events to wait for, or 0. */
static short advance_connection(uint32_t channel_index) {
    struct connection *connection = &connections[channel_index];
    if (connection->is_finished)
        return 0;
    if (connection->state >= STATE_AWAITING_REPLY && !owns_descriptor(connection))
        schedule_reconnect(channel_index, 0);
    if (connection->state < STATE_AWAITING_REPLY &&
        read_clock_ns(CLOCK_MONOTONIC) >= connection->retry_at_ns && !send_hello(channel_index))
        schedule_reconnect(channel_index, RETRY_DELAY_NS);
    if (connection->state >= STATE_AWAITING_REPLY)
        read_hello_reply(channel_index);
    if (connection->state == STATE_CONNECTED && connection->has_unreported_loss) {
        if (send_flag_frame(connection, FLAG_UNREAD_FRAMES))
            connection->has_unreported_loss = false;
        else
            handle_socket_error(channel_index);
    }
    while (connection->state == STATE_CONNECTED) {
        struct frame *frame = frames_peek(channel_index);
        if (!frame)
            break;
        frame->header.sequence = connection->sequence + 1;
        if (!owns_descriptor(connection)) {
            schedule_reconnect(channel_index, 0);
        } else if (send(connection->fd, &frame->header, frame->size, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
            connection->sequence++;
            connection->is_finished = frame->header.flags & FLAG_LAST_FRAME;
            if (connection->is_finished)
                close_connection(connection);
            frames_pop(channel_index);
        } else if (errno == EAGAIN) {
            return POLLOUT;
        } else {
            handle_socket_error(channel_index);
        }
    }
    return connection->state == STATE_AWAITING_REPLY ? POLLIN : 0;
}

bool connections_send_frames(int timeout_ms) {
    struct pollfd poll_fds[MAX_CHANNELS];
    nfds_t poll_fd_count = 0;
    for (uint32_t channel_index = 0; channel_index < MAX_CHANNELS; channel_index++) {
        short events = frames_is_channel_open(channel_index) ? advance_connection(channel_index) : 0;
        if (events)
            poll_fds[poll_fd_count++] =
                (struct pollfd){.fd = connections[channel_index].fd, .events = events};
    }
    if (poll_fd_count)
        poll(poll_fds, poll_fd_count, timeout_ms);
    return poll_fd_count;
}

bool connections_is_handshake_done(uint32_t channel_index) {
    enum connection_state state = connections[channel_index].state;
    return !frames_is_channel_open(channel_index) || state == STATE_DISCONNECTED || state == STATE_CONNECTED;
}

void connections_reset_retry_delay(void) {
    for (uint32_t channel_index = 0; channel_index < MAX_CHANNELS; channel_index++)
        connections[channel_index].retry_at_ns = 0;
}

void connections_close_all(void) {
    for (uint32_t channel_index = 0; channel_index < MAX_CHANNELS; channel_index++)
        close_connection(&connections[channel_index]);
    close_connection(&standby_connection);
}
