"""Every example in README.md and docs/ is run here, is run by another test, or is listed with the reason."""

import csv
import grp
import io
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
from collections import Counter

import duckdb
import kubernetes_validate
import pytest
import yaml
from fakes.ascend_hal import FakeHal

import tasktap

from support import terminals
from support.captures import SYNC_WALL_TIME_NS, CaptureBuilder
from support.cli_processes import wait_until
from support.doc_examples import find_examples, get_example, load_examples, parse_examples
from support.doc_shell import open_doc_shell, parse_command_line, resolve_cli_command, split_command_lines
from support.paths import REPOSITORY_ROOT, TESTS_DIRECTORY
from support.pftrace import read_slices
from support.tap_jobs import FAKES_DIRECTORY, build_fake_libraries

# A page, a marker (see `DocExample.has_marker`) and the test file that runs every example that has it.
# An empty marker selects every example of the page.
EXAMPLES_RUN_BY_OTHER_TESTS = [
    ("fleet.md", "", "integration/pipeline/client/fleet/test_manual.py"),
    ("metrics.md", "```promql", "integration/workers/observers/metrics/test_prometheus.py"),
    ("observers.md", "class Counter", "integration/pipeline/client/test_observers.py"),
    ("observers.md", "with tasktap.Supervisor", "integration/pipeline/client/test_observers.py"),
    ("observers.md", "tasktap_play", "integration/pipeline/client/test_observers.py"),
    ("python.md", "```python", "integration/pipeline/client/test_manual.py"),
    ("sources.md", "[kernel_kinds]", "integration/pipeline/sources/test_kernel_kinds.py"),
    ("teams.md", "team create left", "integration/pipeline/supervisor/test_teams.py"),
    ("teams.md", "create_team(", "integration/pipeline/supervisor/test_teams.py"),
    ("teams.md", "[teams]", "integration/pipeline/supervisor/test_teams.py"),
]
# A page, a marker, and why the example cannot be run as it is written.
EXAMPLES_NOT_RUN = [
    ("architecture.md", "source ─► producer", "It is a diagram."),
    ("deploy.md", "systemctl enable", "It needs root and systemd. Its files and commands are checked."),
    ("deploy.md", "docker build", "It needs Docker. Its files and commands are checked."),
    ("deploy.md", "kubectl apply", "It needs a cluster. Its files and commands are checked."),
    ("deploy.md", "supplementalGroups", "It needs a cluster. It is checked against the schema."),
]
# The decorators below fill this list. A test that uses a fake or a stub says so in its docstring.
EXAMPLES_RUN_HERE = []

NOON_US = (1_801_396_800 * 10**9 - SYNC_WALL_TIME_NS) // 1000  # 2027-01-31T12:00:00 in UTC
LIVE_RUN_COMMAND = "tasktap run synthetic:devices=8,rate=20000"


def parametrize_examples(page, *markers):
    """Pass the examples that `markers` select to a test as `texts`, or a single one as `text`.

    A marker can be a (page, marker) pair, for an example that is not on `page`.
    """
    selectors = [marker if isinstance(marker, tuple) else (page, marker) for marker in markers]
    EXAMPLES_RUN_HERE.extend(selectors)
    return pytest.mark.parametrize("texts", [selectors], indirect=True, ids=[page])


def parametrize_each_example(*selectors):
    EXAMPLES_RUN_HERE.extend(selectors)
    return pytest.mark.parametrize("texts", [[selector] for selector in selectors], indirect=True)


@pytest.fixture
def texts(request):
    return [get_example(page, marker).text for page, marker in request.param]


@pytest.fixture
def text(texts):
    (single_text,) = texts
    return single_text


@pytest.fixture
def shell(tmp_path):
    with open_doc_shell(tmp_path) as shell:
        yield shell


@pytest.fixture
def profiles(tmp_path):
    return build_small_capture().write(tmp_path / "profiles")


@pytest.fixture
def cuda(shell, tmp_path_factory):
    """A fake CUDA, and jobs that launch a kernel on it."""
    fakes = build_fake_libraries(tmp_path_factory.mktemp("fakes"))
    shell.environment |= {"PYTHONPATH": str(FAKES_DIRECTORY), "LD_LIBRARY_PATH": str(fakes / "cuda")}
    for name in "train", "infer":
        (shell.working_directory / f"{name}.py").write_text(
            f"from cupti_job import *\ninit_cuda()\nlaunch_tasks({name!r})"
        )


