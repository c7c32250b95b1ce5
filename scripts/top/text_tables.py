"""Cells, lines and tables that the host and fleet views of `top` share.

Lines are `rich.text.Text` objects, so that a name is never interpreted as markup.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from tasktap.schemas.events import EventMessage, Job
from tasktap.scripts.terminal import escape_unprintable
from tasktap.scripts.top.event_log import LossCounters
from tasktap.util.event_text import EventLevel, describe_event, format_short_duration, join_nonempty
from tasktap.util.formatting import format_count
from tasktap.workers.stats.durations import DurationSummary

KERNEL_SORT_KEYS: dict[str, Callable[[DurationSummary], Any]] = {
    "total": lambda kernel: -kernel.total_ns,
    "count": lambda kernel: -kernel.task_count,
    "p50": lambda kernel: -kernel.p50_ns,
    "p99": lambda kernel: -kernel.p99_ns,
    "name": lambda kernel: kernel.name.casefold(),
}
DEFAULT_SORT_COLUMN = "total"
COLOURS_BY_KIND = {
    "compute": "green",
    "communication": "blue",
    "copy": "magenta",
    "sync": "dim",
    "other": "cyan",
}
HEADING_STYLE = "bold"
ELLIPSIS = "…"
BAR_CHARACTER = "■"
UNNAMED_TASK = "(unnamed)"
DURATION_COLUMN_WIDTH = 9
MIN_NAME_WIDTH = 8
WIDE_LAYOUT_MIN_WIDTH = 100  # From this width, tables have their optional columns.

_STYLES_BY_LEVEL: dict[EventLevel, str] = {
    "info": "",
    "resolved": "green",
    "warning": "yellow",
    "error": "red",
    "critical": "bold red",
}
_COUNT_SUFFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6))
_MIN_COUNT_WITH_SUFFIX = 10_000
_MIN_SHARE_ROUNDED_TO_ONE = 0.9995
_MAX_CHARACTERS_PER_CELL = 4  # Bounds the work for a very long name, and allows for combining characters.
_SECTION_RULE_PREFIX = "── "
_KERNEL_COLUMN_WIDTHS = {"share": 7, "count": 8, "total": 10, "p50": 10, "p99": 10}
_KERNEL_TABLE_WIDTH_WITHOUT_BAR = 90
_MAX_KERNEL_BAR_WIDTH = 30


def fit_to_width(text: str, width: int) -> str:
    """Escape `text`, and pad or truncate it to exactly `width` terminal cells."""
    if width < 1:
        return ""
    text = escape_unprintable(text[: _MAX_CHARACTERS_PER_CELL * width + 1])
    if cell_len(text) <= width:
        return set_cell_size(text, width)
    return set_cell_size(text, width - 1) + ELLIPSIS


def truncate_to_width(text: str, width: int) -> str:
    return fit_to_width(text, width).rstrip()


def format_short_count(count: float) -> str:
    for suffix, size in _COUNT_SUFFIXES:
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count / 1e3:.1f}k" if count >= _MIN_COUNT_WITH_SUFFIX else f"{count:,.0f}"


def format_percent(share: float | None) -> str:
    """The result has at most 5 characters."""
    if share is None:
        return "-"
    return "100%" if share > _MIN_SHARE_ROUNDED_TO_ONE else f"{share:.1%}"


def format_rate(tasks_per_second: float | None) -> str:
    return "-" if tasks_per_second is None else format_short_count(tasks_per_second)


def format_job_label(job: Job) -> str:
    rank = None if job.rank is None else f"r{job.rank}"
    pid = None if job.pid is None else f"pid {job.pid}"
    return join_nonempty(rank, job.name or pid, separator=" ")


def render_section_title(title: str, width: int) -> Text:
    title = truncate_to_width(title, width - len(_SECTION_RULE_PREFIX) - 1)
    line = Text.assemble((_SECTION_RULE_PREFIX, "dim"), (title, "bold"), " ")
    return line.append("─" * (width - line.cell_len), "dim")


def render_running_task_heading(name_width: int) -> str:
    return f"{fit_to_width('running now', name_width)}{'for':>{DURATION_COLUMN_WIDTH}}"


def render_loss_summary(losses: LossCounters) -> Text:
    if not losses.gap_count:
        if losses.has_uncounted_loss:
            return Text("some tasks unseen", "yellow")
        return Text("nothing lost", "green")
    amounts = ", ".join(
        _describe_lost_amount(count, unit, is_lower_bound=unit in losses.lower_bound_units)
        for unit, count in losses.lost_counts_by_unit.items()
    )
    return Text(f"lost {amounts} in {format_count(losses.gap_count, 'gaps')}", "bold red")


def _describe_lost_amount(count: int, unit: str, *, is_lower_bound: bool) -> str:
    if not count:
        return f"some {unit}"
    amount = format_count(count, unit) if count == 1 else f"{format_short_count(count)} {unit}"
    return f"at least {amount}" if is_lower_bound else amount


def render_event_line(
    unix_seconds: float | None, event: EventMessage, width: int, device_label: str | None = None
) -> Text:
    """`unix_seconds` is None if the time is unknown. `device_label` replaces the device number."""
    text, level = describe_event(event, device_label)
    clock = "--:--:-- " if unix_seconds is None else time.strftime("%H:%M:%S ", time.localtime(unix_seconds))
    line = Text.assemble((clock, "dim"))
    return line.append(truncate_to_width(text, width - len(clock)), _STYLES_BY_LEVEL[level])


def render_kernel_table(
    kernels: Sequence[DurationSummary], total_ns: int, sort_column: str, width: int
) -> list[Text]:
    """Return a heading and a line per kernel. Each share is relative to `total_ns`."""
    bar_width = 0
    if width >= WIDE_LAYOUT_MIN_WIDTH:
        bar_width = min((width - _KERNEL_TABLE_WIDTH_WITHOUT_BAR) // 2, _MAX_KERNEL_BAR_WIDTH)
    name_width = max(width - sum(_KERNEL_COLUMN_WIDTHS.values()) - bar_width, MIN_NAME_WIDTH)
    heading_text = "name".ljust(name_width + bar_width) + _join_kernel_cells(_KERNEL_COLUMN_WIDTHS)
    heading = Text(heading_text, HEADING_STYLE)
    heading.highlight_words([sort_column], "reverse")
    lines = [heading]
    for kernel in kernels:
        share = kernel.total_ns / (total_ns or 1)
        kind = kernel.kind.name.lower()
        colour = COLOURS_BY_KIND[kind]
        cells = (
            format_percent(share),
            format_short_count(kernel.task_count),
            format_short_duration(kernel.total_ns),
            format_short_duration(kernel.p50_ns),
            format_short_duration(kernel.p99_ns),
        )
        line = Text()
        line.append(
            fit_to_width(kernel.name or UNNAMED_TASK, name_width), "" if kind == "compute" else colour
        )
        line.append((BAR_CHARACTER * round(share * (bar_width - 1))).rjust(bar_width), colour)
        line.append(_join_kernel_cells(cells))
        lines.append(line)
    return lines


def _join_kernel_cells(cells: Iterable[str]) -> str:
    widths = _KERNEL_COLUMN_WIDTHS.values()
    return "".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))


def render_plain_kernel_table(kernels: Sequence[DurationSummary], max_rows: int) -> list[Text]:
    """Render the first `max_rows` of `kernels`, at the largest width that has no bars."""
    total_ns = sum(kernel.total_ns for kernel in kernels)
    return render_kernel_table(kernels[:max_rows], total_ns, DEFAULT_SORT_COLUMN, WIDE_LAYOUT_MIN_WIDTH - 1)


def join_plain_tables(tables: Iterable[Sequence[Text]]) -> str:
    """Return `tables` without styles and separated by blank lines, for output to a pipe."""
    texts = ("\n".join(line.plain.rstrip() for line in table) for table in tables)
    return "\n\n".join(texts).replace(ELLIPSIS, "~")
