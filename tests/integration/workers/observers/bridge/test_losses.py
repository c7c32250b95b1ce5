"""The reporting of a bridge's failures and losses on its own host."""

import secrets
import time

import tasktap

from support.cli_processes import find_free_port_pair, start_supervisor
from support.fleet import FleetEventCollector
from support.metrics_client import http_get, scrape_metrics


def test_outage_and_overflow_appear_in_gaps_metrics_and_health_of_host(nats_server, run_directory):
    port = find_free_port_pair()
    nats_server.kill()
    # Long random names do not compress, so that few tasks overflow the buffer.
    with start_supervisor(
        run_directory, "feed", "--nats", nats_server.url, "--nats-tasks", "--metrics", port
    ) as supervisor:
        scrape_metrics(port, lambda page: page("observer_up", observer="bridge") == 0)
        assert http_get(port, "/health")[1].startswith(b"bridge: cannot send to the fleet: ")
        task_count = 0
        with tasktap.Feed(0, directory=run_directory, block=True) as feed:
            while not (page := scrape_metrics(port))("tasks_lost_total", reason="its buffer was full"):
                for _ in range(256):
                    now_ns = time.time_ns()
                    feed.add(1, task_count, secrets.token_urlsafe(24_000), now_ns, now_ns + 1)
                    task_count += 1
        assert page("gaps_total", stage="bridge") >= 1
        nats_server.start()
        with tasktap.subscribe(nats_server.url, durable="reader") as subscription:
            collector = FleetEventCollector()
            collector.read_until(
                subscription, lambda: collector.task_count + collector.get_lost_count("tasks") >= task_count
            )
            scrape_metrics(
                port,
                lambda page: page("tasks_lost_total", stage="bridge") == collector.get_lost_count("tasks"),
            )
            scrape_metrics(port, lambda page: page("observer_up", observer="bridge") == 1)
            supervisor.terminate()
            collector.read_until_runs_end(subscription)
    assert collector.task_count + collector.get_lost_count("tasks") == task_count