def build_small_capture(kernel="Mul"):
    """On two devices: a kernel with two subtasks and a collective just after noon, and a kernel later."""
    capture = CaptureBuilder()
    for device in 0, 1:
        for task, name, start_us in (1, kernel, 50), (2, "hcom_allReduce_", 100), (3, kernel, 3_000_000):
            capture.add_launch(3, task, NOON_US + start_us, name, device=device)
            capture.add_task_records(
                3, task, NOON_US + start_us, subtasks=[0, 1] * (task == 1), device=device
            )
    return capture


def parse_task_rows(table):
    return [row for row in csv.DictReader(io.StringIO(table)) if not row["subtask"]]


def count_task_names(path):
    query = f"select name, count(*) from '{path}' where subtask is null group by all"
    return dict(duckdb.sql(query).fetchall())


def dump_history(shell):
    return parse_task_rows(shell.run_line("tasktap dump -o -").stdout_text)


def count_published_tasks(shell):
    return sum(channel.tasks for channel in tasktap.status(shell.run_directory).channels)


def start_run_with_gateway(shell, client, gateway):
    (shell.working_directory / "allowed").mkdir()
    shell.run_lines(f"""
        tasktap keygen {gateway}
        tasktap keygen {client}
        cp {client}.key allowed
        {LIVE_RUN_COMMAND} --listen tcp://HOST:PORT --key {gateway}.key_secret --allow allowed
    """)


def list_uncovered_examples(examples):
    selectors = [
        selector[:2] for selector in (*EXAMPLES_RUN_HERE, *EXAMPLES_RUN_BY_OTHER_TESTS, *EXAMPLES_NOT_RUN)
    ]
    return [
        str(example)
        for example in examples
        if not example.is_mention
        and not any(page == example.page and example.has_marker(marker) for page, marker in selectors)
    ]


def test_every_example_is_run_or_listed_with_a_reason():
    assert list_uncovered_examples(load_examples()) == []
    for page, marker, test_file in EXAMPLES_RUN_BY_OTHER_TESTS:
        assert find_examples(page, marker), (page, marker)
        assert page in (TESTS_DIRECTORY / test_file).read_text()
    for page, marker, _ in EXAMPLES_NOT_RUN:
        get_example(page, marker)


def test_coverage_check_detects_a_new_example_of_each_form():
    page = "```sh\ntasktap a\n```\n\n    b\n\n| c |\n|---|\n| `tasktap scale 3` |\n\n`tasktap.scale(3)`\n"
    assert len(list_uncovered_examples(parse_examples("top.md", page))) == 4


def test_every_command_and_option_that_the_text_mentions_exists():
    for mention in (example for example in load_examples() if example.is_mention):
        _, command, rest = resolve_cli_command(mention.text.split()[1:])
        known = {name for parameter in command.params for name in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(rest))) <= known, str(mention)


@parametrize_examples("debug-a-hang.md", "hang=3", "tail --events")
def test_hang_example_reports_a_stall(shell, texts):
    _, tail = shell.run_lines("\n".join(texts))
    wait_until(
        lambda: '"type":"stall"' in tail.stdout_text and tail.stdout_text.endswith("\n"), timeout_seconds=100
    )
    (stall,) = (event for event in map(json.loads, tail.stdout_text.splitlines()) if event["type"] == "stall")
    assert stall["device"] == 3
    assert "device 3" in stall["message"].lower()


@parametrize_each_example(("README.md", "tasktap demo"), ("commands.md", "tasktap demo"))
def test_the_demo_shows_its_devices(shell, text):
    (demo,) = shell.run_lines(re.sub("scripts/test .*", "", text))  # That line is what runs this test.
    assert re.search(r"^ *7 ", demo.stdout_text, re.MULTILINE)


@parametrize_examples("analyse-a-profile.md", "synth capture")
def test_capture_example_exports_and_reports(shell, text):
    report = shell.run_lines(text)[-1]
    assert count_task_names(shell.working_directory / "tasks.csv")
    assert any(name in report.stdout_text for name in count_task_names(shell.working_directory / "tasks.csv"))


