"""Comparison of the kernels of two reports, for `report --against`."""

import msgspec

from tasktap.schemas.report import (
    KernelChange,
    KernelChangeKind,
    KernelReport,
    ProfileReport,
    ReportComparison,
)

MIN_SIGNIFICANT_CHANGE_RATIO = 0.05


def compare_reports(before: ProfileReport, after: ProfileReport) -> ProfileReport:
    """Return `after` with `against` set. Means are compared, so the two runs may differ in length."""
    kernels_before = _index_kernels(before)
    kernels_after = _index_kernels(after)
    # A release or a `kernel_kinds` pattern can change a kernel's kind between the two reports.
    new_keys_by_name = {
        name: (name, kind) for name, kind in kernels_after if (name, kind) not in kernels_before
    }
    removed_keys = [key for key in kernels_before if key not in kernels_after]
    for name, kind in removed_keys:
        if new_key := new_keys_by_name.pop(name, None):
            kernels_before[new_key] = kernels_before.pop((name, kind))
    changes = [
        _compare_kernel(kernels_before.get(key), kernels_after.get(key))
        for key in kernels_after | kernels_before
    ]
    changes.sort(key=lambda change: -change.added_ns)
    comparison = ReportComparison(
        sources=before.sources, devices=before.devices, losses=before.losses, changes=changes
    )
    return msgspec.structs.replace(after, against=comparison)


def _index_kernels(report: ProfileReport) -> dict[tuple[str, str], KernelReport]:
    return {(kernel.name, kernel.kind): kernel for kernel in report.kernels if kernel.kind != "sync"}


def _compare_kernel(before: KernelReport | None, after: KernelReport | None) -> KernelChange:
    kernel = after or before
    assert kernel is not None
    change_kind: KernelChangeKind
    if after is None:
        change_kind = "gone"
        added_ns = -kernel.total_ns
    elif before is None:
        change_kind = "new"
        added_ns = kernel.total_ns
    else:
        mean_change_ns = after.mean_ns - before.mean_ns
        added_ns = round(mean_change_ns * after.count)
        if abs(mean_change_ns) <= MIN_SIGNIFICANT_CHANGE_RATIO * before.mean_ns:
            change_kind = "same"
        else:
            change_kind = "slower" if mean_change_ns > 0 else "faster"
    return KernelChange(
        name=kernel.name,
        kind=kernel.kind,
        verdict=change_kind,
        before_count=before.count if before else 0,
        after_count=after.count if after else 0,
        before_mean_ns=before.mean_ns if before else None,
        after_mean_ns=after.mean_ns if after else None,
        added_ns=added_ns,
    )
