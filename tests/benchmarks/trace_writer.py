"""Writes large PyTorch traces for the benchmarks."""

import json
import random

EVENT_INTERVAL_US = 20
FIRST_TIMESTAMP_US = 4458676000000
TASKS_PER_WRITE = 1000

# The templates have the same whitespace as Kineto's output.
SPAN_TEMPLATE = """
  {
    "ph": "X", "cat": "%s", "name": "%s", "pid": %d, "tid": 7,
    "ts": %d.%03d, "dur": %d.%03d,
    "args": {
      "External id": %d, %s
    }
  },"""
FLOW_TEMPLATE = """
  {
    "ph": "%s", "id": %d, "pid": 0, "tid": 7, "ts": %d.000,
    "cat": "ac2g", "name": "ac2g"
  },"""
KERNEL_ARGUMENTS_TEMPLATE = (
    '"queued": 0, "device": 0, "context": 1, "stream": 7, "correlation": %d, "registers per thread": 40, '
    '"shared memory": 400, "blocks per SM": 4.740741, "warps per SM": 75.85, "grid": [512, 1, 1], '
    '"block": [512, 1, 1], "est. achieved occupancy %%": 75'
)
OPERATOR_ARGUMENTS = '"Input type": ["float", "float"], "Input Dims": [[64, 512], [512, 512]], "Ev Idx": 1'
KERNEL_NAMES = [
    f"void at::native::kernel_{index}<{'at::native::Functor<float>, ' * (index % 9)}int>(int)"
    for index in range(300)
]


def format_span(category, name, task_number, arguments):
    pid = 0
    start_us = FIRST_TIMESTAMP_US + EVENT_INTERVAL_US * task_number
    duration_ns = random.randrange(1000, 19000)
    start_fraction_ns = duration_ns % 997  # An arbitrary value below 1000.
    duration_us, duration_fraction_ns = divmod(duration_ns, 1000)
    return SPAN_TEMPLATE % (
        category,
        name,
        pid,
        start_us,
        start_fraction_ns,
        duration_us,
        duration_fraction_ns,
        task_number,
        arguments,
    )


def format_training_task(task_number):
    """Return an operator, its launch, its kernel, and the flow events from the launch to the kernel."""
    correlation_id = 3 * task_number
    launch_arguments = f'"cbid": 211, "correlation": {correlation_id}'
    kernel_arguments = KERNEL_ARGUMENTS_TEMPLATE % correlation_id
    return (
        format_span("cpu_op", "aten::mm", task_number, OPERATOR_ARGUMENTS)
        + format_span("cuda_runtime", "cudaLaunchKernel", task_number, launch_arguments)
        + FLOW_TEMPLATE % ("s", task_number, task_number)
        + format_span("kernel", random.choice(KERNEL_NAMES), task_number, kernel_arguments)
        + FLOW_TEMPLATE % ("f", task_number, task_number)
    )


def format_kernel_only_task(task_number):
    """Return the smallest realistic task: a kernel with a short name, few arguments and no whitespace."""
    arguments = f'"device": 0, "stream": 7, "correlation": {3 * task_number}'
    return "".join(format_span("kernel", f"gemm_{task_number % 300}", task_number, arguments).split())


def write_trace(path, format_task, min_bytes):
    """Write a trace of at least `min_bytes` with `format_task`, and return its task count."""
    task_count = 0
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "baseTimeNanoseconds": 1711964646000000000, "traceEvents": [')
        while file.tell() < min_bytes:
            task_numbers = range(task_count + 1, task_count + TASKS_PER_WRITE + 1)
            file.write("".join(map(format_task, task_numbers)))
            task_count += TASKS_PER_WRITE
        file.write(json.dumps({"ph": "i", "name": "Record Window End"}) + "]}")
    return task_count
