"""Measure the detector's accuracy, detection delay and false alarm rate, in simulated time.

    .venv/bin/python tests/benchmarks/diagnosis_accuracy.py [--first-seed N] [--scenarios N]

Half of the scenarios have a fault, and a quarter are built from real captures. In a third, the watcher
restarts at a random time. Each real capture is then diagnosed unmodified. The exit code is 1 if a target
is missed.
"""

import argparse
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tasktap import Stall, Straggler

from support.capture_diagnosis import diagnose_capture
from support.captures import SHARED_CAPTURES_DIRECTORY
from support.scenarios import FAULT_SCENARIOS, HEALTHY_SCENARIOS, ScenarioFactory
from support.simulation import FOREVER_SECONDS

TEMPLATE_CAPTURES = [
    "kineto/a100-nccl-ddp",
    "kineto/b200-eager",
    "kineto/nccl-2rank-sampled",
    "kineto/vllm-decode-graph",
    "ascend/910b-qwen-llm",
]
STRAGGLER_SCENARIO = "make_slow_device"
STALL_THRESHOLD_SECONDS = 30
REAL_CAPTURE_PROBABILITY = 0.25
WATCHER_RESTART_PROBABILITY = 1 / 3

# The targets.
MIN_DETECTION_RATE = 0.95
MAX_STALL_DELAY_SECONDS = 5
MAX_STRAGGLER_DELAY_SECONDS = 60


@dataclass
class ScenarioTotals:
    """The results of all scenarios so far. The mappings are keyed by scenario name."""

    run_counts: Counter = field(default_factory=Counter)
    wrong_alarm_counts: Counter = field(default_factory=Counter)
    # One entry for each fault that was diagnosed correctly.
    delays_seconds: defaultdict = field(default_factory=lambda: defaultdict(list))
    real_capture_count: int = 0
    healthy_device_seconds: float = 0


def run_scenario(seed, totals):
    """Simulate the scenario that `seed` selects, and add its result to `totals`."""
    generator = np.random.default_rng([seed, 1])
    scenario_names = HEALTHY_SCENARIOS if seed % 2 else [*FAULT_SCENARIOS, STRAGGLER_SCENARIO]
    scenario_name = scenario_names[seed // 2 % len(scenario_names)]
    capture = None
    if generator.random() < REAL_CAPTURE_PROBABILITY and scenario_name != "make_long_kernels":
        capture = SHARED_CAPTURES_DIRECTORY / generator.choice(TEMPLATE_CAPTURES)
        totals.real_capture_count += 1
    scenario = getattr(ScenarioFactory(seed, capture), scenario_name)()
    watcher_restart_seconds = FOREVER_SECONDS
    if generator.random() < WATCHER_RESTART_PROBABILITY:
        watcher_restart_seconds = generator.uniform(5, scenario.seconds)
    host = scenario.simulate(watcher_restart_seconds)

    totals.run_counts[scenario_name] += 1
    if scenario_name in HEALTHY_SCENARIOS:
        totals.healthy_device_seconds += len(scenario.ranks) * (scenario.seconds - scenario.run_start_seconds)

    alarms = [
        (seconds, event) for seconds, event in host.timed_findings if isinstance(event, Stall | Straggler)
    ]
    diagnoses = [(getattr(event, "cause", "straggler"), event.device) for _, event in alarms]
    if diagnoses == [(scenario.expected, scenario.device)]:
        alarm_seconds, _ = alarms[0]
        delay_seconds = alarm_seconds - scenario.fault_start_seconds
        if scenario_name != STRAGGLER_SCENARIO:
            delay_seconds -= STALL_THRESHOLD_SECONDS
        totals.delays_seconds[scenario_name].append(delay_seconds)
    elif diagnoses or scenario.expected:
        totals.wrong_alarm_counts[scenario_name] += len(diagnoses)
        expected = f"{scenario.expected} on {scenario.device}" if scenario.expected else "nothing"
        origin = capture.name if capture else "synthetic"
        print(f"seed {seed}, {scenario_name}, {origin}: expected {expected}, got {diagnoses}")


def print_scenario_table(totals):
    scenario_names = FAULT_SCENARIOS + HEALTHY_SCENARIOS
    name_width = max(map(len, scenario_names))
    print(f"\n{'':{name_width}}{'runs':>6}{'correct':>9}{'wrong alarms':>14}", end="")
    print("   seconds to detect: min, median, max")
    for name in scenario_names:
        delays_seconds = totals.delays_seconds[name]
        correct_count = len(delays_seconds) if name in FAULT_SCENARIOS else ""
        percentiles = np.percentile(delays_seconds, [0, 50, 100]) if delays_seconds else []
        counts_text = f"{totals.run_counts[name]:6}{correct_count:9}{totals.wrong_alarm_counts[name]:14}"
        delays_text = ", ".join(f"{seconds:.1f}" for seconds in percentiles)
        print(f"{name:{name_width}}{counts_text}   {delays_text}")
    print("For a hang, seconds are counted from its threshold.")


def has_late_detection(totals):
    for name, delays_seconds in totals.delays_seconds.items():
        limit_seconds = MAX_STRAGGLER_DELAY_SECONDS if name == STRAGGLER_SCENARIO else MAX_STALL_DELAY_SECONDS
        if max(delays_seconds, default=0) > limit_seconds:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scenarios", type=int, default=200)
    options = parser.parse_args()

    totals = ScenarioTotals()
    for seed in range(options.first_seed, options.first_seed + options.scenarios):
        run_scenario(seed, totals)
    print_scenario_table(totals)

    captures = sorted(
        [*SHARED_CAPTURES_DIRECTORY.glob("ascend/*"), *SHARED_CAPTURES_DIRECTORY.glob("kineto/*")]
    )
    capture_alarms = [
        f"{path.name}: {event.message}" for path in captures for event in diagnose_capture(path)
    ]
    fault_count = sum(totals.run_counts[name] for name in FAULT_SCENARIOS)
    detected_count = sum(map(len, totals.delays_seconds.values()))
    false_alarm_count = sum(totals.wrong_alarm_counts[name] for name in HEALTHY_SCENARIOS)
    print(
        f"\n{detected_count} of {fault_count} faults diagnosed correctly, and once; "
        f"{totals.real_capture_count} scenarios came from real captures"
    )
    print(f"{false_alarm_count} alarms in {totals.healthy_device_seconds / 3600:.1f} healthy device-hours")
    print(f"{len(capture_alarms)} alarms in {len(captures)} real captures", *capture_alarms, sep="\n")

    is_detection_rate_low = detected_count < MIN_DETECTION_RATE * fault_count
    if is_detection_rate_low or false_alarm_count or capture_alarms or has_late_detection(totals):
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
