"""The tap inside real job processes, with fake vendor libraries."""

import os
import signal
import socket
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

import tasktap
from tasktap.schemas import feed

from support.cli_processes import start_supervisor, wait_until
from support.tap_jobs import (
    NVIDIA_PACKAGE_DIRECTORY,
    build_fake_libraries,
    make_cuda_job_command,
    make_job_environment,
    resume_job,
    start_tapped_job,
    wait_for_job_marker,
)

OTHER_PROFILER_REASON = "another profiler has CUPTI"
DISCONNECTED_REASON = "the connection ended before its writer did"
ASCEND_JOB_PRELUDE = """
import ctypes, os, sys
from ctypes import CDLL, c_uint64
runtime = CDLL("libruntime.so")
"""


@pytest.fixture(scope="module")
def fake_libraries(tmp_path_factory):
    return build_fake_libraries(tmp_path_factory.mktemp("fakes"))


class JobEvents:
    """Reads the events of the process `pid` until `channel_count` of its channels have closed."""

    def __init__(self, events, pid, channel_count=1):
        self.opened_by_channel = {}
        self.tasks = []
        self.lost_by_reason = Counter()
        self.task_count = 0
        for event in events:
            if isinstance(event, tasktap.ChannelOpened) and event.job.pid == pid:
                self.opened_by_channel[event.channel] = event
            elif getattr(event, "channel", None) not in self.opened_by_channel:
                continue
            elif isinstance(event, tasktap.TaskBatch):
                self.task_count += len(event)
                self.tasks += event
            elif isinstance(event, tasktap.Gap):
                self.lost_by_reason[event.reason] += event.count
            elif isinstance(event, tasktap.ChannelClosed):
                assert event.error is None
                channel_count -= 1
                if not channel_count:
                    return


class TapHost:
    def __init__(self, fake_libraries, directory, process, events):
        self.fake_libraries = fake_libraries
        self.directory = directory
        self.process = process
        self.events = events

    def start_cuda_job(self, code, **variables):
        return start_tapped_job(
            make_cuda_job_command(code),
            make_job_environment(self.fake_libraries / "cuda", self.directory, **variables),
        )

    def start_ascend_job(self, code, **variables):
        environment = make_job_environment(self.fake_libraries / "ascend", self.directory, **variables)
        return start_tapped_job([sys.executable, "-S", "-c", ASCEND_JOB_PRELUDE + code], environment)

    def run_job(self, job_context):
        with job_context as job:
            return JobEvents(self.events, job.pid)

    def list_job_channels(self, job):
        return [channel for channel in tasktap.status(self.directory).channels if channel.job.pid == job.pid]

    def wait_for_tasks(self, job):
        wait_until(lambda: any(channel.tasks for channel in self.list_job_channels(job)))


