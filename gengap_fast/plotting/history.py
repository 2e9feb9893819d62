"""Draws what a monitor has recorded."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from gengap_fast.common.results import displayable
from gengap_fast.plotting.axes import axes_or_new, shortened

Curves = Mapping[str, Sequence[tuple[int, float]]]

_MOST_PROBES = 8
_MAIN_INCHES, _PROBE_INCHES = 3.4, 1.2
_LINE_INCHES, _LINE_LETTERS = 0.14, 92


def history_height(probes: int, sentences: Sequence[str] = ()) -> float:
    lines = len(_lines(sentences))
    return _MAIN_INCHES + _PROBE_INCHES * min(probes, _MOST_PROBES) + _LINE_INCHES * lines


def _lines(sentences: Sequence[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_LINE_LETTERS, initial_indent="• ", subsequent_indent="   ")
    return [line for sentence in sentences for line in wrapper.wrap(displayable(sentence))]


def plot_history(
    history: Mapping[str, Tensor],
    probes: Curves,
    marked_step: int | None,
    sentences: Sequence[str],
    ax: Axes | None,
) -> Axes:
    """Draws ζ and the distance, with any probes and sentences below them in the space of `ax`."""
    ax = axes_or_new(ax, 7, history_height(len(probes), sentences))
    *_, last = panels = [ax, *(_plot_probes(probes, ax) if probes else ())]
    for panel in panels if marked_step is not None else ():
        panel.axvline(marked_step or 0, color="0.5", linestyle=":")
    if sentences:
        place: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
        text: dict[str, Any] = {"va": "top", "fontsize": 8, "parse_math": False, "usetex": False}
        last.annotate("\n".join(_lines(sentences)), (0, 0), (0, -38), **place, **text)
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


def _plot_probes(probes: Curves, ax: Axes) -> Iterator[Axes]:
    """Draws each probe in its own axes, as their scales differ."""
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
        yield below


def plot_examples(learned_at: Tensor, losses: Tensor, forgotten: Tensor, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax, 7, 4.5)
    last = int(learned_at.max()) if len(learned_at) else -1
    never = max(1.1 * last, last + 1)
    steps = learned_at.double().where(learned_at >= 0, never)
    points = ax.scatter(steps, losses, 6, forgotten, vmin=0, linewidths=0, rasterized=True)
    ax.figure.colorbar(points, ax=ax, label="times forgotten", ticks=MaxNLocator(integer=True))
    ticks = [int(t) for t in MaxNLocator(6, integer=True).tick_values(0, max(last, 1)) if t <= last]
    ax.set_xticks([*ticks, never], [*map(str, ticks), "not yet"])
    if (losses > 0).any():
        ax.set_yscale("log")
    ax.set(xlabel="learned at step", ylabel="mean loss", title="The training examples")
    return ax
