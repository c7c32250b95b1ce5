"""The device table of `top` for one host."""

from rich.cells import cell_len
from rich.text import Text

from tasktap.schemas.devices import DeviceId
from tasktap.scripts.terminal import escape_unprintable
from tasktap.scripts.top.device_state import DeviceView, RunningTaskView
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.scripts.top.text_tables import (
    BAR_CHARACTER,
    COLOURS_BY_KIND,
    DURATION_COLUMN_WIDTH,
    ELLIPSIS,
    HEADING_STYLE,
    UNNAMED_TASK,
    WIDE_LAYOUT_MIN_WIDTH,
    fit_to_width,
    format_job_label,
    format_percent,
    format_rate,
    join_plain_tables,
    render_plain_kernel_table,
    render_running_task_heading,
)
from tasktap.util.event_text import describe_slowdown, format_short_duration, join_nonempty

TASK_AGE_WARNING_NS = 10**9
TASK_AGE_CRITICAL_NS = 30 * 10**9
PLAIN_FRAME_WIDTH = 100
PLAIN_FRAME_KERNEL_ROWS = 8

_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_LOW_BUSY_SHARE = 0.5
_JOB_COLUMN_MIN_TABLE_WIDTH = 120
_JOB_COLUMN_WIDTH = 16
_KIND_COLUMNS_WIDTH = 16
_FIXED_COLUMNS_WIDTH = 27  # The loss mark, `busy`, `tasks/s`, `for` and the spaces between columns.
_GRAPH_SPACING_WIDTH = 2
_MAX_BAR_WIDTH = 20
_MAX_NAME_WIDTH = 48
_MIN_LABEL_HALF_LENGTH = 8


