"""`TaskOutputFile`."""

from tasktap import Gap
from tasktap.scripts.output_file import TaskOutputFile
from tasktap.workers.export import perfetto, perfetto_encoder

from support.pftrace import read_slices
from support.report_builders import make_rank_batch
from support.rows import make_batch_from_rows, make_row


def test_gap_message_with_shared_device_number_names_the_rank(tmp_path, capsys):
    output = TaskOutputFile(str(tmp_path / "tasks.csv"))
    with output.open_for_writing():
        for rank in (0, 1):
            output.add_event(make_rank_batch(rank, 50, has_local_device_number=True))
        output.add_event(Gap(2, 0, "source", "killed", 0, "records", lower_bound=True))
    output.print_summary()
    assert capsys.readouterr().err.startswith("tasktap: device 0 (rank 1) of ")


def test_trace_parts_appear_together_and_replace_earlier_parts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        perfetto.PerfettoWriter.__init__, "__defaults__", (perfetto_encoder.MAX_OVERRUN_BYTES + 4000,)
    )

    def write_trace(task_count):
        paths_before = set(tmp_path.glob("a.*"))
        output = TaskOutputFile(str(tmp_path / "a.pftrace"))
        with output.open_for_writing():
            output.add_event(
                make_batch_from_rows([make_row(start, start + 1) for start in range(task_count)])
            )
            assert set(tmp_path.glob("a.*")) == paths_before
        output.print_summary()
        assert sum(len(read_slices(path.read_bytes())) for path in tmp_path.iterdir()) == task_count
        return sorted(path.name for path in tmp_path.iterdir())

    assert write_trace(170) == ["a.part2.pftrace", "a.part3.pftrace", "a.pftrace"]
    assert "to 3 files" in capsys.readouterr().err
    assert write_trace(1) == ["a.pftrace"]
