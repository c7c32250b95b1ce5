"""The dispatch of events by `ObserverList`."""

import pytest

import tasktap


class RecordingObserver(tasktap.Observer):
    def __init__(self, name, calls):
        self.name = name
        self.calls = calls

    def on_event(self, event):
        self.calls.append((self.name, type(event).__name__))


class GapRejectingObserver(RecordingObserver):
    def on_gap(self, gap):
        raise KeyError(gap.count)

    def on_scale_up(self, event):
        self.calls.append((self.name, event.delta))


def test_observer_list_calls_in_order_and_aggregates_repeated_errors():
    calls = []
    failures = []
    observers = tasktap.ObserverList([GapRejectingObserver("a", calls)], failures.append)
    observers.register(RecordingObserver("b", calls))
    scale_up = tasktap.ScaleUp(group="workers", delta=4, time_ns=0)
    gaps = [
        tasktap.Gap(channel=1, device=0, stage="ring", reason="", count=count, unit="records")
        for count in (1, 2, 3)
    ]
    new_run = tasktap.NewRun(run="x", previous="y", previous_ended=True)
    observers.follow([scale_up, *gaps, new_run])
    assert calls == [("a", 4), ("b", "ScaleUp"), *[("b", "Gap")] * 3, ("a", "NewRun"), ("b", "NewRun")]
    assert failures[0].error == "KeyError: 1"
    assert failures[-1].error == "KeyError: 3"
    assert sum(failure.count for failure in failures) == 3
    assert observers.errors[0].args == (1,)


def test_register_with_class_instead_of_instance_raises():
    with pytest.raises(TypeError, match="not an instance"):
        tasktap.ObserverList().register(RecordingObserver)