@parametrize_examples("monitor-a-job.md", "scripts/tasktap top")
def test_status_and_tail_examples_show_a_live_run(shell, text):
    *_, status, tail = shell.run_lines(text)
    assert "worker-0" in status.stdout_text
    assert [row["device"] for row in parse_task_rows(tail.stdout_text)] == ["0"] * 9


@parametrize_examples("monitor-a-job.md", "scripts/tasktap exec")
def test_exec_example_records_a_kernel(shell, text, cuda):
    shell.run_lines(f"scripts/tasktap run\n{text}")
    assert [
        row["name"] for row in wait_until(lambda: count_published_tasks(shell) and dump_history(shell))
    ] == ["train"]


@parametrize_examples("monitor-a-job.md", "tasktap.subscribe(devices")
def test_subscribe_example_receives_its_device(shell, text):
    shell.run_line(get_example("python.md", "```sh").text)
    assert sum(map(int, re.findall(r"^(\d+) pyarrow", shell.run_python(text), re.MULTILINE))) == 3000


EXAMPLES_RUN_HERE.append(("python.md", "```sh"))


@parametrize_examples("access.md", "--group accel")
def test_a_group_may_subscribe(shell, text):
    shell.substitutions["accel"] = grp.getgrgid(os.getgid()).gr_name
    assert parse_task_rows(shell.run_lines(text)[-1].stdout_text)
    assert (shell.run_directory / "tasktap.sockets").stat().st_mode & 0o777 == 0o750


@parametrize_examples("access.md", "keygen alice", "tasktap.subscribe(")
def test_another_host_subscribes_with_keys(shell, texts):
    first, *rest = split_command_lines(texts[0])
    tail = shell.run_lines("\n".join([first, "mkdir allowed", "cp alice.key allowed/", *rest]))[-1]
    assert parse_task_rows(tail.stdout_text)
    assert "TaskBatch" in shell.run_python(f"import tasktap\nwith {texts[1]} as events: print(next(events))")


@parametrize_examples("captures.md", "--follow")
def test_captures_are_followed(shell, text, profiles):
    shell.substitutions[r"PROF_000001_\.\.\."] = profiles.name
    run, export = split_command_lines(text)
    shell.run_line(run)
    wait_until(lambda: count_published_tasks(shell) == 6)
    shell.run_line(export).wait_and_check()  # The capture is complete.
    assert count_task_names(shell.working_directory / "tasks.parquet") == {"Mul": 4, "hcom_allReduce_": 2}


@parametrize_examples("commands.md", "tasktap top [", "tasktap report SOURCE...")
def test_usage_patterns_parse(texts):
    assert parse_command_line(texts[0].replace("|", ""))[1]["sources"]
    assert parse_command_line(texts[1])[1]["sources"]


@parametrize_examples("commands.md", "tasktap export ./profiles")
def test_export_examples_write_each_format(shell, text, profiles):
    assert [row["kind"] for row in parse_task_rows(shell.run_lines(text)[-1].stdout_text)] == [
        "communication"
    ] * 2
    assert count_task_names(shell.working_directory / "tasks.parquet") == {"Mul": 4, "hcom_allReduce_": 2}


@parametrize_examples("commands.md", "lost 1 record")
def test_export_of_a_truncated_capture_prints_the_documented_gap(shell, text):
    capture = build_small_capture()
    capture.device_logs[0].append(capture.device_logs[0][0][:20])
    capture.write(shell.working_directory / "profiles")
    shell.expected_errors = re.escape(text).replace(re.escape("..."), r"\w+")
    assert len(parse_task_rows(shell.run_line("tasktap export profiles -o -").stdout_text)) == 6


