"""Many variants of a damaged trace. Every task must be read or counted in a gap, or the trace rejected."""

import gzip
import json
import random

import pytest

from tasktap import TasktapError
from tasktap.sources.planner import plan_source
from tasktap.sources.traces import decompression, parser

from support.traces import BASE_NS, count_lost_tasks, make_task_event, read_trace_events, write_trace_file

INVALID_FRAGMENTS = [
    '"',
    '"',
    "[",
    "]",
    "{",
    "}",
    "inf",
    "-inf",
    "nan",
    "NaN",
    "\\",
    ",",
    ":",
    " ",
    "}]",
    '"}',
    '{"',
]
EVENT_COUNT = 4
TEMPLATE_BY_LAYOUT = {
    "metadata first": '{"baseTimeNanoseconds": 1000, "distributedInfo": {"rank": 3}, "traceEvents": [%s]}',
    "metadata last": '{"traceEvents": [\n%s\n], "distributedInfo": {"rank": 3}, "baseTimeNanoseconds": 1000}',
    "bare list": "[%s]",
}


def build_event_text(index, rng):
    event = make_task_event(
        f"kernel_{index}", ts=100 + index, correlation=index, note="NOTE", grid=[1, 2], ratio=0.5
    )
    return json.dumps(event, indent=rng.choice([None, 1]))


@pytest.mark.parametrize("layout", TEMPLATE_BY_LAYOUT)
def test_parser_with_one_invalid_event_loses_no_task_without_a_gap(tmp_path, monkeypatch, layout):
    rng = random.Random(layout)
    base_ns = 0 if layout == "bare list" else 1000
    recovered_count = 0
    for _ in range(200):
        monkeypatch.setattr(parser, "MAX_WINDOW_BYTES", rng.choice([0, 300, 1 << 18]))
        monkeypatch.setattr(decompression, "READ_BLOCK_BYTES", rng.choice([700, 1 << 21]))
        texts = [build_event_text(index, rng) for index in range(EVENT_COUNT)]
        damaged_index = rng.choice([0, 1, EVENT_COUNT - 1])
        original = texts[damaged_index]
        fragment = "".join(rng.choices(INVALID_FRAGMENTS, k=rng.randint(1, 4)))
        offset = rng.choice(
            [original.index("kernel_") + 3, original.index("NOTE"), rng.randrange(1, len(original))]
        )
        # Text inside the category, or its key, gives a valid event of another category.
        if original.index('"cat"') <= offset <= original.index('"kernel"') + len('"kernel"'):
            offset = original.index("0.5")
        texts[damaged_index] = original[:offset] + fragment + original[offset:]
        text = TEMPLATE_BY_LAYOUT[layout] % ",\n".join(texts)

        published = read_trace_events(tmp_path, text)
        names_by_start = {task.start_ns - base_ns: task.name for task in published.tasks}
        for index in set(range(EVENT_COUNT)) - {damaged_index}:
            assert names_by_start.pop((100 + index) * 1000) == f"kernel_{index}", text
        assert list(names_by_start) in ([], [(100 + damaged_index) * 1000]), text
        assert names_by_start or published.gaps, text
        assert len(published.tasks) + count_lost_tasks(published) <= EVENT_COUNT, text
        recovered_count += len(names_by_start)
    assert recovered_count > 150


def test_parser_rejects_truncation_at_every_offset(tmp_path):
    trace = {
        "deviceProperties": [],
        "traceEvents": [make_task_event(grid=[1]), make_task_event()],
        "distributedInfo": {"rank": 0},
    }
    text = json.dumps(trace | {"baseTimeNanoseconds": BASE_NS}).encode()
    with pytest.raises(TasktapError, match=r"t\.json: the start of this trace is missing"):
        plan_source(str(write_trace_file(tmp_path / "t.json", text[9:]).parent))
    for content in (text, gzip.compress(text)):
        for size in range(len(content)):
            with pytest.raises(TasktapError, match=r"t\.json: the trace is cut short"):
                plan_source(str(write_trace_file(tmp_path / "t.json", content[:size]).parent))
