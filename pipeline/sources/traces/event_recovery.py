"""Recovers the fields of an event that the strict JSON decoder rejects.

Kineto formats its JSON as plain text, so a name or an argument can have bare quotes, brackets or words. The
text is split at its keys instead of being parsed, and an invalid value affects only its own field.
"""

import itertools
import json
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from tasktap.sources.traces.events import TASK_TYPE_BY_CATEGORY, TraceEvent, TraceEventArgs

# Unlike msgspec, this returns the end of the value, and accepts NaN and control characters.
decode_leading_value = json.JSONDecoder(strict=False, parse_float=Decimal, parse_int=Decimal).raw_decode

_FIELD_BY_ARGUMENT_KEY = dict(
    zip(TraceEventArgs.__struct_encode_fields__, TraceEventArgs.__struct_fields__, strict=True)
)
_EVENT_KEYS = frozenset(TraceEvent.__struct_fields__) - {"args"}
_KEY_PATTERN = re.compile(r'"([\w .%/()-]{1,64})"\s*+:')
_NAME_START_PATTERN = re.compile(r'"name"\s*+:\s*+"')
_NAME_END_PATTERN = re.compile(r'",\s*+"pid"\s*+:')
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_CATEGORY_PATTERN = re.compile(r"\w+")


class EventRecoveryResult(NamedTuple):
    events: list[TraceEvent]
    lost_task_count: int = 0
    is_unidentified: bool = False  # It is unknown whether the text was a task.


def recover_event(text: str) -> EventRecoveryResult:
    """Read the fields of one invalid event. If a field has two values, the text is not a single event."""
    fields: dict[str, Any] = {}
    # The name is extracted first, because it may contain text that looks like keys.
    name_start = _NAME_START_PATTERN.search(text)
    name_end = _NAME_END_PATTERN.search(text, name_start.end()) if name_start else None
    if name_start and name_end and '"ph"' not in text[name_start.end() : name_end.start()]:
        fields["name"] = _decode_value(text[name_start.end() - 1 : name_end.start() + 1])
        text = text[: name_start.start()] + text[name_end.start() + 2 :]

    is_ambiguous = False
    task_count = 0
    for key, value in split_fields(text):
        if key == "cat" and isinstance(value, str) and value in TASK_TYPE_BY_CATEGORY:
            task_count += 1
        if key in _EVENT_KEYS or key in _FIELD_BY_ARGUMENT_KEY:
            if key in fields and key != "name":
                is_ambiguous = True
            fields.setdefault(key, value)
    if is_ambiguous and task_count:
        return EventRecoveryResult(events=[], lost_task_count=task_count)

    event = build_event(fields | {"args": fields})
    has_category = isinstance(event.cat, str) and _CATEGORY_PATTERN.fullmatch(event.cat) is not None
    has_no_duration = event.ph in ("M", "i", "s", "f", "C")
    return EventRecoveryResult(events=[event], is_unidentified=not (has_category or has_no_duration))


def split_fields(text: str) -> list[tuple[str, Any]]:
    """Return each key in `text`, at any depth, with its value. An invalid value is None."""
    parts = _KEY_PATTERN.split(text)[1:]
    return [
        (key, _decode_value(value_text.lstrip().rstrip(" \t\r\n,}")))
        for key, value_text in itertools.batched(parts, 2, strict=True)
    ]


def build_event(fields: dict[str, Any]) -> TraceEvent:
    """Build an event from decoded values. A value of the wrong type counts as missing."""
    arguments = fields.get("args")
    if not isinstance(arguments, dict):
        arguments = {}
    values = {
        field: _convert_to_scalar(arguments[key])
        for key, field in _FIELD_BY_ARGUMENT_KEY.items()
        if key in arguments
    }
    ranks = arguments.get("Process Group Ranks")
    if isinstance(ranks, list):
        values["ranks"] = str(list(map(_convert_to_scalar, ranks)))
    values["sequence"] = _convert_to_raw_json(arguments.get("Seq"))
    values["grid"] = _convert_to_raw_json(arguments.get("grid"))
    values["block"] = _convert_to_raw_json(arguments.get("block"))
    name = _convert_to_scalar(fields.get("name"))
    return TraceEvent(
        ph=_convert_to_scalar(fields.get("ph")),
        cat=_convert_to_scalar(fields.get("cat")),
        name="" if name is None else str(name),
        pid=_convert_to_scalar(fields.get("pid")),
        tid=_convert_to_scalar(fields.get("tid")),
        ts=_convert_to_raw_number(fields.get("ts")),
        dur=_convert_to_raw_number(fields.get("dur")),
        args=TraceEventArgs(**{field: value for field, value in values.items() if value is not None}),
    )


def _decode_value(text: str) -> Any:
    try:
        value, end = decode_leading_value(text)
        if end == len(text):
            return value
    except ValueError, ArithmeticError:
        pass
    if len(text) >= 2 and text[0] == text[-1] == '"':
        return text[1:-1].replace('\\"', '"')
    return None


def _convert_to_scalar(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE_PATTERN.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, Decimal) and math.isfinite(number := float(value)):
        return int(value) if number.is_integer() else number
    return None


def _convert_to_raw_json(value: Any) -> msgspec.Raw:
    """Encode a scalar or a list of scalars again. Any other value becomes null."""
    scalars = list(map(_convert_to_scalar, value)) if isinstance(value, list) else _convert_to_scalar(value)
    return msgspec.Raw(json.dumps(scalars).encode())


def _convert_to_raw_number(value: Any) -> msgspec.Raw:
    if isinstance(value, Decimal | str):
        return msgspec.Raw(str(value).encode(errors="replace"))
    return msgspec.Raw(b"null")