@parametrize_examples("commands.md", "tasktap dump", "tasktap scale", "tasktap tail --device")
def test_a_run_is_dumped_scaled_and_tailed(shell, texts):
    start_run_with_gateway(shell, "me", "gateway")
    wait_until(lambda: all(channel.tasks for channel in tasktap.status(shell.run_directory).channels))
    shell.expected_errors = "(tasktap: history reached back only .*\n)?"
    *_, local, remote = shell.run_lines("".join(texts))
    assert read_slices((shell.working_directory / "recent.pftrace").read_bytes())
    assert duckdb.sql(
        f"select distinct device from '{shell.working_directory}/recent.parquet'"
    ).fetchall() == [(3,)]
    assert Counter(process.role for process in tasktap.status(shell.run_directory).processes)["worker"] == 4
    assert parse_task_rows(local.stdout_text)[0]["device"] == "0"
    assert parse_task_rows(remote.stdout_text)


@parametrize_examples("commands.md", "--speed 0.1")
def test_run_examples_start(shell, text, profiles):
    shell.run_lines(text)
    assert tasktap.status(shell.run_directory).state == "waiting"
    with tasktap.subscribe(shell.run_directory) as events:
        assert (
            next(iter(next(event for event in events if isinstance(event, tasktap.TaskBatch)))).name == "Mul"
        )


@parametrize_each_example(("commands.md", "```toml"), ("observers.md", "--observer"))
def test_the_observer_is_called(shell, text):
    (shell.working_directory / "counting.py").write_text(get_example("observers.md", "class Counter").text)
    (shell.working_directory / "tasktap.toml").write_text(text)
    run = shell.run_line(text if text.startswith("tasktap") else "tasktap run --config tasktap.toml")
    with tasktap.Feed(directory=shell.run_directory, block=True) as feed:
        feed.add(1, [1, 2], "Mul", SYNC_WALL_TIME_NS, SYNC_WALL_TIME_NS + 10)
    wait_until(lambda: count_published_tasks(shell) == 2)
    shell.stop()
    assert run.stdout_text == "2 tasks\n"


@parametrize_examples("commands.md", "dev stream  task")
def test_tail_on_a_terminal(shell, text):
    capture = CaptureBuilder()
    capture.add_launch(7, 9, 50, "Mul", device=1)
    capture.add_task_records(7, 9, 50, subtasks=[0, 1], device=1)
    shell.run_line(f"tasktap run {capture.write(shell.working_directory)} --wait-for 1")
    status, output = terminals.run_on_terminal("tail", "--dir", shell.run_directory)
    assert (status, terminals.split_terminal_lines(output)[-2:]) == (0, text.splitlines())


@parametrize_examples("commands.md", "keygen gateway", "tasktap synth", "--version", "--install-completion")
def test_commands_that_need_no_run(shell, texts):
    *plain, completion = texts
    keygen, synth, version = shell.run_lines("\n".join(plain))
    assert keygen.stdout_text.split() == ["gateway.key", "gateway.key_secret"]
    assert (shell.working_directory / synth.stdout_text.strip() / "device_1").is_dir()
    assert re.fullmatch(r"tasktap [\d.]+\n", version.stdout_text)
    shell.run_line(f"bash -c '{completion}; exit $?'")  # It detects the shell from its parent process.
    assert "tasktap" in (shell.working_directory / ".bashrc").read_text()


@parametrize_examples("debug-a-hang.md", "expect-pause --seconds", "tasktap.expect_pause(", ").expect_pause(")
def test_expect_pause_examples_publish_events(shell, texts):
    shell.run_line(LIVE_RUN_COMMAND + " feed")
    with tasktap.subscribe(shell.run_directory) as events:
        shell.run_line(texts[0])
        shell.run_python(f"import tasktap\n{texts[1]}\n{texts[2]}")
        pauses = (event for event in events if isinstance(event, tasktap.PauseExpected))
        assert [(pause.seconds, pause.reason) for pause in map(next, [pauses] * 3)] == [
            (600, "checkpoint")
        ] * 3


