"""Parses a trace's events one window at a time, so that its text is never all in memory.

A window starts at an event, and ends at text that looks like the end of an event. If the window parses as
a JSON list, that guess was correct. Otherwise the window shrinks until only the event that caused the failure
is left: the last event, one with nested objects, or one that is not valid JSON. That event is parsed alone,
by `event_recovery` if it is invalid.
"""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from tasktap.schemas.errors import SourceNotFoundError, TasktapError
from tasktap.schemas.limits import MIB
from tasktap.sources.traces import event_recovery, events
from tasktap.sources.traces.decompression import TRACE_TRUNCATED_MESSAGE
from tasktap.sources.traces.depth_limit import JSON_STRING_PATTERN, MAX_NESTING_DEPTH, exceeds_nesting_limit

MAX_WINDOW_BYTES = 256 * 1024
MAX_EVENT_BYTES = 16 * MIB
MAX_METADATA_BYTES = 64 * MIB  # On each side of the events.
_DETECTION_BYTES = 256 * 1024
_INITIAL_SEARCH_BYTES = 512
_INITIAL_EVENT_BYTES = 2048
_SEARCH_GROWTH_FACTOR = 8
# After a successful parse, the window doubles and grows by this much more, so that it can grow from 0.
_WINDOW_INCREMENT_BYTES = 256
_WINDOW_SHRINK_FACTOR = 8
_MIN_SHRINKABLE_WINDOW_BYTES = 1024  # A window no larger than this shrinks to 0, which means one event.
_MAX_INVALID_METADATA_CHARACTERS = MIB
_TOO_DEEP_MESSAGE = f"is nested more than {MAX_NESTING_DEPTH:,} levels deep"

_EVENTS_KEY_PATTERN = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS_PATTERN = re.compile(rb'\}\s*+,\s*+\{\s*+["}]')
_BEFORE_EVENT_REGEX = rb'[},]\s*+\{\s*+(?:"\w[\w ]{0,63}"\s*+:|\}\s*+,\s*+\{)'
_END_OF_EVENTS_REGEX = rb'\](?:[\s,]*+\}|\s*+,\s*+"[^"\n]{1,256}"\s*+:|\s*+\Z)'
_END_OF_BARE_EVENTS_REGEX = rb"\]\s*+\Z"
_AFTER_EVENT_PATTERN = re.compile(rb'\s*+(?:[\]{]|,(?!\s*+"\w[\w ]{0,63}"\s*+:))')
_AFTER_METADATA_VALUE_PATTERN = re.compile(r'\s*+(?:[,}"]|\Z)')
_EVENT_OR_TRACE_KEY_PATTERN = re.compile(rb'"(?:ph"\s*+:\s*+"."|(?P<trace>traceEvents)"\s*+:\s*+\[)')
_TRACE_METADATA_KEY_PATTERN = re.compile(rb'"(?:baseTimeNanoseconds|distributedInfo)"\s*+:')
_SPACE_OR_COMMA_PATTERN = re.compile(rb"[\s,]*")
_PHASE_KEY_PATTERN = re.compile(rb'"ph"\s*:\s*"."')
_EVENT_FIELDS_PATTERN = re.compile(rb'"ph"\s*:\s*"X",\s*"cat"\s*:')
_KINETO_START_PATTERN = re.compile(
    rb'\s*\{\s*(?:"schemaVersion": 1,\s*)?"(?:deviceProperties|distributedInfo)"'
)


