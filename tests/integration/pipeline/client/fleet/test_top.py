"""`tasktap top --nats`, and the host states and event times that it shows."""

import asyncio
import math
import re
import time

import nats
from rich.cells import cell_len

import tasktap
from tasktap.schemas.summaries import Thresholds
from tasktap.scripts.top.fleet_model import FleetTopModel
from tasktap.scripts.top.fleet_screen import FleetTopScreen

from support.cli_processes import run_tasktap, start_supervisor, wait_until
from support.fleet import FleetEventCollector
from support.fleet_messages import make_event_messages
from support.synthetic_fleet import SyntheticFleet

HOST_WITH_ESCAPES = "[red]x\x1b[2J"


def test_fleet_top_lists_worst_devices_first_and_opens_their_host(nats_server):
    thresholds = Thresholds(straggler_ns=12 * 10**8)
    hosts = SyntheticFleet([HOST_WITH_ESCAPES, "b", "c"], thresholds, task_count=3000, kernel_count=30)
    hosts.slow_host_and_device = (2, 5)
    live_host_indexes = [0, 1, 2]
    nats_server.add_stream("summaries")

    async def publish_summaries():
        async with await nats.connect(nats_server.url) as client:
            while True:
                for host_index in live_host_indexes:
                    await client.publish(*hosts.make_next_message(host_index))
                await asyncio.sleep(thresholds.summary_period_ns / 1e9)

    async def drive_screen(events):
        sender = asyncio.create_task(publish_summaries())
        screen = FleetTopScreen(FleetTopModel(), events, nats_server.url, math.inf)
        async with screen.run_test(size=(110, 36)) as pilot:

            async def wait_for_text(pattern):
                deadline = time.monotonic() + 40
                while True:
                    text = "\n".join(strip.text for strip in screen.screen._compositor.render_strips())
                    if re.search(pattern, text):
                        return text
                    assert time.monotonic() < deadline, text
                    await asyncio.sleep(0.05)

            text = await wait_for_text(
                r"(?s)3 hosts, 24 devices.* for *\nc +5 r21 llm +\d\d% slow.*job:llm +3 +24 .*1 slow, 23 ok"
            )
            assert all(line.isprintable() and cell_len(line) == 110 for line in text.split("\n"))
            await pilot.press("enter")
            await wait_for_text(r"(?s)Host c .* 5 r21 llm .*Kernels.*void kernel_.*straggler: device 5 on c")
            live_host_indexes.remove(1)
            await pilot.press("escape", "tab", "tab", "/", *"tensor-0", "enter", "enter")
            text = await wait_for_text(r"Devices, worst first, of job:llm/tensor-0")
            assert "r21" not in text
            await pilot.press("escape")
            await wait_for_text(r"(?s)1 silent.*\nb +0 r8 llm +silent.*\nb .* silent for")
            await pilot.resize_terminal(20, 5)
            await pilot.press("pagedown", "tab", "enter", "e", "?", "p", "q")
        sender.cancel()
        assert screen.return_code == 0

    with tasktap.subscribe(nats_server.url, snapshot_seconds=0.2) as events:
        asyncio.run(drive_screen(events))


def test_host_that_died_before_reader_started_is_silent_until_replaced(nats_server, run_directory):
    options = ["synthetic:rate=1000", "--nats", nats_server.url, "--nats-host=a"]
    with (
        start_supervisor(run_directory, *options) as supervisor,
        tasktap.subscribe(nats_server.url) as subscription,
    ):
        collector = FleetEventCollector()
        collector.read_until(
            subscription, lambda: any(summary.channels for summary in collector.all_summaries)
        )
        supervisor.kill()
    with tasktap.subscribe(nats_server.url) as subscription:
        collector = FleetEventCollector()
        collector.read_until(subscription, lambda: collector.states)
        silent_row_pattern = re.compile(r"\na +\w+ +1 +- +- +silent for \d")
        wait_until(
            lambda: silent_row_pattern.search(
                run_tasktap("top", "--nats", nats_server.url, "--seconds=3").stdout
            )
        )
        with start_supervisor(run_directory, *options):
            collector.read_until(subscription, lambda: ["silent", "replaced"] in collector.states.values())


def test_replayed_event_has_time_of_its_message(nats_server):
    nats_server.add_stream("events")
    before_seconds = time.time()
    # A new durable reader gets a gap for payloads 0 to 4.
    nats_server.publish_messages(make_event_messages([5]))
    after_seconds = time.time()
    top = FleetTopModel()
    with tasktap.subscribe(nats_server.url, durable="x") as events:
        top.add_event(next(events), events.published_ns)
    ((event_seconds, gap),) = top.event_log
    assert gap.count == 5
    assert before_seconds <= event_seconds <= after_seconds
