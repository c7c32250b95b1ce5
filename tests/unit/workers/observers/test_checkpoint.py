"""Checkpoints in shared memory."""

import pytest

from tasktap.workers.observers.checkpoint import Checkpoint


def test_load_returns_none_then_last_value_saved_by_another_instance():
    memory = memoryview(bytearray(1024))
    checkpoint = Checkpoint(memory, list[int])
    assert checkpoint.load() is None
    for value in ([1, 2, 3], [4], []):
        checkpoint.save(value)
        assert Checkpoint(memory, list[int]).load() == value


def test_save_of_oversized_value_raises_and_keeps_previous_value():
    checkpoint = Checkpoint(memoryview(bytearray(1024)), str)
    checkpoint.save("previous")
    with pytest.raises(ValueError, match="memoryview"):
        checkpoint.save("x" * 512)
    assert checkpoint.load() == "previous"
