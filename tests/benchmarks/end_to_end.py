"""Compare end-to-end throughput with the C++ baseline, on the same files in the same run. Requires g++.

.venv/bin/python tests/benchmarks/end_to_end.py [--json] [all | SHAPE...]
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from capture_shapes import CAPTURE_WRITERS

from tasktap.scripts.bench.throughput import THROUGHPUT_WORKLOADS, measure_capture_throughput
from tasktap.sources.ascend.slice_files import SliceListing

PASS_COUNT = 5
BASELINE_SOURCE_PATH = Path(__file__).with_name("per_record.cpp")


def measure_capture(capture, baseline_executable):
    """Return the baseline's rate and tasktap's best and median rates, in records per second."""
    # Without this, writeback of the new capture would occupy a core during the measurement.
    subprocess.run(["sync"], check=True)
    slice_paths = SliceListing(capture / "device_0" / "data").list_files("stars_soc.data.0")
    baseline_result = json.loads(subprocess.check_output([baseline_executable, *slice_paths]))
    timings = [measure_capture_throughput(capture) for _ in range(PASS_COUNT)]
    assert all(timing.records == 2 * (timing.tasks + timing.subtasks) for timing in timings)
    rates = [timing.records_per_s for timing in timings]
    return {
        "baseline": baseline_result["records_per_s"],
        "best": round(max(rates)),
        "median": round(statistics.median(rates)),
    }


def measure_shapes(shape_names):
    """Yield each name in `shape_names` with its rates."""
    with tempfile.TemporaryDirectory() as build_directory:
        baseline_executable = Path(build_directory, "per_record")
        subprocess.run(
            ["g++", "-O2", "-std=c++17", BASELINE_SOURCE_PATH, "-o", baseline_executable], check=True
        )
        for shape_name in shape_names:
            with tempfile.TemporaryDirectory() as capture_directory:
                capture = CAPTURE_WRITERS[shape_name](Path(capture_directory))
                yield shape_name, measure_capture(capture, baseline_executable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object of records per second by shape")
    parser.add_argument(
        "shapes",
        nargs="*",
        default=list(THROUGHPUT_WORKLOADS),
        help=f"all, or any of {', '.join(CAPTURE_WRITERS)}",
    )
    options = parser.parse_args()
    shape_names = list(CAPTURE_WRITERS) if options.shapes == ["all"] else options.shapes
    for shape_name in shape_names:
        if shape_name not in CAPTURE_WRITERS:
            parser.error(f"unknown shape {shape_name!r}")

    if options.json:
        print(json.dumps(dict(measure_shapes(shape_names)), indent=2))
        return
    print(f"{'M records/s':14}{'baseline':>9}{'best':>8}{'median':>8}{'best/baseline':>15}")
    for shape_name, rates in measure_shapes(shape_names):
        rate_columns = "".join(f"{rate / 1e6:8.1f}" for rate in rates.values())
        print(f"{shape_name:15}{rate_columns}{rates['best'] / rates['baseline']:14.1f}x", flush=True)


if __name__ == "__main__":
    main()
