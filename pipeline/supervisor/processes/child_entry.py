"""The functions that a forked child unpickles and calls.

The supervisor imports this module to pickle references to them, and the forkserver preloads it.
"""

import sys
from typing import Any

# Lazy, because the supervisor starts the forkserver before it imports anything slow.
lazy from tasktap.process.bootstrap import run_child

preload_error: str | None = None  # `forkserver_bootstrap` sets this, and each child inherits it.


def enter_child(main_module: str, encoded_config: bytes, *descriptor_handles: Any) -> None:
    sys.excepthook = sys.__excepthook__  # Remove the forkserver's hook.
    run_child(preload_error, main_module, encoded_config, *descriptor_handles)


def unpickle_descriptor_handle[T](handle: T) -> T:
    """Return `handle` unchanged. `__reduce__` needs a callable."""
    return handle
