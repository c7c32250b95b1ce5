"""Messages that explain why a subscription takes long to connect."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tasktap.client.subscription import Subscription
from tasktap.scripts.terminal import print_message

POLL_INTERVAL_SECONDS = 0.5
HINT_DELAY_SECONDS = 3.0


@contextlib.contextmanager
def open_subscription(subscription: Subscription, *, is_fleet: bool = True) -> Iterator[None]:
    """Enter `subscription`, and print each distinct connection error until it has connected.

    Waiting for a local supervisor is routine, so that is reported only on a terminal.
    """
    connected = threading.Event()

    def report_errors() -> None:
        reported_errors = set()
        while not connected.wait(HINT_DELAY_SECONDS if is_fleet else POLL_INTERVAL_SECONDS):
            error = subscription.trouble
            if error and error not in reported_errors:
                reported_errors.add(error)
                print_message(f"waiting for the fleet: {error}" if is_fleet else error)

    if is_fleet or sys.stderr.isatty():
        threading.Thread(target=report_errors, daemon=True).start()
    with subscription:
        connected.set()
        yield
