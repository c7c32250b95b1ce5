"""The text form of a report."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from rich.cells import cell_len

from tasktap.schemas.devices import DeviceId, label_devices
from tasktap.schemas.events import Stall
from tasktap.schemas.report import (
    DeviceReport,
    KernelChange,
    KernelReport,
    ProfileReport,
    ReportComparison,
    ReportedLoss,
    TeamReport,
)
from tasktap.scripts.terminal import escape_unprintable
from tasktap.util.event_text import describe_event, join_nonempty
from tasktap.util.formatting import describe_amount, format_count, format_duration

MAX_NAME_LENGTH = 120
MAX_LISTED_SOURCES = 3

_TRUNCATION_MARK = "..."
_TIME_HEADINGS = ("device", "tasks", "observed", "busy", "compute", "comm", "hidden", "copy", "other", "idle")
_TEAM_HEADINGS = ("tasks", "least busy", "mean", "most", "devices", "name")
_KERNEL_HEADINGS = ("share", "count", "total", "p50", "p99", "kind", "name")
_DEVICE_KERNEL_HEADINGS = ("device", "count", "total", "p50", "p99", "name")
_IDLE_GAP_HEADINGS = ("device", "length", "from (UTC)")
_UNFINISHED_HEADINGS = ("device", "stream", "task", "began (UTC)", "name")
_CHANGE_HEADINGS = ("change", "before", "after", "count", "added", "name")

type _TableRow = Sequence[str]
type _LabelledDevices = list[tuple[str, DeviceReport]]


def render_report_lines(report: ProfileReport, max_rows: int) -> Iterator[str]:
    task_count = sum(device.tasks for device in report.devices)
    devices_text = format_count(len(report.devices), "devices")
    yield f"{format_count(task_count, 'tasks')} on {devices_text}, from {_format_sources(report.sources)}"
    yield from _render_losses("Gaps", report.losses, report.devices)
    if not task_count:
        yield "There are no tasks. A capture has them only if task timing was on."
        return
    labels = label_devices([device.display_id for device in report.devices])
    devices = [(_format_name(labels[device.display_id]), device) for device in report.devices]
    yield from _render_findings(report, max_rows)
    yield from _render_time_breakdown(devices)
    if report.teams:
        team_rows = map(_format_team_row, report.teams[:max_rows])
        yield from _render_table("Teams", _TEAM_HEADINGS, team_rows, text_column_count=2)
    yield from _render_top_kernels(report.kernels, max_rows)
    if len(devices) > 1:
        yield from _render_top_kernel_per_device(devices)
    yield from _render_idle_gaps(devices, max_rows)
    yield from _render_unfinished_tasks(devices, max_rows)
    if report.against:
        yield from _render_comparison(report, report.against, max_rows)


def _render_losses(title: str, losses: list[ReportedLoss], devices: list[DeviceReport]) -> Iterator[str]:
    if not losses:
        return
    yield ""
    yield f"{title}: totals exclude the lost data, and its time counts as idle"
    has_unique_numbers = len({device.device for device in devices}) == len(devices)
    for loss in losses:
        if loss.device is None:
            origin = "the run"
        elif has_unique_numbers:
            origin = f"device {loss.device}"
        else:
            origin = f"device {DeviceId(host=loss.host or '', number=loss.device, rank=loss.rank).label}"
        if loss.source:
            origin += f" of {loss.source}"
        amount = describe_amount(loss.count, loss.unit, is_lower_bound=loss.lower_bound)
        yield escape_unprintable(f"  {origin}: lost {amount} at the {loss.stage} ({loss.reason})")


def _render_findings(report: ProfileReport, max_rows: int) -> Iterator[str]:
    if report.findings or report.findings_are_partial:
        yield ""
        yield f"Stalls and stragglers ({len(report.findings):,})"
    for finding in report.findings[:max_rows]:
        start = None
        if isinstance(finding, Stall):
            start = f"from {_format_utc_time(finding.time_ns - finding.age_ns, 'seconds')} UTC"
        line = f"  {describe_event(finding).text}"
        if origin := join_nonempty(start, finding.source, separator=", "):
            line += f" ({origin})"
        yield escape_unprintable(line)
    if report.findings_are_partial:
        yield "  The input exceeds the limits of this search, so there may be more."


def _render_time_breakdown(devices: _LabelledDevices) -> Iterator[str]:
    rows = [_format_time_row(label, device) for label, device in devices]
    yield from _render_table("Where the time went", _TIME_HEADINGS, rows)
    yield "  Shares are of the observed time; hidden is the share of communication that overlapped compute."
    for label, device in devices:
        untimed_counts = {
            "unfinished": device.unfinished,
            "with no start": device.no_start,
            "with invalid times": device.invalid,
        }
        if parts := [f"{count:,} {cause}" for cause, count in untimed_counts.items() if count]:
            yield f"  Device {label} has tasks that cannot be timed: {', '.join(parts)}."
        if device.uncertain_ns:
            error = format_duration(device.uncertain_ns)
            yield f"  Device {label} has tasks far out of order; its times are accurate to about {error}."


def _render_top_kernels(all_kernels: list[KernelReport], max_rows: int) -> Iterator[str]:
    kernels = [kernel for kernel in all_kernels if kernel.kind != "sync"]
    total_ns = sum(kernel.total_ns for kernel in kernels)
    rows = [
        (
            _format_share(kernel.total_ns, total_ns),
            *_format_kernel_figures(kernel),
            escape_unprintable(kernel.kind.replace("communication", "comm")),
            _format_name(kernel.name),
        )
        for kernel in kernels[:max_rows]
    ]
    title = f"Top kernels ({len(rows)} of {len(kernels):,})"
    return _render_table(title, _KERNEL_HEADINGS, rows, text_column_count=2)


def _render_top_kernel_per_device(devices: _LabelledDevices) -> Iterator[str]:
    rows = [
        (label, *_format_kernel_figures(kernel), _format_name(kernel.name))
        for label, device in devices
        for kernel in device.top_kernels[:1]
    ]
    return _render_table("Each device's top kernel", _DEVICE_KERNEL_HEADINGS, rows, text_column_count=1)


def _render_idle_gaps(devices: _LabelledDevices, max_rows: int) -> Iterator[str]:
    labelled_gaps = [(label, gap) for label, device in devices for gap in device.idle_gaps]
    labelled_gaps.sort(key=lambda labelled_gap: -labelled_gap[1].duration_ns)
    rows = [
        (label, format_duration(gap.duration_ns), _format_utc_time(gap.start_ns))
        for label, gap in labelled_gaps[:max_rows]
    ]
    return _render_table("Longest idle gaps", _IDLE_GAP_HEADINGS, rows, text_column_count=1)


def _render_unfinished_tasks(devices: _LabelledDevices, max_rows: int) -> Iterator[str]:
    labelled_tasks = sorted((task, label) for label, device in devices for task in device.unfinished_tasks)
    rows = [
        (label, str(task.stream), str(task.task), _format_utc_time(task.start_ns), _format_name(task.name))
        for task, label in labelled_tasks[:max_rows]
    ]
    title = f"Unfinished tasks ({sum(device.unfinished for _, device in devices):,})"
    return _render_table(title, _UNFINISHED_HEADINGS, rows, text_column_count=2)


def _render_comparison(report: ProfileReport, baseline: ReportComparison, max_rows: int) -> Iterator[str]:
    yield ""
    yield f"Against {_format_sources(baseline.sources)}"
    for label, devices in (("before", baseline.devices), ("after", report.devices)):
        busy_ns = sum(device.busy_ns for device in devices)
        busy_share = _format_share(busy_ns, sum(device.observed_ns for device in devices))
        yield f"  {label:>6}: busy for {format_duration(busy_ns)} of device time, {busy_share}"
    yield from _render_losses("Gaps before", baseline.losses, baseline.devices)
    for change_kind in ("slower", "faster", "new", "gone"):
        changes = [change for change in baseline.changes if change.verdict == change_kind]
        changes.sort(key=lambda change: -abs(change.added_ns))
        if changes or change_kind == "slower":
            title = f"{change_kind.capitalize()} kernels ({len(changes):,}), by mean duration"
            rows = map(_format_change_row, changes[:max_rows])
            yield from _render_table(title, _CHANGE_HEADINGS, rows, text_column_count=1)


def _render_table(
    title: str, headings: _TableRow, rows: Iterable[_TableRow], text_column_count: int = 0
) -> Iterator[str]:
    """The last `text_column_count` columns are left-aligned, and the others right-aligned."""
    yield ""
    yield title
    lines = [headings, *rows]
    if len(lines) == 1:
        yield "  none"
        return
    # Widths are in terminal cells, of which a CJK character takes two.
    column_widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    first_text_column = len(headings) - text_column_count
    for line in lines:
        padded_cells = []
        for column_index, cell in enumerate(line):
            padding = " " * (column_widths[column_index] - cell_len(cell))
            padded_cells.append(cell + padding if column_index >= first_text_column else padding + cell)
        yield f"  {'  '.join(padded_cells)}".rstrip()


def _format_time_row(label: str, device: DeviceReport) -> _TableRow:
    observed_ns = device.observed_ns
    return (
        label,
        f"{device.tasks:,}",
        format_duration(observed_ns),
        _format_share(device.busy_ns, observed_ns),
        _format_share(device.compute_ns, observed_ns),
        _format_share(device.communication_ns, observed_ns),
        _format_share(device.hidden_communication_ns, device.communication_ns),
        _format_share(device.copy_ns, observed_ns),
        _format_share(device.other_ns, observed_ns),
        _format_share(device.idle_ns, observed_ns),
    )


def _format_team_row(team: TeamReport) -> _TableRow:
    shares = (team.least_busy_share, team.mean_busy_share, team.most_busy_share)
    share_cells = ["" if share is None else f"{share:.1%}" for share in shares]
    return f"{team.tasks:,}", *share_cells, ",".join(map(str, team.devices)), _format_name(team.name)


def _format_change_row(change: KernelChange) -> _TableRow:
    before_ns = change.before_mean_ns
    after_ns = change.after_mean_ns
    sign = "-" if change.added_ns < 0 else "+"
    return (
        f"{after_ns / before_ns - 1:+.1%}" if before_ns and after_ns is not None else "-",
        "-" if before_ns is None else format_duration(before_ns),
        "-" if after_ns is None else format_duration(after_ns),
        f"{change.after_count or change.before_count:,}",
        sign + format_duration(abs(change.added_ns)),
        _format_name(change.name),
    )


def _format_kernel_figures(kernel: KernelReport) -> _TableRow:
    return f"{kernel.count:,}", *map(format_duration, (kernel.total_ns, kernel.p50_ns, kernel.p99_ns))


def _format_sources(sources: list[str]) -> str:
    text = escape_unprintable(", ".join(sources[:MAX_LISTED_SOURCES]))
    unlisted_count = len(sources) - MAX_LISTED_SOURCES
    return f"{text} and {unlisted_count:,} more" if unlisted_count > 0 else text


def _format_name(name: str) -> str:
    text = escape_unprintable(name) or "(unnamed)"
    if len(text) <= MAX_NAME_LENGTH:
        return text
    return text[: MAX_NAME_LENGTH - len(_TRUNCATION_MARK)] + _TRUNCATION_MARK


def _format_share(part_ns: int, total_ns: int) -> str:
    return f"{part_ns / total_ns:.1%}" if total_ns else "-"


def _format_utc_time(time_ns: int, precision: str = "microseconds") -> str:
    return (datetime(1970, 1, 1) + timedelta(microseconds=time_ns // 1000)).isoformat(" ", precision)
