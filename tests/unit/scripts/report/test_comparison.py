"""`compare_reports`."""

import numpy as np

from tasktap.schemas.report import KernelChange, KernelReport, ProfileReport
from tasktap.scripts.report.comparison import compare_reports

from support.batches import make_rows, make_task_batch
from support.report_builders import build_report


def test_compare_reports_uses_means_and_sorts_by_added_time():
    def build_from_durations(**durations):
        names = [index for index, values in enumerate(durations.values(), 1) for _ in values]
        lengths = np.concatenate(list(durations.values()))
        return build_report([make_task_batch(make_rows(0 * lengths, lengths, name=names), durations)])

    before = build_from_durations(rare=[100], common=[10] * 5, steady=[100], better=[50], old=[7])
    after = build_from_durations(rare=[200], common=[15] * 50, steady=[102] * 9, better=[20], fresh=[30])
    changes = [
        (change.name, change.verdict, change.added_ns)
        for change in compare_reports(before, after).against.changes
    ]
    assert changes == [
        ("common", "slower", 250),
        ("rare", "slower", 100),
        ("fresh", "new", 30),
        ("steady", "same", 18),
        ("old", "gone", -7),
        ("better", "faster", -30),
    ]


def test_compare_reports_matches_a_kernel_whose_kind_changed():
    before, after = (
        ProfileReport(
            sources=[],
            devices=[],
            losses=[],
            kernels=[KernelReport("fused_all_reduce", kind, 1, *[duration_ns] * 5)],
        )
        for kind, duration_ns in (("communication", 10), ("compute", 100))
    )
    assert compare_reports(before, after).against.changes == [
        KernelChange("fused_all_reduce", "compute", "slower", 1, 1, 10, 100, 90)
    ]
