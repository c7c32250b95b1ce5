"""`ReportBuilder`."""

from tasktap import Gap, Kind, Status
from tasktap.schemas.report import IdleGap
from tasktap.scripts.report.text_renderer import render_report_lines

from support.batches import EPOCH_NS, make_rows, make_task_batch
from support.report_builders import build_report


def test_report_of_a_small_step_has_the_expected_figures():
    kinds = [Kind.COMPUTE, Kind.COMPUTE, Kind.COMMUNICATION, Kind.COPY, Kind.SYNC, Kind.COMPUTE]
    rows = make_rows([0, 10, 30, 80, 0, 95], [40, 30, 60, 90, 100, 0], kind=kinds, name=[1, 1, 2, 3, 4, 5])
    rows["subtask"][1] = 0
    rows["status"][5] = Status.UNFINISHED
    gap = Gap(1, 0, "ring", "it was full", 3, "records")
    report = build_report([make_task_batch(rows, ["mm", "reduce", "copy", "wait", "\x1b[2Jhung"]), gap, gap])
    (device,) = report.devices
    assert (device.tasks, device.observed_ns, device.busy_ns, device.idle_ns) == (5, 100, 70, 30)
    assert (device.compute_ns, device.communication_ns, device.copy_ns) == (40, 30, 10)
    assert (device.hidden_communication_ns, device.exposed_communication_ns) == (10, 20)
    assert device.idle_gaps == [IdleGap(EPOCH_NS + 60, 20), IdleGap(EPOCH_NS + 90, 10)]
    assert [kernel.name for kernel in device.top_kernels] == ["mm", "reduce", "copy"]
    lines = [" ".join(line.split()) for line in render_report_lines(report, 10)]
    assert "0 5 100 ns 70.0% 40.0% 30.0% 33.3% 10.0% 0.0% 30.0%" in lines
    assert "device 0 of test: lost 6 records at the ring (it was full)" in lines
    assert lines[-1] == r"0 0 0 2026-09-21 14:13:20.000000 \x1b[2Jhung"