@pytest.fixture(scope="module")
def host(fake_libraries, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run") / ("longer than a socket's address " * 4)
    with start_supervisor(directory, "--wait-for=1") as process, tasktap.subscribe(directory) as events:
        wait_until(lambda: tasktap.status(directory).state == "running")
        yield TapHost(fake_libraries, directory, process, iter(events))


def create_fake_listener(directory):
    """Return a listening feed socket with no supervisor behind it."""
    (directory / "tasktap.feed").mkdir(parents=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(directory / "tasktap.feed/socket"))
    listener.listen()
    return listener


def receive_hello(connection):
    return dict(field.split("=") for field in connection.recv(feed.MAX_HANDSHAKE_BYTES).decode().split("\0"))


def test_cupti_tap_delivers_kernels_copies_and_collectives_with_names_and_labels(host):
    code = """
init_cuda()
print(time.time_ns())
collective = "_Z39ncclDevKernel_AllReduce_Sum_f32_RING_LLPv"
launch_tasks("_Z3addPfi", collective, None, "x" * 40000, duration_ns=1234)
launch_tasks(kind=ACTIVITY_MEMCPY, size=4096); launch_tasks(kind=ACTIVITY_MEMSET, size=8)
launch_tasks(kind=ACTIVITY_PEER_COPY, size=2**33)
launch_tasks("elsewhere", device=3)
print(time.time_ns())
"""
    with host.start_cuda_job(code, RANK="5", SLURM_JOB_ID="77", FAKE_WSL="1") as job:
        received = JobEvents(host.events, job.pid, channel_count=2)
        first_ns, last_ns = map(int, job.stdout)
    labels = sorted(
        (channel.device, channel.source, channel.job.rank, channel.job.name)
        for channel in received.opened_by_channel.values()
    )
    assert labels == [(0, "cupti", 5, "77"), (3, "cupti", 5, "77")]
    tasks = sorted(received.tasks, key=lambda task: task.task)
    assert [
        (task.device, task.stream, task.task, task.name, task.type, task.kind, task.details.bytes)
        for task in tasks
    ] == [
        (0, 7, 1, "add(float*, int)", "kernel", "compute", None),
        (0, 7, 2, "ncclDevKernel_AllReduce_Sum_f32_RING_LL(void*)", "kernel", "communication", None),
        (0, 7, 3, "", "kernel", "compute", None),
        (0, 7, 4, "x" * 32768, "kernel", "compute", None),
        (0, 7, 5, "Memcpy HtoD (Pinned -> Device)", "memcpy", "copy", 4096),
        (0, 7, 6, "Memset (Device)", "memset", "copy", 8),
        (0, 7, 7, "Memcpy PtoP (Device -> Device)", "memcpy", "copy", 2**33),
        (3, 7, 8, "elsewhere", "kernel", "compute", None),
    ]
    assert (tasks[0].duration_ns, received.lost_by_reason) == (1234, {})
    assert all(first_ns - 10**9 < task.start_ns < last_ns + 10**9 for task in tasks)  # Unix time, on WSL too.


def test_cupti_tap_delivers_grid_and_block_of_kernels_only(host):
    code = """
init_cuda()
for _ in range(3000):  # The first kernel adds attribute values to a frame that has entries.
    launch_tasks(kind=ACTIVITY_MEMSET, size=8)
set_dimensions((2**31 - 1, 2, 65535), (32, 4, 8)); launch_tasks("a", count=5000)
launch_tasks(kind=ACTIVITY_MEMSET, size=8)
set_dimensions((1, 65536, 1), (64, 1, 1)); launch_tasks("a")
set_dimensions((3, 1, 1), (0, 0, 0)); launch_tasks("a")
"""
    received = host.run_job(host.start_cuda_job(code))
    assert [task.details for task in sorted(received.tasks, key=lambda task: task.task)] == [
        *[tasktap.Details(bytes=8)] * 3000,
        *[tasktap.Details(grid=(2**31 - 1, 2, 65535), block=(32, 4, 8))] * 5000,
        tasktap.Details(bytes=8),
        tasktap.Details(block=(64, 1, 1)),
        tasktap.Details(grid=(3, 1, 1)),
    ]
    assert received.lost_by_reason == {}


def test_name_table_survives_address_reuse_and_the_name_limit(host):
    code = """
init_cuda()
address = allocate_name("old")
launch_tasks(address); wait_for_flush()
ctypes.memmove(address, b"new", 3)
launch_tasks(address)
launch_tasks(kind=ACTIVITY_MEMCPY, size=1, count=70000)
launch_tasks(address)
"""
    # The debug allocator overwrites the objects that Python frees.
    received = host.run_job(host.start_cuda_job(code, PYTHONMALLOC="debug"))
    tasks = sorted(received.tasks, key=lambda task: task.task)
    assert [task.name for task in (*tasks[:2], tasks[-1])] == ["old", "new", "new"]
    assert [task.details.bytes for task in tasks[2:-1]] == list(range(1, 70001))


def test_cupti_tap_delivers_tasks_while_the_gpu_is_busy(host):
    code = """
init_cuda(); launch_tasks("early", count=40)
launch_tasks("endless", duration_ns=10**12); wait_for_test()
"""
    with host.start_cuda_job(code) as job:
        wait_for_job_marker(job)
        host.wait_for_tasks(job)
    received = JobEvents(host.events, job.pid)
    assert (received.task_count, list(received.lost_by_reason.values())) == (40, [2])


def test_vendor_drops_and_an_abrupt_exit_are_gaps(host):
    code = """
init_cuda(); launch_tasks("a"); wait_for_flush()
get_counter("dropped").value = 21; wait_for_test(); os._exit(0)
"""
    with host.start_cuda_job(code) as job:
        wait_for_job_marker(job)
        wait_until(lambda: any(channel.ledgers[0].lost for channel in host.list_job_channels(job)))
    received = JobEvents(host.events, job.pid)
    assert (received.task_count, received.lost_by_reason) == (
        1,
        {"the vendor's library dropped them": 42, DISCONNECTED_REASON: 0},
    )


def test_tap_with_a_stopped_supervisor_does_not_block_and_counts_every_task(host):
    code = """
init_cuda(); launch_tasks("a"); wait_for_test()
for _ in range(20):
    launch_tasks("a", count=50000)
    wait_for_flush()
wait_for_test()
"""
    with host.start_cuda_job(code) as job:
        wait_for_job_marker(job)
        host.wait_for_tasks(job)
        os.killpg(host.process.pid, signal.SIGSTOP)
        try:
            resume_job(job)
            wait_for_job_marker(job)
        finally:
            os.killpg(host.process.pid, signal.SIGCONT)
        job_channel = None
        task_count = 0
        lost_record_count = 0
        for event in host.events:
            if isinstance(event, tasktap.ChannelOpened):
                job_channel = event.channel
            elif isinstance(event, tasktap.TaskBatch) and event.channel == job_channel:
                task_count += len(event)
            elif isinstance(event, tasktap.Gap) and event.channel == job_channel:
                lost_record_count += event.count
            if task_count + lost_record_count // 2 >= 1_000_001:
                break
    assert task_count + lost_record_count / 2 == 1_000_001
    assert 0 < lost_record_count / 2 < 200_000


def test_tap_is_invisible_to_forks_signals_and_reused_descriptors(host, tmp_path):
    code = f"""
import signal, subprocess
if not (early := os.fork()):
    init_cuda(); launch_tasks("child"); sys.exit()
os.waitpid(early, 0); print(early, flush=True)
assert not list_tap_threads()
init_cuda(); launch_tasks("parent"); wait_for_test()

(thread,) = list_tap_threads()
blocked = int(open(thread + "/status").read().split("SigBlk:")[1].split()[0], 16)
assert all(blocked >> (number - 1) & 1 for number in signal.valid_signals() - {{9, 19}})
assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
assert os.path.exists("/proc/self/fd/256")
assert not subprocess.run(["test", "!", "-e", "/proc/self/fd/256"], close_fds=False).returncode
if not (late := os.fork()):
    sys.exit(os.path.exists("/proc/self/fd/256"))
assert os.waitpid(late, 0)[1] == 0

os.dup2(os.open({str(tmp_path / "data")!r}, os.O_WRONLY | os.O_CREAT), 256)
launch_tasks("again"); wait_for_flush()
os.write(256, b"mine")
"""
    with host.start_cuda_job(code) as job:
        child = JobEvents(host.events, int(job.stdout.readline()))
        wait_for_job_marker(job)
        host.wait_for_tasks(job)
    parent = JobEvents(host.events, job.pid, channel_count=2)
    assert ([task.name for task in child.tasks], child.lost_by_reason) == (["child"], {})
    assert (sorted(task.name for task in parent.tasks), parent.lost_by_reason) == (
        ["again", "parent"],
        {DISCONNECTED_REASON: 0},
    )
    assert (tmp_path / "data").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("code", "variables", "reason"),
    [
        ("assert load_cupti().fake_start_other_profiler(0) == 0; init_cuda()", {}, OTHER_PROFILER_REASON),
        ("init_cuda(); assert load_cupti().fake_start_other_profiler(0) == 0", {}, OTHER_PROFILER_REASON),
        (
            "init_cuda(); assert load_cupti().fake_start_other_profiler(1) == 0",
            {"FAKE_VERSION": "28"},
            OTHER_PROFILER_REASON,
        ),
        (
            "init_cuda(); launch_tasks('unfinished', duration_ns=10**12)\n"
            "assert load_cupti().fake_start_other_profiler(0) == 0",
            {"FAKE_VERSION": "28"},
            "CUPTI kept its last buffers, as it does when another profiler has it",
        ),
    ],
)
def test_cupti_tap_yields_to_another_profiler_and_reports_a_gap(host, code, variables, reason):
    code += "\nlaunch_tasks('other profiler', count=9); load_cupti().cuptiActivityFlushAll(1)"
    code += "\nassert get_counter('other_profiler_records').value >= 9"
    received = host.run_job(host.start_cuda_job(code, **variables))
    assert (received.task_count, received.lost_by_reason) == (0, {reason: 0})


