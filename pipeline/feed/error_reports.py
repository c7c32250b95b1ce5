"""Builds the rate-limited frames of `Feed.report_error`."""

import time

import msgspec

from tasktap.feed.frame_builder import FeedFrame
from tasktap.schemas import feed
from tasktap.schemas.endpoints import MAX_JOB_REPORT_CONTEXT_BYTES, JobErrorReport
from tasktap.schemas.events import EndpointEvent
from tasktap.util.rate_limit import EventRateLimiter
from tasktap.util.text import sanitize_text

# The length limits of `JobErrorReport`.
_MAX_ENDPOINT_CHARACTERS = 128
_MAX_CODE_CHARACTERS = 64
_MAX_DETAIL_CHARACTERS = 500


class ErrorReportBuilder:
    def __init__(self) -> None:
        self._rate_limiter = EventRateLimiter()

    def add_report(
        self,
        endpoint: str,
        code: str | int,
        severity: str,
        detail: str,
        context: bytes,
        *,
        has_capacity: bool,
    ) -> list[FeedFrame]:
        """Return the frames to send now. Without `has_capacity`, only count the report for a summary."""
        fields = {
            "endpoint": sanitize_text(str(endpoint), _MAX_ENDPOINT_CHARACTERS),
            "code": sanitize_text(str(code), _MAX_CODE_CHARACTERS),
            "time_ns": time.time_ns(),
            "severity": severity,
            "detail": sanitize_text(str(detail), _MAX_DETAIL_CHARACTERS),
            "context": memoryview(context).tobytes()[:MAX_JOB_REPORT_CONTEXT_BYTES].hex(),
        }
        event = msgspec.convert(fields, JobErrorReport).to_event(device=0)  # The reader sets the device.
        if self._rate_limiter.admit_event(event, time.monotonic(), has_capacity=has_capacity):
            return [_build_report_frame(event)]
        return []

    def pop_summary_frames(self, now: float) -> list[FeedFrame]:
        """Return a frame for each summary of suppressed reports that is due at the monotonic time `now`."""
        return [_build_report_frame(event) for event in self._rate_limiter.pop_due_summaries(now)]


def _build_report_frame(event: EndpointEvent) -> FeedFrame:
    report_json = msgspec.json.encode(JobErrorReport.from_event(event))
    return FeedFrame(flags=feed.FLAG_ERROR_REPORT, names=[report_json])
