"""Handling of SIGINT, SIGTERM and SIGHUP.

An exception raised during an import, a setup or a cleanup would leave it incomplete. The handler therefore
only records the signal. `CommandInterrupted` is raised inside `allow_interrupts`, which must enclose every
operation that can block.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

INTERRUPT_REPEAT_SECONDS = 0.5
WAIT_STEP_SECONDS = 0.25

initially_ignored_signals: set[int] = set()  # Those that had the disposition SIG_IGN at startup.
abort_signal: int | None = None  # The signal for which `CommandInterrupted` has been raised.
_first_received_signal: int | None = None
_signal_callback: Callable[[], None] | None = None


class CommandInterrupted(BaseException):
    """A signal aborted the command."""


def install_handlers() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            initially_ignored_signals.add(signal_number)
        signal.signal(signal_number, _handle_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
        signal.signal(signal.SIGHUP, _handle_signal)


def ignore_signals() -> None:
    """Call before exit. Python removes its handlers at shutdown, and a signal would then set the status."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(signal_number, signal.SIG_IGN)


@contextlib.contextmanager
def call_on_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` for each signal during the block, and on entry if a signal was received earlier."""
    global _signal_callback
    previous_callback = _signal_callback
    _signal_callback = callback
    try:
        if _first_received_signal:
            callback()
        yield
    finally:
        _signal_callback = previous_callback


def allow_interrupts() -> contextlib.AbstractContextManager[None]:
    return call_on_signal(_abort_command)


def wait_interruptibly(wait_with_timeout: Callable[[float], bool]) -> None:
    """Call `wait_with_timeout` until it returns True.

    The timeout is short because a signal that is delivered to another thread is handled only when the main
    thread wakes up.
    """
    while not wait_with_timeout(WAIT_STEP_SECONDS):
        pass


def _abort_command() -> None:
    global abort_signal
    if isinstance(sys.exception(), CommandInterrupted):
        return  # A second signal must not interrupt the cleanup after the first.
    abort_signal = _first_received_signal
    # An extension module or a finalizer can suppress the exception, so a timer raises it again.
    signal.signal(signal.SIGALRM, _repeat_interrupt)
    signal.setitimer(signal.ITIMER_REAL, INTERRUPT_REPEAT_SECONDS, INTERRUPT_REPEAT_SECONDS)
    raise CommandInterrupted


def _repeat_interrupt(*_: object) -> None:
    if _signal_callback is _abort_command:
        _abort_command()


def _handle_signal(signal_number: int, _: object) -> None:
    global _first_received_signal
    _first_received_signal = _first_received_signal or signal_number
    if _signal_callback:
        _signal_callback()