def test_incomplete_cupti_record_is_a_gap(host):
    received = host.run_job(host.start_cuda_job("init_cuda(); launch_tasks('first', 'incomplete')"))
    reason = "CUPTI returned an incomplete record, and the rest of its buffer is unreadable"
    assert ([task.name for task in received.tasks], received.lost_by_reason) == (["first"], {reason: 0})


def test_unusable_cupti_is_reported_with_its_cause(host, tmp_path):
    received = host.run_job(host.start_cuda_job("init_cuda(); launch_tasks('a')", FAKE_VERSION="140000"))
    assert received.lost_by_reason == {"only the records of CUPTI 12 and 13 are known": 0}

    # NVIDIA's real library has every function that the tap needs, but finds no GPU.
    code = "import ctypes, os; ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection()"
    environment = make_job_environment(tmp_path, host.directory, CUDA_VISIBLE_DEVICES="")
    environment["TASKTAP_LIBRARY_PATH"] = str(NVIDIA_PACKAGE_DIRECTORY / "lib")
    (reason,) = host.run_job(start_tapped_job([sys.executable, "-S", "-c", code], environment)).lost_by_reason
    assert " failed with CUPTI error " in reason


def test_job_exits_with_an_absent_or_unresponsive_supervisor_or_a_hung_flush(fake_libraries, tmp_path):
    def start_job(name, **variables):
        code = "init_cuda(); launch_tasks('a', count=1000)"
        return start_tapped_job(
            make_cuda_job_command(code),
            make_job_environment(fake_libraries / "cuda", tmp_path / name, **variables),
        )

    # The tap sends no device list: it identifies a device by its PCI address or by the driver's number.
    variables = {name: "1" for name in feed.HANDSHAKE_VARIABLES if name not in feed.VISIBLE_DEVICES_VARIABLES}
    with create_fake_listener(tmp_path / "unresponsive") as listener:
        with (
            start_job("absent"),
            start_job("unresponsive", **variables) as unanswered_job,
            start_job("absent", FAKE_HANGS="1"),
        ):
            pass
        with listener.accept()[0] as standby, listener.accept()[0] as connection:
            assert receive_hello(standby)["standby"] == "1"
            tap_fields = {
                "source": "cupti",
                "mangled": "1",
                "pid": str(unanswered_job.pid),
                "pci": "FA4E:64:00.0",
            }
            assert receive_hello(connection) == {"tasktap-feed": "1", "device": "0"} | tap_fields | variables


