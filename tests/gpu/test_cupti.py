"""What CUPTI does during a long kernel, and around torch.profiler."""

import os

import pytest

from support.gpu_jobs import make_job_command, run_job, run_tapped_job


@pytest.mark.parametrize("library", os.environ.get("CUPTI_LIBRARIES", "").split(":"))
@pytest.mark.parametrize(
    ("mode", "records_per_buffer"), [("eager", 0), ("eager", 4), ("graph", 0), ("graph", 4)]
)
def test_flush_during_a_long_kernel(cupti_probe, mode, records_per_buffer, library):
    command = make_job_command("long_kernel.py", cupti_probe, mode, records_per_buffer)
    report, _ = run_job(command, CUPTI_LIBRARY=library)
    assert report["forced"]["is_running"]  # Neither flush waited for the kernel.
    assert "L" not in report["plain"]["records"]
    records = report["plain"]["records"] + report["forced"]["records"]
    assert (records.count("s+"), records.count("L"), records.count("L+")) == (10, 1, 0)
    assert report["finished"]["records"] == ""
    assert report["repeated"]["records"].count("+") == 16
    assert not report["wrote_returned_buffer"]  # The tap reuses or frees a buffer as soon as it returns.


@pytest.mark.parametrize("handover", ["none", "flush", "flush,clock", "flush,disable,clock"])
def test_tracing_resumes_after_a_profile(cupti_probe, handover):
    report, _ = run_job(make_job_command("profilers.py", "probe", handover, cupti_probe))
    assert all(interval["count"] >= 200 for interval in report["probe"])
    if "flush" in handover:
        assert [profile["count"] for profile in report["profiles"]] == [200] * 3
    if "clock" in handover:
        assert all(interval["unix_time_count"] == interval["count"] for interval in report["probe"])


@pytest.mark.parametrize("state", ["idle", "busy", "running"])
def test_profiler_in_a_tapped_job_gets_all_its_kernels(state, tmp_path):
    run = run_tapped_job(make_job_command("profilers.py", "tap", state), tmp_path)
    print(len(run.tasks), run.tasks[:1], run.tasks[-1:])
    assert [profile["count"] for profile in run.report["profiles"]] == [200] * 2
    assert "unknown buffer" not in run.stderr
    assert run.gaps == ["lost an unknown number of records at the source (another profiler has CUPTI)"]


def test_jax_profiler_in_a_tapped_job_gets_all_its_kernels(tmp_path):
    run = run_tapped_job(make_job_command("jax_profiler.py", tmp_path / "profile"), tmp_path)
    print(len(run.tasks), run.tasks[:1], run.tasks[-1:])
    assert run.report["count"] == 200
    assert run.gaps == ["lost an unknown number of records at the source (another profiler has CUPTI)"]
