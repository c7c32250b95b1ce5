"""Exponential backoff delays."""

from tasktap.util.backoff import Backoff


def test_get_delay_doubles_up_to_max_delay():
    backoff = Backoff(initial_delay=0.5, max_delay=3)
    assert [backoff.get_delay(retry_index) for retry_index in range(5)] == [0.5, 1, 2, 3, 3]


def test_get_delay_uses_multiplier():
    assert Backoff(initial_delay=2, max_delay=100, multiplier=3).get_delay(2) == 18


def test_get_delay_with_negative_index_returns_zero():
    assert Backoff(initial_delay=1, max_delay=10).get_delay(-1) == 0


def test_get_delay_with_huge_index_does_not_overflow():
    assert Backoff(initial_delay=0.1, max_delay=30, multiplier=2.0).get_delay(10**6) == 30
