"""`tasktap synth`."""

import os
from pathlib import Path

from support.cli_processes import (
    run_tasktap,
)


def test_synth_in_a_non_utf8_directory_prints_a_usable_path(tmp_path):
    output_directory = tmp_path / os.fsdecode(b"new \xff") / "deeper"
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    result = run_tasktap(
        "synth", output_directory, "synthetic:tasks=3", errors="surrogateescape", env=environment
    )
    assert [Path(result.stdout.removesuffix("\n"))] == list(output_directory.iterdir())
