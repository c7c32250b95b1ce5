"""Converts source arguments to plans, by dispatching each to the planner for its kind of source."""

from collections.abc import Sequence
from pathlib import Path

from tasktap.recording.directory_format import is_recording_directory
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.settings import Settings
from tasktap.schemas.source_plans import SourcePlan
from tasktap.sources.ascend.driver.options import check_disjoint_devices, is_driver_source, plan_driver_source
from tasktap.sources.ascend.follow.planner import plan_follow_source
from tasktap.sources.feed.handshake import plan_feed
from tasktap.sources.kernel_classifier import KernelClassifier, get_kernel_classifier
from tasktap.sources.path_planner import add_files_skipped_by_follow, plan_path_source
from tasktap.sources.progress_reporter import ProgressReporter, ignore_progress
from tasktap.sources.recordings.planner import plan_recording
from tasktap.sources.synthetic.options import plan_synthetic
from tasktap.sources.traces.reconciliation import reconcile_traces


def resolve_sources(sources: Sequence[str]) -> list[str]:
    """Return `sources` and the sources that they imply. Raises TasktapError if two of them conflict."""
    if sources.count("feed") > 1:
        raise TasktapError("the source feed is given twice")
    check_disjoint_devices(sources)
    if any(map(is_driver_source, sources)) and "feed" not in sources:
        return [*sources, "feed"]  # An exec job requests its device through the feed socket.
    return list(sources)


def plan_sources(
    sources: Sequence[str], settings: Settings, progress: ProgressReporter = ignore_progress
) -> list[SourcePlan]:
    """Plan the sources of one run. Tasks that two traces have in common are planned once."""
    classifier = get_kernel_classifier(settings.kernel_kinds)
    return reconcile_traces(
        [_dispatch_source(source, progress, classifier, settings.follow) for source in sources]
    )


def plan_source(
    source: str, progress: ProgressReporter = ignore_progress, *, follow: bool = False
) -> SourcePlan:
    return plan_sources([source], Settings(follow=follow), progress)[0]


def _dispatch_source(
    source: str, progress: ProgressReporter, classifier: KernelClassifier, follow: bool
) -> SourcePlan:
    if not source:
        raise TasktapError("the source is an empty path")
    if follow and is_path_source(source):
        return add_files_skipped_by_follow(plan_follow_source(source), source)
    if source == "feed":
        return plan_feed()
    if is_path_source(source) and is_recording_directory(Path(source)):
        return plan_recording(Path(source), progress)
    scheme, _, options = source.partition(":")
    if is_driver_source(source):
        return plan_driver_source(options)
    if scheme == "synthetic":
        return plan_synthetic(options)
    return plan_path_source(source, progress, classifier)


def is_path_source(source: str) -> bool:
    return source not in ("", "feed") and source.partition(":")[0] not in ("synthetic", "ascend")
