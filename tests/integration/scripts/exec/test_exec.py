"""`tasktap exec`, which must be indistinguishable from a shell to its job."""

import csv
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

import tasktap

from support.cli_processes import TASKTAP_EXECUTABLE, run_tasktap, start_tasktap, wait_until
from support.paths import REPOSITORY_ROOT
from support.tap_jobs import (
    build_fake_libraries,
    make_cuda_job_command,
    make_job_environment,
    resume_job,
    wait_for_job_marker,
)

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture(scope="module")
def fake_libraries(tmp_path_factory):
    return build_fake_libraries(tmp_path_factory.mktemp("fakes"))


@pytest.fixture
def environment(fake_libraries, run_directory):
    return make_job_environment(fake_libraries / "cuda", run_directory)


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def list_child_pids(pid):
    """Return the children in order of creation, which psutil does not preserve."""
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.mark.parametrize("options", [(), ("-o", "tasks.csv")])
def test_exec_starts_the_job_as_a_shell_would(options, environment, tmp_path):
    script = tmp_path / "job"  # It has no #! line.
    script.write_text(
        "grep -E 'Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd; echo \"$@\"; cat; env; exit 7"
    )
    script.chmod(0o755)

    def run_script(*prefix):
        line = f"trap '' INT HUP; exec {shlex.join([*prefix, './job', '-o', '--help'])} 5</dev/null"
        result = subprocess.run(
            ["sh", "-c", line], env=environment, cwd=tmp_path, input=b"in\xff\n", capture_output=True
        )
        tap_variable_prefixes = (b"TASKTAP_", b"CUDA_INJECTION64_PATH=")
        lines = sorted(
            line for line in result.stdout.splitlines() if not line.startswith(tap_variable_prefixes)
        )
        return result.returncode, lines, result.stderr.decode()

    *tapped_result, stderr = run_script(TASKTAP_EXECUTABLE, "exec", *options)
    assert (*tapped_result, "") == run_script()
    assert tapped_result[0] == 7
    assert ("no device task was seen" if options else "no supervisor with a feed") in stderr
    assert stderr.count("\n") == 1


def test_exec_reports_an_unusable_command_or_output_in_one_line(environment, tmp_path):
    for arguments, status, expected_error in (
        (["--", "no-such-job"], 127, "cannot run no-such-job: No such file"),
        (["--", tmp_path], 126, "Permission denied"),
        (["-o", "-", "--", "echo", "ran"], 1, "standard output is the job's"),
        (["-o", tmp_path / "none/a.csv", "--", "echo", "ran"], 1, "cannot write"),
    ):
        result = run_tasktap("exec", *arguments, env=environment)
        assert (result.returncode, result.stdout) == (status, "")
        assert expected_error in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr


def test_exec_output_has_every_rank_when_the_command_returns(environment, tmp_path):
    rank_command = shlex.join(
        make_cuda_job_command(
            "init_cuda(); launch_tasks('step', count=20000, device=int(os.environ['RANK']))"
        )
    )
    launcher = f"for rank in 0 1 2; do RANK=$rank {rank_command} & done; wait; exit 3"
    environment |= {"KUBERNETES_SERVICE_HOST": "x", "HOSTNAME": "trainer-0"}
    result = run_tasktap("exec", "-o", tmp_path / "a.csv", "--", "sh", "-c", launcher, env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (3, "", "")
    rows = read_csv_rows(tmp_path / "a.csv")
    counts = Counter((row["device"], row["rank"], row["job"], row["name"]) for row in rows)
    assert counts == {(str(rank), str(rank), "trainer-0", "step"): 20000 for rank in range(3)}
    assert len({row["pid"] for row in rows}) == 3


def test_exec_forwards_each_signal_once_and_dies_by_the_jobs_signal(environment, tmp_path):
    code = """
import signal
counted = {signal.SIGRTMIN, signal.SIGRTMIN + 1}  # These are queued, so a repeat would show.
signal.pthread_sigmask(signal.SIG_BLOCK, counted)
signal.signal(signal.SIGINT, signal.SIG_DFL)
init_cuda(); launch_tasks("a", count=5); wait_for_flush()
print("ready", flush=True)
signal.sigwait({signal.SIGRTMIN + 1})
print(len(list(iter(lambda: signal.sigtimedwait(counted, 0), None))), flush=True)
wait_for_test()
"""
    output = tmp_path / "a.csv"
    with start_tasktap(
        "exec", "-o", output, "--", *make_cuda_job_command(code), env=environment, **PIPES
    ) as process:
        wait_for_job_marker(process)
        wait_until(lambda: len(list_child_pids(process.pid)) == 3)
        os.killpg(process.pid, signal.SIGRTMIN)
        os.kill(process.pid, signal.SIGRTMIN)
        os.kill(process.pid, signal.SIGRTMIN + 1)
        wait_for_job_marker(process, "2")
        wait_for_job_marker(process)
        wait_until(lambda: has_received_tasks(process.pid))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == -signal.SIGINT
        assert "the connection ended before its writer did" in process.stderr.read()
    assert len(read_csv_rows(output)) == 5


def has_received_tasks(exec_pid):
    job_pid = list_child_pids(exec_pid)[1]
    directory = psutil.Process(job_pid).environ()["TASKTAP_DIR"]
    return any(channel.tasks for channel in tasktap.status(directory).channels)


@pytest.mark.parametrize("killed_process", ["command", "recorder"])
def test_job_keeps_running_when_tasktap_is_killed(killed_process, environment, tmp_path):
    job = make_cuda_job_command(
        "init_cuda(); launch_tasks('a'); wait_for_test()\n"
        "launch_tasks('b'); wait_for_flush(); print('done'); sys.exit(4)"
    )
    output = tmp_path / "a.csv"
    environment["TMPDIR"] = str(tmp_path)
    with start_tasktap("exec", "-o", output, "--", *job, env=environment, **PIPES) as process:
        wait_for_job_marker(process)
        wait_until(lambda: any(b'"a"' in path.read_bytes() for path in tmp_path.glob(".tasktap-*.part")))
        os.kill(
            process.pid if killed_process == "command" else list_child_pids(process.pid)[0], signal.SIGKILL
        )
        resume_job(process)
        assert process.stdout.read() == "done\n"
        stderr = process.stderr.read()
        if killed_process == "command":
            assert (stderr, [row["name"] for row in read_csv_rows(output)]) == ("", ["a", "b"])
        else:
            assert (process.wait(), [row["name"] for row in read_csv_rows(output)]) == (4, ["a"])
            assert stderr.startswith(f"tasktap: the recorder was killed by signal 9; {output} is incomplete")


def test_exec_installed_without_a_compiler_runs_the_job_and_warns(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        REPOSITORY_ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests", "*cache*", "*.so"),
    )
    install_command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path / "to",
    ]
    install_command += ["--config-settings", "editable_mode=strict", "--editable"]  # As scripts/tasktap does.
    subprocess.run([*install_command, source], env=os.environ | {"CC": "/no/compiler"}, check=True)
    (editable_directory,) = source.glob("build/__editable__*")
    result = run_tasktap(
        "exec", "--dir", tmp_path, "echo", "ran", env={"PYTHONPATH": str(editable_directory)}
    )
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "installed without a C compiler" in result.stderr
