"""Draws the README's chart: python -m benchmarks.chart docs/speed.svg results.json ..."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

SHOWN = {
    "ResNet-50 distance": "Distance, ResNet-50",
    "GPT-2 distance": "Distance, GPT-2",
    "MLP Gram": "Gram matrix, MLP",
    "CNN Gram": "Gram matrix, small CNN",
    "ResNet-18 Gram": "Gram matrix, ResNet-18",
    "distilgpt2 Gram": "Gram matrix, distilgpt2",
    "MLP sensitivity": "Class sensitivity, MLP",
    "CNN sensitivity": "Class sensitivity, small CNN",
    "LoRA transformer scores": "Influence, GPT-2 with LoRA",
    "full transformer scores": "Influence, GPT-2",
}


def draw(runs):
    """A workload's bars come from the last run that has it."""
    latest = {row["name"]: (row, run) for run in runs for row in run["tables"]["Workloads"]}
    peers = [
        row
        for run in runs
        for row in run["tables"].get("Peers", [])
        if row["peer/ours"] and latest[row["name"]][1] is run
    ]
    raced = {row["name"] for row in peers} | {
        k for k, (row, _) in latest.items() if row["plain/ours"]
    }
    rows = [latest[name][0] for name in SHOWN if name in raced]
    figure = Figure(figsize=(8, 1.3 + 0.45 * len(rows)), layout="constrained")
    ax = figure.subplots()

    def bar(place, ratio, name, color):
        ax.barh(place, ratio - 1, 0.38, left=1, color=color)
        label = f"{ratio:.{int(ratio < 10)}f}× {name}"
        ax.text(1.04 * max(ratio, 1), place, label, va="center", fontsize=8)

    for place, row in enumerate(rows):
        if row["plain/ours"]:
            bar(place - 0.2, row["plain/ours"], "plain torch", "#9aa5b1")
        if own := [(p["peer/ours"], p["peer"]) for p in peers if p["name"] == row["name"]]:
            bar(place + 0.2, *min(own), "#1f6fb2")
    ax.set_xscale("log")
    ax.set_xticks([1, 3, 10, 30, 100], ["1×", "3×", "10×", "30×", "100×"])
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_xlim(right=4 * ax.get_xlim()[1])
    ax.set_yticks(range(len(rows)), [SHOWN[row["name"]] for row in rows])
    ax.invert_yaxis()
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_title(
        "Time of plain torch, and of the fastest peer that ran correctly, over ours", fontsize=11
    )
    hardware = runs[0]["machine"].split(";")[0]
    ax.set_xlabel(f"{hardware}. Rivals that take over 8 s are timed once.", fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+", help="what --results wrote")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in arguments.results]
    if not all("Workloads" in run["tables"] for run in runs):
        parser.error("some of the results have no workloads to draw")
    figure = draw(runs)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
