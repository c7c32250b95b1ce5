"""The ways to register observers, and the examples of docs/reference/observers.md."""

import os
import re
import subprocess
import sys

import pytest

import tasktap

from support.cli_processes import run_tasktap, strip_log
from support.paths import REFERENCE_DOCS_DIRECTORY
from support.rows import PAST_NS

MANUAL = (REFERENCE_DOCS_DIRECTORY / "observers.md").read_text()
COUNTER_EXAMPLE, EMBEDDING_EXAMPLE, TEST_EXAMPLE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
PLUGIN_SOURCE = """
import tasktap

class Printing(tasktap.Observer):
    def on_channel_closed(self, event):
        print(type(self).__name__, event.tasks)

class Raising(Printing):
    def on_tasks(self, batch):
        raise ValueError("invalid")

class Crashing(Printing):
    def on_end(self):
        print("ending")
        __import__("os")._exit(1)

class Installed(Printing):
    pass
"""


def test_observers_from_config_and_entry_points_share_one_list_that_isolates_errors(
    tmp_path, get_synthetic_capture
):
    (tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "counting.py").write_text(COUNTER_EXAMPLE)
    package = tmp_path / "plugins-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[tasktap.observers]\nmine = plugins:Installed\n")
    config = tmp_path / "etc" / "tasktap.toml"
    config.parent.mkdir()
    (config.parent / "capture").symlink_to(get_synthetic_capture("tasks=1000"))
    config.write_bytes(
        b'\xef\xbb\xbfsources = ["capture"]\r\ndirectory = "run"\r\nkinds = ["copy"]\r\nhang-seconds = 60\r\n'
        b'observers = ["plugins:Raising", "plugins:Printing", "counting:Counter"]\r\n'
    )
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": "/"}
    result = run_tasktap("run", "--config", config, "--kinds=compute,communication", **options)
    lines = result.stdout.splitlines()
    assert lines == [
        "Raising 1000",
        "Printing 1000",
        "Installed 1000",
        "1000 tasks",
    ]
    assert result.returncode == 0
    assert strip_log(result.stderr).count("ValueError: invalid") == 1

    result = run_tasktap("run", "--config", config, "--no-plugins", "--isolate-observers", **options)
    assert sorted(result.stdout.splitlines()) == ["0 tasks", "Printing 0", "Raising 0"]


def test_manual_script_and_test_run_unchanged(tmp_path):
    for name, text in (
        ("counting", COUNTER_EXAMPLE),
        ("script", EMBEDDING_EXAMPLE),
        ("test_counting", TEST_EXAMPLE),
    ):
        (tmp_path / f"{name}.py").write_text(text)
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "script.py"], **options)
    assert (result.stdout, result.stderr) == ("6000 tasks\n", "")
    assert "1 passed" in subprocess.run([sys.executable, "-m", "pytest", "-q"], **options).stdout


def test_embedded_supervisor_accepts_feeds_scales_and_drains_on_exit():
    calls = []

    class RecordingObserver(tasktap.Observer):
        def on_event(self, event):
            calls.append(type(event).__name__)

        def on_scale_up(self, event):
            calls.append(("ScaleUp", event.delta))

    with tasktap.Supervisor(observers=[RecordingObserver()]) as run:
        tasktap.scale(3, run.directory)
        with tasktap.Feed(directory=run.directory, block=True) as feed:
            feed.add(0, 0, "a", PAST_NS, PAST_NS + 1)
    assert set(calls) >= {"ChannelOpened", "ChannelClosed", ("ScaleUp", 2)}
    assert not run.directory.exists()


def test_supervised_observer_that_raises_is_reported_to_subscribers(tmp_path, monkeypatch):
    (tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    with (
        tasktap.Supervisor("synthetic:rate=1000", observers=["plugins:Raising"], wait_for=1) as run,
        tasktap.subscribe(run.directory) as events,
    ):
        failure = next(event for event in events if isinstance(event, tasktap.ObserverFailed))
    assert (failure.observer, failure.error, failure.count) == ("plugins:Raising", "ValueError: invalid", 1)


def test_on_end_that_crashes_is_not_repeated_after_restart(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "a.toml").write_text('observers = ["plugins:Crashing"]\ndirectory = "run"')
    result = run_tasktap("run", "synthetic:tasks=5", "--config", tmp_path / "a.toml")
    assert (result.stdout, result.returncode) == ("Crashing 5\nending\n", 0)


def test_tasktap_play_reraises_observer_error(tasktap_play):
    class FailingObserver(tasktap.Observer):
        def on_tasks(self, batch):
            assert len(batch) == 0, "found tasks"

    with pytest.raises(AssertionError, match="found tasks"):
        tasktap_play(FailingObserver())
