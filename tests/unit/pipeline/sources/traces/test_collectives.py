"""The details of collectives in a trace."""

import pytest

from tasktap import Details
from tasktap.sources.traces import collectives

from support.traces import make_task_event, make_trace_json, read_trace_tasks


def format_abbreviated_ranks(ranks):
    return f"[{', '.join(map(str, ranks[:29]))}, ..., {ranks[-1]}]"


@pytest.mark.parametrize(
    ("ranks", "group_size", "configured_ranks", "expected_ranks"),
    [
        ("[70, 2, 80]", 3, None, (2, 0)),
        ([2, 70, 80], 3, None, (2, 1)),
        (format_abbreviated_ranks(range(0, 128, 2)), 64, None, (40, 35)),
        (format_abbreviated_ranks([*range(30), 70, 80]), 32, [*range(30), 70, 80], (31, 30)),
        (format_abbreviated_ranks([*range(30), 70, 90]), 32, None, (None, None)),
        ("[0, 1, 2, ...]", 128, None, (80, 70)),
        ("[]", 128, [], (80, 70)),
        ("[]", 4, None, (None, None)),
    ],
)
def test_collective_details_have_group_and_both_group_ranks(
    tmp_path, ranks, group_size, configured_ranks, expected_ranks
):
    group = "f" * 80
    args = {
        "Collective name": "send",
        "dtype": "Float8_e4m3fn",
        "In msg nelems": 3,
        "Out msg nelems": 5 << 30,
    }
    args |= {
        "Process Group Name": group,
        "Group size": group_size,
        "Process Group Ranks": ranks,
        "Dst Rank": 80,
    }
    distributed_info = {
        "rank": 70,
        "world_size": 128,
        "pg_config": [{"pg_name": group, "ranks": configured_ranks}],
    }
    (task,) = read_trace_tasks(
        tmp_path, make_trace_json(make_task_event(Seq=4, **args), distributedInfo=distributed_info)
    )
    assert (task.name, task.kernel, task.kind) == ("send", "gemm", "communication")
    assert task.details == Details(
        bytes=5 << 30,
        peer=expected_ranks[0],
        group_rank=expected_ranks[1],
        group_size=group_size,
        group=group,
    )


def test_rank_list_is_parsed_once_for_all_peers(tmp_path, monkeypatch):
    parsed_lists = []
    rank_list_class = collectives._RankList
    monkeypatch.setattr(
        collectives, "_RankList", lambda ranks: parsed_lists.append(ranks) or rank_list_class(ranks)
    )
    ranks = list(range(100, 0, -1))
    args = {"Collective name": "send", "Process Group Ranks": str(ranks)}
    events = [make_task_event(ts=rank, **args, **{"Dst Rank": rank}) for rank in ranks]
    assert [task.details.peer for task in read_trace_tasks(tmp_path, make_trace_json(*events))] == list(
        range(99, -1, -1)
    )
    assert len(parsed_lists) == 1
