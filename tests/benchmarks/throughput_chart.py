"""Draw docs/performance.svg from the JSON output of end_to_end.py. Requires matplotlib.

.venv/bin/python tests/benchmarks/end_to_end.py --json all | python tests/benchmarks/throughput_chart.py
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

CHART_PATH = Path(__file__).parents[2] / "docs/performance.svg"


def main():
    rates_by_shape = json.load(sys.stdin)
    shape_names = sorted(rates_by_shape, key=lambda name: rates_by_shape[name]["best"])
    tasktap_rates = [rates_by_shape[name]["best"] / 1e6 for name in shape_names]
    baseline_rates = [rates_by_shape[name]["baseline"] / 1e6 for name in shape_names]
    target_rate = rates_by_shape["plain"]["best"] / 3e6

    plt.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans"]}
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    axes.barh(shape_names, tasktap_rates, color="#4c8dd6", label="tasktap, from files to a subscriber")
    axes.plot(
        baseline_rates,
        shape_names,
        "k|",
        markersize=14,
        markeredgewidth=2,
        label="C++ baseline, pairing in memory",
    )
    axes.axvline(target_rate, color="grey", linestyle=":", label="a third of plain")
    axes.set(xlabel="million device records a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(CHART_PATH, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
