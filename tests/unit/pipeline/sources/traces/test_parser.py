"""Parsing of valid traces in any JSON layout, and the errors for files that are not valid traces."""

import codecs
import gzip
import json
import random
import re
from decimal import Decimal

import pytest

from tasktap import TasktapError
from tasktap.sources.planner import plan_source
from tasktap.sources.traces import decompression, parser
from tasktap.sources.traces.depth_limit import MAX_NESTING_DEPTH

from support.captures import get_shared_capture_path
from support.pipeline_harness import read_in_steps
from support.traces import (
    make_operator_event,
    make_task_event,
    make_trace_json,
    read_trace_tasks,
    write_trace_file,
)


def convert_to_exponents(text):
    number_pattern = r'("(?:ts|dur|bytes|stream|correlation|baseTimeNanoseconds)": )([0-9.]+)'
    return re.sub(number_pattern, lambda match: f"{match[1]}{Decimal(match[2]):E}", text)


REFORMATTER_BY_NAME = {
    "pretty": lambda text: json.dumps(json.loads(text), indent="\t"),
    "minified": lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True),
    "reversed keys": lambda text: json.dumps(
        json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    ),
    "Notepad": lambda text: (
        codecs.BOM_UTF8 + json.dumps(json.loads(text), indent=1).replace("\n", "\r\n").encode()
    ),
    "exponents": convert_to_exponents,
    "17 digits": lambda text: re.sub(r'(?<="dur": )[0-9.]+', lambda match: f"{float(match[0]):.17g}", text),
    "quoted times": lambda text: re.sub(r'("(?:ts|dur|baseTimeNanoseconds)": )([0-9.]+)', r'\1"\2"', text),
    "escapes": lambda text: text.replace("<", "\\u003c").replace('"kernel"', '"\\u006bernel"'),
    "gzip": lambda text: gzip.compress(text.encode(), 1),
    "gzip in two members": lambda text: b"".join(
        gzip.compress(part.encode(), 1) for part in (text[:999], text[999:])
    ),
}


@pytest.fixture(scope="module")
def reference_trace():
    path = get_shared_capture_path("kineto/vllm-decode-graph/graph_execution.json.gz")
    return gzip.decompress(path.read_bytes()).decode(), read_in_steps(path).tasks


CONTENT_BY_ERROR = {
    "not a PyTorch trace": "{}",
    "has no GPU tasks": make_trace_json(make_operator_event("aten::mm", 1)),
    "is not UTF-8": make_trace_json(make_task_event()).encode("utf-16"),
    "gzip data is damaged": gzip.compress(make_trace_json(make_task_event()).encode())[:-8] + bytes(8),
    "a second trace follows the end of its events": make_trace_json(make_task_event()) * 2,
    "baseTimeNanoseconds is not a time": make_trace_json(make_task_event(), baseTimeNanoseconds=[]),
    "no task is readable.* a device from 0 to 1023": make_trace_json(make_task_event(device=-1)),
}


@pytest.mark.parametrize("format_name", REFORMATTER_BY_NAME)
def test_parser_returns_same_tasks_for_reformatted_trace(tmp_path, reference_trace, format_name):
    text, tasks = reference_trace
    name = (
        "trace.json" if "gzip" in format_name else "trace.json.gz"
    )  # The format is detected from the content.
    assert (
        read_in_steps(write_trace_file(tmp_path / name, REFORMATTER_BY_NAME[format_name](text))).tasks
        == tasks
    )
    assert len(tasks) == 434


def test_parser_accepts_bare_event_list(tmp_path):
    path = get_shared_capture_path("kineto/nccl-2rank-sampled/sampled_rank-1.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    assert read_trace_tasks(tmp_path, json.dumps(events)) == read_in_steps(path).tasks


def test_parser_result_is_independent_of_window_and_block_sizes(tmp_path, monkeypatch):
    rng = random.Random(1)
    names = ["".join(rng.choices(['}, {"', "]", "\\", "é", "😀", "k"], k=9)) + "}, {" for _ in range(400)]
    events = [
        make_task_event(name, ts=1 + index, parts=[{"ph": "X"}] * (index % 7 // 3))
        for index, name in enumerate(names)
    ]
    text = json.dumps({"traceEvents": events, "after": [{"a": 1}, {"b": 2}]}, ensure_ascii=False)
    for window_bytes, block_bytes in ((0, 61), (300, 1000), (5000, 97)):
        monkeypatch.setattr(parser, "MAX_WINDOW_BYTES", window_bytes)
        monkeypatch.setattr(decompression, "READ_BLOCK_BYTES", block_bytes)
        assert [task.name for task in read_trace_tasks(tmp_path, text)] == names


def test_parser_does_not_count_brackets_in_strings_as_nesting(tmp_path):
    name = '\\"[' * 2 * MAX_NESTING_DEPTH
    assert [
        task.name
        for task in read_trace_tasks(tmp_path, make_trace_json(make_task_event(name), make_task_event(name)))
    ] == [name] * 2


@pytest.mark.parametrize("cause", CONTENT_BY_ERROR)
def test_invalid_trace_error_names_file_and_cause(tmp_path, cause):
    with pytest.raises(TasktapError, match=rf"t\.json: .*{cause}"):
        plan_source(str(write_trace_file(tmp_path / "t.json", CONTENT_BY_ERROR[cause])))