def test_tap_resends_its_names_to_each_new_supervisor(fake_libraries, run_directory):
    code = """
init_cuda(); launch_tasks(*(letter * 30000 for letter in "vwxyz"), "a"); wait_for_test()
launch_tasks("a"); wait_for_flush(); wait_for_test()
launch_tasks("a", "b")
"""
    with start_tapped_job(
        make_cuda_job_command(code), make_job_environment(fake_libraries / "cuda", run_directory)
    ) as job:
        wait_for_job_marker(job)
        with start_supervisor(run_directory) as first:
            wait_until(lambda: sum(channel.tasks for channel in tasktap.status(run_directory).channels) == 6)
            os.killpg(first.pid, signal.SIGKILL)
        wait_until(lambda: not os.path.exists(f"/proc/{job.pid}/fd/256"))  # noqa: PTH110
        resume_job(job)
        wait_for_job_marker(job)
        with start_supervisor(run_directory), tasktap.subscribe(run_directory, recent_seconds=100) as events:
            wait_until(lambda: tasktap.status(run_directory).channels)
            resume_job(job)
            received = JobEvents(events, job.pid)
    assert ([task.name for task in received.tasks], received.lost_by_reason) == (["a", "a", "b"], {})


def test_mspti_tap_delivers_kernels_collectives_and_if_preloaded_copies(host):
    code = """
assert runtime.fake_set_device(6) == 0
assert c_uint64.in_dll(CDLL("libprofapi.so"), "fake_open_devices").value == 1 << 6
CDLL("libmspti.so").fake_step(6, 1)
"""
    expected = [
        (6, 3, "Add", "KERNEL_AIVEC", "compute", 1000, 10, None, None),
        (6, 4, "hcom_allReduce_", "COMMUNICATION", "communication", 1020, 10, 1024, "group_name_0"),
        (6, 5, "Memcpy HtoD", "MEMCPY_ASYNC_CALL", "copy", 1040, 10, 64, None),
    ]
    for preloaded, expected_count in (({}, 2), ({"LD_PRELOAD": "libmspti.so"}, 3)):
        received = host.run_job(
            host.start_ascend_job(code, ASCEND_RT_VISIBLE_DEVICES="2,6", RANK_ID="1", **preloaded)
        )
        fields_by_stream = defaultdict(tuple)
        for task in received.tasks:
            times = task.start_ns % 10**9, task.duration_ns
            fields_by_stream[task.stream] += (
                task.device,
                task.stream,
                task.name,
                task.type,
                task.kind,
                *times,
            )
            fields_by_stream[task.stream] += (task.details.bytes, task.details.group)
        assert (list(fields_by_stream.values()), received.lost_by_reason) == (expected[:expected_count], {})
        assert [(channel.source, channel.job.rank) for channel in received.opened_by_channel.values()] == [
            ("mspti", 1)
        ]


