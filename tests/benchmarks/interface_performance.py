"""Time the public interfaces: command startup, whole commands, the client, `Feed`, the gateway and sources.

.venv/bin/python tests/benchmarks/interface_performance.py [OPTIONS] [GROUP | CASE | GROUP:CASE]...
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from interface_cases import CASES
from interface_harness import WORKLOAD_SHAPES, CaseContext


def run_case(measure_case, context):
    context.output_directory.mkdir()
    try:
        return measure_case(context)
    finally:
        shutil.rmtree(context.output_directory)


def get_case_selectors(group, case_name):
    """Return the command-line arguments that select a case."""
    return {group, case_name, f"{group}:{case_name}"}


def is_shape_independent(group, case_name):
    return group == "start" or case_name.startswith("trace")


def print_measurement(group, case_name, shape_name, measurement, *, as_json):
    task_count = measurement.get("tasks")
    if task_count:
        measurement["tasks_per_s"] = task_count / measurement["seconds"]
    if as_json:
        print(json.dumps({"group": group, "case": case_name, "shape": shape_name, **measurement}), flush=True)
        return
    line = f"{group:8}{case_name:20}{shape_name:13}"
    line += f"{measurement['seconds']:7.2f} s{measurement['cpu_seconds']:7.2f} s of CPU"
    if task_count:
        line += f"{task_count:13,} tasks{measurement['tasks_per_s'] / 1e6:7.2f} M/s"
    if measurement.get("peak_mb"):
        line += f"{measurement['peak_mb']:6.0f} MB"
    if measurement.get("lost"):
        line += f", {measurement['lost']:,} lost"
    print(line, flush=True)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="groups or cases; by default, all")
    parser.add_argument("--tasks", type=float, default=1e7)
    parser.add_argument("--passes", type=int, default=1, help="the fastest of this many passes is shown")
    parser.add_argument("--shapes", default="plain", help=f"any of {','.join(WORKLOAD_SHAPES)}, or all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    unknown_selectors = set(options.cases)
    for group, case_name in CASES:
        unknown_selectors -= get_case_selectors(group, case_name)
    if unknown_selectors:
        parser.error(f"no such group or case: {', '.join(unknown_selectors)}")
    return options


def main():
    options = parse_options()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Use cached bytecode, as an installed package does.
    shape_names = WORKLOAD_SHAPES if options.shapes == "all" else options.shapes.split(",")
    for shape_index, shape_name in enumerate(shape_names):
        with tempfile.TemporaryDirectory() as temporary_directory:
            context = CaseContext(Path(temporary_directory), shape_name, int(options.tasks))
            for (group, case_name), measure_case in CASES.items():
                if options.cases and get_case_selectors(group, case_name).isdisjoint(options.cases):
                    continue
                if shape_index > 0 and is_shape_independent(group, case_name):
                    continue
                measurements = [run_case(measure_case, context) for _ in range(options.passes)]
                fastest = min(measurements, key=lambda measurement: measurement["seconds"])
                print_measurement(group, case_name, shape_name, fastest, as_json=options.json)


if __name__ == "__main__":
    main()
