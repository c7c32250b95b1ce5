"""The captures that the benchmarks read.

`CAPTURE_WRITERS` maps each shape name to a function that writes a capture into a directory and returns its
path.
"""

import functools
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1]))

from tasktap.scripts.bench.throughput import THROUGHPUT_WORKLOADS
from tasktap.sources.ascend import formats
from tasktap.sources.synthetic.capture_writer import write_synthetic_capture

from support.captures import EVENT_RECORD, FFTS_PLUS, CaptureBuilder, close_slices, write_slices

PLAIN_WORKLOAD = THROUGHPUT_WORKLOADS["plain"]
WORKLOADS_BY_SHAPE = THROUGHPUT_WORKLOADS | {
    "10x": replace(PLAIN_WORKLOAD, tasks=20_000_000),
    "operators": replace(PLAIN_WORKLOAD, operators=True),
    "1-stream": replace(PLAIN_WORKLOAD, streams=1),
    "1000-streams": replace(PLAIN_WORKLOAD, streams=1000),
    "10-names": replace(PLAIN_WORKLOAD, names=10),
    "100k-names": replace(PLAIN_WORKLOAD, names=100_000),
    "5kB-names": replace(PLAIN_WORKLOAD, name_bytes=5000),
    "graph": replace(PLAIN_WORKLOAD, streams=1, graph=500),
    "8-devices": replace(PLAIN_WORKLOAD, devices=8, tasks=250_000),
    "16-devices": replace(PLAIN_WORKLOAD, devices=16, tasks=125_000),
    "16-devices-10x": replace(PLAIN_WORKLOAD, devices=16, tasks=1_250_000),
}

QUEUE_DEPTH_INCREMENT = 256
SLICE_BYTES = 1 << 21

# The operators of one transformer layer. None stands for an all-reduce.
LAYER_OPERATORS = (
    *("RmsNorm", "MatMul_qkv", "Split", "Rotary", "FlashAttention", "Transpose", "MatMul_out", None, "Add"),
    *("RmsNorm", "MatMul_up", "SwiGlu", "MatMul_down", None, "Cast", "Add"),
)
COMPUTE_STREAM = 1
COLLECTIVE_STREAM = 2
RANK_COUNT = 8
GROUP_NAME = "tensor_parallel"
LAUNCH_INTERVAL_US = 10
QUEUE_DELAY_US = 1000

# Device record types, and the subtask type of a collective's transfers.
TASK_BEGIN = 0
TASK_END = 1
SUBTASK_BEGIN = 34
SUBTASK_END = 35
TRANSFER_SUBTASK_TYPE = 8


def write_deep_queue_capture(output_directory):
    """Write the plain workload with about 30,000 launches queued ahead of the device.

    Each stream's launches are `QUEUE_DEPTH_INCREMENT` tasks further ahead than the previous stream's.
    """
    capture = write_synthetic_capture(output_directory, PLAIN_WORKLOAD)
    data_directory = capture / "host/data"
    series_name = formats.AGING_TRACK_SERIES.name
    slice_pattern = f"{series_name}.*[0-9]"
    slice_paths = sorted(
        data_directory.glob(slice_pattern), key=lambda path: int(path.name.rpartition("_")[2])
    )
    tracks = np.frombuffer(bytearray().join(map(Path.read_bytes, slice_paths)), formats.TASK_TRACK_DTYPE)
    # Launches are round-robin over the streams, so this is the interval between two on the same stream.
    launch_interval_ticks = int(tracks["timestamp"][PLAIN_WORKLOAD.streams] - tracks["timestamp"][0])
    tracks["timestamp"] -= tracks["stream"].astype(int) * QUEUE_DEPTH_INCREMENT * launch_interval_ticks

    for path in list(data_directory.glob(f"{series_name}.*")):
        path.unlink()
    sorted_tracks = tracks.view("V64")[tracks["timestamp"].argsort(kind="stable")]
    write_slices(data_directory, series_name, [sorted_tracks.tobytes()], SLICE_BYTES)
    for path in data_directory.glob(slice_pattern):
        path.with_name(f"{path.name}.done").write_text(f"filesize:{path.stat().st_size}\n")
    return capture


def write_llm_capture(output_directory, layer_count=32, step_count=1200):
    """Write a model at profiling level 1: a span and a node per kernel, and two all-reduces per layer."""
    builder = CaptureBuilder(level="level1")
    launch_counts = Counter()

    def add_launch(stream, name, host_us, **options):
        flip_number, task_id = divmod(launch_counts[stream], 1 << 16)
        if flip_number and task_id == 0:  # The 16-bit task id has wrapped around.
            builder.add_flip(stream, flip_number, host_us, host_us + QUEUE_DELAY_US - 1)
        builder.add_launch(stream, task_id, host_us + 3, name, flip_number=flip_number, **options)
        launch_counts[stream] += 1
        return task_id

    def add_compute_task(name, host_us, **options):
        task_id = add_launch(COMPUTE_STREAM, name, host_us, **options)
        builder.add_task_records(COMPUTE_STREAM, task_id, host_us + QUEUE_DELAY_US)

    def add_all_reduce(host_us):
        transfers = {subtask_id: (1 << 20, subtask_id) for subtask_id in range(RANK_COUNT - 1)}
        task_id = add_launch(COLLECTIVE_STREAM, None, host_us, runtime_type=FFTS_PLUS)
        builder.add_hccl_step(host_us + 2, host_us + 4, GROUP_NAME, 0, RANK_COUNT, transfers)
        builder.add_collective(host_us, host_us + 5, "hcom_allReduce_", GROUP_NAME, element_count=1 << 22)
        device_us = host_us + QUEUE_DELAY_US
        builder.add_device_record(TASK_BEGIN, COLLECTIVE_STREAM, task_id, device_us)
        for subtask_id in transfers:
            for record_type, offset_us in ((SUBTASK_BEGIN, 1), (SUBTASK_END, 2)):
                builder.add_device_record(
                    record_type,
                    COLLECTIVE_STREAM,
                    task_id,
                    device_us + subtask_id + offset_us,
                    subtask_id,
                    subtask_type=TRANSFER_SUBTASK_TYPE,
                )
        builder.add_device_record(TASK_END, COLLECTIVE_STREAM, task_id, device_us + 9)

    host_us = 0
    for _ in range(step_count):
        for layer_index in range(layer_count):
            for operator_index, operator in enumerate(LAYER_OPERATORS):
                if operator:
                    builder.add_span(host_us, host_us + 5, f"aclnn{operator}")
                    builder.add_node(host_us + 4, f"layer{layer_index}/{operator}_{operator_index}")
                    add_compute_task(f"{operator}_high_performance", host_us)
                else:
                    add_compute_task(None, host_us, runtime_type=EVENT_RECORD)
                    host_us += LAUNCH_INTERVAL_US
                    add_all_reduce(host_us)
                host_us += LAUNCH_INTERVAL_US
    return close_slices(builder.write(output_directory))


CAPTURE_WRITERS = {
    shape_name: functools.partial(write_synthetic_capture, workload=workload)
    for shape_name, workload in WORKLOADS_BY_SHAPE.items()
} | {"deep-queues": write_deep_queue_capture, "llm": write_llm_capture}
