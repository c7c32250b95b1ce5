"""The installed command on a pseudo-terminal."""

import contextlib
import os
import pty
import re
import termios

from support.cli_processes import start_tasktap

_CONTROL_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def run_on_terminal(*arguments):
    """Run `tasktap` on an 80x24 terminal, and return its exit status and its raw output."""
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    environment |= {"TERM": "xterm", "TZ": "UTC", "LANG": "C.UTF-8"}
    output = b""
    with start_tasktap(
        *arguments, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd, env=environment
    ) as process:
        os.close(terminal_fd)
        with contextlib.suppress(OSError):  # Reading fails with EIO once no process has the terminal open.
            while chunk := os.read(controller_fd, 65536):
                output += chunk
        os.close(controller_fd)
        return process.wait(), output.decode()


def split_terminal_lines(output):
    return _CONTROL_SEQUENCE_PATTERN.sub("", output).splitlines()
