"""`top` and `demo` on real runs."""

import asyncio
import math
import re
import time

import numpy as np
from rich.cells import cell_len

import tasktap
from tasktap import ChannelOpened
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.scripts.top.host_screen import HostTopScreen

from support.cli_processes import find_free_port_pair, run_tasktap, start_supervisor, wait_until
from support.terminals import run_on_terminal, split_terminal_lines

SECOND_NS = 10**9
SPECIAL_NAME = "[b]x[/]\x1b[2J\n\u202e漢"
ESCAPED_NAME = r"[b]x[/]\x1b[2J\n\u202e漢"


def test_history_events_have_their_original_times(run_directory):
    with start_supervisor(run_directory, "feed"):
        opened_seconds = time.time()
        with tasktap.Feed(5, directory=run_directory, block=True) as feed:
            feed.add(0, 1, "mm", time.time_ns(), time.time_ns())
        wait_until(
            lambda: [channel.state for channel in tasktap.status(run_directory).channels] == ["closed"]
        )
        closed_seconds = time.time()
        model = HostTopModel()
        with tasktap.subscribe(run_directory, recent_seconds=60) as events:
            for event in events:
                model.add_event(event, events.published_ns)
                if isinstance(event, tasktap.ChannelClosed):
                    break
    assert ChannelOpened in {type(event) for _, event in model.event_log}
    assert all(opened_seconds <= unix_seconds <= closed_seconds for unix_seconds, _ in model.event_log)


async def exercise_screen(address, feed):
    with tasktap.subscribe(address, recent_seconds=60, snapshot_seconds=0.05) as events:
        screen = HostTopScreen(HostTopModel(), events, SPECIAL_NAME, deadline=math.inf, exit_on_run_end=False)
        async with screen.run_test(size=(80, 24)) as pilot:

            async def wait_for_screen_text(pattern):
                deadline = time.monotonic() + 40
                while True:
                    lines = [strip.text for strip in screen.screen._compositor.render_strips()]
                    if re.search(pattern, text := "\n".join(lines)):
                        return text
                    assert time.monotonic() < deadline, text
                    await asyncio.sleep(0.05)

            text = await wait_for_screen_text(r"(?s)  5 .*stuck +1\d\d\.\d\d s.*slow .*often ")
            assert text.count(ESCAPED_NAME) == 2
            assert all(line.isprintable() and cell_len(line) == 80 for line in text.split("\n"))
            await pilot.press("s")
            await wait_for_screen_text(r"often +[\d.]+% +30 +30\.00 us +1\.00 us +1\.00 us\s+slow ")
            await pilot.press("/", "S", "l", "enter", "down")
            text = await wait_for_screen_text(
                r'(?s)Kernels of device 5 with "Sl".*slow.*stream 2 task 9 +stuck'
            )
            assert "often" not in text
            feed.close()
            await pilot.press("escape")
            await wait_for_screen_text(r"(?s)ended, 1 unfinished.*often.*device 5: ended after 34 tasks")
            await pilot.resize_terminal(20, 5)
            await pilot.press("e", "pagedown", "?", "p", "r", "q")
        assert screen.return_code == 0


def test_screen_through_a_gateway_responds_to_keys(run_directory):
    address = f"tcp://127.0.0.1:{find_free_port_pair()}"
    with (
        start_supervisor(run_directory, "feed", "--listen", address),
        tasktap.Feed(5, directory=run_directory, block=True) as feed,
    ):
        now_ns = time.time_ns() - SECOND_NS
        starts = now_ns + np.arange(30) * 2000
        feed.add(0, np.arange(30), "often", start_ns=starts, end_ns=starts + 1000)
        feed.add(1, [1, 2], "slow", start_ns=now_ns, end_ns=now_ns + 10**6)
        feed.add(1, 3, SPECIAL_NAME, start_ns=now_ns, end_ns=now_ns + 10)
        feed.register(2, 9, "stuck")
        feed.begin(2, 9, now_ns - 102 * SECOND_NS)
        asyncio.run(exercise_screen(address, feed))


def test_top_of_a_capture_in_a_pipe_prints_one_table(get_synthetic_capture):
    result = run_tasktap("top", get_synthetic_capture("training=true,devices=2,seconds=1"))
    assert (result.returncode, result.stderr) == (0, "")
    assert re.findall(r"(?m)^ +(\d) 8\d\.\d% .* ended$", result.stdout) == ["0", "1"]
    assert re.search(r"(?m)^hcom_allReduce +[\d.]+% +104 ", result.stdout)


def test_demo_in_a_pipe_prints_plain_text():
    result = run_tasktap("demo", "--seconds=0.25")
    assert (result.returncode, result.stderr, result.stdout.isascii()) == (0, "", True)
    assert "\x1b" not in result.stdout
    assert result.stdout.splitlines()[-1] == "5,736 tasks from 8 devices, 0 gaps"


def test_demo_on_a_terminal_restores_it_and_prints_the_final_table():
    status, terminal_output = run_on_terminal("demo", "--seconds=1")
    assert status == 0
    assert terminal_output.rindex("\x1b[?25h") > terminal_output.rindex("\x1b[?25l")
    screen_output, final_output = terminal_output.split("\x1b[?1049l")
    assert "Kernels of all devices" in screen_output
    assert [line.split()[0] for line in split_terminal_lines(final_output) if line.endswith("ended")] == list(
        "01234567"
    )
