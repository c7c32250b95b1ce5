"""The schedule of the training workload."""

from tasktap.sources.synthetic import training
from tasktap.sources.synthetic.options import parse_workload


def test_step_ends_before_next_step_with_max_devices():
    workload = parse_workload("training=true,devices=128")
    for step_index in range(25, 40):
        next_start_seconds = training.get_step_start_seconds(workload, step_index + 1)
        assert training.compute_step_schedule(workload, step_index).max() < next_start_seconds - 0.01
        assert training.get_step_index(workload, next_start_seconds - 0.001) == step_index
