"""Loading or measuring of reports, and their output as text or JSON."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tasktap.schemas.errors import TasktapError
from tasktap.schemas.limits import MIB
from tasktap.schemas.report import ProfileReport
from tasktap.schemas.settings import Settings
from tasktap.scripts import signals
from tasktap.scripts.report.comparison import compare_reports
from tasktap.scripts.report.text_renderer import render_report_lines
from tasktap.scripts.terminal import print_text

# Lazy, because a saved report needs neither Numba nor a supervisor.
lazy from tasktap.scripts.report.measurement import measure_sources

MAX_SAVED_REPORT_BYTES = 256 * MIB
_VERSION_KEY_PATTERN = re.compile(rb'"tasktap_report"\s*:')
_VERSION_KEY_SEARCH_BYTES = 256


def print_report(
    sources: Sequence[str],
    baseline_source: str | None,
    max_rows: int,
    as_json: bool,
    settings: Settings,
    team: str | None,
) -> None:
    """`baseline_source` is the value of `--against`. It and a single source may be saved reports."""
    all_sources = [*sources, baseline_source] if baseline_source else sources
    if team and any(map(_read_saved_report, all_sources)):
        raise TasktapError("--team cannot filter a saved report; give the report's sources")

    def load_or_measure(report_sources: Sequence[str]) -> ProfileReport:
        saved_report = _read_saved_report(report_sources[0]) if len(report_sources) == 1 else None
        return saved_report or measure_sources(report_sources, settings, max_rows=max_rows, team=team)

    baseline = None if baseline_source is None else load_or_measure([baseline_source])
    report = load_or_measure(sources)
    if baseline:
        report = compare_reports(baseline, report)
    with signals.allow_interrupts():
        if as_json:
            sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
            sys.stdout.flush()
        else:
            print_text("\n".join(render_report_lines(report, max_rows)))


def _read_saved_report(source: str) -> ProfileReport | None:
    """Return the report in the file `source`, or None if it is not the output of `report --json`."""
    path = Path(source)
    try:
        if not path.is_file():
            return None
    except OSError:  # For example, synthetic options that are too long for a file name.
        return None
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_VERSION_KEY_SEARCH_BYTES)
        file.seek(max(size_bytes - _VERSION_KEY_SEARCH_BYTES, 0))
        tail = file.read(_VERSION_KEY_SEARCH_BYTES)  # The key is here if a tool has sorted the keys.
    if not _VERSION_KEY_PATTERN.search(head + tail):
        return None
    if size_bytes > MAX_SAVED_REPORT_BYTES:
        raise TasktapError(f"{source}: a saved report may be at most {MAX_SAVED_REPORT_BYTES // MIB} MiB")
    try:
        report = msgspec.json.decode(path.read_text("utf-8-sig"), type=ProfileReport)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise TasktapError(f"{source}: this report cannot be read: {error}") from None
    return msgspec.structs.replace(report, against=None)
