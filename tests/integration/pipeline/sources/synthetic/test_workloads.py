"""Complete synthetic workloads, read through the pipeline."""

import numpy as np

from tasktap import Kind, Status, TaskBatch
from tasktap.sources.synthetic import training

from support.cli_processes import run_tasktap
from support.pipeline_harness import read_in_steps
from support.traces import parse_csv_rows

# Four streams of 300 tasks. The ids of three wrap around after 35 tasks. The last replays a graph of 5.
ALL_FEATURES_WORKLOAD = (
    "devices=2,tasks=1200,rate=20000,streams=4,first_task=65500,graph=5,"
    "subtasks=2,subtask_every=3,operators=true,names=20"
)


def normalize_rows(rows):
    """Sort `rows` by device, make their times relative to its first, and remove source-specific columns."""
    rows = sorted(rows, key=lambda row: row["device"])
    origin_ns_by_device = {}
    for row in rows:
        origin_ns = origin_ns_by_device.setdefault(row["device"], int(row["start_ns"]))
        row["start_ns"] = int(row["start_ns"]) - origin_ns
        row["end_ns"] = int(row["end_ns"]) - origin_ns
        if row.get("launch_ns"):
            row["launch_ns"] = int(row["launch_ns"]) - origin_ns
        for column in ("source", "pid", "host"):
            del row[column]
    return rows


def test_live_source_and_saved_capture_export_equal_rows(tmp_path):
    capture_path = run_tasktap("synth", tmp_path, ALL_FEATURES_WORKLOAD).stdout.strip()
    result = run_tasktap("export", capture_path, f"synthetic:{ALL_FEATURES_WORKLOAD}", "-o", "-")
    assert (result.returncode, result.stderr) == (0, "")
    rows = parse_csv_rows(result.stdout)
    live_rows = [row for row in rows if row["source"] == "synthetic"]
    saved_rows = [row for row in rows if row["source"] != "synthetic"]
    assert len(saved_rows) == 2 * (1200 + 2 * (300 + 120))
    assert normalize_rows(live_rows) == normalize_rows(saved_rows)


def test_training_tasks_are_named_and_ordered_across_checkpoints_and_id_wraparound(get_synthetic_capture):
    capture = get_synthetic_capture("training=true,devices=2,seconds=30")
    step_count = 105
    collectives_by_device = []
    for device in range(2):
        published = read_in_steps(capture, device=device)
        batches = published.get_events_of_type(TaskBatch)
        rows = np.concatenate([batch.to_numpy() for batch in batches])
        names = np.concatenate([np.array(batch.names)[batch.to_numpy()["name"]] for batch in batches])
        assert len(rows) == step_count * len(training.STEP_TASKS)
        assert published.gaps == []
        assert set(rows["status"]) == {Status.OK}
        for stream in range(3):
            is_on_stream = rows["stream"] == stream
            step_tasks = training.STEP_TASKS[training.STEP_TASKS["stream"] == stream]
            step_names = [
                "" if index == training.NO_NAME_INDEX else training.KERNEL_NAMES[index]
                for index in step_tasks["name_index"]
            ]
            assert names[is_on_stream].tolist() == step_names * step_count
            assert (rows["start_ns"][is_on_stream][1:] >= rows["end_ns"][is_on_stream][:-1]).all()
        assert rows["task"].max() == 65534
        collectives_by_device.append(rows[rows["kind"] == Kind.COMMUNICATION])
    assert (collectives_by_device[0]["end_ns"] == collectives_by_device[1]["end_ns"]).all()
    assert (collectives_by_device[0]["start_ns"] != collectives_by_device[1]["start_ns"]).any()
