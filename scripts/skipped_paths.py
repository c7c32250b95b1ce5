"""Messages about the files and directories that a command does not read."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from tasktap.schemas.source_plans import SourcePlan
from tasktap.scripts.terminal import print_message

MAX_LINES = 10
MAX_PATHS_PER_LINE = 8


def print_skipped_paths(sources: Iterable[SourcePlan]) -> None:
    """Print one line per cause on standard error, data loss first. On a terminal the output is truncated."""
    skipped_entries = [entry for source in sources for entry in source.skipped]
    paths_by_cause = defaultdict(list)
    for entry in sorted(skipped_entries, key=lambda entry: not entry.is_loss):
        paths_by_cause[entry.cause].append(entry.path)
    groups = list(paths_by_cause.items())
    if groups and sys.stderr.isatty():
        groups = [(cause, paths[:MAX_PATHS_PER_LINE]) for cause, paths in groups[:MAX_LINES]]
    for cause, paths in groups:
        print_message(f"skipped {', '.join(paths)}: {cause}")
    omitted_count = len(skipped_entries) - sum(len(paths) for _, paths in groups)
    if omitted_count:
        print_message(f"skipped {omitted_count:,} more; redirect standard error to a file to list them all")
