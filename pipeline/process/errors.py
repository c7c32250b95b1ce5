"""Fatal errors in child processes, and the formatting of exceptions for the supervisor."""

import traceback

from tasktap.schemas.errors import TasktapError
from tasktap.util.text import sanitize_text

_MAX_ERROR_CHARACTERS = 2000


class RestartRequiredError(TasktapError):
    """The process must be restarted to continue, for example after a library call that never returned."""


def format_exception_message(error: Exception) -> str:
    """Return a message for the user. For an unexpected exception, also print the traceback to stderr."""
    if isinstance(error, TasktapError):
        text = str(error)
    elif isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    else:
        traceback.print_exception(error)
        text = f"{type(error).__name__}: {error}"
    return sanitize_text(text, _MAX_ERROR_CHARACTERS)
