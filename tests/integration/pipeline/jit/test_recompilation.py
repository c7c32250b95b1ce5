"""The on-disk kernel cache, across processes."""

import subprocess
import sys

MODULE_TEMPLATE = """
from tasktap.jit import compiler

@compiler.kernel(compiler.INT64_TYPE)
def add_constant(value):
    return value + {constant}

print(add_constant(1))
"""


def test_changed_kernel_is_recompiled_and_old_cache_files_are_deleted(tmp_path):
    module_path = tmp_path / "example_kernel.py"
    for constant in (1, 2):
        module_path.write_text(MODULE_TEMPLATE.format(constant=constant))
        assert (
            subprocess.check_output([sys.executable, module_path], text=True, env={}) == f"{1 + constant}\n"
        )
    assert sorted(path.suffix for path in tmp_path.rglob("*.nb?")) == [".nbc", ".nbi"]
