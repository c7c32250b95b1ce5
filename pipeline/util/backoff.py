"""Exponential backoff for retries and restarts."""

from dataclasses import dataclass

_MAX_EXPONENT = 64  # Prevents a float overflow after thousands of failures.


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """Delays are in the caller's unit, such as seconds or poll iterations."""

    initial_delay: float
    max_delay: float
    multiplier: float = 2

    def get_delay(self, retry_index: int) -> float:
        """Return the delay before a retry. `retry_index` is 0 for the first; a negative one has no delay."""
        if retry_index < 0:
            return 0
        return min(self.initial_delay * self.multiplier ** min(retry_index, _MAX_EXPONENT), self.max_delay)
