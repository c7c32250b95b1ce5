"""Doctor checks of the run directory, and of the supervisor that is running in it."""

import os
from collections.abc import Iterator
from pathlib import Path

from tasktap.schemas.errors import TasktapError
from tasktap.vendors.common.doctor_finding import DoctorFinding, FindingState
lazy from tasktap.client import control
lazy from tasktap.schemas.control import RunStatus

_DIRECTORY_ADVICE = "choose another with --dir or TASKTAP_DIR"
# The state, detail and advice for each device condition that needs attention.
_FINDING_BY_CONDITION: dict[str | None, tuple[FindingState, str, str]] = {
    "partial": ("warning", "only some of its tasks are visible", ""),
    "busy": ("busy", "another profiler seems to be using it", "stop that profiler; tasktap retries"),
    "paused": ("busy", "paused", "wait, or run `tasktap resume`"),
    "yielded": ("busy", "an exec job, or that job's own profiler, is using it", ""),
    "failed": ("problem", "cannot be read", "see `npu-smi info` and the driver's log"),
}


def check_run_directory(run_directory: Path) -> Iterator[DoctorFinding]:
    try:
        run_status = control.status(run_directory)
    except control.NoSupervisorError:
        yield _check_write_access(run_directory)
        advice = "start one with `tasktap run`"
        yield DoctorFinding(
            subject="supervisor", state="absent", detail="none is running there", advice=advice
        )
    except TasktapError as error:
        yield DoctorFinding(
            subject="run directory", state="problem", detail=str(error), advice=_DIRECTORY_ADVICE
        )
    else:
        yield DoctorFinding(subject="run directory", state="ok", detail=str(run_directory))
        yield from _check_processes(run_status)
        yield from _check_endpoints(run_status)
        yield from _check_devices(run_status)


def _check_write_access(run_directory: Path) -> DoctorFinding:
    existing_path = next(path for path in (run_directory, *run_directory.parents) if path.exists())
    if existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK):
        return DoctorFinding(subject="run directory", state="ok", detail=str(run_directory))
    detail = f"cannot write in {existing_path}"
    return DoctorFinding(subject="run directory", state="problem", detail=detail, advice=_DIRECTORY_ADVICE)


def _check_processes(run_status: RunStatus) -> Iterator[DoctorFinding]:
    detail = f"{run_status.state} as pid {run_status.processes[0].pid}, up {run_status.uptime_seconds:,.0f} s"
    yield DoctorFinding(subject="supervisor", state="ok", detail=detail)
    for process in run_status.processes:
        if process.state == "failed":
            detail = f"is in a crash loop: {process.last_failure}"
            yield DoctorFinding(
                subject=process.name, state="problem", detail=detail, advice="see `tasktap status`"
            )


def _check_endpoints(run_status: RunStatus) -> Iterator[DoctorFinding]:
    for endpoint in run_status.endpoints:
        if endpoint.state in ("down", "faulty", "unknown") or endpoint.is_flapping:
            state_text = "flapping" if endpoint.state == "up" else endpoint.state
            yield DoctorFinding(
                subject=endpoint.name,
                state="warning",
                detail=f"{state_text}: {endpoint.detail}",
                advice="see `tasktap tail --events`",
            )


def _check_devices(run_status: RunStatus) -> Iterator[DoctorFinding]:
    for channel in run_status.channels:
        if channel.condition in _FINDING_BY_CONDITION:
            state, detail, advice = _FINDING_BY_CONDITION[channel.condition]
            if channel.condition_detail:
                detail += f" ({channel.condition_detail})"
            yield DoctorFinding(subject=f"device {channel.device}", state=state, detail=detail, advice=advice)
