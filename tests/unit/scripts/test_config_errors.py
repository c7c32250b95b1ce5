"""The errors for an invalid config file."""

import re

import pytest

import tasktap
from tasktap.scripts.config import read_config


@pytest.mark.parametrize(
    ("config_bytes", "expected_message"),
    [
        (b"worker = 2", "unknown setting 'worker'; did you mean 'workers'?"),
        (b'workers = "two"', "workers: expected int, got str"),
        (b"workers = 0", "workers must be from 1 to 64, not 0"),
        (b'endpoints = [{name = "gpu:0"}]', "'gpu:0' is not an endpoint"),
        (b'sources = "feed"', "sources must be a list of strings"),
        (b"\n\nworkers 2", "line 3"),
        ("workers = 2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_config_with_invalid_file_names_cause(tmp_path, config_bytes, expected_message):
    (tmp_path / "a.toml").write_bytes(config_bytes)
    with pytest.raises(tasktap.TasktapError, match=f"a.toml: .*{re.escape(expected_message)}"):
        read_config(tmp_path / "a.toml")
