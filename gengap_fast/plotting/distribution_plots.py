"""Draws calibration, agreement and distributional gaps."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from gengap_fast.data.labels import Names, class_labels
from gengap_fast.plotting.axes import MOST_TICKS, axes_or_new, name_ticks, turn_crowded_ticks


def plot_feature_calibration(
    label_joint: Tensor,
    prediction_joint: Tensor,
    features: Names,
    classes: Names,
    tv: Tensor,
    null_tv: Tensor,
    ax: Axes | None,
) -> Axes:
    ax, names = axes_or_new(ax, 8, 4.5), class_labels(classes)
    joints = {"labels": label_joint, "predictions": prediction_joint}
    ax.set_title(f"Total variation {tv:.3g} (sampling alone: {null_tv:.3g})")
    if len(features) == 1:
        _paired_bars(ax, {name: joint[0] for name, joint in joints.items()}, names)
        ax.set(xlabel="class", ylabel="share of the examples")
        return ax
    gap = torch.full((len(features), 1), torch.nan, dtype=torch.float64, device="cpu")
    both = torch.cat([label_joint, gap, prediction_joint], 1)
    image = ax.imshow(both.numpy(), vmin=0, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="share of the examples")
    count, step = len(names), -(-2 * len(names) // MOST_TICKS)
    places = [first + place for first in (0, count + 1) for place in range(0, count, step)]
    name_ticks(ax.xaxis, names[::step] * 2, places, len(places))
    name_ticks(ax.yaxis, class_labels(features), range(len(features)))
    turn_crowded_ticks(ax)
    ax.set(xlabel="label (left) and prediction (right)", ylabel="feature")
    return ax


def plot_agreement(shares: Tensor, intervals: Tensor, confidence: float, ax: Axes | None) -> Axes:
    """Draws the agreement and the accuracy, which `shares` and `intervals` hold in that order."""
    ax = axes_or_new(ax, 6, 2.2)
    ax.errorbar(
        shares.tolist(), [1, 0], xerr=(intervals.T - shares).abs().tolist(), fmt="o", capsize=4
    )
    ax.set_yticks([1, 0], ["agreement", "accuracy"])
    label = f"share of the examples, with its interval at {confidence:g}"
    ax.set(ylim=(-0.5, 1.5), xlabel=label, title="Agreement")
    return ax


def plot_distributional_gap(
    train: Tensor, test: Tensor, gap: Tensor, stderr: Tensor, ax: Axes | None
) -> Axes:
    ax, means = axes_or_new(ax, 6, 4), {"train": train, "test": test}
    names = [str(index) for index in range(len(gap))] if gap.ndim else [""]
    _paired_bars(ax, {name: mean.reshape(-1) for name, mean in means.items()}, names)
    size = "" if gap.ndim else f": {gap:.3g} ± {stderr:.2g}"
    ax.set(ylabel="mean of the statistic", title=f"Distributional gap{size}")
    return ax


def _paired_bars(ax: Axes, heights: Mapping[str, Tensor], names: Sequence[str]) -> None:
    for offset, (label, values) in zip((-0.2, 0.2), heights.items(), strict=True):
        ax.bar(np.arange(len(names)) + offset, values.numpy(), 0.4, label=label)
    name_ticks(ax.xaxis, names, range(len(names)))
    turn_crowded_ticks(ax)
    ax.legend()
