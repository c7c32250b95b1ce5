"""Counts, durations, jobs and gaps as text, for terminals and logs."""

from collections.abc import Iterable

from tasktap.schemas.events import Gap, Job

MAX_LISTED_DEVICES = 32


def format_count(count: int, plural: str) -> str:
    """Return `count` followed by the noun `plural`, which loses its final "s" if `count` is 1."""
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def format_duration(duration_ns: float) -> str:
    for unit, unit_ns in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if duration_ns >= unit_ns:
            return f"{duration_ns / unit_ns:.2f} {unit}"
    return f"{duration_ns:.0f} ns"


def describe_gap(gap: Gap, source: str | None = None, device_label: str | None = None) -> str:
    """Describe `gap` in one line. `device_label`, if given, replaces the device number."""
    location = "the run"
    if gap.device is not None:
        location = f"device {device_label or gap.device}"
        if source:
            location += f" of {source}"
    if gap.host:
        location = f"{gap.host}: {location}"
    elif gap.stage == "stream":
        location = "the fleet"
    amount = describe_amount(gap.count, gap.unit, is_lower_bound=gap.lower_bound)
    return f"{location}: lost {amount} at the {gap.stage} ({gap.reason})"


def describe_amount(count: int, unit: str, *, is_lower_bound: bool) -> str:
    if not is_lower_bound:
        return format_count(count, unit)
    return f"at least {format_count(count, unit)}" if count else f"an unknown number of {unit}"


def describe_job(job: Job) -> list[str]:
    """Return a phrase for each of the name, rank and pid that `job` has."""
    fields = {"job": job.name, "rank": job.rank, "pid": job.pid}
    return [f"{label} {value}" for label, value in fields.items() if value is not None]


def describe_unknown_devices(unknown_devices: Iterable[int], known_devices: Iterable[int]) -> str:
    unknown_text = _join_numbers(unknown_devices)
    if known_text := _join_numbers(known_devices):
        return f"there is no device {unknown_text}; the devices are {known_text}"
    return f"there is no device {unknown_text}; this run has no device yet"


def _join_numbers(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(numbers)[:MAX_LISTED_DEVICES]))
