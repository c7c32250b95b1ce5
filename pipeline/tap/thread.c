/* The tap thread, and its handling of the job's start, forks and exit.
 * The job waits for it only when it opens an Ascend device and when it exits, each with a timeout. */
#include "tap.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define FLUSH_INTERVAL_NS (50 * NS_PER_MS)
#define HANDSHAKE_TIMEOUT_NS (2000 * NS_PER_MS)
#define DETACH_TIMEOUT_NS (3000 * NS_PER_MS)
#define FINAL_SEND_TIMEOUT_NS (2000 * NS_PER_MS)
#define SEND_POLL_TIMEOUT_MS 10
#define MAIN_AND_TAP_THREAD_COUNT 2

static const struct vendor *vendor;
static _Atomic pid_t owner_pid;
static atomic_bool is_attached, is_exiting, has_detached, has_thread_ended;
static sigset_t job_signal_mask;
static int initial_thread_count;
static atomic_int max_vendor_thread_count; /* The threads that started while the tap attached. */
static pthread_mutex_t vendor_lock = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t wakeup_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup_condition;
static bool is_wakeup_pending;

static struct timespec make_timespec(int64_t time_ns) {
    return (struct timespec){.tv_sec = time_ns / NS_PER_SECOND, .tv_nsec = time_ns % NS_PER_SECOND};
}

/* Polling needs no descriptor and no lock, so it is safe wherever the job calls exit. */
#define WAIT_UNTIL(condition, timeout_ns) \
    for (int64_t deadline_ns = read_clock_ns(CLOCK_MONOTONIC) + (timeout_ns); \
         !(condition) && read_clock_ns(CLOCK_MONOTONIC) < deadline_ns;) \
    nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS / 2}, NULL)

static void wake_tap_thread(void) {
    if (pthread_mutex_trylock(&wakeup_lock))
        return; /* The thread wakes anyway within FLUSH_INTERVAL_NS. */
    is_wakeup_pending = true;
    pthread_cond_signal(&wakeup_condition);
    pthread_mutex_unlock(&wakeup_lock);
}

static void sleep_until(int64_t time_ns) {
    struct timespec time = make_timespec(time_ns);
    pthread_mutex_lock(&wakeup_lock);
    if (!is_wakeup_pending)
        pthread_cond_timedwait(&wakeup_condition, &wakeup_lock, &time);
    is_wakeup_pending = false;
    pthread_mutex_unlock(&wakeup_lock);
}

static void detach_vendor(void) {
    struct timespec deadline = make_timespec(read_clock_ns(CLOCK_REALTIME) + DETACH_TIMEOUT_NS);
    if (pthread_mutex_timedlock(&vendor_lock, &deadline))
        return;
    if (atomic_exchange(&is_attached, false))
        vendor->detach();
    pthread_mutex_unlock(&vendor_lock);
}

static void handle_exit(void) {
    if (!tap_is_running() || atomic_exchange(&is_exiting, true))
        return;
    wake_tap_thread();
    WAIT_UNTIL(has_detached, DETACH_TIMEOUT_NS);
    if (has_detached)
        WAIT_UNTIL(has_thread_ended, FINAL_SEND_TIMEOUT_NS);
}

/* The count includes an exited main thread, and is negative without /proc. It opens no descriptor. */
static int count_threads(void) {
    struct stat file_status;
    if (stat("/proc/self/task", &file_status))
        return -1;
    return (int)file_status.st_nlink - 2; /* A directory has two links besides its subdirectories. */
}

/* If main calls pthread_exit, the process lives until its last thread exits. The tap thread must then exit
 * once the job's own threads have. */
static bool has_job_ended(void) {
    char link_target;
    if (readlink("/proc/self/exe", &link_target, 1) >= 0) /* It fails once the main thread has exited. */
        return false;
    int thread_count = count_threads();
    return thread_count > 0 && thread_count <= MAIN_AND_TAP_THREAD_COUNT + max_vendor_thread_count;
}

static void *run_tap_thread(void *unused) {
    pthread_setname_np(pthread_self(), "tasktap");
    bool has_seen_tasks = false;
    bool is_last_thread = false;
    while (!is_exiting) {
        int64_t next_flush_ns = read_clock_ns(CLOCK_MONOTONIC) + FLUSH_INTERVAL_NS;
        while (connections_send_frames(SEND_POLL_TIMEOUT_MS) && !is_exiting &&
               read_clock_ns(CLOCK_MONOTONIC) < next_flush_ns) {
        }
        sleep_until(next_flush_ns);
        pthread_mutex_lock(&vendor_lock);
        if (is_attached)
            vendor->flush();
        pthread_mutex_unlock(&vendor_lock);
        /* Exit handlers run newest first, and the vendor registers some of its own at the first task. */
        if (!has_seen_tasks && frames_have_tasks()) {
            has_seen_tasks = true;
            atexit(handle_exit);
        }
        is_last_thread = has_job_ended() && !atomic_exchange(&is_exiting, true);
    }
    detach_vendor();
    if (is_last_thread && count_threads() > MAIN_AND_TAP_THREAD_COUNT) {
        frames_report_gap("the job's main thread has ended");
        is_last_thread = false;
    }
    has_detached = true;
    frames_begin_shutdown();
    connections_reset_retry_delay();
    while (connections_send_frames(SEND_POLL_TIMEOUT_MS)) {
    }
    connections_close_standby();
    connections_close_all();
    has_thread_ended = true;
    if (is_last_thread) /* The job's exit handlers will run on this thread. */
        pthread_sigmask(SIG_SETMASK, &job_signal_mask, NULL);
    return NULL;
}

bool tap_start(const struct vendor *selected_vendor) {
    if (!atomic_compare_exchange_strong(&owner_pid, &(pid_t){0}, getpid()))
        return false;
    vendor = selected_vendor;
    connections_init(vendor);
    if (vendor->discovers_devices_late)
        connections_open_standby();
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&wakeup_condition, &attributes);

    /* The thread inherits the mask, so it never receives a signal that is meant for the job. */
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &job_signal_mask);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_tap_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &job_signal_mask, NULL);
    if (error) {
        connections_close_standby();
        owner_pid = -1;
        return false;
    }
    pthread_detach(thread);
    initial_thread_count = count_threads();
    /* Neither vendor's runtime works in a forked child, so the child only closes the inherited sockets. */
    pthread_atfork(NULL, NULL, connections_close_all);
    atexit(handle_exit);
    return true;
}

bool tap_is_running(void) {
    return owner_pid == getpid();
}

void tap_mark_attached(void) {
    int new_thread_count = count_threads() - initial_thread_count;
    max_vendor_thread_count = new_thread_count > 0 ? new_thread_count : 0;
    is_attached = true;
    atexit(handle_exit); /* Register again, to run before the handlers of the new library. */
}

void tap_stop_tracing(const char *reason) {
    is_attached = false;
    frames_report_gap(reason);
}

void tap_close_channels(const char *reason) {
    tap_stop_tracing(reason);
    frames_begin_shutdown();
}

void tap_yield_to_profiler(const char *reason) {
    if (tap_is_running() && is_attached) {
        detach_vendor();
        tap_stop_tracing(reason);
    }
}

void tap_open_device(uint32_t device) {
    if (device >= MAX_DEVICES || frames_is_channel_open(device))
        return;
    frames_open_channel(device);
    if (connections_have_other_supervisor())
        frames_open_channel(MAX_DEVICES + device);
    wake_tap_thread();
    WAIT_UNTIL(connections_is_handshake_done(device) && connections_is_handshake_done(MAX_DEVICES + device),
               HANDSHAKE_TIMEOUT_NS);
}
