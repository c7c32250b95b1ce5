"""The log that `tasktap run` writes to standard error."""

import fcntl
import signal
import time

import tasktap

from support.cli_processes import LOG_RECORD_PATTERN, run_tasktap, signal_child, start_supervisor, wait_until


def read_log_until(process, records, text):
    """Append log records to `records` until one contains `text`, and return its level."""
    while not any(text in message for _, message in records):
        line = process.stderr.readline()
        assert LOG_RECORD_PATTERN.fullmatch(line), (line, records)
        records += LOG_RECORD_PATTERN.findall(line)
    return next(level for level, message in records if text in message)


def test_run_logs_start_channels_losses_restarts_stalls_and_end(run_directory):
    records = []
    with start_supervisor(run_directory, "--stall-seconds=0.5", "--stall-trace-mb=0") as process:
        assert read_log_until(process, records, f"started in {run_directory}") == "INFO"
        with tasktap.Feed(3, directory=run_directory, rank=5, job="a\n\x1b[2J") as feed:
            feed.register(0, 0, "spin")
            feed.begin(0, 0)
            opened_text = r"channel 1 (device 3 of feed, job a\n\x1b[2J, rank 5"
            assert read_log_until(process, records, opened_text) == "INFO"
            assert read_log_until(process, records, "stall 1: ") == "ERROR"
            assert "spin" in records[-1][1]
            feed.end(0, 0)
            assert read_log_until(process, records, "stall 1 ended after") == "WARNING"
            feed.add(0, 1, "reversed", time.time_ns() + 10**9, time.time_ns())
            assert read_log_until(process, records, "device 3: lost 2 records") == "WARNING"
        assert read_log_until(process, records, "closed after 1 task") == "INFO"
        signal_child(run_directory, "worker-0", signal.SIGKILL)
        assert read_log_until(process, records, "restarted worker-0: killed by signal 9") == "WARNING"
        process.terminate()
        records.clear()
        assert read_log_until(process, records, " ended") == "INFO"
        assert process.wait() == 0


def test_log_level_is_read_from_option_or_config(run_directory, tmp_path):
    config_path = tmp_path / "run.toml"
    config_path.write_text('log_level = "warning"\n')
    arguments = "run", "synthetic:tasks=10", "--dir", run_directory, "--config", config_path
    assert run_tasktap(*arguments).stderr == ""
    records = LOG_RECORD_PATTERN.findall(run_tasktap(*arguments, "--log-level=debug").stderr)
    assert {level for level, _ in records} == {"DEBUG", "INFO"}


def test_full_stderr_pipe_does_not_block_run(run_directory):
    with start_supervisor(run_directory) as process:
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
        wait_until(lambda: tasktap.status(run_directory).state == "running")
        for _ in range(100):
            tasktap.expect_pause(1, directory=run_directory, reason="x" * 200)
        process.terminate()
        assert process.wait(60) == 0
