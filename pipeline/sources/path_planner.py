"""Plans a path source, which may contain PyTorch traces, Ascend captures, or both."""

import contextlib
import stat
from pathlib import Path

from msgspec.structs import replace

from tasktap.schemas.errors import SourceNotFoundError, TasktapError
from tasktap.schemas.events import Gap
from tasktap.schemas.source_plans import SkippedPath, SourcePlan
from tasktap.schemas.wire import RUN_CHANNEL
from tasktap.sources.ascend.capture.planner import plan_captures
from tasktap.sources.kernel_classifier import KernelClassifier
from tasktap.sources.progress_reporter import ProgressReporter
from tasktap.sources.traces.discovery import NO_GPU_TASKS_MESSAGE, find_trace_files

# The loader imports pyarrow, which only traces need.
lazy from tasktap.sources.traces.loader import load_traces

_MAX_CAUSES_IN_ERROR = 5


def plan_path_source(source: str, progress: ProgressReporter, classifier: KernelClassifier) -> SourcePlan:
    """Plan everything under `source`. Unreadable files are skipped, unless nothing at all is readable."""
    path = Path(source)
    capture_plan = None
    try:
        if path.is_dir():
            with contextlib.suppress(SourceNotFoundError):
                # Captures come first, because their errors are found quickly. Unreadable directories are
                # ignored here, because `find_trace_files` reports them.
                capture_plan = plan_captures(source, lambda _: None)
        elif not stat.S_ISREG(path.stat().st_mode):
            raise TasktapError(f"{source}: this is neither a directory nor a regular file")
    except OSError as error:
        raise TasktapError(f"{error.filename or source}: {error.strerror}") from None
    size_by_path, skipped_paths = find_trace_files(path)

    trace_plan = None
    if size_by_path:
        with progress("Reading traces", sum(size_by_path.values())) as advance_progress:
            trace_plan = load_traces(list(size_by_path), advance_progress, classifier, skipped_paths)
    plan = capture_plan or trace_plan
    if plan is None:
        raise TasktapError(_describe_empty_source(source, skipped_paths))
    if capture_plan and trace_plan:
        channels = capture_plan.channels + trace_plan.channels
        plan = replace(capture_plan, channels=channels, attachment=trace_plan.attachment)
    return _add_skipped_paths(plan, skipped_paths)


def add_files_skipped_by_follow(plan: SourcePlan, source: str) -> SourcePlan:
    """Return `plan` with the paths under `source` that `--follow` does not read."""
    size_by_path, skipped_paths = find_trace_files(Path(source))
    cause = "--follow reads only Ascend captures"
    skipped_paths += [SkippedPath(path=str(path), cause=cause, is_loss=False) for path in size_by_path]
    return _add_skipped_paths(plan, skipped_paths)


def _add_skipped_paths(plan: SourcePlan, skipped_paths: list[SkippedPath]) -> SourcePlan:
    if any(skipped.is_loss for skipped in skipped_paths):
        # The reason is a metric label, so it has no path in it.
        gap = Gap(
            channel=RUN_CHANNEL,
            device=None,
            stage="source",
            reason="a file or directory was unreadable",
            count=0,
            unit="records",
            lower_bound=True,
        )
        plan = replace(plan, gaps=(*plan.gaps, gap))
    return replace(plan, skipped=tuple(skipped_paths))


def _describe_empty_source(source: str, skipped_paths: list[SkippedPath]) -> str:
    """Explain why `source` has no tasks, with unreadable files first and traces without GPU tasks second."""
    sorted_paths = sorted(
        skipped_paths, key=lambda skipped: (not skipped.is_loss, skipped.cause != NO_GPU_TASKS_MESSAGE)
    )
    causes = [f"{skipped.path}: {skipped.cause}" for skipped in sorted_paths[:_MAX_CAUSES_IN_ERROR]]
    if len(sorted_paths) > len(causes):
        causes.append(f"and {len(sorted_paths) - len(causes):,} more")
    has_specific_cause = any(
        skipped.is_loss or skipped.cause == NO_GPU_TASKS_MESSAGE or Path(skipped.path) == Path(source)
        for skipped in skipped_paths
    )
    if not has_specific_cause:
        causes.insert(
            0,
            f"{source}: no Ascend capture here (a directory that contains device_0 or similar), "
            "and no PyTorch trace (.json or .json.gz)",
        )
    return "; ".join(causes)
