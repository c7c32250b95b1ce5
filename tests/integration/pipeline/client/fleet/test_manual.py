"""The examples of docs/reference/fleet.md with another port, and the permissions that it lists."""

import json
import re
import signal
import tomllib
from pathlib import Path

import tasktap
from tasktap.scripts.config import read_config

from support.cli_processes import run_tasktap, strip_log, wait_until
from support.doc_examples import find_examples
from support.doc_shell import open_doc_shell, split_command_lines
from support.fleet import FleetEventCollector, NatsServerProcess, find_free_port, find_nats_server
from support.paths import REFERENCE_DOCS_DIRECTORY


def test_manual_trial_and_reader_examples_run(tmp_path):
    trial, readers, program, config = (example.text for example in find_examples("fleet.md", ""))
    with open_doc_shell(tmp_path) as shell:
        port = find_free_port()
        shell.substitutions["4222"] = str(port)
        shell.add_stub_program("nats-server", f'exec {find_nats_server()} --port {port} "$@"')

        def start_command(line):
            return shell.start(shell.apply_substitutions(line).removesuffix("&"))

        _, host_a, host_b, top = map(start_command, split_command_lines(trial))
        wait_until(lambda: re.search(r"job:llm +2 +8 ", top.stdout_text))
        host_top, task_tail, summary_tail, event_tail = map(start_command, split_command_lines(readers))
        Path(tmp_path, "example.py").write_text(shell.apply_substitutions(program))
        example = shell.start("python -u example.py")
        wait_until(lambda: re.search(r"\nb +3 r7 llm(?s:.*)\nname +share", host_top.stdout_text))
        wait_until(
            lambda: (
                re.search(r'\n1,.*"b","\w+",\d*,,,\n', task_tail.stdout_text)
                and '"host":"a"' in summary_tail.stdout_text
            )
        )
        wait_until(lambda: re.search(r"^b .* \d+ \d+$", example.stdout_text, re.MULTILINE))
        wait_until(lambda: "straggler: device 1 on b (rank 5)" in top.stdout_text, timeout_seconds=90)
        for command in (host_a, host_b):
            command.wait_and_check(signal.SIGTERM)
        wait_until(lambda: event_tail.stdout_text.count('"state":"ended"') == 2)
        assert {json.loads(line)["host"] for line in event_tail.stdout_text.splitlines()} == {"a", "b"}
        for command in (top, host_top, task_tail, summary_tail, event_tail):
            command.wait_and_check(signal.SIGTERM, (143,))
    config_path = tmp_path / "host.toml"
    config_path.write_text(config)
    assert read_config(config_path)[1]["nats_login"]["token"] == tomllib.loads(config)["nats_login"]["token"]


def test_manual_permissions_suffice_for_bridge_and_reader(tmp_path, run_directory, monkeypatch):
    manual = (REFERENCE_DOCS_DIRECTORY / "fleet.md").read_text()
    text = manual.partition("A bridge publishes to")[2].partition("Both subscribe")[0]
    users = [
        {
            "user": user,
            "password": "p",
            "permissions": {"publish": re.findall("`(.*?)`", permissions_text), "subscribe": "_INBOX.>"},
        }
        for user, permissions_text in zip(
            ("bridge", "reader"), text.replace("HOST", "a").split("A reader"), strict=True
        )
    ]
    monkeypatch.setenv("TASKTAP_NATS_USER", "bridge")
    monkeypatch.setenv("TASKTAP_NATS_PASSWORD", "p")
    with NatsServerProcess(tmp_path, f"authorization {{ users: {json.dumps(users)} }}") as server:
        with tasktap.subscribe(server.url, durable="x", login=tasktap.Login(user="reader")) as subscription:
            options = ["synthetic:tasks=5", "--dir", run_directory, "--nats", server.url, "--nats-tasks"]
            assert strip_log(run_tasktap("run", *options, "--nats-host=a").stderr) == ""
            assert FleetEventCollector().read_until_runs_end(subscription).task_count == 5
            assert subscription.trouble == ""
        assert "never got" in run_tasktap("run", *options, "--nats-host=b").stderr
