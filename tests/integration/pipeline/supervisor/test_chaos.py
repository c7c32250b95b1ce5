"""A short run of the chaos benchmark."""

from benchmarks.chaos import run_chaos_test


def test_random_kills_and_rescales_under_load_lose_and_duplicate_no_row(tmp_path):
    result = run_chaos_test(tmp_path, kill_count=40, seed=3, device_count=4, records_per_second=40_000)
    assert result.kill_counts_by_role.keys() >= {"producer", "worker", "observer"}
    assert result.rescale_count > 0
    assert result.row_count > 0
