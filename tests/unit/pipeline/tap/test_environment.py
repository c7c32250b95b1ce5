"""The environment that loads the tap into a job."""

import pytest

from tasktap.tap.environment import build_tap_environment, find_tap_library

from support.captures import require_dependency


@pytest.fixture(autouse=True)
def require_tap_library():
    require_dependency(find_tap_library(), "a C compiler")


def test_build_tap_environment_keeps_another_injection_library_and_warns():
    environment, warnings = build_tap_environment(
        {"CUDA_INJECTION64_PATH": "/opt/nsys.so", "LD_PRELOAD": "a.so"}
    )
    assert (environment["CUDA_INJECTION64_PATH"], environment["LD_PRELOAD"]) == ("/opt/nsys.so", "a.so")
    assert warnings == ["CUDA_INJECTION64_PATH already names /opt/nsys.so, so CUDA work is not tapped"]


def test_build_tap_environment_preloads_the_tap_once_after_sanitizers_and_before_mspti(tmp_path):
    (tmp_path / "libmspti.so").touch()
    environment, _ = build_tap_environment(
        {"LD_LIBRARY_PATH": str(tmp_path), "LD_PRELOAD": "libasan.so libmspti.so"}
    )
    assert ["libtasktap" in entry for entry in environment["LD_PRELOAD"].split(":")] == [False, True, False]
    assert build_tap_environment(environment) == (environment, [])
