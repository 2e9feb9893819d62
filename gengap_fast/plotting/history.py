"""Draws what a monitor has recorded."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec
from torch import Tensor

from gengap_fast.common.results import displayable
from gengap_fast.plotting.axes import axes_or_new, shortened

Curves = Mapping[str, Sequence[tuple[int, float]]]

_MOST_PROBES = 8
_MAIN_INCHES, _PROBE_INCHES = 3.4, 1.2


def history_height(probes: int) -> float:
    return _MAIN_INCHES + _PROBE_INCHES * min(probes, _MOST_PROBES)


def plot_history(history: Mapping[str, Tensor], probes: Curves, ax: Axes | None) -> Axes:
    """Draws ζ and the distance, with any probes below them in the space of `ax`."""
    ax = axes_or_new(ax, 7, history_height(len(probes)))
    last = _plot_probes(probes, ax) if probes else ax
    steps, zetas = history["step"].numpy(), history["zeta"].numpy()
    marker = "." if len(steps) <= 100 else ""
    lines = ax.plot(steps, zetas, marker=marker, label="ζ")
    if (zetas > 0).any() and not (zetas == 0).any():
        ax.set_yscale("log")
    if len(broken := steps[~np.isfinite(zetas)]):
        top = ax.get_xaxis_transform()
        lines += ax.plot(broken, [0.98] * len(broken), "rx", transform=top, label="not finite")
    above = ax
    if "distance" in history:
        above = ax.twinx()
        lines += above.plot(steps, history["distance"], "C1", marker=marker, label="distance")
        above.set_ylabel("distance from the reference")
    if len(lines) > 1:
        above.legend(handles=lines, loc="center right")
    last.set_xlabel("optimizer step")
    ax.set(ylabel="ζ", title="Gradient-to-weight ratio")
    return ax


def _plot_probes(probes: Curves, ax: Axes) -> Axes:
    """Draws each probe in its own axes, as their scales differ. Returns the lowest axes."""
    shown, box = list(itertools.islice(probes.items(), _MOST_PROBES)), ax.get_position()
    place = ax.get_subplotspec() or GridSpec(1, 1, None, box.x0, box.y0, box.x1, box.y1)[0]
    rows = place.subgridspec(1 + len(shown), 1, height_ratios=[3] + [1] * len(shown))
    ax.set_subplotspec(rows[0])
    below = ax
    for number, (name, points) in enumerate(shown, 1):
        below.tick_params(labelbottom=False)
        below = ax.figure.add_subplot(rows[number], sharex=ax)
        below.plot(*zip(*points, strict=True), "C2", marker="." if len(points) <= 100 else "")
        title = shortened(displayable(name), 50)
        if number == len(shown) < len(probes):
            title += f" ({len(probes) - number} more are in probe_history)"
        below.set_title(title, loc="left", fontsize=9, parse_math=False, usetex=False)
    return below
