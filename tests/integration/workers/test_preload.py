"""The forkserver loads every kernel that a child needs."""

import subprocess
import sys

LIST_LATE_KERNELS = """
import importlib

import tasktap.workers.preload
from numba.core.dispatcher import Dispatcher
from tasktap.process.roles import BUILT_IN_OBSERVERS, MODULE_BY_ROLE

Dispatcher.compile = lambda dispatcher, signature: print(dispatcher.py_func.__module__)
for module in MODULE_BY_ROLE.values():
    importlib.import_module(module)
for _, target in BUILT_IN_OBSERVERS.values():
    importlib.import_module(target.partition(":")[0])
"""


def test_child_modules_have_no_kernels_outside_the_preload():
    """With a cold cache, a child that compiled a kernel itself could exceed its hang timeout."""
    result = subprocess.run([sys.executable, "-c", LIST_LATE_KERNELS], capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0)
