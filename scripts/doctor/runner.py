"""Runs each doctor check in its own process, because a vendor library may hang or crash."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from tasktap.run_directory import resolve_run_directory
from tasktap.scripts.doctor.checks import get_checks_by_subject
from tasktap.scripts.terminal import escape_unprintable
from tasktap.util.text import sanitize_text
from tasktap.vendors.common.doctor_finding import DoctorFinding

_STATE_COLUMN_WIDTH = 9
_MAX_CHECK_OUTPUT_BYTES = 1 << 20
_ORPHAN_GRACE_SECONDS = 5


def run_doctor(directory: str | None, hang_seconds: float, *, as_json: bool) -> bool:
    """Print the findings, and return False if any of them is a problem."""
    findings = run_checks(resolve_run_directory(directory), hang_seconds)
    is_ok = all(finding.state != "problem" for finding in findings)
    if as_json:
        print(msgspec.json.encode({"ok": is_ok, "findings": findings}).decode(), flush=True)
        return is_ok
    subject_width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        label = finding.state.ljust(_STATE_COLUMN_WIDTH) + finding.subject.ljust(subject_width)
        print(f"{label}  {escape_unprintable(finding.detail)}")
        if finding.advice:
            print(f"{' ' * len(label)}  -> {escape_unprintable(finding.advice)}")
    sys.stdout.flush()
    return is_ok


def run_checks(directory: Path, hang_seconds: float) -> list[DoctorFinding]:
    deadline = time.monotonic() + hang_seconds
    with contextlib.ExitStack() as stack:
        started_checks = []
        for subject in get_checks_by_subject():
            output_file = stack.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, "-P", "-m", __name__, subject, str(directory), str(hang_seconds)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output_file, stderr=subprocess.DEVNULL
            )
            # A wait after the kill would block on a process that is in uninterruptible sleep.
            stack.callback(process.kill)
            started_checks.append((subject, process, output_file))
        findings: list[DoctorFinding] = []
        for subject, process, output_file in started_checks:
            findings += _collect_findings(subject, process, output_file, deadline)
        return findings


def _collect_findings(
    subject: str, process: subprocess.Popen[bytes], output_file: IO[bytes], deadline: float
) -> Iterator[DoctorFinding]:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(deadline - time.monotonic(), 0))
    lines = os.pread(output_file.fileno(), _MAX_CHECK_OUTPUT_BYTES, 0).split(b"\n")[:-1]
    yield from (msgspec.json.decode(line, type=DoctorFinding) for line in lines)
    exit_code = process.returncode
    if exit_code is None:
        advice = "a driver or library call is hanging; see the kernel log, or raise --hang-seconds"
        yield DoctorFinding(
            subject=subject, state="problem", detail="the check did not finish", advice=advice
        )
    elif exit_code:
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        advice = "check that library's installation"
        yield DoctorFinding(
            subject=subject, state="problem", detail=f"the check crashed ({cause})", advice=advice
        )


def _run_check(subject: str, directory: str, hang_seconds: str) -> None:
    """The entry point of a check process. It writes one JSON finding per line to standard output."""
    signal.alarm(int(float(hang_seconds)) + _ORPHAN_GRACE_SECONDS)  # The parent may be killed first.
    findings_fd = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Vendor libraries print to standard output.

    def write_finding(finding: DoctorFinding) -> None:
        sanitized_finding = msgspec.structs.replace(
            finding, detail=sanitize_text(finding.detail), advice=sanitize_text(finding.advice)
        )
        os.write(findings_fd, msgspec.json.encode(sanitized_finding) + b"\n")

    try:
        for finding in get_checks_by_subject()[subject](Path(directory)):
            write_finding(finding)
    except Exception as error:
        detail = f"{type(error).__name__}: {error}"
        advice = "if the cause is not on this host, reinstall tasktap or report it as a bug"
        write_finding(DoctorFinding(subject=subject, state="problem", detail=detail, advice=advice))
    os._exit(0)  # Skip the libraries' destructors, which may also hang.


if __name__ == "__main__":
    _run_check(*sys.argv[1:])
