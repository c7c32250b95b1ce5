"""Sends a systemd service's readiness, status and watchdog notifications, as in sd_notify(3)."""

import contextlib
import math
import os
import socket
import time

WATCHDOG_PINGS_PER_TIMEOUT = 4


class SystemdNotifier:
    """Only the event loop calls this, so the watchdog expires if that loop hangs."""

    def __init__(self) -> None:
        self._socket_address = os.environ.get("NOTIFY_SOCKET", "")
        if self._socket_address.startswith("@"):  # An abstract socket.
            self._socket_address = "\0" + self._socket_address.removeprefix("@")
        self._ping_interval_seconds = math.inf
        self._ping_deadline = math.inf
        timeout_us = os.environ.get("WATCHDOG_USEC", "")
        pid = str(os.getpid())
        if timeout_us.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid:
            self._ping_interval_seconds = int(timeout_us) / 1e6 / WATCHDOG_PINGS_PER_TIMEOUT
            self._ping_deadline = 0.0
        self._has_sent_ready = False
        self._has_sent_stopping = False
        self._last_sent_state = ""

    def __call__(self, state: str, all_children_ready: bool) -> None:
        if not self._socket_address:
            return
        if all_children_ready and not self._has_sent_ready:
            self._has_sent_ready = self._send_notification("READY=1")
        if state != self._last_sent_state and self._send_notification(f"STATUS={state}"):
            self._last_sent_state = state
        if state in ("stopping", "ended") and not self._has_sent_stopping:
            self._has_sent_stopping = self._send_notification("STOPPING=1")
        now = time.monotonic()
        if now >= self._ping_deadline and self._send_notification("WATCHDOG=1"):
            self._ping_deadline = now + self._ping_interval_seconds

    def _send_notification(self, message: str) -> bool:
        """Return whether `message` was sent. This never blocks; after a failure, a later call retries."""
        socket_type = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket_type) as sender:
            sender.sendto(message.encode(), self._socket_address)
            return True
        return False
