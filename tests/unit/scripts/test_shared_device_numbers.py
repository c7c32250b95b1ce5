"""Devices that share a number, in the report, in `top` and in batches."""

from tasktap import Gap, Job, TaskBatch, Team, TeamChanged
from tasktap.schemas.attributes import COLUMN_ATTRIBUTE_NAMES
from tasktap.schemas.recording import SegmentPart
from tasktap.scripts.report.text_renderer import render_report_lines
from tasktap.scripts.top import host_tables, text_tables
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.sources.recordings.planner import get_recorded_job

from support.batches import make_batch_message, make_rows
from support.report_builders import build_report, make_rank_batch


def test_recorded_trace_without_local_number_flag_has_local_numbers():
    parts = [
        SegmentPart(channel=1, device=0, first=0, after=0, source=source, job=Job(rank=1))
        for source in ("a.json.gz", "feed")
    ]
    assert [get_recorded_job(part).has_local_device_number for part in parts] == [True, False]


def test_fleet_batch_device_id_includes_the_host():
    batches = [TaskBatch(*make_batch_message(make_rows([0], [1])), host) for host in ("node-a", "node-b")]
    assert [batch.device_id.label for batch in batches] == ["0 (node-a)", "0 (node-b)"]
    assert list(batches[1].to_arrow().to_pylist()[0].items())[20:] == [
        ("host", "node-b"),
        ("run", "run"),
        *dict.fromkeys(COLUMN_ATTRIBUTE_NAMES).items(),
    ]


def test_processes_on_one_physical_device_count_as_one_device():
    batches = [make_rank_batch(0, 20), make_rank_batch(1, 60)]
    (device,) = build_report(batches).devices
    assert (device.rank, device.host, device.busy_share) == (None, None, 0.6)
    model = HostTopModel(is_cumulative=True)
    for batch in batches:
        model.add_event(batch)
    assert [model.build_device_view(device, 0).busy_share for device in model.device_ids] == [0.6]


def test_teams_and_gaps_are_attributed_to_their_own_ranks():
    gap = Gap(2, 0, "source", "dropped", 3, "records")
    team = Team("job:pair", "job", devices=(0, 0), ranks=(0, 1), size=2, channels=(1, 3))
    batches = [make_rank_batch(rank, 20 * (rank + 1), has_local_device_number=True) for rank in range(3)]
    events = [*batches, gap, TeamChanged(team, 1)]
    report = build_report(events)
    (team_figures,) = report.teams
    assert (team_figures.tasks, team_figures.least_busy_share, team_figures.most_busy_share) == (4, 0.2, 0.6)
    assert "  device 0 (rank 1) of test: lost 3 records at the source (dropped)" in render_report_lines(
        report, 10
    )
    team_report = build_report(events, team="job:pair")
    assert ([device.rank for device in team_report.devices], team_report.losses) == ([0, 2], [])

    model = HostTopModel(is_cumulative=True)
    for event in events:
        model.add_event(event)
    assert [model.build_device_view(device, 0).has_losses for device in model.device_ids] == [
        False,
        True,
        False,
    ]
    assert (
        "device 0 (rank 1): lost 3"
        in text_tables.render_event_line(0, gap, 100, model.get_device_label(gap)).plain
    )


def test_host_name_with_control_characters_is_escaped():
    batches = [make_rank_batch(rank, 20, host=host) for rank, host in enumerate(["a", "\x1b[2J" * 40])]
    model = HostTopModel(is_cumulative=True)
    for batch in batches:
        model.add_event(batch)
    lines = [
        *render_report_lines(build_report(batches), 10),
        *host_tables.render_plain_frame(model).splitlines(),
    ]
    assert sum(r"\x1b[2J" in line for line in lines) == 4
    assert all(line.isprintable() for line in lines)
