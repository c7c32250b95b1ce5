"""Conversion of external text and paths to valid UTF-8."""

import os
from pathlib import Path

import pytest

from tasktap.util.text import sanitize_path, sanitize_text


@pytest.mark.parametrize(
    ("text", "max_characters", "expected"),
    [("größe", None, "größe"), ("größe", 3, "grö"), ("größe", 0, ""), ("a\udcffb", None, "a?b")],
)
def test_sanitize_text_truncates_and_replaces_surrogates(text, max_characters, expected):
    assert sanitize_text(text, max_characters) == expected


@pytest.mark.parametrize(
    ("path", "max_bytes", "expected"),
    [
        (Path("/data/größe"), None, "/data/größe"),
        (os.fsdecode(b"/data/\xff"), None, "/data/\ufffd"),
        ("/data/trace", 5, "trace"),
        ("/data", 100, "/data"),
        ("/éa", 2, "\ufffda"),
    ],
)
def test_sanitize_path_keeps_suffix_and_replaces_invalid_bytes(path, max_bytes, expected):
    assert sanitize_path(path, max_bytes) == expected
