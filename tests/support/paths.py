"""Locations in the repository, independent of a test file's depth."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TESTS_DIRECTORY = REPOSITORY_ROOT / "tests"
FIXTURES_DIRECTORY = TESTS_DIRECTORY / "fixtures"
REFERENCE_DOCS_DIRECTORY = REPOSITORY_ROOT / "docs" / "reference"
