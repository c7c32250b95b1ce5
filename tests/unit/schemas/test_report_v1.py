"""`tasktap report` loads every field of a saved version 1 report, and can compare against it.

Release 0.1.0 wrote the fixture with `tasktap report --json --against`. Never regenerate it.
"""

import json

from tasktap.schemas.settings import Settings
from tasktap.scripts.report.runner import print_report

from support.paths import FIXTURES_DIRECTORY

FIXTURE_PATH = FIXTURES_DIRECTORY / "report-v1/report.json"
SAVED_REPORT = json.loads(FIXTURE_PATH.read_text())


def assert_contains(actual, expected):
    """Assert equality, except that a map in `actual` may have keys that later releases added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_saved_report_keeps_every_key_and_value(capsys):
    print_report([str(FIXTURE_PATH)], None, 10, True, Settings(), None)
    assert_contains(json.loads(capsys.readouterr().out), SAVED_REPORT | {"against": None})


def test_saved_report_is_a_baseline_for_comparison(capsys):
    print_report([str(FIXTURE_PATH)], str(FIXTURE_PATH), 10, True, Settings(), None)
    comparison = json.loads(capsys.readouterr().out)["against"]
    assert_contains(comparison, {key: SAVED_REPORT[key] for key in ("sources", "devices", "losses")})
    assert SAVED_REPORT["against"].keys() <= comparison.keys()
    changes = comparison["changes"]
    assert SAVED_REPORT["against"]["changes"][0].keys() <= changes[0].keys()
    expected_names = {kernel["name"] for kernel in SAVED_REPORT["kernels"] if kernel["kind"] != "sync"}
    assert {change["name"]: change["verdict"] for change in changes} == dict.fromkeys(expected_names, "same")


def test_saved_report_prints_as_text(capsys):
    print_report([str(FIXTURE_PATH)], None, 10, False, Settings(), None)
    assert SAVED_REPORT["kernels"][0]["name"] in capsys.readouterr().out
