"""Draws twin runs, the randomization test and retraining."""

from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from gengap_fast.plotting.axes import axes_or_new

_MOST_QUESTIONS, _MOST_RUNS, _MOST_CURVES = 50, 200, 8


def plot_twin_runs(
    distance: Tensor, euclidean: Tensor, control: Tensor | None, ax: Axes | None
) -> Axes:
    ax = axes_or_new(ax, 7, 4)
    epochs = range(1, distance.shape[1] + 1)
    curves = {"d(f, g)": distance, "Euclidean": euclidean, "d(f, g) of the control": control}
    for index, (label, curve) in enumerate(curves.items()):
        if curve is not None:
            ax.plot(epochs, curve.T.numpy(), color=f"C{index}", alpha=0.2, linewidth=0.8)
            ax.plot(epochs, curve.mean(0), f"C{index}.-", label=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="epoch", ylabel="distance between the twins", title="Twin runs")
    if control is not None and control.any():
        ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax


def plot_randomization_test(
    cases: Sequence[str], curves: Tensor, test_errors: Tensor, ax: Axes | None
) -> Axes:
    ax = axes_or_new(ax, 7, 4)
    for case, curve, error in zip(cases, curves, test_errors, strict=True):
        ax.plot(range(1, len(curve) + 1), curve, ".-", label=f"{case}: test error {error:.2f}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="epoch", ylabel="training error", title="Randomization test", ylim=(0, None))
    if cases:
        ax.legend()
    return ax


def plot_retraining(
    values: Tensor,
    predicted: Tensor | None,
    stderr: Tensor,
    noise: Tensor | None,
    is_noise: bool,
    ax: Axes | None,
) -> Axes:
    ax, shown = axes_or_new(ax, 6, 4.5), (slice(_MOST_RUNS), slice(_MOST_QUESTIONS))
    if predicted is None:
        ax.plot(values[shown].T.numpy(), "C0.", alpha=0.4)
        places = torch.arange(values[shown].shape[1], device="cpu")
        across, up = places.repeat(len(values[shown])), values[shown].flatten()
        if noise is not None:
            middle, half = values.mean(0)[places], noise[places]
            ax.bar(places, 2 * half, 0.6, middle - half, color="0.85", label="± noise")
            ax.use_sticky_edges = False
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set(xlabel="test example", ylabel="value after each run")
    else:
        across, up = ((side - side.mean(0))[shown].flatten() for side in (predicted, values))
        ax.plot(across, up, ".", alpha=0.4)
        ax.axline((0, 0), slope=1, color="gray", linewidth=0.8)
        ax.set(xlabel="predicted change from the mean run", ylabel="real change")
        if noise is not None:
            size = float(noise[shown[1]].square().mean().sqrt())
            ax.axhspan(-size, size, color="0.85", zorder=0, label="± noise")
    if stderr.isfinite().all():
        half_bars = stderr[shown].flatten()
        ax.vlines(across, up - half_bars, up + half_bars, alpha=0.2, label="± standard error")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            title="The runs do not stand clear of the noise" if is_noise else None, fontsize=8
        )
    is_cut = values[shown].shape != values.shape
    ax.set_title("Retraining" + f", the first {list(values[shown].shape)} values" * is_cut)
    return ax


def plot_training_influence(scores: Tensor, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax, 7, 4)
    for number, column in enumerate(scores.T[:_MOST_CURVES]):
        ax.plot(range(1, len(column) + 1), column.sort(descending=True).values, label=str(number))
    ax.axhline(0, color="gray", linewidth=0.8)
    ax.set(
        xlabel="rank of the training example", ylabel="score", title="Influence through training"
    )
    ax.legend(title="question", fontsize=8)
    return ax