@parametrize_examples("driver.md", "tasktap doctor", "ascend:0 ascend:1", "msprof", "tasktap.pause(")
def test_the_driver_is_read_and_paused(shell, texts):
    """The driver library is a fake, and msprof is a stub that acquires its lock."""
    hal = FakeHal(shell.working_directory, {0: 5, 1: 5})
    export, *commands = split_command_lines(texts[0])
    assert export.startswith("export LD_LIBRARY_PATH=")
    shell.environment |= {name: hal.env[name] for name in ("FAKE_HAL", "LD_LIBRARY_PATH")}
    shell.add_stub_program("msprof", f"flock --nonblock {hal.state_directory}/0.lock true")

    def get_conditions():
        return [channel.condition for channel in tasktap.status(shell.run_directory).channels]

    for line in *commands, texts[1]:
        if shell.run_line(line).name == "run":
            wait_until(lambda: get_conditions() == ["reading"] * 2)
    shell.expected_errors = "(tasktap: devices? [0-9, ]+ (paused for 120 s|resumed)\n)?"
    shell.run_lines(texts[2])
    shell.run_python(f"import tasktap\n{texts[3]}")
    wait_until(lambda: get_conditions() == ["reading"] * 2)


@parametrize_examples("endpoints.md", "endpoint add", "report_error", "```toml")
def test_endpoint_examples_add_endpoints_and_report_errors(shell, texts):
    """The loopback interface replaces the bond."""
    shell.substitutions["bond0"] = "lo"
    *_, status, tail = shell.run_lines(texts[0])
    assert "net:lo" in status.stdout_text
    shell.wait_for_event_subscribers()
    shell.run_python(texts[1])
    wait_until(lambda: "IBV_EVENT_QP_FATAL" in tail.stdout_text)
    (shell.working_directory / "tasktap.toml").write_text(shell.apply_substitutions(texts[2]))
    shell.run_line("tasktap run --config tasktap.toml")
    assert {"net:lo", "nvlink:1"} <= {
        endpoint.name for endpoint in tasktap.status(shell.run_directory).endpoints
    }


@parametrize_examples("exec.md", ("monitor-a-job.md", "torchrun"), "tail --events")
def test_jobs_are_tapped_under_launchers(shell, texts, cuda):
    shell.add_stub_program("torchrun", 'for rank in $(seq "$2"); do RANK=$rank python "$3" || exit; done')
    shell.add_stub_program("srun", 'exec "$@"')
    run, *jobs = split_command_lines(texts[0])
    tail = shell.run_lines(f"{run}\n{texts[1]}")[-1]
    shell.wait_for_event_subscribers()
    shell.run_lines("\n".join(jobs))
    wait_until(lambda: tail.stdout_text.count('"type":"channel_closed"') == 9)
    assert [row["name"] for row in dump_history(shell)] == ["train"] * 9
    assert count_task_names(shell.working_directory / "tasks.parquet") == {"infer": 1}


@parametrize_examples("feed.md", "tasktap.Feed(")
def test_feed_example_delivers_its_tasks(shell, text):
    shell.run_line("tasktap run")
    shell.run_python(text)
    wait_until(lambda: count_published_tasks(shell) == 1001)
    assert Counter((row["name"], row["bytes"]) for row in dump_history(shell)) == {
        ("matmul", ""): 1,
        ("copy", "4096"): 1000,
    }


@parametrize_examples("monitor-a-job.md", "curl")
def test_metrics_are_served(shell, text):
    shell.substitutions["curl"] = "curl --silent --fail"
    assert "# TYPE tasktap_tasks_total counter" in shell.run_lines(text)[-1].stdout_text


@parametrize_examples(
    "operations.md", ("troubleshoot.md", "--workers 2"), "records at", ("commands.md", "tasktap scale")
)
def test_troubleshooting_commands_print_the_documented_ledger(shell, texts):
    _, status, tail = shell.run_lines(texts[0])
    expected_lines = [re.sub(r"\d[\d,]*", "N", line).split() for line in texts[1].splitlines()]
    actual_output = [re.sub(r"\d[\d,]*", "N", line).split() for line in status.stdout_text.splitlines()]
    assert actual_output[actual_output.index(expected_lines[0]) :][: len(expected_lines)] == expected_lines
    shell.wait_for_event_subscribers()
    shell.run_lines(texts[2])
    wait_until(lambda: '"type":"scale_up"' in tail.stdout_text)


