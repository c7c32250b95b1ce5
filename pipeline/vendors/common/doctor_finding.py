"""The types of a doctor check and of its result."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, Self

import msgspec

type FindingState = Literal["ok", "absent", "busy", "warning", "problem"]
type DoctorCheck = Callable[[Path], Iterator[DoctorFinding]]  # The argument is the run directory.


class DoctorFinding(msgspec.Struct, frozen=True, kw_only=True):
    subject: str
    state: FindingState  # Only "problem" makes the command fail.
    detail: str
    advice: str = ""

    @classmethod
    def from_message(cls, subject: str, state: FindingState, message: str | Exception) -> Self:
        """Split `message`, of the form "DETAIL" or "DETAIL; ADVICE", at its last semicolon."""
        detail, *advice = str(message).rsplit("; ", 1)
        return cls(subject=subject, state=state, detail=detail, advice="".join(advice))
