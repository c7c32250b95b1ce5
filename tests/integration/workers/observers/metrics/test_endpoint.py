"""`--metrics` in real runs."""

import contextlib
import gzip
import signal
import socket
import time

import numpy as np

import tasktap
from tasktap.workers.observers.metrics.server import MAX_HTTP_CONNECTIONS

from support.cli_processes import (
    find_free_port_pair,
    run_tasktap,
    signal_child,
    start_supervisor,
    strip_log,
    wait_until,
)
from support.metrics_client import (
    ScrapedMetrics,
    connect_to_port,
    http_get,
    scrape_metrics,
)

SPECIAL_CHARACTER_NAME = 'a"} 1\ntasktap_healthy 7 \\ \x1b[2J 核'
ESCAPED_NAME = 'a"} 1\\ntasktap_healthy 7 \\ \\x1b[2J 核'


def test_busy_time_after_task_ending_in_future_includes_later_job(run_directory):
    port = find_free_port_pair()
    with start_supervisor(run_directory, "feed", "--metrics", port):
        for duration_ns in (3600 * 10**9, 1000):
            with tasktap.Feed(0, directory=run_directory, block=True) as feed:
                now_ns = time.time_ns()
                feed.add(1, 1, "matmul", now_ns, now_ns + duration_ns)
        page = scrape_metrics(port, lambda page: page("kernel_seconds_total", name="matmul"))
        assert page("device_busy_seconds_total") == page("kernel_seconds_total") == 1e-6


def test_metrics_across_kills_count_exactly_and_omit_gauges_of_dead_source(run_directory):
    port = find_free_port_pair()
    with start_supervisor(run_directory, "feed", "--metrics", port, "--hang-seconds=60") as process:
        now_ns = time.time_ns()
        with tasktap.Feed(3, directory=run_directory, job=SPECIAL_CHARACTER_NAME, rank=5, block=True) as feed:
            feed.add(1, [1, 2], "matmul", now_ns + np.array([0, 5000]), now_ns + np.array([1024, 6025]))
            feed.add(2, 1, SPECIAL_CHARACTER_NAME, now_ns + 24, now_ns + 3000, kind="communication")
            feed.add(3, 1, "wait", now_ns, now_ns + 10**6, kind="sync")
            feed.register(4, 1, "stuck", kind="copy")
            feed.begin(4, 1)
            page = scrape_metrics(port, lambda page: page("oldest_open_task_age_seconds", kind="copy"))
            page = scrape_metrics(port, lambda page: page("tasks_total", device=3) == 4)
            assert page("device_busy_seconds_total") == 4025e-9
            assert page("kind_busy_seconds_total", kind="compute") == 2049e-9
            buckets = page.select_samples("task_duration_seconds_bucket", kind="compute")
            assert [(sample.labels["le"], sample.value) for sample in buckets[:2]] == [
                ("1.024e-06", 1),
                ("2.048e-06", 2),
            ]
            assert page("kernel_seconds_total", name=ESCAPED_NAME, kind="communication") == 2976e-9
            assert page("job_info", device=3, job_name=ESCAPED_NAME, rank=5) == 1
            assert page("team_info", team="world", device=3) == 1
            assert page("oldest_open_task_age_seconds", kind="copy") <= time.time() - now_ns / 1e9
            assert page("oldest_open_task_age_seconds", kind="compute") == 0
            assert page("source_up", device=3, source="feed") == 1
            assert page("healthy") == 1
            assert page("device_pause_expected", device=3) == 0
            feed.expect_pause(60)
            scrape_metrics(port, lambda page: page("device_pause_expected", device=3))
            assert http_get(port, "/health") == http_get(port, "/live") == (200, b"ok\n")

            # Each round overlaps the previous one, which a restarted process must not count again.
            for round_index in range(4):
                starts_ns = now_ns + 10**7 + 100 * np.arange(50_000) + round_index * 5 * 10**6
                feed.add(1, np.arange(50_000), "matmul", starts_ns, starts_ns + 150)
                if round_index % 2:
                    page = scrape_metrics(
                        port, lambda page, index=round_index: page("tasks_total") == 50_004 + index * 50_000
                    )
                signal_child(run_directory, "metrics", signal.SIGKILL)
                wait_until(
                    lambda index=round_index: tasktap.status(run_directory).processes[-1].restarts > index
                )
                previous_page = page
                page = scrape_metrics(port)
                assert all(page.counters[key] >= value for key, value in previous_page.counters.items())
            page = scrape_metrics(port, lambda page: page("restarts_total", role="observer") == 4)
            assert page("tasks_total") == page("kernel_tasks_total") == 200_004
            assert page("task_duration_seconds_count") == 200_004
            assert page("device_busy_seconds_total") == (4025 + 2 * 10**7 + 50) / 1e9
            assert page("gaps_total") == 0

            signal_child(run_directory, "producer-0", signal.SIGSTOP)
            page = scrape_metrics(port, lambda page: page("source_up") == 0)
            assert page("ring_fill_ratio") is page("oldest_open_task_age_seconds") is None
            assert page("tasks_total") == 200_004
            assert page("healthy") == 0
            assert now_ns / 1e9 < page("source_last_poll_timestamp_seconds") < time.time()
            assert http_get(port, "/health") == (503, b"device 3 of feed is not being read\n")
            assert http_get(port, "/live")[0] == 200
            signal_child(run_directory, "producer-0", signal.SIGKILL)
            scrape_metrics(port, lambda page: page("healthy") and page("restarts_total", role="producer"))

        page = scrape_metrics(port, lambda page: page("untimed_tasks_total", status="unfinished") == 1)
        page = scrape_metrics(port, lambda page: page("source_up") is None)
        assert page("job_info") is None
        assert page("tasks_total") == 200_004

        with contextlib.ExitStack() as stack:
            idle_connections = [
                stack.enter_context(connect_to_port(port)) for _ in range(2 * MAX_HTTP_CONNECTIONS)
            ]
            assert idle_connections[0].recv(1) == b""
            for request in b"\xff\0junk\r\n\r\n", b"GET /metrics HTTP/1.1\r\n" + b"A: b\r\n" * 10**5:
                with connect_to_port(port) as client, contextlib.suppress(ConnectionError):
                    client.sendall(request)
                    assert b"tasktap_" not in client.recv(10**4)
            gzip_body = http_get(port, "/metrics", **{"Accept-Encoding": "gzip"})[1]
            assert ScrapedMetrics(gzip.decompress(gzip_body))("tasks_total") == 200_004
        assert http_get(port, "/etc/passwd")[0] == 404
        # With only a port given, the server has not bound every interface.
        with socket.socket() as other_address:
            other_address.bind(("127.0.0.2", port))
        process.terminate()
        assert process.wait() == 0
        assert strip_log(process.stderr.read()) == ""


def test_run_with_metrics_port_in_use_prints_one_line(run_directory):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        result = run_tasktap("run", "--dir", run_directory, "--metrics", f"127.0.0.1:{port}")
    expected_line = (
        f"tasktap: metrics could not start: cannot listen on 127.0.0.1:{port}: Address already in use\n"
    )
    assert result.returncode == 1
    assert strip_log(result.stderr) == expected_line
