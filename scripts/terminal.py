"""Terminal output: escaping of untrusted text, messages on standard error, and progress bars."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

lazy from rich.console import Console
lazy from rich.progress import Progress

STARTUP_MESSAGE = "Starting (the first run compiles)"


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character with its escape sequence, so that `text` controls no terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_message(message: str) -> None:
    print(f"tasktap: {escape_unprintable(message)}", file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    """Print `text` on standard output, with an escape sequence for each character that it cannot encode."""
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.flush()


def print_path(path: Path) -> None:
    """Print the raw bytes of `path`, so that a shell can use it even if it is not valid UTF-8."""
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.flush()


@contextlib.contextmanager
def show_progress_bar(
    description: str, total: float | None, *, initial_description: str | None = None, is_visible: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar by an amount. The bar appears only on a terminal."""
    if not (is_visible and sys.stderr.isatty()):
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task_id = progress.add_task(initial_description or description, total=total)
        yield lambda amount: progress.update(task_id, advance=amount, description=description)
