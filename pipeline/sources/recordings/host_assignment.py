"""Distinguishes the devices of different hosts when one run reads several recordings."""

from msgspec.structs import replace

from tasktap.schemas.source_plans import ChannelPlan, RecordedChannelPlan, SourcePlan


def assign_recording_hosts(sources: list[SourcePlan]) -> list[SourcePlan]:
    """Set `Job.host` in each recorded channel that has none, unless all sources come from one host."""
    hosts = {_get_recording_host(plan) for source in sources for plan in source.channels}
    if any(source.is_open_ended for source in sources):
        hosts.add(None)
    if len(hosts) <= 1:
        return sources
    return [replace(source, channels=list(map(_assign_host, source.channels))) for source in sources]


def _get_recording_host(plan: ChannelPlan) -> str | None:
    return plan.reader.host if isinstance(plan.reader, RecordedChannelPlan) else None


def _assign_host(plan: ChannelPlan) -> ChannelPlan:
    return replace(plan, job=replace(plan.job, host=plan.job.host or _get_recording_host(plan)))