def test_mspti_tap_yields_to_the_jobs_own_profiler(host):
    subscribe = "assert CDLL(None).msptiSubscribe(ctypes.byref(ctypes.c_void_p()), None, None) == 0\n"
    work = "runtime.fake_set_device(0); CDLL('libmspti.so').fake_step(0, 0)\n"
    expected_losses = {"another profiler has mspti": 0}
    before = host.run_job(host.start_ascend_job(subscribe + work))
    after = host.run_job(host.start_ascend_job(work + subscribe + work))
    assert (before.task_count, before.lost_by_reason, after.task_count, after.lost_by_reason) == (
        0,
        expected_losses,
        2,
        expected_losses,
    )
    received = host.run_job(host.start_ascend_job(work, PROFILER_SAMPLECONFIG="{}"))
    assert (received.task_count, received.lost_by_reason) == (0, {"msprof is profiling this job": 0})


def test_mspti_loads_only_with_a_device_and_after_both_hellos(fake_libraries, tmp_path):
    code = """
def is_loaded():
    return "libmspti" in open("/proc/self/maps").read()
assert not is_loaded() and len(os.listdir("/proc/self/task")) == 1
runtime.fake_set_device(4)
assert is_loaded()
"""
    environment = make_job_environment(
        fake_libraries / "ascend", tmp_path / "a", TASKTAP_OTHER_DIR=str(tmp_path / "b")
    )
    with (
        create_fake_listener(tmp_path / "a") as own_listener,
        create_fake_listener(tmp_path / "b") as other_listener,
        start_tapped_job([sys.executable, "-S", "-c", ASCEND_JOB_PRELUDE + code], environment),
        own_listener.accept()[0] as first,
        other_listener.accept()[0] as second,
    ):
        for connection in (first, second):
            assert receive_hello(connection).items() >= {"source": "mspti", "device": "4"}.items()
            connection.send(b"channel=1")


def test_job_whose_main_thread_exits_first_ends_with_its_last_thread(host, tmp_path):
    source = """
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
int fake_set_device(unsigned);
void *work(void *unused) {
    fake_set_device(0);
    usleep(200000); /* The tap must run for several flush intervals without a main thread. */
    ((void (*)(int, int))dlsym(dlopen("libmspti.so", RTLD_NOW), "fake_step"))(0, 0);
    return 0;
}
int main(void) { pthread_t thread; pthread_create(&thread, 0, work, 0); pthread_exit(0); }
"""
    libraries = host.fake_libraries / "ascend"
    program = tmp_path / "job"
    options = [f"-L{libraries}", f"-Wl,-rpath-link,{libraries}", "-lruntime", "-ldl", "-pthread"]
    subprocess.run(["cc", "-xc", "-", "-o", program, *options], input=source, text=True, check=True)
    received = host.run_job(start_tapped_job([program], make_job_environment(libraries, host.directory)))
    assert (received.task_count, received.lost_by_reason) == (2, {})


def test_exit_before_the_first_flush_is_a_gap(host):
    received = host.run_job(host.start_cuda_job("init_cuda(); os._exit(0)"))
    assert (received.task_count, received.lost_by_reason) == (0, {DISCONNECTED_REASON: 0})


def test_unusable_mspti_closes_the_channel_while_the_job_runs(host, tmp_path):
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libmspti.so"], check=True)
    code = f"CDLL('{tmp_path}/libmspti.so'); runtime.fake_set_device(0); input()"
    with host.start_ascend_job(code) as job:
        assert JobEvents(host.events, job.pid).lost_by_reason == {
            "this libmspti.so lacks the activity API": 0
        }
        resume_job(job)


def test_tap_reports_unread_frames_to_the_next_supervisor(fake_libraries, tmp_path):
    code = "runtime.fake_set_device(0); CDLL('libmspti.so').fake_step(0, 0); sys.stdin.read()"
    command = [sys.executable, "-S", "-c", ASCEND_JOB_PRELUDE + code]
    flags = []
    with (
        create_fake_listener(tmp_path) as listener,
        start_tapped_job(command, make_job_environment(fake_libraries / "ascend", tmp_path)),
    ):
        for _ in range(2):
            with listener.accept()[0] as connection:
                receive_hello(connection)
                connection.send(b"channel=1")
                header = connection.recv(feed.FRAME_HEADER_STRUCT.size, socket.MSG_PEEK)
                flags.append(feed.FrameHeader._make(feed.FRAME_HEADER_STRUCT.unpack(header)).flags)
        listener.close()
    assert flags == [0, feed.FLAG_UNREAD_FRAMES]
