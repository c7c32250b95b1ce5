"""Duration statistics by name."""

import numpy as np
import pytest

from tasktap import Kind
from tasktap.workers.stats.durations import DURATION_BUCKET_BOUNDS_NS, OVERFLOW_KERNEL_NAME, DurationStats

from support.batches import make_rows, make_task_batch


def test_merged_stats_have_exact_histograms_and_close_quantiles():
    durations_ns = np.random.default_rng(0).lognormal(10, 2, 30_000).astype(int)
    durations_ns[:4] = 0, 1024, 1025, 2**50
    merged_stats = DurationStats(2)
    for names, chunk in zip((["a", "b"], ["b", "a"]), np.split(durations_ns, 2), strict=True):
        chunk_stats = DurationStats(2)
        chunk_stats.add_batch(make_task_batch(make_rows(0 * chunk, chunk, name=names.index("a") + 1), names))
        merged_stats.merge_stats(chunk_stats)
    (summary,) = merged_stats.get_summaries()
    assert summary[:5] == ("a", Kind.COMPUTE, 30_000, durations_ns.sum(), 0)
    assert summary[5:] == pytest.approx([*np.percentile(durations_ns, [50, 99]), 2**50], rel=0.033)
    assert (
        merged_stats.histograms[-1].cumsum().tolist()
        == np.searchsorted(np.sort(durations_ns), DURATION_BUCKET_BOUNDS_NS, "right").tolist()
    )


def test_names_beyond_limit_overflow_and_unnamed_tasks_use_their_type():
    durations = DurationStats(2)
    rows = make_rows([0] * 5, [1, 20, 300, 4_000, 50_000], name=[0, 2, 3, 4, 2], type=1)
    durations.add_batch(make_task_batch(rows, ["AI_CORE", "a", "b", "c"]))
    totals = [(summary.name, summary.task_count, summary.total_ns) for summary in durations.get_summaries()]
    assert totals == [("a", 2, 50_020), (OVERFLOW_KERNEL_NAME, 2, 4_300), ("AI_CORE", 1, 1)]


def test_only_mixed_kernel_uses_its_subtask_duration():
    rows = make_rows(
        [0, 2, 20, 22], [10, 9, 30, 23], subtask=[-1, 0, -1, 0], name=[1, 1, 2, 2], type=[0, 3, 0, 4]
    )
    durations = DurationStats(2)
    durations.add_batch(make_task_batch(rows, ["mixed", "plain", "MIX_AIC", "part"]))
    assert [(summary.name, summary.total_ns) for summary in durations.get_summaries()] == [
        ("plain", 10),
        ("mixed", 7),
    ]
