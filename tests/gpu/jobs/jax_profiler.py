"""Runs 200 kernels before jax.profiler starts, and prints how many of the next 200 it received."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax

increment_values = jax.jit(lambda values: values + 1)


def launch_kernels(values):
    for _ in range(200):
        values = increment_values(values)
    values.block_until_ready()


def main(output_directory):
    values = jax.numpy.zeros(1024)
    launch_kernels(values)
    with jax.profiler.trace(output_directory):
        launch_kernels(values)
    launch_kernels(values)
    time.sleep(0.2)
    (path,) = Path(output_directory).rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    print(json.dumps({"count": sum("add" in event.name for line in lines for event in line.events)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