class TraceParser:
    """A streaming parser for one trace: a JSON object with `traceEvents` or a bare list of events."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._buffer = b""
        self._position = 0  # An index into `_buffer`.
        self._discarded_bytes = 0  # The size of the text before `_buffer`.
        self._metadata_text = ""
        self._is_bare_list = False
        self._compile_end_patterns(_END_OF_EVENTS_REGEX)
        # The next three attributes keep parsing linear, by preventing repeated lookahead over the same text.
        self._known_event_offset = 0
        self._failed_scan_offset = 0
        self._is_past_last_phase = False
        self.lost_task_count = 0
        self.has_unidentified_text = False

    @property
    def _file_offset(self) -> int:
        """The current position in the decompressed text."""
        return self._discarded_bytes + self._position

    def iter_event_windows(self) -> Iterator[list[events.TraceEvent]]:
        try:
            self._seek_first_event()
            window_bytes = MAX_WINDOW_BYTES
            while self._seek_next_event():
                window_events = self._read_window(window_bytes)
                if window_events is not None:
                    window_bytes = min(2 * window_bytes + _WINDOW_INCREMENT_BYTES, MAX_WINDOW_BYTES)
                    yield window_events
                elif window_bytes > _MIN_SHRINKABLE_WINDOW_BYTES:
                    window_bytes //= _WINDOW_SHRINK_FACTOR
                elif window_bytes:
                    window_bytes = 0
                else:
                    yield self._read_single_event()
            self._read_trailing_metadata()
        except RecursionError:
            raise self._make_event_error(_TOO_DEEP_MESSAGE) from None

    def get_metadata(self, key: str) -> Any:
        """Return the metadata value of `key`, or None if it is absent. Call this after reading all events.

        The key is found by searching, because other metadata values may be invalid JSON.
        """
        match = re.search(rf'"{key}"\s*+:\s*+', self._metadata_text)
        if not match:
            return None
        text = self._metadata_text[match.end() :]
        with contextlib.suppress(ValueError, ArithmeticError, RecursionError):
            value, end = event_recovery.decode_leading_value(text)
            if _AFTER_METADATA_VALUE_PATTERN.match(text, end):
                return value
        if text.startswith("{"):
            with contextlib.suppress(RecursionError):
                return dict(reversed(event_recovery.split_fields(text[:_MAX_INVALID_METADATA_CHARACTERS])))
        return Decimal("NaN")  # The key is present, but its value is unreadable.

    def _compile_end_patterns(self, end_regex: bytes) -> None:
        self._end_of_events_pattern = re.compile(end_regex)
        self._event_boundary_pattern = re.compile(
            rb"%b|\}[^}:]*?(?P<end>%b)" % (_BEFORE_EVENT_REGEX, end_regex)
        )

    def _fill_buffer(self, required_bytes: int) -> bool:
        """Buffer `required_bytes` from the current position on. Return False if the file ends first."""
        buffered_bytes = len(self._buffer) - self._position
        if buffered_bytes < required_bytes:
            blocks = [self._buffer[self._position :]]
            while buffered_bytes < required_bytes and (block := next(self._blocks, None)):
                blocks.append(block)
                buffered_bytes += len(block)
            self._buffer = b"".join(blocks)
            self._discarded_bytes += self._position
            self._position = 0
        return buffered_bytes >= required_bytes

    def _search_ahead(
        self, pattern: re.Pattern[bytes], skip_bytes: int, max_bytes: int
    ) -> re.Match[bytes] | None:
        """Search up to `max_bytes`, starting `skip_bytes` ahead, in time linear in the match's distance."""
        search_bytes = _INITIAL_SEARCH_BYTES
        while True:
            has_more = self._fill_buffer(skip_bytes + search_bytes + 1)
            start = self._position + skip_bytes
            match = pattern.search(self._buffer, start, start + search_bytes)
            # A match that reaches the end of the searched text could be different with more text.
            if not has_more or (match and match.end() < start + search_bytes):
                return match
            if search_bytes >= max_bytes:
                return None
            search_bytes = min(_SEARCH_GROWTH_FACTOR * search_bytes, max_bytes)

    def _seek_first_event(self) -> None:
        """Move to the start of the event list, or raise an error that explains why there is none."""
        self._fill_buffer(1)
        first_character = self._buffer.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
        if first_character == b"[" and _PHASE_KEY_PATTERN.search(self._buffer, 0, _DETECTION_BYTES):
            self._position = self._buffer.index(b"[") + 1
            self._is_bare_list = True
            self._compile_end_patterns(_END_OF_BARE_EVENTS_REGEX)
            return
        if first_character == b"{":
            match = self._search_ahead(_EVENTS_KEY_PATTERN, 0, MAX_METADATA_BYTES)
            if match:
                self._position = match.end()
                self._add_metadata(self._buffer[: match.start()])
                return

        if _KINETO_START_PATTERN.match(self._buffer) and not _closes_object(self._buffer.partition(b"{")[2]):
            raise TasktapError(TRACE_TRUNCATED_MESSAGE)
        # UTF-16 and UTF-32 have a NUL in their first 4 bytes.
        if b"\0" in self._buffer[:4] and _EVENTS_KEY_PATTERN.search(self._buffer[:MIB].replace(b"\0", b"")):
            raise TasktapError("this trace is not UTF-8; convert it to UTF-8")
        is_fully_buffered = not self._fill_buffer(len(self._buffer) + 1)
        if is_fully_buffered and _is_too_short_to_identify(self._buffer.removeprefix(codecs.BOM_UTF8)):
            raise TasktapError(TRACE_TRUNCATED_MESSAGE)
        if first_character != b"{" and _EVENT_FIELDS_PATTERN.search(self._buffer, 0, _DETECTION_BYTES):
            raise TasktapError("the start of this trace is missing, or other text precedes its JSON")
        raise SourceNotFoundError("this is not a PyTorch trace (JSON with traceEvents, gzipped or not)")

    def _seek_next_event(self) -> bool:
        """Skip whitespace and commas. Return False at the end of the event list."""
        start_offset = self._file_offset
        while self._fill_buffer(1):
            separators = _SPACE_OR_COMMA_PATTERN.match(self._buffer, self._position)
            assert separators is not None
            self._position = separators.end()
            if self._position < len(self._buffer):
                return not self._is_at_end_of_events()
            if self._file_offset - start_offset > MAX_EVENT_BYTES:
                raise self._make_event_error(f"is more than {MAX_EVENT_BYTES // MIB} MiB of spaces")
        raise TasktapError(TRACE_TRUNCATED_MESSAGE)

    def _is_at_end_of_events(self) -> bool:
        """Return whether the list ends here. A closing bracket that more events follow is a stray one."""
        if self._buffer[self._position] != ord("]") or self._file_offset < self._known_event_offset:
            return False
        next_key = None
        if not self._is_past_last_phase:
            next_key = self._search_ahead(_EVENT_OR_TRACE_KEY_PATTERN, 0, MAX_METADATA_BYTES)
        if next_key is None:
            self._is_past_last_phase = True
            return self._end_of_events_pattern.match(self._buffer, self._position) is not None
        if next_key["trace"]:
            raise TasktapError(f"a second trace follows the end of its events, at byte {self._file_offset:,}")
        self._known_event_offset = self._discarded_bytes + next_key.start()
        return False

    def _read_window(self, window_bytes: int) -> list[events.TraceEvent] | None:
        """Decode up to the first apparent event boundary after `window_bytes`. Return None on failure."""
        boundary = self._search_ahead(_BETWEEN_EVENTS_PATTERN, window_bytes, window_bytes)
        if not boundary:
            return None
        end = boundary.start() + 1
        text = memoryview(self._buffer)[self._position : end]
        if exceeds_nesting_limit(text):
            return None
        try:
            window_events = events.decode_trace_events(b"".join((b"[", text, b"]")))
        except msgspec.DecodeError, UnicodeError:
            return None
        self._position = end
        return window_events

    def _read_single_event(self) -> list[events.TraceEvent]:
        """Read the last event, a large one, one with a list of objects in it, or one that is invalid."""
        if (event := self._read_valid_event()) is not None:
            return [event]
        event_bytes = self._measure_event()
        text = self._buffer[self._position : self._position + event_bytes]
        if exceeds_nesting_limit(text):
            raise self._make_event_error(_TOO_DEEP_MESSAGE)
        if _TRACE_METADATA_KEY_PATTERN.search(text):
            raise self._make_event_error("is not valid JSON, and has the trace's metadata in it")
        recovered = event_recovery.recover_event(text.decode(errors="replace"))
        self.lost_task_count += recovered.lost_task_count
        self.has_unidentified_text |= recovered.is_unidentified
        self._position += event_bytes
        return recovered.events

    def _measure_event(self) -> int:
        """Return the byte count up to the next event or the end of the list, without relying on quotes."""
        if boundary := self._search_ahead(self._event_boundary_pattern, 0, MAX_EVENT_BYTES):
            return (boundary.start("end") if boundary["end"] else boundary.start() + 1) - self._position
        if self._fill_buffer(MAX_EVENT_BYTES):
            raise self._make_event_error(f"is not valid JSON, or is more than {MAX_EVENT_BYTES // MIB} MiB")
        # Stray characters can also follow the last event.
        if list_end := self._end_of_events_pattern.search(self._buffer, self._position + 1):
            ends_trace = self._is_bare_list or _closes_object(self._buffer[list_end.start() :])
            if ends_trace and b":" not in self._buffer[self._position : list_end.start()]:
                return list_end.start() - self._position
        raise TasktapError(TRACE_TRUNCATED_MESSAGE)

    def _read_valid_event(self) -> events.TraceEvent | None:
        """Read one event, or return None unless it is a JSON object. NaN and control characters are valid."""
        scan_bytes = _INITIAL_EVENT_BYTES
        offset = self._file_offset
        may_extend = offset >= self._failed_scan_offset
        while True:
            has_more = self._fill_buffer(scan_bytes)
            text = self._buffer[self._position : self._position + scan_bytes].decode(errors="surrogateescape")
            try:
                value, end = event_recovery.decode_leading_value(text)
                break
            except json.JSONDecodeError as error:
                if not may_extend:
                    return None
                if not (_is_end_of_input_error(error) and has_more and scan_bytes < MAX_EVENT_BYTES):
                    self._failed_scan_offset = offset + error.pos
                    return None
                scan_bytes = min(_SEARCH_GROWTH_FACTOR * scan_bytes, MAX_EVENT_BYTES)
            except ArithmeticError:
                self._failed_scan_offset = max(self._failed_scan_offset, offset + scan_bytes)
                return None
        event_text = text[:end].encode(errors="surrogateescape")
        self._fill_buffer(len(event_text) + _INITIAL_SEARCH_BYTES)
        event_end = self._position + len(event_text)
        if not (isinstance(value, dict) and _AFTER_EVENT_PATTERN.match(self._buffer, event_end)):
            self._failed_scan_offset = max(self._failed_scan_offset, offset + len(event_text))
            return None
        if exceeds_nesting_limit(event_text):
            raise self._make_event_error(_TOO_DEEP_MESSAGE)
        self._position = event_end
        return event_recovery.build_event(value)

    def _read_trailing_metadata(self) -> None:
        if self._fill_buffer(MAX_METADATA_BYTES):
            raise TasktapError(f"there is more than {MAX_METADATA_BYTES // MIB} MiB of text after its events")
        trailing_text = self._buffer[self._position + 1 :].strip()
        if not (self._is_bare_list or _closes_object(trailing_text)):
            raise TasktapError(TRACE_TRUNCATED_MESSAGE)
        self._add_metadata(trailing_text)

    def _add_metadata(self, text: bytes) -> None:
        if exceeds_nesting_limit(text):
            raise TasktapError(f"its metadata {_TOO_DEEP_MESSAGE}")
        self._metadata_text += text.decode(errors="replace")

    def _make_event_error(self, problem: str) -> TasktapError:
        return TasktapError(f"the event at byte {self._file_offset:,} {problem}")


def _is_end_of_input_error(error: json.JSONDecodeError) -> bool:
    """Return whether more text could fix `error`. Its `pos` is the start of the incomplete token."""
    return error.pos > len(error.doc) - len("-Infinity") or error.msg.startswith("Unterminated")


def _is_too_short_to_identify(text: bytes) -> bool:
    """Return whether `text`, which is a whole file, could be the start of a truncated trace."""
    prefix, _, body = text.partition(b"{")
    # 0x1F is the first byte of the gzip magic number.
    return prefix.strip() in (b"", b"\x1f") and not body.rstrip().endswith(b"}")


def _closes_object(text: bytes) -> bool:
    """Return whether `text` closes an object that began before it.

    The braces are counted, because truncation just after a nested object also leaves a brace at the end.
    """
    text_without_strings = JSON_STRING_PATTERN.sub(b"", text)
    return text.rstrip().endswith(b"}") and text_without_strings.count(b"}") > text_without_strings.count(
        b"{"
    )
