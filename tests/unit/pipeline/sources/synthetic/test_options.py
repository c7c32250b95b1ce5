"""The options of the synthetic source."""

import itertools

import pytest

from tasktap import TasktapError
from tasktap.schemas.source_plans import SyntheticWorkload
from tasktap.sources.planner import plan_source
from tasktap.sources.synthetic.options import parse_workload

from support.paths import REFERENCE_DOCS_DIRECTORY


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("device=2", "unknown option 'device'; the options are devices, rate"),
        ("tasks=1,tasks=2", "tasks is given twice"),
        ("tasks=1.5", "'1.5' is not a valid value for tasks"),
        ("devices=0", "devices must be from 1 to 128, not 0"),
        ("rate=nan", "rate must be from"),
        ("tasks=1,seconds=1", "seconds or tasks, not both"),
        ("rate=1,streams=2048,subtasks=1024", "would take over a day"),
        ("names=1e6,name_bytes=1000", "names times name_bytes"),
    ],
)
def test_parse_workload_error_names_invalid_option(options, cause):
    with pytest.raises(TasktapError, match=cause):
        parse_workload(options)


def test_parse_workload_rejects_options_unsupported_by_training():
    with pytest.raises(TasktapError, match="rate cannot be given"):
        parse_workload("training=true,rate=5")


@pytest.mark.parametrize(
    ("streams", "subtask_every", "graph"), list(itertools.product((1, 4), (1, 2, 7), (0, 5)))
)
def test_expected_record_count_equals_written_record_count(
    get_synthetic_capture, streams, subtask_every, graph
):
    options = f"tasks=9001,subtasks=2,streams={streams},subtask_every={subtask_every},graph={graph}"
    written_count = plan_source(str(get_synthetic_capture(options))).channels[0].expected_record_count
    assert plan_source(f"synthetic:{options}").channels[0].expected_record_count == written_count


def test_reference_documents_every_option():
    manual = (REFERENCE_DOCS_DIRECTORY / "sources.md").read_text()
    assert [option for option in SyntheticWorkload.__struct_fields__ if f"| `{option}` |" not in manual] == []
