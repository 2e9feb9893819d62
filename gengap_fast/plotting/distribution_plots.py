"""Draws calibration, agreement and distributional gaps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from gengap_fast.data.labels import class_labels
from gengap_fast.plotting.axes import MOST_TICKS, axes_or_new, name_ticks, turn_crowded_ticks

if TYPE_CHECKING:
    from gengap_fast.metrics.distributional import Agreement, DistributionalGap, FeatureCalibration


def plot_feature_calibration(result: "FeatureCalibration", ax: Axes | None) -> Axes:
    ax, classes = axes_or_new(ax, 8, 4.5), class_labels(result.classes)
    joints = {"labels": result.label_joint, "predictions": result.prediction_joint}
    ax.set_title(f"Total variation {result.tv:.3g} (sampling alone: {result.null_tv:.3g})")
    if len(result.features) == 1:
        _paired_bars(ax, {name: joint[0] for name, joint in joints.items()}, classes)
        ax.set(xlabel="class", ylabel="share of the examples")
        return ax
    gap = torch.full((len(result.features), 1), torch.nan, dtype=torch.float64, device="cpu")
    both = torch.cat([result.label_joint, gap, result.prediction_joint], 1)
    image = ax.imshow(both.numpy(), vmin=0, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="share of the examples")
    count, step = len(classes), -(-2 * len(classes) // MOST_TICKS)
    places = [first + place for first in (0, count + 1) for place in range(0, count, step)]
    name_ticks(ax.xaxis, classes[::step] * 2, places, len(places))
    name_ticks(ax.yaxis, class_labels(result.features), range(len(result.features)))
    turn_crowded_ticks(ax)
    ax.set(xlabel="label (left) and prediction (right)", ylabel="feature")
    return ax


def plot_agreement(result: "Agreement", ax: Axes | None) -> Axes:
    ax = axes_or_new(ax, 6, 2.2)
    shares = torch.stack([result.agreement, result.accuracy])
    intervals = torch.stack([result.agreement_interval, result.accuracy_interval])
    ax.errorbar(
        shares.tolist(), [1, 0], xerr=(intervals.T - shares).abs().tolist(), fmt="o", capsize=4
    )
    ax.set_yticks([1, 0], ["agreement", "accuracy"])
    label = f"share of the examples, with its interval at {result.confidence:g}"
    ax.set(ylim=(-0.5, 1.5), xlabel=label, title="Agreement")
    return ax


def plot_distributional_gap(result: "DistributionalGap", ax: Axes | None) -> Axes:
    ax, means = axes_or_new(ax, 6, 4), {"train": result.train, "test": result.test}
    names = [str(index) for index in range(len(result.gap))] if result.gap.ndim else [""]
    _paired_bars(ax, {name: mean.reshape(-1) for name, mean in means.items()}, names)
    gap = "" if result.gap.ndim else f": {result.gap:.3g} ± {result.stderr:.2g}"
    ax.set(ylabel="mean of the statistic", title=f"Distributional gap{gap}")
    return ax


def _paired_bars(ax: Axes, heights: Mapping[str, Tensor], names: Sequence[str]) -> None:
    for offset, (label, values) in zip((-0.2, 0.2), heights.items(), strict=True):
        ax.bar(np.arange(len(names)) + offset, values.numpy(), 0.4, label=label)
    name_ticks(ax.xaxis, names, range(len(names)))
    turn_crowded_ticks(ax)
    ax.legend()