class DeviceTableRenderer:
    def __init__(self, model: HostTopModel, width: int, *, is_plain: bool = False) -> None:
        """With `is_plain`, the table has no bar and no history, so that it is ASCII."""
        self._model = model
        self._is_plain = is_plain
        self._labels = {
            device_id: _shorten_label(label, width // 3) for device_id, label in model.device_labels.items()
        }
        self._label_width = max([len("dev"), *map(cell_len, self._labels.values())])
        self._has_kind_columns = is_plain or width >= WIDE_LAYOUT_MIN_WIDTH
        has_job_column = width >= _JOB_COLUMN_MIN_TABLE_WIDTH and any(
            model.build_device_view(device_id, 0).jobs for device_id in model.device_ids
        )
        self._job_width = _JOB_COLUMN_WIDTH if has_job_column else 0
        free_width = width - self._label_width - _FIXED_COLUMNS_WIDTH - self._job_width
        if self._has_kind_columns:
            free_width -= _KIND_COLUMNS_WIDTH
        if is_plain:
            self._bar_width = 0
            self._name_width = free_width + _GRAPH_SPACING_WIDTH
            self._history_width = 0
        else:
            self._bar_width = min(max(free_width // 5, 0), _MAX_BAR_WIDTH)
            self._name_width = min(max(free_width // 2, 0), _MAX_NAME_WIDTH)
            self._history_width = max(free_width - self._bar_width - self._name_width, 0)

    def render_heading(self) -> Text:
        heading = f"{'dev':>{self._label_width}} {fit_to_width('job', self._job_width)}{'busy':>5} "
        if not self._is_plain:
            heading += f"{' ' * self._bar_width} {fit_to_width('history', self._history_width)} "
        if self._has_kind_columns:
            heading += f"{'compute':>8}{'comm':>7} "
        return Text(f"{heading}tasks/s  {render_running_task_heading(self._name_width)}", HEADING_STYLE)

    def render_row(self, device_id: DeviceId, *, is_selected: bool = False) -> Text:
        view = self._model.build_device_view(device_id, self._history_width)
        label = self._labels[device_id]
        line = Text()
        padding = " " * (self._label_width - cell_len(label))
        line.append(padding + label, "bold reverse" if is_selected else "bold cyan")
        line.append("!" if view.has_losses else " ", "bold red")
        if self._job_width:
            line.append(fit_to_width(", ".join(map(format_job_label, view.jobs)), self._job_width - 1) + " ")
        line.append(f"{format_percent(view.busy_share):>5} ")
        if not self._is_plain:
            line.append(self._render_bar(view))
            line.append(_render_history(view.busy_history))
        if self._has_kind_columns:
            line.append(f"{format_percent(view.compute_share):>8}", COLOURS_BY_KIND["compute"])
            line.append(f"{format_percent(view.communication_share):>7} ", COLOURS_BY_KIND["communication"])
        line.append(f"{format_rate(view.tasks_per_second):>7}  ")
        health_tag = _render_health_tag(view)[: self._name_width]
        line.append(health_tag)
        if view.running_tasks:
            return line.append(render_running_task(view.running_tasks[0], self._name_width - len(health_tag)))
        return line.append(_render_state(view))

    def _render_bar(self, view: DeviceView) -> Text:
        busy_width = round((view.busy_share or 0) * self._bar_width)
        compute_width = round((view.compute_share or 0) * self._bar_width)
        return Text.assemble(
            (BAR_CHARACTER * compute_width, COLOURS_BY_KIND["compute"]),
            (BAR_CHARACTER * (busy_width - compute_width), "blue"),
            ("·" * (self._bar_width - max(busy_width, compute_width)) + " ", "dim"),
        )


def render_running_task(running_task: RunningTaskView, name_width: int) -> Text:
    age_ns, task = running_task
    age_style = ""
    if age_ns >= TASK_AGE_CRITICAL_NS:
        age_style = "bold red"
    elif age_ns >= TASK_AGE_WARNING_NS:
        age_style = "yellow"
    age = format_short_duration(age_ns) if age_ns else "new"
    return Text.assemble(
        (fit_to_width(task.name or task.type or UNNAMED_TASK, name_width), COLOURS_BY_KIND[task.kind]),
        (age.rjust(DURATION_COLUMN_WIDTH), age_style),
    )


def render_plain_frame(model: HostTopModel) -> str:
    renderer = DeviceTableRenderer(model, PLAIN_FRAME_WIDTH, is_plain=True)
    device_table = [renderer.render_heading(), *map(renderer.render_row, model.device_ids)]
    kernel_table = render_plain_kernel_table(model.get_kernel_summaries(None), PLAIN_FRAME_KERNEL_ROWS)
    return join_plain_tables([device_table, kernel_table])


def _render_history(busy_shares: list[float | None]) -> Text:
    history = Text()
    max_level = len(_SPARKLINE_CHARACTERS) - 1
    for share in busy_shares:
        if share is None:
            history.append(" ", "dim")
            continue
        character = _SPARKLINE_CHARACTERS[min(int(share * (max_level + 0.5)), max_level)]
        if not share:
            history.append(character, "dim")
        else:
            history.append(character, "yellow" if share < _LOW_BUSY_SHARE else "cyan")
    return history.append(" ")


def _render_health_tag(view: DeviceView) -> Text:
    """Return a tag such as "[stalled] " or "[30% slow] ", or an empty text for a healthy device."""
    health = view.health
    if health is None or view.state != "live":
        return Text()
    if not health.slowdown and health.activity not in ("stalled", "unknown"):
        return Text()
    activity: str = health.activity
    if activity == "progressing":
        activity = ""
    elif activity == "stalled" and not health.is_suspect:
        activity = "waiting"
    slowdown = describe_slowdown(health.slowdown) if health.slowdown else None
    tag = f"[{join_nonempty(activity, slowdown, separator=', ')}] "
    return Text(tag, "bold red" if health.is_suspect else "yellow")


def _render_state(view: DeviceView) -> Text:
    """Return the text of the `running now` column for a device that has no running task."""
    match view.state:
        case "down":
            return Text("source not responding", "bold red")
        case "ended" if view.unfinished_count:
            return Text(f"ended, {view.unfinished_count:,} unfinished", "yellow")
        case "ended":
            return Text("ended", "dim")
        case "live":
            return Text("idle" if view.health and view.health.activity == "idle" else "-", "dim")
    return Text(f"not read: {view.state}", "yellow")


def _shorten_label(label: str, width: int) -> str:
    """Elide the middle, because labels differ in the number at the start and in the rank at the end."""
    label = escape_unprintable(label)
    half_length = max(width // 2, _MIN_LABEL_HALF_LENGTH)
    if len(label) <= 2 * half_length + 1:
        return label
    return f"{label[:half_length]}{ELLIPSIS}{label[-half_length:]}"
