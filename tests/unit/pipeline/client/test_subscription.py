"""The argument checks of `subscribe`."""

import asyncio

import pytest

import tasktap


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"devices": "10"}, TypeError),
        ({"devices": [-1]}, ValueError),
        ({"devices": range(100_000)}, ValueError),
        ({"recent_seconds": float("nan")}, ValueError),
        ({"timeout": -1}, ValueError),
    ],
)
def test_subscribe_with_invalid_argument_raises_immediately(run_directory, options, expected_error):
    with pytest.raises(expected_error):
        tasktap.subscribe(run_directory, **options)


def test_on_complete_with_coroutine_function_raises(run_directory):
    with pytest.raises(TypeError, match="plain function"):
        tasktap.subscribe(run_directory).on_complete(0, 0, 1, asyncio.sleep)


def test_subscribe_without_supervisor_times_out_and_names_directory(run_directory):
    with pytest.raises(tasktap.TasktapError, match=f"no supervisor answered at {run_directory}"):
        next(tasktap.subscribe(run_directory, timeout=0.05))