@parametrize_examples("analyse-a-profile.md", "step.pftrace", "```sql")
def test_timelines_are_written_and_queried(shell, texts, profiles):
    """SQLite, on which Perfetto's trace processor is built, runs the query."""
    shell.run_line(LIVE_RUN_COMMAND)
    wait_until(lambda: count_published_tasks(shell))
    shell.run_lines(texts[0])
    assert read_slices((shell.working_directory / "recent.pftrace").read_bytes())
    slices = read_slices((shell.working_directory / "step.pftrace").read_bytes())
    database = sqlite3.connect(":memory:")
    database.create_function(
        "extract_arg", 2, lambda index, key: slices[index].arguments.get(key[len("debug.") :])
    )
    database.execute("create table slice (name, dur, arg_set_id)")
    rows = [(task.name, task.end_ns - task.start_ns, index) for index, task in enumerate(slices)]
    database.executemany("insert into slice values (?, ?, ?)", rows)
    assert sorted(database.execute(texts[1])) == [("Mul", 1, 9000), ("hcom_allReduce_", 1, 9000)]
    database.close()


@parametrize_examples("output-formats.md", "one for each channel")
def test_perfetto_tracks_match_the_documented_hierarchy(shell, text):
    shell.run_line("tasktap run")
    with tasktap.Feed(
        0, directory=shell.run_directory, source="SOURCE", job="JOB", rank=0, block=True
    ) as feed:
        feed.add(3, 1, "Mul", SYNC_WALL_TIME_NS, SYNC_WALL_TIME_NS + 10)
    wait_until(lambda: count_published_tasks(shell))
    shell.run_line("tasktap dump -o recent.pftrace")
    (task,) = read_slices((shell.working_directory / "recent.pftrace").read_bytes())
    expected_lines = text.replace("4242", str(os.getpid())).replace("HOST, ", "").splitlines()
    assert list(task.track) == [line.strip().split("  ")[0] for line in expected_lines]


@parametrize_each_example(("events.md", "tail --events"), ("recorder.md", "tail --events"))
def test_events_have_types(shell, text):
    tail = shell.run_lines(f"tasktap run synthetic:tasks=1 --wait-for 1\n{text}")[-1]
    tail.wait_and_check()
    assert "channel_closed" in {json.loads(line)["type"] for line in tail.stdout_text.splitlines()}


@parametrize_examples("python.md", "status --json")
def test_status_is_the_same_in_python(shell, text):
    actual_output = json.loads(shell.run_lines(f"tasktap run\n{text}")[-1].stdout_text)
    assert tuple(actual_output) == ("type", *tasktap.status(shell.run_directory).__struct_fields__)
    manual = (
        (REPOSITORY_ROOT / "docs/reference/commands.md")
        .read_text()
        .partition("\n## status")[2]
        .partition("\n## ")[0]
    )
    assert [key for key in actual_output if f"`{key}`" not in manual] == []


@parametrize_examples(
    "recorder.md", ("monitor-a-job.md", "--record-mb"), "-- DuckDB", "polars.", "tasktap-recording.json"
)
def test_a_recording_is_exported_and_queried(shell, texts):
    run, export = split_command_lines(texts[0])
    shell.run_line(run)
    noon_ns = SYNC_WALL_TIME_NS + 1000 * NOON_US
    with tasktap.Feed(
        directory=shell.run_directory, block=True
    ) as feed:  # The last has no times, and is lost.
        feed.add(1, [1, 2, 3], ["early", "late", "lost"], [10**18, noon_ns, 0], [10**18 + 5, noon_ns + 7, 0])
    wait_until(lambda: count_published_tasks(shell) == 2)
    shell.stop()
    shell.expected_errors = "tasktap: device 0 of feed: lost 2 records .*\n"
    shell.run_line(export)
    assert [task.name for task in read_slices((shell.working_directory / "noon.pftrace").read_bytes())] == [
        "late"
    ]
    tasks, gaps = (
        duckdb.sql(query.query).fetchall()
        for query in duckdb.extract_statements(shell.apply_substitutions(texts[1]))
    )
    assert tasks == [("late", 1, 7), ("early", 1, 5)]
    assert [(device, count, unit) for device, _, count, unit in gaps] == [(0, 2, "records")]
    shell.expected_errors = ""
    assert shell.run_python(f"import polars\n{texts[2]}print(len(tasks.collect()))") == "2\n"

    documented_names = {name for line in texts[3].splitlines() for name in line.split("  ")[0].split(", ")}
    files = (path for path in (shell.working_directory / "recording").rglob("*") if path.is_file())
    actual_names = {
        re.sub(r"\d{10}-\w+", "0000000042-RUN", str(path.relative_to(shell.working_directory / "recording")))
        for path in files
    }
    assert {name for name in documented_names if name[0] != "."} <= actual_names <= documented_names


