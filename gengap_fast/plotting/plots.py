"""Draws the results of the three kernels."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from torch import Tensor

from gengap_fast.data.labels import Names, class_labels
from gengap_fast.plotting.axes import axes_or_new, class_ticks, name_ticks, turn_crowded_ticks

# Matplotlib takes over 50 bytes for each cell that it draws.
_MOST_CELLS, _ROWS_AT_ONCE = 400, 64


def plot_by_layer(
    names: Sequence[str], values: Mapping[str, Tensor], unit: str, title: str, ax: Axes | None
) -> Axes:
    """Draws a bar for each layer and each of `values`."""
    count, most, height = len(names), 80, 0.8 / len(values)
    ax = axes_or_new(ax, 7, 1.5 + 0.2 * min(count, most))
    for number, (label, own) in enumerate(values.items()):
        places = np.arange(count) + (number - (len(values) - 1) / 2) * height
        ax.barh(places, own.tolist(), height, label=label)
    if len(values) > 1:
        ax.legend()
    name_ticks(ax.yaxis, names, range(count), most)
    ax.set(ylim=(count - 0.5, -0.5), xlabel=unit, title=title)
    return ax


def plot_class_sensitivity(
    matrix: Tensor, train_classes: Names, test_classes: Names, ax: Axes | None
) -> Axes:
    ax = axes_or_new(ax, 6, 5)
    image = ax.imshow(matrix.T.cpu().numpy(), vmin=0, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="mean |influence|")
    class_ticks(ax, train_classes, test_classes)
    ax.set(xlabel="training class", ylabel="test class", title="Class sensitivity")
    return ax


def plot_class_means(
    matrix: Tensor, classes: Names, title: str, unit: str, ax: Axes | None
) -> Axes:
    ax = axes_or_new(ax, 6, 5)
    image = ax.imshow(matrix.cpu().numpy(), cmap="RdBu_r", norm=CenteredNorm())
    ax.figure.colorbar(image, ax=ax, label=unit)
    class_ticks(ax, classes, classes)
    ax.set(xlabel="class", ylabel="class", title=title)
    return ax


def plot_clustering(similarity: Tensor, labels: Tensor, ax: Axes | None) -> Axes:
    ax = plot_similarity_by_class(similarity, labels, labels.unique(), ax, "similarity")
    ax.set(xlabel="cluster", ylabel="cluster")
    return ax


def plot_similarity_by_class(
    similarity: Tensor, labels: Tensor, classes: Names, ax: Axes | None, name: str = "S_ker"
) -> Axes:
    """Draws the similarities within one set, sorted by label. `classes` names those present."""
    ax = axes_or_new(ax, 6, 5)
    values, edge = _cell_means(similarity, labels.argsort(stable=True)).numpy(), len(labels) - 0.5
    # The diagonal would take up the whole scale.
    norm = CenteredNorm(halfrange=float(np.quantile(np.abs(values), 0.99)))
    image = ax.imshow(values, cmap="RdBu_r", norm=norm, extent=(-0.5, edge, edge, -0.5))
    ax.figure.colorbar(image, ax=ax, label=name, extend="both")
    _, counts = labels.unique(return_counts=True)
    centres = (counts.cumsum(0) - counts / 2 - 0.5).tolist()
    for axis in (ax.xaxis, ax.yaxis):
        name_ticks(axis, class_labels(classes), centres)
    turn_crowded_ticks(ax)
    ax.set(xlabel="class of the example affected", ylabel="class of the example stepped on")
    ax.set_title("Local elasticity")
    return ax


def _cell_means(matrix: Tensor, order: Tensor) -> Tensor:
    """The matrix in `order`, with neighbours averaged down to at most `_MOST_CELLS` a side."""
    count, side = len(order), min(len(order), _MOST_CELLS)
    cells = (order.cpu().argsort() * side // count).to(matrix.device)
    sums = matrix.new_zeros(side, side, dtype=torch.float64)
    for rows, own in zip(matrix.split(_ROWS_AT_ONCE), cells.split(_ROWS_AT_ONCE), strict=True):
        sums.index_add_(0, own, sums.new_zeros(len(rows), side).index_add_(1, cells, rows.double()))
    sizes = cells.bincount()
    return (sums / sizes / sizes[:, None]).cpu()
