"""How the watcher sends its findings."""

import msgspec
import pytest

from tasktap import Stall
from tasktap.schemas.settings import Settings
from tasktap.workers.observers.watcher.observer import Watcher
from tasktap.workers.observers.watcher.stall_trace import StallTraceWriter

from support.observer_context import make_observer_context
from support.paths import FIXTURES_DIRECTORY


def read_golden_stall():
    lines = (FIXTURES_DIRECTORY / "wire-v1/events.jsonl").read_text().splitlines()
    return next(msgspec.json.decode(line, type=Stall) for line in lines if '"stall"' in line)


def test_stall_is_sent_when_writing_its_trace_raises(monkeypatch):
    def raise_error(*arguments):
        raise IndexError("a defect in the trace encoder")

    monkeypatch.setattr(StallTraceWriter, "save_trace", raise_error)
    sent_messages = []
    watcher = Watcher(make_observer_context(Settings(), send_to_supervisor=sent_messages.append))
    watcher.restore_state("run")
    stall = read_golden_stall()
    watcher._unsent_findings = [stall]
    with pytest.raises(IndexError):
        watcher._send_findings(snapshot=None)
    assert sent_messages == [stall]
