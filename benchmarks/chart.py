"""Draws the README's chart: python -m benchmarks.chart docs/speed.svg results.json"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

SHOWN = {
    "ResNet-50 distance": "Distance, ResNet-50",
    "GPT-2 distance": "Distance, GPT-2",
    "MLP Gram, 4,096": "Gram matrix, MLP",
    "CNN Gram, 1,024": "Gram matrix, small CNN",
    "ResNet-18 Gram, 64": "Gram matrix, ResNet-18",
    "distilgpt2 Gram": "Gram matrix, distilgpt2",
    "MLP sensitivity": "Class sensitivity, MLP",
    "ResNet-18 sensitivity": "Class sensitivity, ResNet-18",
    "LoRA scores": "Influence, LoRA on ragged texts",
}


def draw(run):
    latest = {row["name"]: row for row in run["tables"]["Workloads"]}
    peers = [row for row in run["tables"].get("Peers", []) if row["peer/ours"]]
    raced = {row["name"] for row in peers} | {k for k, row in latest.items() if row["plain/ours"]}
    rows = [latest[name] for name in SHOWN if name in raced]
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
    hardware = run["machine"].split(";")[0]
    ax.set_xlabel(f"{hardware}. Calls that take over 8 s are timed once.", fontsize=8)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, help="what --results wrote")
    arguments = parser.parse_args()
    run = json.loads(arguments.results.read_bytes())
    if "Workloads" not in run["tables"]:
        parser.error("the results have no workloads to draw")
    figure = draw(run)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
