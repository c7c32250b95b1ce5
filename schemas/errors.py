"""Exceptions whose messages are shown to the user, and range validation."""


class TasktapError(Exception):
    """An error that the user can act on. The message is one line and names the cause."""


class SourceNotFoundError(TasktapError):
    """A path contains no source of the requested format. It may contain another format."""


class RunLost(TasktapError):
    """The supervisor exited or disconnected before its run ended."""


def check_range(name: str, value: float, low: float, high: float) -> None:
    """Raise `TasktapError` unless `low <= value <= high`. `name` identifies the value in the message."""
    if not low <= value <= high:  # This form also rejects NaN.
        raise TasktapError(f"{name} must be from {low:.12g} to {high:.12g}, not {value:.12g}")
