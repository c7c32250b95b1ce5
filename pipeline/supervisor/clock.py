"""The clock interface of the supervisor's state machines."""

from typing import Protocol


class Clock(Protocol):
    """Production code passes the `time` module, and unit tests pass a fake.

    Throughout this package, `now`, `*_time` and `*_deadline` are values of `monotonic()`, in seconds.
    """

    def monotonic(self) -> float: ...

    def monotonic_ns(self) -> int: ...

    def time_ns(self) -> int: ...
