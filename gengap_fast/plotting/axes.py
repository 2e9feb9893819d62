"""What all plots share. Users' names stay text: `$` in one starts no formula."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from gengap_fast.common.results import displayable
from gengap_fast.data.labels import Names, class_labels

MOST_TICKS = 30
_LONGEST_NAME = 60


def axes_or_new(ax: Axes | None, width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def name_ticks(
    axis: Axis, names: Sequence[str], positions: Sequence[float], most: int | None = None
) -> None:
    """Labels an axis with at most `most` evenly spaced names, or else as many as fit."""
    kept = range(0, len(names), -(-len(names) // most)) if most else _apart(axis, positions)
    texts = [shortened(displayable(names[index]), _LONGEST_NAME) for index in kept]
    axis.set_ticks([positions[index] for index in kept], texts, parse_math=False, usetex=False)


def shortened(text: str, length: int) -> str:
    """Cuts the middle out of a long text, as names tend to differ at their ends."""
    half = (length - 1) // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"


def _apart(axis: Axis, positions: Sequence[float]) -> list[int]:
    box = axis.axes.get_window_extent()
    pixels = box.width if axis is axis.axes.xaxis else box.height
    points = axis.get_major_ticks()[0].label1.get_fontproperties().get_size()
    line = 1.2 * points * axis.axes.figure.dpi / 72
    least, kept = (positions[-1] - positions[0]) * line / pixels, [0]
    for index in range(1, len(positions)):
        if positions[index] - positions[kept[-1]] >= least:
            kept.append(index)
    return kept


def turn_crowded_ticks(ax: Axes) -> None:
    if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 40:
        ax.tick_params(axis="x", labelrotation=90)


def class_ticks(ax: Axes, across: Names, down: Names) -> None:
    for axis, classes in ((ax.xaxis, across), (ax.yaxis, down)):
        name_ticks(axis, class_labels(classes), range(len(classes)))
    turn_crowded_ticks(ax)
