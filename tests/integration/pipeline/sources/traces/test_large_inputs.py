"""Traces that are large or deeply nested, read in process."""

import gzip
import json
import os
import random
import tracemalloc

import pytest

from tasktap import TasktapError
from tasktap.sources.planner import plan_source
from tasktap.sources.traces import decompression, event_recovery, parser
from tasktap.sources.traces.depth_limit import MAX_NESTING_DEPTH

from support.pipeline_harness import read_in_steps
from support.traces import (
    make_long_trace_json,
    make_operator_event,
    make_task_event,
    make_trace_json,
    read_trace_tasks,
    write_trace_file,
)


def build_nested_trace(depth, position, opening="[", closing="]"):
    nested = opening * depth + "0" + closing * depth
    if position == "metadata":
        return make_trace_json(make_task_event(), make_task_event(), extra="VALUE").replace('"VALUE"', nested)
    events = [make_task_event(), *[make_operator_event("aten::mm", 1)] * 3000]
    events.insert(0 if position == "first" else len(events), make_task_event(extra="VALUE"))
    return make_trace_json(*events).replace('"VALUE"', nested)


REPEATED_TEXT_BY_SHAPE = {
    "empty events": "{},",
    "empty events with no commas": "{}",
    "empty events with double commas": "{},,",
    "no commas": '{"ph": "i"}',
    "double commas": '{"ph": "i"},,',
    "unclosed lists": '{"ph": "i", "a": [{"b": 1},',
    "stray brackets": ']}, {"a": 1},',
    "invalid events": '{"ph": "i", "a": inf},',
}


def test_reader_resumes_exactly_after_restarts(tmp_path):
    path = write_trace_file(tmp_path / "t.json", make_long_trace_json(50_000))
    rng = random.Random(2)
    tasks = read_in_steps(path, lambda: rng.random() < 0.7).tasks
    expected = sorted(
        (index + 1 + index % 5, -index - 1, f"k{index % 999}", index // 20) for index in range(50_000)
    )
    assert [(task.end_ns // 1000, -task.start_ns // 1000, task.name, task.task) for task in tasks] == expected


def test_reader_reports_invalid_device_or_phase_once_across_restarts(tmp_path):
    events = [
        make_task_event(device=5000),
        make_task_event() | {"ph": "B"},
        make_task_event() | {"ph": "E"},
        make_task_event("valid"),
        make_task_event(device=1),
    ]
    events += [make_task_event("valid")] * 40_000  # More than one batch.
    path = write_trace_file(tmp_path / "trace.json", json.dumps(events))
    restarts = iter([True] * 3)
    published = read_in_steps(path, should_restart=lambda: next(restarts, False))
    assert len(published.tasks) == 40_001
    assert [(gap.count, gap.lower_bound) for gap in published.gaps] == [(4, False)]
    assert [(gap.count, gap.lower_bound) for gap in read_in_steps(path, device=1).gaps] == [(0, True)]


def test_planner_memory_is_independent_of_rank_count(tmp_path):
    text = make_long_trace_json(2000)

    def measure_peak_bytes(rank_count):
        for rank in range(rank_count):
            write_trace_file(tmp_path / f"{rank}.json", text)
        tracemalloc.start()
        try:
            assert len(plan_source(str(tmp_path)).channels) == rank_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # The first call includes imports and caches.
    assert measure_peak_bytes(2) + len(text) > measure_peak_bytes(20)


def test_planner_rejects_oversized_trace_before_parsing_it(tmp_path, monkeypatch):
    prefix = '{"traceEvents": [' + (json.dumps(make_task_event()) + ",") * 30_000
    os.truncate(write_trace_file(tmp_path / "large.json", prefix), decompression.MAX_TRACE_BYTES + 1)
    with pytest.raises(TasktapError, match="at most 8 GiB"):
        plan_source(str(tmp_path / "large.json"))
    with pytest.raises(TasktapError, match="more than 16 MiB"):
        plan_source(
            str(write_trace_file(tmp_path / "t.json", '{"traceEvents": [{"name": "' + "x" * (17 << 20)))
        )
    # If the file were parsed up to the limit, the error would be about the second trace in it.
    monkeypatch.setattr(decompression, "MAX_TRACE_BYTES", 256 << 20)
    compressed_events = gzip.compress(prefix.partition("[")[2].encode())
    oversized_content = (
        gzip.compress(prefix.encode())
        + compressed_events * 50
        + gzip.compress(b']}{"traceEvents": [')
        + compressed_events * 250
    )
    with pytest.raises(TasktapError, match="GiB uncompressed"):
        plan_source(str(write_trace_file(tmp_path / "t.json", oversized_content)))


@pytest.mark.parametrize("position", ["first", "last", "metadata"])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_parser_accepts_nesting_up_to_the_limit_and_rejects_more(tmp_path, position, opening, closing):
    # The event and its `args` are the first two levels.
    assert (
        len(read_trace_tasks(tmp_path, build_nested_trace(MAX_NESTING_DEPTH - 2, position, opening, closing)))
        == 2
    )
    for depth in (MAX_NESTING_DEPTH + 1, 10**6):
        path = write_trace_file(
            tmp_path / "trace.json", build_nested_trace(depth, position, opening, closing)
        )
        with pytest.raises(TasktapError, match="nested more than 1,000 levels deep"):
            plan_source(str(path))


@pytest.mark.parametrize("shape", REPEATED_TEXT_BY_SHAPE)
def test_parser_scans_bytes_linear_in_event_count(tmp_path, monkeypatch, shape):
    scanned_sizes = []
    original_search = parser.TraceParser._search_ahead
    original_decode = event_recovery.decode_leading_value

    def count_search(self, pattern, skip_bytes, max_bytes):
        match = original_search(self, pattern, skip_bytes, max_bytes)
        end = match.end() if match else min(len(self._buffer), self._position + skip_bytes + max_bytes)
        scanned_sizes.append(max(end - self._position - skip_bytes, 0))
        return match

    def count_decode(text):
        scanned_sizes.append(len(text))
        return original_decode(text)

    def measure_scanned_bytes(event_count):
        scanned_sizes.clear()
        repeated_text = REPEATED_TEXT_BY_SHAPE[shape] * event_count
        text = f'{{"traceEvents": [{repeated_text}{json.dumps(make_task_event())}]}}'
        assert len(read_trace_tasks(tmp_path, text)) == 1
        return sum(scanned_sizes)

    monkeypatch.setattr(parser.TraceParser, "_search_ahead", count_search)
    monkeypatch.setattr(event_recovery, "decode_leading_value", count_decode)
    assert measure_scanned_bytes(6000) < 8 * max(
        measure_scanned_bytes(1500), 3000
    )  # Quadratic growth gives 16.
