"""The status line and the device, host and team tables of `top --nats`."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from rich.text import Text

from tasktap.scripts.top.fleet_model import (
    CONDITIONS_BY_SEVERITY,
    FleetDeviceRow,
    FleetGroupRow,
    FleetTopModel,
)
from tasktap.scripts.top.text_tables import (
    DURATION_COLUMN_WIDTH,
    HEADING_STYLE,
    MIN_NAME_WIDTH,
    UNNAMED_TASK,
    WIDE_LAYOUT_MIN_WIDTH,
    fit_to_width,
    format_job_label,
    format_percent,
    format_rate,
    join_plain_tables,
    render_loss_summary,
    render_plain_kernel_table,
    render_running_task_heading,
    truncate_to_width,
)
from tasktap.util.event_text import SHORT_RUN_ID_LENGTH, describe_slowdown, format_short_duration
from tasktap.util.formatting import format_count

PLAIN_FRAME_WIDTH = 110
PLAIN_FRAME_ROWS = 10

_STYLES_BY_CONDITION = {
    "stalled": "bold red",
    "slow": "bold yellow",
    "silent": "red",
    "unknown": "yellow",
    "waiting": "yellow",
    "ok": "green",
    "idle": "dim",
}
_MAX_STATUS_WIDTH = 60
_MAX_HOST_WIDTH = 32
_MAX_GROUP_NAME_WIDTH = 48
_MAX_FAULT_WIDTH = 80
_JOB_COLUMN_WIDTH = 20
_FIXED_DEVICE_COLUMNS_WIDTH = 40  # `dev`, `state`, `busy`, `tasks/s`, `for` and the spaces between them.


def render_fleet_status(model: FleetTopModel) -> Text:
    snapshot = model.snapshot
    if snapshot is None:
        return Text("connecting", "bold yellow")
    if snapshot.trouble:
        return Text(truncate_to_width(f"no server: {snapshot.trouble}", _MAX_STATUS_WIDTH), "bold yellow")
    host_count = len({row.name for row in model.host_rows})
    silent_count = sum(row.silent_ns is not None for row in model.host_rows)
    status = Text.assemble(("catching up", "yellow") if snapshot.is_behind else ("live", "green"))
    status.append(f"  {format_count(host_count, 'hosts')}, {format_count(len(model.device_rows), 'devices')}")
    if silent_count:
        status.append(f"  {silent_count:,} silent", "bold red")
    return status.append("  ").append(render_loss_summary(model.losses))


def render_device_table(rows: Sequence[FleetDeviceRow], width: int) -> list[Text]:
    """Return a heading and a line per row."""
    host_width = min(max(width // 6, MIN_NAME_WIDTH), _MAX_HOST_WIDTH)
    job_width = _JOB_COLUMN_WIDTH if width >= WIDE_LAYOUT_MIN_WIDTH else 0
    name_width = max(width - host_width - job_width - _FIXED_DEVICE_COLUMNS_WIDTH, 0)
    heading = (
        f"{fit_to_width('host', host_width)} dev {fit_to_width('job', job_width)}{'state':11} busy tasks/s  "
        f"{render_running_task_heading(name_width)}"
    )
    lines = [Text(heading, HEADING_STYLE)]
    for condition, channel in rows:
        summary = channel.latest
        slowdown = channel.verdict.slowdown
        state = describe_slowdown(slowdown) if slowdown and condition == "slow" else condition
        line = Text()
        line.append(fit_to_width(channel.host, host_width), "cyan")
        line.append(f" {summary.device:>3}")
        line.append("!" if summary.lost else " ", "bold red")
        if job_width:
            line.append(fit_to_width(format_job_label(summary.job), job_width - 1) + " ")
        line.append(f"{state:11}", _STYLES_BY_CONDITION[condition])
        line.append(f"{format_percent(channel.busy):>5} {format_rate(channel.tasks_per_s):>7}  ")
        if summary.oldest and condition != "silent":
            line.append(fit_to_width(summary.oldest.ref.name or UNNAMED_TASK, name_width))
            line.append(format_short_duration(summary.oldest.age_ns).rjust(DURATION_COLUMN_WIDTH))
        elif condition == "unknown":
            line.append(fit_to_width(channel.verdict.detail, name_width + DURATION_COLUMN_WIDTH), "dim")
        lines.append(line)
    return lines


def render_group_table(
    rows: Sequence[FleetGroupRow], group_kind: Literal["host", "team"], width: int
) -> list[Text]:
    """Return a heading and a line per row."""
    name_width = min(max(width // 4, MIN_NAME_WIDTH), _MAX_GROUP_NAME_WIDTH)
    detail_heading = "hosts" if group_kind == "team" else "run"
    heading = f"{fit_to_width(group_kind, name_width)} {detail_heading:>6} {'devices':>11}"
    lines = [Text(f"{heading}  busy tasks/s  state", HEADING_STYLE)]
    for row in rows:
        channels = [device_row.channel for device_row in row.device_rows]
        busy_shares = [channel.busy for channel in channels if channel.busy is not None]
        mean_busy_share = None
        tasks_per_second = None
        if busy_shares:
            mean_busy_share = sum(busy_shares) / len(busy_shares)
            tasks_per_second = sum(channel.tasks_per_s or 0 for channel in channels)
        device_count_text = str(len(channels))
        if row.team_size > len(channels):
            device_count_text += f"/{row.team_size}"
        line = Text()
        line.append(fit_to_width(row.name, name_width), "cyan")
        if row.run:
            line.append(f" {fit_to_width(row.run[:SHORT_RUN_ID_LENGTH], SHORT_RUN_ID_LENGTH)}", "dim")
        else:
            line.append(f" {len({channel.host for channel in channels}):>6}")
        line.append(f" {device_count_text:>11}")
        line.append(f" {format_percent(mean_busy_share):>5} {format_rate(tasks_per_second):>7}  ")
        line.append(_render_group_state(row))
        line.truncate(width, overflow="ellipsis")
        lines.append(line)
    return lines


def render_plain_frame(model: FleetTopModel) -> str:
    tables = [[render_fleet_status(model)]]
    host = model.selected_host
    if host is None:
        tables.append(render_device_table(model.device_rows[:PLAIN_FRAME_ROWS], PLAIN_FRAME_WIDTH))
        tables.append(render_group_table(model.host_rows[:PLAIN_FRAME_ROWS], "host", PLAIN_FRAME_WIDTH))
        if model.team_rows:
            tables.append(render_group_table(model.team_rows[:PLAIN_FRAME_ROWS], "team", PLAIN_FRAME_WIDTH))
    else:
        tables.append(render_group_table(model.get_host_runs(host), "host", PLAIN_FRAME_WIDTH))
        tables.append(render_device_table(model.get_host_devices(host), PLAIN_FRAME_WIDTH))
        tables.append(render_plain_kernel_table(model.get_kernel_summaries(), PLAIN_FRAME_ROWS))
    return join_plain_tables(tables)


def _render_group_state(row: FleetGroupRow) -> Text:
    if row.silent_ns is not None:
        return Text(f"silent for {format_short_duration(row.silent_ns)}", "bold red")
    counts = Counter(device_row.condition for device_row in row.device_rows)
    parts = []
    for condition in CONDITIONS_BY_SEVERITY:
        if counts[condition]:
            text = condition if len(counts) == 1 else f"{counts[condition]:,} {condition}"
            parts.append(Text(text, _STYLES_BY_CONDITION[condition]))
    for endpoint in row.faults:
        state = "flapping" if endpoint.is_flapping else endpoint.state
        parts.append(Text(truncate_to_width(f"{endpoint.name} {state}", _MAX_FAULT_WIDTH), "red"))
    return Text(", ").join(parts) if parts else Text("no job", "dim")
