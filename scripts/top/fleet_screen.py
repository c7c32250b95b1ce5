"""The full-screen view of the fleet."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, override

from rich.text import Text
from textual.binding import Binding, BindingType

from tasktap.client.subscription import Subscription
from tasktap.scripts.top.base_screen import (
    MAIN_PAGE,
    MIN_PANEL_HEIGHT,
    TABLE_HEADER_HEIGHT,
    BaseTopScreen,
    format_visible_range,
    pad_lines,
)
from tasktap.scripts.top.event_log import EventLogEntry
from tasktap.scripts.top.fleet_model import FleetDeviceRow, FleetGroupRow, FleetTopModel
from tasktap.scripts.top.fleet_tables import render_device_table, render_fleet_status, render_group_table
from tasktap.scripts.top.text_tables import render_section_title

type _TableKind = Literal["device", "host", "team"]

_TABLE_TITLES: dict[_TableKind, str] = {"device": "Devices, worst first", "host": "Hosts", "team": "Teams"}
_HOST_PAGE_RESERVED_HEIGHT = 10  # The lines of a host's page that its devices may not take.


class FleetTopScreen(BaseTopScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "focus_next_table", priority=True),
        Binding("enter", "open_row"),
    ]
    KEY_HINTS: ClassVar[Mapping[str, str]] = {
        "q": "quit",
        "↑↓": "row",
        "tab": "list",
        "enter": "open",
        "esc": "back",
        "/": "filter",
        "?": "help",
    }
    HELP_LINES: ClassVar[Mapping[str, str]] = {
        "up, down": "Select a row. Page up and page down move by a page.",
        "tab": "Switch to the next list.",
        "enter": "Open the selected host, or show only the selected team.",
        "escape": "Return to the whole fleet.",
        "/": "Filter hosts and teams, or a host's kernels, by name.",
        "s, left, right": "Sort a host's kernels by the next or the previous column.",
        "e": "Show all recent events.",
        "p": "Pause the screen.",
        "": "",
        "stalled": "The device blocks its job. The blocked devices are waiting.",
        "silent": "The device's host has sent nothing for 5 s.",
        "running now": "The oldest task that has been open for a second or more.",
        "!": "Some of this device's records were lost.",
    }

    def __init__(self, model: FleetTopModel, subscription: Subscription, title: str, deadline: float) -> None:
        super().__init__(model.add_event, subscription, title=title, deadline=deadline, exit_on_run_end=False)
        self._model = model
        self._focused_table: _TableKind = "device"
        self._selected_team: str | None = None
        self._selected_row_id: tuple[object, ...] | None = None  # Not an index, because rows are reordered.

    @override
    def render_status(self) -> Text:
        return Text("paused", "bold yellow") if self._is_paused else render_fleet_status(self._model)

    @override
    def get_event_log(self) -> Iterable[EventLogEntry]:
        selected_host = self._model.selected_host
        return [entry for entry in self._model.event_log if selected_host in (None, entry.event.host)]

    @override
    def render_main_page(self, width: int, height: int) -> list[Text]:
        event_panel = self._render_event_panel(width, max(height // 6, MIN_PANEL_HEIGHT))
        height -= len(event_panel)
        if self._model.selected_host is None:
            return self._render_fleet_tables(width, height) + event_panel
        return self._render_host_tables(self._model.selected_host, width, height) + event_panel

    def action_move_selection(self, step: int) -> None:
        if rows := self._get_rows(self._focused_table):
            index = min(max(self._find_selected_index(rows) + step, 0), len(rows) - 1)
            self._selected_row_id = rows[index].row_id
        self._redraw_screen()

    @override
    def action_scroll_pages(self, page_count: int) -> None:
        if self._page == MAIN_PAGE and self._model.selected_host is None:
            self.action_move_selection(page_count * self._rows_per_page)
        else:
            super().action_scroll_pages(page_count)

    def action_focus_next_table(self) -> None:
        tables = list(_TABLE_TITLES)
        next_index = tables.index(self._focused_table) + 1
        if not self._model.team_rows:
            tables.remove("team")
        self._focused_table = tables[next_index % len(tables)]
        self._selected_row_id = None
        self._redraw_screen()

    def action_open_row(self) -> None:
        rows = self._get_rows(self._focused_table)
        if self._model.selected_host is None and rows:
            row = rows[self._find_selected_index(rows)]
            if self._focused_table == "team":
                self._selected_team = row.name
                self._focused_table = "device"
                self._selected_row_id = None
            else:
                self._model.select_host(row.channel.host if isinstance(row, FleetDeviceRow) else row.name)
            self._filter_input.value = ""
            self._filter_text = ""
        self._redraw_screen()

    @override
    async def action_back(self) -> None:
        if not self._model.selected_host:
            self._selected_team = None
        self._model.select_host(None)
        await super().action_back()

    def _find_selected_index(self, rows: Sequence[FleetDeviceRow | FleetGroupRow]) -> int:
        if self._selected_row_id is None:
            return 0
        return next((index for index, row in enumerate(rows) if row.row_id == self._selected_row_id), 0)

    def _get_rows(self, table: _TableKind) -> Sequence[Any]:
        """Return the rows of `table` that match the selected team and the filter."""
        team_rows = [row for row in self._model.team_rows if self._selected_team in (None, row.name)]
        if table == "team":
            return [row for row in team_rows if self._matches_filter(row.name)]
        device_rows = self._model.device_rows
        if self._selected_team is not None:
            device_rows = [row for team_row in team_rows for row in team_row.device_rows]
        if table == "device":
            if not self._filter_text:
                return device_rows
            return [row for row in device_rows if self._matches_filter(row.channel.host)]
        host_rows = [row for row in self._model.host_rows if self._matches_filter(row.name)]
        if not self._selected_team:
            return host_rows
        team_runs = {row.channel.run for row in device_rows}
        return [row for row in host_rows if row.run in team_runs]

    def _render_fleet_tables(self, width: int, height: int) -> list[Text]:
        team_height = 0
        if self._model.team_rows:
            team_height = min(len(self._get_rows("team")) + TABLE_HEADER_HEIGHT, height // 4)
        host_height = min(len(self._get_rows("host")) + TABLE_HEADER_HEIGHT, (height - team_height) // 2)
        return [
            *self._render_table("device", width, height - host_height - team_height),
            *self._render_table("host", width, host_height),
            *self._render_table("team", width, team_height),
        ]

    def _render_host_tables(self, host: str, width: int, height: int) -> list[Text]:
        max_device_rows = max(height - _HOST_PAGE_RESERVED_HEIGHT, 1)
        lines = [render_section_title(f"Host {host}", width)]
        lines += render_group_table(self._model.get_host_runs(host), "host", width)
        lines += render_device_table(self._model.get_host_devices(host)[:max_device_rows], width)
        kernels = self._model.get_kernel_summaries()
        return lines + self._render_kernel_panel(kernels, "Kernels", width, height - len(lines))

    def _render_table(self, table: _TableKind, width: int, height: int) -> list[Text]:
        if height < TABLE_HEADER_HEIGHT:
            return []
        rows = self._get_rows(table)
        max_rows = max(height - TABLE_HEADER_HEIGHT, 1)
        is_focused = table == self._focused_table
        selected_index = self._find_selected_index(rows) if is_focused else 0
        first_index = max(selected_index + 1 - max_rows, 0)
        visible_range = slice(first_index, first_index + max_rows)
        if table == "device":
            heading, *lines = render_device_table(rows[visible_range], width)
        else:
            heading, *lines = render_group_table(rows[visible_range], table, width)
        if is_focused and rows:
            self._rows_per_page = max_rows
            selected_line = lines[selected_index - first_index]
            first_cell, _, _ = selected_line.plain.partition("  ")
            selected_line.stylize("reverse", 0, len(first_cell))
        title = _TABLE_TITLES[table]
        if self._selected_team and table != "team":
            title += f", of {self._selected_team}"
        title += format_visible_range(visible_range, len(rows))
        return pad_lines([render_section_title(title, width), heading, *lines], height)
