"""Teams in a running supervisor: the documented examples, subscriptions and reports."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import tasktap
from tasktap.scripts.config import read_config

from support.cli_processes import run_tasktap, wait_until
from support.paths import REFERENCE_DOCS_DIRECTORY
from support.rows import PAST_NS

TEAMS_PAGE = (REFERENCE_DOCS_DIRECTORY / "teams.md").read_text()


def get_example(language):
    return re.search(rf"```{language}\n(.*?)```", TEAMS_PAGE, re.DOTALL)[1]


class EventCollector(tasktap.Observer):
    def __init__(self):
        self.events = []

    def on_event(self, event):
        self.events.append(event)


def test_documented_team_examples_run(tmp_path):
    (tmp_path / "a.toml").write_text(get_example("toml"))
    with tasktap.Supervisor(
        "synthetic:devices=8,rate=800", **read_config(tmp_path / "a.toml")[1]
    ) as supervisor:
        assert tasktap.teams(supervisor.directory)["inner"].devices == (1, 2)
        tasktap.destroy_team("left", supervisor.directory)
        options = {"env": os.environ | {"TASKTAP_DIR": str(supervisor.directory)}}
        results = [
            run_tasktap(*shlex.split(line, comments=True)[1:], **options)
            for line in get_example("sh").splitlines()
        ]
        assert {(result.returncode, result.stderr) for result in results} == {(0, "")}
        assert results[2].stdout == "3\n"
        assert re.search(r"left +user +4 +1,2,3,4", results[5].stdout)
        output = subprocess.check_output([sys.executable, "-c", get_example("python")], text=True, **options)
        assert output == "(0, 2) 2\n['world', 'inner', 'odd', 'even']\n"
        assert len(json.loads(run_tasktap("status", "--json", **options).stdout)["teams"]) == 4
        result = run_tasktap("tail", "--team=left", **options)
        assert (result.returncode, "no team called 'left'" in result.stderr) == (1, True)
    with (
        pytest.raises(tasktap.TasktapError, match="no device 3"),
        tasktap.Supervisor("synthetic:", teams={"a": [3]}),
    ):
        pass


def read_task_names_until(events, last_name):
    names = []
    while last_name not in names:
        event = next(events)
        if isinstance(event, tasktap.TaskBatch):
            names += [task.name for task in event]
    return names


def test_subscription_tracks_user_team_and_job_team():
    collector = EventCollector()
    with tasktap.Supervisor(observers=[collector], teams={"mine": [100]}) as supervisor:
        run_directory = supervisor.directory
        with (
            tasktap.subscribe(run_directory, team="mine") as user_team_events,
            tasktap.subscribe(run_directory, team="job:train/dp") as job_team_events,
            tasktap.Feed(100, directory=run_directory, job="other") as other_feed,
            tasktap.Feed(101, directory=run_directory, job="train") as first_feed,
            tasktap.Feed(100, directory=run_directory, job="train") as second_feed,
        ):
            for rank, feed in ((3, first_feed), (2, second_feed)):
                feed.add(
                    0, 0, f"rank {rank}", PAST_NS, PAST_NS + 1, group="dp", group_rank=rank, group_size=16
                )
                assert read_task_names_until(job_team_events, f"rank {rank}") == [f"rank {rank}"]
            wait_until(lambda: "job:train/dp" in tasktap.teams(run_directory))
            wait_until(lambda: len(tasktap.teams(run_directory)["job:train/dp"].devices) > 1)
            team = tasktap.teams(run_directory)["job:train/dp"]
            assert (team.devices, team.ranks, team.size) == ((100, 101), (2, 3), 16)
            other_feed.add(0, 0, "other", PAST_NS, PAST_NS + 1)
            assert read_task_names_until(user_team_events, "other") == ["rank 2", "other"]
            tasktap.add_to_team("mine", [101], run_directory)
            next(
                event
                for event in user_team_events
                if isinstance(event, tasktap.ScaleUp) and event.group == "mine"
            )
            first_feed.add(0, 0, "joined", PAST_NS, PAST_NS + 1)
            assert (
                read_task_names_until(user_team_events, "joined")
                == read_task_names_until(job_team_events, "joined")
                == ["joined"]
            )
        wait_until(lambda: list(tasktap.teams(run_directory)) == ["world", "mine"])
    changes = [event for event in collector.events if isinstance(event, tasktap.ScaleUp | tasktap.ScaleDown)]
    deltas = [getattr(event, "delta", -1) for event in changes if event.group == "job:train/dp"]
    assert deltas == [1, 1, -1, -1]
    assert [event.member for event in changes[-2:]] == ["device-100", "device-101"]


def test_report_and_top_filter_by_team(get_synthetic_capture, tmp_path):
    (tmp_path / "a.toml").write_text("[teams]\nall = [0, 1, 2]\nends = { stride = 2, size = 2 }\n")
    options = get_synthetic_capture("devices=3,tasks=100"), "--team=ends", "--config", tmp_path / "a.toml"
    report = json.loads(run_tasktap("report", *options, "--json").stdout)
    assert [device["device"] for device in report["devices"]] == [0, 2]
    assert sum(kernel["count"] for kernel in report["kernels"]) == 200
    assert [(team["name"], team["tasks"]) for team in report["teams"]] == [("ends", 200)]
    assert "200 tasks from 2 devices" in run_tasktap("top", *options).stdout


def test_same_group_name_on_one_device_creates_separate_teams(tmp_path):
    with (
        tasktap.Supervisor(record=str(tmp_path)) as supervisor,
        tasktap.subscribe(supervisor.directory, team="job:g#2") as events,
        tasktap.Feed(directory=supervisor.directory) as first_feed,
        tasktap.Feed(directory=supervisor.directory) as second_feed,
    ):
        first_feed.add(0, [0, 1], "first", PAST_NS, PAST_NS + 1, group="g", group_rank=0)
        wait_until(lambda: "job:g" in tasktap.teams(supervisor.directory))
        second_feed.add(0, 0, "second", PAST_NS, PAST_NS + 1, group="g", group_rank=0)
        assert read_task_names_until(events, "second") == ["second"]
    reports = [
        json.loads(run_tasktap("report", tmp_path, "--json", *team).stdout) for team in ([], ["--team=job:g"])
    ]
    assert reports[0]["devices"][0]["tasks"] == 3
    assert reports[1]["devices"][0]["tasks"] == reports[1]["teams"][0]["tasks"] < 3
