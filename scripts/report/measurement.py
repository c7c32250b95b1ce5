"""Building of a report from a temporary run.

The imports are eager: they may compile Numba kernels, which must finish before a live source starts.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from tasktap.client.batch import TaskBatch
from tasktap.schemas.devices import DeviceId, identify_device
from tasktap.schemas.errors import TasktapError
from tasktap.schemas.report import ProfileReport
from tasktap.schemas.settings import Settings
from tasktap.schemas.source_plans import SourcePlan
from tasktap.schemas.summaries import Thresholds
from tasktap.schemas.teams import is_job_team_name
from tasktap.scripts import signals
from tasktap.scripts.report.builder import ReportBuilder
from tasktap.scripts.report.job_team_pruner import JobTeamPruner
from tasktap.scripts.report.offline_diagnosis import OfflineDiagnosis, get_capture_end_times
from tasktap.scripts.temporary_run import RECORDS_PER_ROW, raise_on_failure_event, start_temporary_run
from tasktap.scripts.terminal import STARTUP_MESSAGE, escape_unprintable, show_progress_bar


def measure_sources(
    sources: Sequence[str], settings: Settings, *, max_rows: int, team: str | None
) -> ProfileReport:
    job_team = team if team and is_job_team_name(team) else None
    with start_temporary_run(sources, settings) as (supervisor, subscription):
        if supervisor.expected_record_count is None:
            raise TasktapError(
                "a report needs an end: give synthetic seconds or tasks, or use `top` for a live source"
            )
        diagnosis = OfflineDiagnosis(
            Thresholds.from_settings(settings), get_capture_end_times(supervisor.sources)
        )
        expected_row_count = supervisor.expected_record_count / RECORDS_PER_ROW
        with (
            ReportBuilder(
                max_rows, _find_shared_devices(supervisor.sources), can_remove_channels=job_team is not None
            ) as builder,
            show_progress_bar(
                "Reading", expected_row_count, initial_description=STARTUP_MESSAGE
            ) as advance_progress,
            signals.allow_interrupts(),
        ):

            def remove_channel(channel: int) -> None:
                builder.remove_channel(channel)
                diagnosis.remove_channel(channel)

            pruner = JobTeamPruner(job_team, remove_channel) if job_team else None
            for event in subscription:
                raise_on_failure_event(event)
                if isinstance(event, TaskBatch):
                    advance_progress(len(event.to_numpy()))
                builder.add_event(event)
                diagnosis.add_event(event)
                if pruner:
                    pruner.add_event(event)
            if pruner:
                pruner.remove_non_members()
            report = builder.build_report(list(map(escape_unprintable, sources)), team)
            # A job's team is already filtered by channel. Other teams are filtered by device number.
            device_numbers = {device.device for device in report.devices}
            findings = [
                finding for finding in diagnosis.detect_findings() if finding.device in device_numbers
            ]
            return msgspec.structs.replace(
                report, findings=findings, findings_are_partial=diagnosis.is_partial
            )


def _find_shared_devices(sources: Iterable[SourcePlan]) -> set[DeviceId]:
    """Return the devices that have more than one channel."""
    channel_counts = Counter(
        identify_device(plan.device, plan.job) for source in sources for plan in source.channels
    )
    return {device_id for device_id, channel_count in channel_counts.items() if channel_count > 1}
