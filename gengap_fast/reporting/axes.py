"""What all plots share. Users' names stay text: `$` in one starts no formula."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from gengap_fast.common.labels import Names, class_labels

MOST_TICKS = 30


def axes_or_new(ax: Axes | None, width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def name_ticks(axis: Axis, names: Sequence[str], positions: Sequence[float], most: int) -> None:
    step = -(-len(names) // most)
    axis.set_ticks(positions[::step], names[::step], parse_math=False, usetex=False)


def turn_crowded_ticks(ax: Axes) -> None:
    if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 40:
        ax.tick_params(axis="x", labelrotation=90)


def class_ticks(ax: Axes, across: Names, down: Names) -> None:
    for axis, classes in ((ax.xaxis, across), (ax.yaxis, down)):
        name_ticks(axis, class_labels(classes), range(len(classes)), MOST_TICKS)
    turn_crowded_ticks(ax)
