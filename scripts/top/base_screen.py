"""The base class of the full-screen views: event reading, redrawing, pausing, filtering and paging."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Static

from tasktap.client.event_types import Event
from tasktap.client.subscription import Subscription
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.events import EventMessage
from tasktap.scripts.top.event_log import EventLogEntry
from tasktap.scripts.top.text_tables import (
    DEFAULT_SORT_COLUMN,
    KERNEL_SORT_KEYS,
    fit_to_width,
    render_event_line,
    render_kernel_table,
    render_section_title,
)
from tasktap.workers.stats.durations import DurationSummary

REDRAW_INTERVAL_SECONDS = 0.5
MAIN_PAGE = "main"
TABLE_HEADER_HEIGHT = 2  # The section title and the column headings.
MIN_PANEL_HEIGHT = 3
_MAX_FILTER_LENGTH = 200
_TITLE_AND_KEY_BAR_HEIGHT = 2
_TITLE_PREFIX = "tasktap "


class BaseTopScreen(App[None]):
    CSS = """
    Screen { overflow: hidden; }
    Static { text-wrap: nowrap; text-overflow: clip; }
    #body { height: 1fr; }
    #keys, Input { height: 1; }
    Input, Input:focus { border: none; padding: 0; display: none; }
    """
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
        Binding("ctrl+z", "suspend_process"),
        Binding("down,j", "move_selection(1)"),
        Binding("up,k", "move_selection(-1)"),
        Binding("s,right", "change_sort_column(1)"),
        Binding("left", "change_sort_column(-1)"),
        Binding("pagedown", "scroll_pages(1)", priority=True),
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("slash", "edit_filter"),
        Binding("e", "toggle_page('events')"),
        Binding("question_mark,h", "toggle_page('help')"),
        Binding("p,space", "pause"),
        Binding("escape", "back"),
    ]
    KEY_HINTS: ClassVar[Mapping[str, str]]
    HELP_LINES: ClassVar[Mapping[str, str]]

    def __init__(
        self,
        add_event: Callable[[Event, int], None],
        subscription: Subscription,
        *,
        title: str,
        deadline: float,
        exit_on_run_end: bool,
    ) -> None:
        """`add_event` receives each event and its publication time. `deadline` is in `time.monotonic`."""
        super().__init__()
        self.theme = "ansi-dark"  # The terminal's own palette, which also sends the fewest bytes over ssh.
        self.error: TasktapError | None = None
        self._is_exit_requested = False
        self._add_event = add_event
        self._subscription = subscription
        self._title_text = title
        self._deadline = deadline
        self._exit_on_run_end = exit_on_run_end
        self._sort_column = DEFAULT_SORT_COLUMN
        self._filter_text = ""
        self._page = MAIN_PAGE
        self._first_row_index = 0
        self._rows_per_page = 1
        self._is_paused = False
        self._has_run_ended = False
        self._body = Static(id="body", markup=False)
        self._key_bar = Static(id="keys", markup=False)
        self._filter_input = Input(placeholder="filter by name", max_length=_MAX_FILTER_LENGTH)

    def render_status(self) -> Text:
        """Return the right part of the title line."""
        raise NotImplementedError

    def render_main_page(self, width: int, height: int) -> list[Text]:
        raise NotImplementedError

    def get_event_log(self) -> Iterable[EventLogEntry]:
        raise NotImplementedError

    def get_device_label(self, event: EventMessage) -> str | None:
        """Return the text that replaces the device number of `event`, or None to show the number."""
        return None

    def request_exit(self) -> None:
        """Exit at the next redraw. This only sets a flag, so a signal handler may call it."""
        self._is_exit_requested = True

    def compose(self) -> ComposeResult:
        yield from (self._body, self._filter_input, self._key_bar)

    def on_mount(self) -> None:
        self.run_worker(self._read_events())
        self.set_interval(REDRAW_INTERVAL_SECONDS, self._handle_redraw_timer)

    def on_resize(self) -> None:
        self.call_later(self._redraw_screen)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._filter_text = event.value
        self._first_row_index = 0
        self._redraw_screen()

    def on_input_submitted(self) -> None:
        self._filter_input.display = False
        self._key_bar.display = True
        self.set_focus(None)

    def action_edit_filter(self) -> None:
        self._filter_input.display = True
        self._key_bar.display = False
        self._page = MAIN_PAGE
        self.set_focus(self._filter_input)

    def action_change_sort_column(self, step: int) -> None:
        columns = list(KERNEL_SORT_KEYS)
        self._sort_column = columns[(columns.index(self._sort_column) + step) % len(columns)]
        self._first_row_index = 0
        self._redraw_screen()

    def action_scroll_pages(self, page_count: int) -> None:
        self._first_row_index += page_count * self._rows_per_page
        self._redraw_screen()

    def action_toggle_page(self, page: str) -> None:
        self._page = MAIN_PAGE if page == self._page else page
        self._first_row_index = 0
        self._redraw_screen()

    def action_pause(self) -> None:
        self._is_paused = not self._is_paused
        self._redraw_screen()

    async def action_back(self) -> None:
        self._page = MAIN_PAGE
        self._filter_input.value = ""
        self.on_input_submitted()
        self._redraw_screen()

    async def _read_events(self) -> None:
        try:
            async for event in self._subscription:
                self._add_event(event, self._subscription.published_ns)
        except TasktapError as error:
            self.error = error
        self._has_run_ended = True
        self._handle_redraw_timer()

    def _handle_redraw_timer(self) -> None:
        is_finished = self._has_run_ended and (self._exit_on_run_end or self.error)
        if self._is_exit_requested or is_finished or time.monotonic() >= self._deadline:
            self.exit()
        elif not self._is_paused:
            self._redraw_screen()

    def _redraw_screen(self) -> None:
        width, height = self.size
        page_height = height - _TITLE_AND_KEY_BAR_HEIGHT
        status = self.render_status()
        title = fit_to_width(self._title_text, width - len(_TITLE_PREFIX) - 1 - status.cell_len)
        lines = [Text.assemble((_TITLE_PREFIX, "bold cyan"), title, " ", status)]
        if self._page == "help":
            lines.append(render_section_title("Help", width))
            for term, explanation in self.HELP_LINES.items():
                lines.append(Text.assemble((f"{term:>14} ", "bold cyan"), explanation))
        elif self._page == "events":
            lines += self._render_event_panel(width, page_height, is_scrollable=True)
        else:
            lines += self.render_main_page(width, page_height)
        self._body.update(Text("\n").join(lines), layout=False)
        key_hints = [
            Text.assemble((f" {key} ", "reverse"), f" {action} ") for key, action in self.KEY_HINTS.items()
        ]
        self._key_bar.update(Text(" ").join(key_hints), layout=False)

    def _matches_filter(self, name: str) -> bool:
        return self._filter_text.casefold() in name.casefold()

    def _render_kernel_panel(
        self, kernels: list[DurationSummary], title: str, width: int, height: int
    ) -> list[Text]:
        total_ns = sum(kernel.total_ns for kernel in kernels)
        matching_kernels = [kernel for kernel in kernels if self._matches_filter(kernel.name)]
        matching_kernels.sort(key=KERNEL_SORT_KEYS[self._sort_column])
        visible_range = self._clamp_scroll_range(len(matching_kernels), height - TABLE_HEADER_HEIGHT)
        if self._filter_text:
            title += f' with "{self._filter_text}"'
        title += format_visible_range(visible_range, len(matching_kernels))
        table = render_kernel_table(matching_kernels[visible_range], total_ns, self._sort_column, width)
        return pad_lines([render_section_title(title, width), *table], height)

    def _render_event_panel(self, width: int, height: int, *, is_scrollable: bool = False) -> list[Text]:
        entries = list(self.get_event_log())[::-1]
        visible_range = slice(0, height - 1)
        if is_scrollable:
            visible_range = self._clamp_scroll_range(len(entries), height - 1)
        lines = [render_section_title("Events" + format_visible_range(visible_range, len(entries)), width)]
        for unix_seconds, event in entries[visible_range]:
            lines.append(render_event_line(unix_seconds, event, width, self.get_device_label(event)))
        return pad_lines(lines, height)

    def _clamp_scroll_range(self, row_count: int, visible_row_count: int) -> slice:
        """Limit the scroll position to a list of `row_count` rows, and return the visible range."""
        self._rows_per_page = max(visible_row_count, 1)
        self._first_row_index = max(min(self._first_row_index, row_count - self._rows_per_page), 0)
        return slice(self._first_row_index, self._first_row_index + self._rows_per_page)


def format_visible_range(visible_range: slice, row_count: int) -> str:
    """Return a title suffix such as " (1-10 of 25)", or an empty string if all rows are visible."""
    if visible_range.start == 0 and visible_range.stop >= row_count:
        return ""
    return f" ({visible_range.start + 1}-{min(visible_range.stop, row_count)} of {row_count:,})"


def pad_lines(lines: Sequence[Text], height: int) -> list[Text]:
    return [*lines, *[Text()] * (height - len(lines))]