@parametrize_examples("analyse-a-profile.md", "--against", "saved.json")
def test_reports_are_saved_and_compared(shell, texts, profiles):
    build_small_capture("Old").write(shell.working_directory / "before")
    build_small_capture("New").write(shell.working_directory / "after")
    plain, _, compared = shell.run_lines(texts[0])
    assert "Mul" in plain.stdout_text
    assert re.search("Old.*gone|gone.*Old", compared.stdout_text, re.DOTALL | re.IGNORECASE)
    shutil.copy(shell.working_directory / "before.json", shell.working_directory / "saved.json")
    assert "Old" in shell.run_line(texts[1]).stdout_text


@parametrize_examples("sources.md", "tasktap synth")
def test_the_synthetic_source_is_run_and_saved(shell, text):
    synth = shell.run_lines(text)[-1]
    assert (shell.working_directory / synth.stdout_text.strip() / "device_1").is_dir()


@parametrize_examples("monitor-a-job.md", "node7")
def test_top_shows_each_source(shell, text, profiles):
    start_run_with_gateway(shell, "me", "node7")
    local, remote, finished, paced, _ = shell.run_lines(text)
    assert all(re.search(r"^ *7 ", top.stdout_text, re.MULTILINE) for top in (local, remote))
    assert "6 tasks from 2 devices, 0 gaps" in finished.stdout_text
    assert "Mul" in paced.stdout_text


FAKE_TORCH_SOURCE = """
import contextlib, gzip, json, types

def export_chrome_trace(path):
    events = [
        dict(ph="X", cat="kernel", name=name, pid=0, tid=7, ts=10 * n, dur=2, args=dict(correlation=n))
        for n, name in enumerate(["gemm", "ncclDevKernel_AllReduce"], 1)
    ]
    with gzip.open(path, "wt") as file:
        json.dump(dict(traceEvents=events), file)

profile = lambda: contextlib.nullcontext(types.SimpleNamespace(export_chrome_trace=export_chrome_trace))
torch = types.SimpleNamespace(profiler=types.SimpleNamespace(profile=profile))
train_step, rank = lambda: None, 0
"""


@parametrize_examples("analyse-a-profile.md", "torch.profiler", "collectives.parquet")
def test_traces_are_read(shell, texts):
    """PyTorch is a fake that writes a trace with two kernels."""
    (shell.working_directory / "traces").mkdir()
    shell.run_python(FAKE_TORCH_SOURCE + texts[0])
    shell.run_lines(texts[1])[-1].wait_and_check()
    assert count_task_names(shell.working_directory / "tasks.csv") == {
        "gemm": 1,
        "ncclDevKernel_AllReduce": 1,
    }
    assert count_task_names(shell.working_directory / "collectives.parquet") == {"ncclDevKernel_AllReduce": 1}


@pytest.mark.parametrize("marker", ["systemctl enable", "docker build", "kubectl apply"])
def test_deployment_commands_name_real_files_commands_and_images(marker):
    text = get_example("deploy.md", marker).text
    subprocess.run(["sh", "-n"], input=text, text=True, check=True)
    files = [word for word in shlex.split(text, True) if re.match(r"deploy/|constraints", word)]
    assert files
    assert [name for name in files if not (REPOSITORY_ROOT / name).is_file()] == []
    for line in re.findall(r"docker exec \S+ (.*)", text):
        assert parse_command_line(line)[0]
    for image in re.findall(r"tasktap:[\d.]+", text):
        assert f"image: {image}" in (REPOSITORY_ROOT / "deploy/daemonset.yaml").read_text()


def test_the_pod_of_a_job_fits_the_kubernetes_schema():
    pod = yaml.safe_load(get_example("deploy.md", "supplementalGroups").text)
    pod |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}}
    kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    (volume,) = pod["spec"]["volumes"]
    assert (
        volume["hostPath"]["path"].rpartition("/")[0]
        in (REPOSITORY_ROOT / "deploy/daemonset.yaml").read_text()
    )
