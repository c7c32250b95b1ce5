"""The modules that the public API and the supervisor load."""

import subprocess
import sys

PROGRAM = """
import sys
import tasktap
import tasktap.supervisor.runner

for name in tasktap.__all__:
    getattr(tasktap, name)
print({"numba", "pyarrow"} & sys.modules.keys())
"""


def test_public_api_and_supervisor_load_neither_numba_nor_pyarrow():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "set()\n"
