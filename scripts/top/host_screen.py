"""The full-screen view of one run."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, override

from rich.text import Text
from textual.binding import Binding, BindingType

from tasktap.client.subscription import Subscription
from tasktap.schemas.devices import DeviceId
from tasktap.schemas.events import EventMessage
from tasktap.scripts.top.base_screen import MIN_PANEL_HEIGHT, BaseTopScreen, pad_lines
from tasktap.scripts.top.event_log import EventLogEntry
from tasktap.scripts.top.host_model import HostTopModel
from tasktap.scripts.top.host_tables import DeviceTableRenderer, render_running_task
from tasktap.scripts.top.text_tables import (
    DURATION_COLUMN_WIDTH,
    fit_to_width,
    format_short_count,
    render_loss_summary,
    render_section_title,
)
from tasktap.util.formatting import format_count

# The device table takes half of the page, or up to `_MAX_EXTENDED_DEVICE_ROWS` if the rest keeps its height.
_MAX_EXTENDED_DEVICE_ROWS = 64
_MIN_HEIGHT_BELOW_DEVICES = 14
_STREAM_COLUMN_WIDTH = 26


class HostTopScreen(BaseTopScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("r", "reset_kernels")]
    KEY_HINTS: ClassVar[Mapping[str, str]] = {
        "q": "quit",
        "↑↓": "device",
        "s": "sort",
        "/": "filter",
        "e": "events",
        "p": "pause",
        "?": "help",
    }
    HELP_LINES: ClassVar[Mapping[str, str]] = {
        "up, down": "Select a device, to see its kernels and streams.",
        "s, left, right": "Sort the kernels by the next or the previous column.",
        "/": "Show only kernels with this text in their name.",
        "page up, down": "Scroll the kernels or the events.",
        "e": "Show all recent events.",
        "p": "Pause the screen. Tasks are still counted.",
        "r": "Reset the kernel statistics.",
        "escape": "Clear the selection and the filter.",
        "": "",
        "busy": "The share of the last 2 s in which a task ran, excluding waits.",
        "bar": "Green is compute; blue is the rest, such as exposed transfers.",
        "history": "The busy share per second; for an ended source, its whole time.",
        "running now": "The oldest open task. Some sources report only finished tasks.",
        "!": "Some of this device's tasks were lost. Their time looks idle.",
    }

    def __init__(
        self,
        model: HostTopModel,
        subscription: Subscription,
        title: str,
        *,
        deadline: float,
        exit_on_run_end: bool,
    ) -> None:
        super().__init__(
            model.add_event, subscription, title=title, deadline=deadline, exit_on_run_end=exit_on_run_end
        )
        self._model = model
        self._selected_device: DeviceId | None = None

    def action_move_selection(self, step: int) -> None:
        choices = [None, *self._model.device_ids]
        index = choices.index(self._selected_device) if self._selected_device in choices else 0
        self._selected_device = choices[(index + step) % len(choices)]
        self._first_row_index = 0
        self._redraw_screen()

    def action_reset_kernels(self) -> None:
        self._model.reset_kernel_stats()
        self._redraw_screen()

    @override
    async def action_back(self) -> None:
        self._selected_device = None
        await super().action_back()

    @override
    def render_status(self) -> Text:
        if self._is_paused:
            state = Text("paused", "bold yellow")
        elif self._has_run_ended:
            state = Text("ended")
        elif self._model.is_cumulative:
            state = Text("reading", "green")
        elif self._model.is_connected:
            state = Text("live", "green")
        else:
            state = Text("waiting for a run", "yellow")
        task_count = self._model.task_count
        tasks_text = "1 task" if task_count == 1 else f"{format_short_count(task_count)} tasks"
        return Text.assemble(state, f"  {tasks_text}  ", render_loss_summary(self._model.losses))

    @override
    def get_event_log(self) -> Iterable[EventLogEntry]:
        return self._model.event_log

    @override
    def get_device_label(self, event: EventMessage) -> str | None:
        return self._model.get_device_label(event)

    @override
    def render_main_page(self, width: int, height: int) -> list[Text]:
        extended_row_count = min(height - _MIN_HEIGHT_BELOW_DEVICES, _MAX_EXTENDED_DEVICE_ROWS)
        device_panel = self._render_device_panel(width, max(height // 2 - 1, extended_row_count, 1))
        device_id = self._selected_device
        label = self._model.device_labels.get(device_id) if device_id else None
        if device_id is None or label is None:
            title = "Kernels of all devices"
            bottom_panel = self._render_event_panel(width, max(height // 7, MIN_PANEL_HEIGHT))
        else:
            title = f"Kernels of device {label}"
            panel_height = max(height // 6, MIN_PANEL_HEIGHT)
            bottom_panel = self._render_stream_panel(device_id, label, width, panel_height)
        if self._model.has_rotated_kernel_window:
            title += ", last 1 to 2 minutes"
        kernels = self._model.get_kernel_summaries(device_id)
        kernel_height = height - len(device_panel) - len(bottom_panel)
        return device_panel + self._render_kernel_panel(kernels, title, width, kernel_height) + bottom_panel

    def _render_device_panel(self, width: int, max_rows: int) -> list[Text]:
        device_ids = self._model.device_ids
        first_index = 0
        if self._selected_device in device_ids:
            first_index = max(device_ids.index(self._selected_device) + 1 - max_rows, 0)
        title = "Devices"
        if len(device_ids) > max_rows:
            title += f" {first_index + 1}-{first_index + max_rows} of {len(device_ids)}"
        renderer = DeviceTableRenderer(self._model, width)
        lines = [render_section_title(title, width), renderer.render_heading()]
        for device_id in device_ids[first_index : first_index + max_rows]:
            lines.append(renderer.render_row(device_id, is_selected=device_id == self._selected_device))
        if not device_ids:
            lines.append(Text("    none yet", "dim"))
        return lines

    def _render_stream_panel(self, device_id: DeviceId, label: str, width: int, height: int) -> list[Text]:
        running_tasks = self._model.build_device_view(device_id, 0).running_tasks
        title = f"Running on device {label}: {format_count(len(running_tasks), 'streams')}"
        name_width = width - _STREAM_COLUMN_WIDTH - DURATION_COLUMN_WIDTH
        lines = [render_section_title(title, width)]
        for running in running_tasks[: height - 1]:
            ids = fit_to_width(f"stream {running.task.stream} task {running.task.task}", _STREAM_COLUMN_WIDTH)
            lines.append(Text.assemble((ids, "dim"), render_running_task(running, name_width)))
        return pad_lines(lines, height)
