"""The callback through which planners report the progress of slow work."""

import contextlib
from collections.abc import Callable

# Takes the amount of work completed since the previous call.
type ProgressCallback = Callable[[float], None]
# Takes a description and the total amount of work.
type ProgressReporter = Callable[[str, float], contextlib.AbstractContextManager[ProgressCallback]]


def ignore_progress(*_: object) -> contextlib.AbstractContextManager[ProgressCallback]:
    return contextlib.nullcontext(lambda _: None)
