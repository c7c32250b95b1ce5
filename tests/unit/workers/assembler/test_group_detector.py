"""The groups in the headers of a channel's messages, and their reports to the supervisor."""

import random

import msgspec
import pytest

import tasktap
from tasktap.schemas import limits, wire
from tasktap.schemas.attributes import encode_type_with_details
from tasktap.schemas.process_messages import GroupJoined
from tasktap.schemas.records import RecordOp
from tasktap.schemas.teams import MAX_GROUP_NAME_CHARACTERS, GroupMembership

from support.assembler_model import Operation, TaskKey, TaskNames, encode_operations, run_assembler
from support.batches import make_batch_message, make_rows

TENSOR_GROUP = GroupMembership(group="tp", rank=1, size=2)
DATA_GROUP = GroupMembership(group="dp", rank=3, size=8)


def encode_group_type(membership):
    return encode_type_with_details("T", None, None, membership.rank, membership.size, membership.group)


def assemble_tasks(memberships, *, kernel="kernel", rng=None):
    """Assemble a task for each of `memberships`, which may be None. Return the batches and the reports."""
    operations = []
    for task_id, membership in enumerate(memberships):
        type_name = encode_group_type(membership) if membership else "T"
        names = TaskNames(stream=0, name="name", kernel=kernel, type=type_name, kind=0)
        key = TaskKey(stream=0, task=task_id, epoch=0)
        for op in (RecordOp.REGISTER, RecordOp.BEGIN, RecordOp.END):
            operations.append(Operation(op=op, key=key, names=names, time_ns=1))
    reports = []
    events = run_assembler(encode_operations(operations), rng, on_group=reports.append)
    return events.get_events_of_type(tasktap.TaskBatch), reports


def test_header_encodes_groups_as_documented_arrays():
    header, _ = make_batch_message(make_rows([0], [1]), groups=(TENSOR_GROUP, GroupMembership(group="g")))
    assert msgspec.msgpack.decode(wire.encode(header))["groups"] == [["tp", 1, 2], ["g", None, None]]


@pytest.mark.parametrize("seed", range(3))
def test_each_batch_lists_all_groups_so_far_across_assembler_restarts(seed):
    memberships = [None] * 200
    memberships[20] = TENSOR_GROUP
    memberships[100] = DATA_GROUP
    batches, reports = assemble_tasks(memberships, rng=random.Random(seed))
    for batch in batches:
        assert batch.groups == tuple(filter(None, memberships[: batch.first + len(batch)]))
    assert batches[0].groups == ()
    assert batches[-1].groups == (TENSOR_GROUP, DATA_GROUP)
    assert {report.membership for report in reports} == {TENSOR_GROUP, DATA_GROUP}


def test_later_task_supplies_missing_group_size_without_second_report():
    unsized_group = GroupMembership(group="tp")
    (batch,), reports = assemble_tasks([unsized_group, TENSOR_GROUP, unsized_group])
    assert batch.groups == (TENSOR_GROUP,)
    assert reports == [GroupJoined(channel=1, membership=unsized_group)]


def test_kernel_name_with_separators_is_not_a_group():
    (batch,), reports = assemble_tasks([None], kernel=encode_group_type(TENSOR_GROUP))
    assert (batch.groups, reports) == ((), [])


@pytest.mark.parametrize(("padding", "expected_count"), [("x", limits.MAX_GROUPS_PER_CHANNEL), ("é", 128)])
def test_groups_are_limited_by_count_and_by_text_bytes(padding, expected_count):
    names = [f"{index:03}".ljust(MAX_GROUP_NAME_CHARACTERS + 1, padding) for index in range(260)]
    batches, reports = assemble_tasks([GroupMembership(group=name) for name in names])
    expected = [GroupMembership(group=name[:MAX_GROUP_NAME_CHARACTERS]) for name in names[:expected_count]]
    assert list(batches[-1].groups) == [report.membership for report in reports] == expected
