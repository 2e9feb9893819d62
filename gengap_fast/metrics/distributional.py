"""Distributional generalization (Nakkiran and Bansal, arXiv 2009.08092), for any classifier."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.docstrings import documented
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal, listed, require_integer, require_number, warn
from gengap_fast.common.results import Result
from gengap_fast.common.tensors import require_unmasked
from gengap_fast.data.classes import IGNORED_LABEL
from gengap_fast.data.labels import (
    Codes,
    Labels,
    Names,
    as_array,
    joined_batches,
    require_paired,
    shared_codes,
)
from gengap_fast.weights.moments import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "Agreement",
    "DistributionalGap",
    "FeatureCalibration",
    "agreement",
    "distributional_gap",
    "feature_calibration",
]

# Over many cells the total variation hardly varies, so fewer resamples do.
_RESAMPLED_CELLS, _FEWEST_RESAMPLES, _MOST_RESAMPLES = 1 << 20, 2, 1000


@dataclass(frozen=True, eq=False, repr=False)
class FeatureCalibration(Result):
    """Whether predictions are distributed as the labels are, from `feature_calibration`.

    Attributes:
        features: The values of the feature that are present, ascending.
        classes: The classes that are present, ascending.
        label_joint: `[features, classes]`: the share of examples with each feature and label.
        prediction_joint: The same, with predictions in place of labels.
        tv: The total variation between the two: half the sum of their absolute differences.
        null_tv: What `tv` would be from sampling alone, on average. Read `tv` beside it.
    """

    features: Names
    classes: Names
    label_joint: Tensor
    prediction_joint: Tensor
    tv: Tensor
    null_tv: Tensor

    def __repr__(self) -> str:
        sizes = f"{len(self.features)} features × {len(self.classes)} classes"
        return f"FeatureCalibration({sizes}, tv={self.tv:.4g}, null_tv={self.null_tv:.4g})"

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the two joint distributions side by side.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.distribution_plots import plot_feature_calibration

        joints, names = (self.label_joint, self.prediction_joint), (self.features, self.classes)
        return plot_feature_calibration(*joints, *names, self.tv, self.null_tv, ax)


@dataclass(frozen=True, eq=False)
class Agreement(Result):
    """How often two models agree, beside how often one is right, from `agreement`.

    Attributes:
        agreement: The share of examples on which the two predict the same.
        accuracy: The share that the first model gets right.
        agreement_interval: `[2]`: the Clopper-Pearson interval of the agreement.
        accuracy_interval: `[2]`: that of the accuracy.
        confidence: The level of those intervals.
    """

    agreement: Tensor
    accuracy: Tensor
    agreement_interval: Tensor
    accuracy_interval: Tensor
    confidence: float

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the two shares with their intervals.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.distribution_plots import plot_agreement

        shares = torch.stack([self.agreement, self.accuracy])
        intervals = torch.stack([self.agreement_interval, self.accuracy_interval])
        return plot_agreement(shares, intervals, self.confidence, ax)


@dataclass(frozen=True, eq=False)
class DistributionalGap(Result):
    """How a statistic differs between training and test data, from `distributional_gap`.

    The tensors are 0-dim, or `[k]` for a statistic with k values.

    Attributes:
        gap: `train` less `test`.
        train: The mean on the training set.
        test: The mean on the test set.
        stderr: The standard error of the gap, were the examples independent draws.
    """

    gap: Tensor
    train: Tensor
    test: Tensor
    stderr: Tensor

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the means on the two sets as bars.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.distribution_plots import plot_distributional_gap

        return plot_distributional_gap(self.train, self.test, self.gap, self.stderr, ax)


def feature_calibration(
    features: Labels | None,
    labels: Labels,
    predictions: Labels,
    *,
    label_features: Labels | None = None,
    seed: int = 0,
) -> FeatureCalibration:
    """Tests whether a classifier's predictions copy the distribution of its labels, noise included.

    It compares the joint distribution p of (feature, label) with that, q, of (feature, prediction),
    by their total variation Σ abs(p − q) / 2.

    Args:
        features: Any grouping of the n examples, such as their true class, as integers or text.
            None is one group, which compares the shares of the classes.
        labels: Each example's label.
        predictions: Each example's predicted class.
        label_features: The features that go with `labels`, if those are of other examples, such as
            the training set's.
        seed: Sets the samples behind `null_tv`.

    Returns:
        A `FeatureCalibration`, with both distributions as `[features, classes]`.

    Example:
        >>> feature_calibration(["cat", "cat", "dog", "dog"], [0, 1, 1, 1], [0, 0, 1, 1]).tv
        tensor(0.2500, dtype=torch.float64)
    """
    generator = np.random.default_rng(require_integer("seed", seed, 0))
    given = {"features": features, "labels": labels, "predictions": predictions}
    features, labels, predictions = _joined(given).values()
    label_features = joined_batches(label_features, "label_features")
    classes, (labelled, predicted) = _class_codes({"labels": labels, "predictions": predictions})
    is_shared = features is not None and label_features is None
    if features is None:
        if label_features is not None:
            raise Refusal("label_features needs features too: those of the predictions.")
        names: Names = ("all",)
        rows = [np.zeros_like(predicted), np.zeros_like(labelled)]
    elif is_shared:
        names, rows = shared_codes({"features": features})
        require_paired({"features": features, "labels": labels, "predictions": predictions})
    else:
        names, rows = shared_codes({"features": features, "label_features": label_features})
        require_paired({"features": features, "predictions": predictions})
        require_paired({"label_features": label_features, "labels": labels})
    shape = len(names), len(classes)
    require_room(
        f"A table of {shape[0]} features and {shape[1]} classes",
        64 * shape[0] * shape[1],
        torch.device("cpu"),
        "Group the features more coarsely.",
    )
    counts = [
        np.bincount(row * shape[1] + column, minlength=shape[0] * shape[1]).reshape(shape)
        for row, column in ((rows[-1], labelled), (rows[0], predicted))
    ]
    joints = [table / table.sum() for table in counts]
    tv = np.abs(joints[0] - joints[1]).sum() / 2
    null_tv = _null_tv(counts[0], None if is_shared else len(predicted), generator)
    return FeatureCalibration(names, classes, *map(_tensor, (*joints, tv, null_tv)))


def agreement(
    predictions_a: Labels, predictions_b: Labels, labels: Labels, *, confidence: float = 0.95
) -> Agreement:
    """Compares how often two classifiers agree with how often the first is right.

    For two models that were trained on disjoint data, the two shares tend to be close. So agreement
    estimates accuracy where there are no labels.

    Args:
        predictions_a: The first model's predicted class for each of n examples, as integers or
            text.
        predictions_b: The second model's.
        labels: The true classes.
        confidence: The level of the intervals.

    Returns:
        An `Agreement`.

    Example:
        >>> result = agreement(["a", "b", "b", "b"], ["a", "b", "a", "a"], ["a", "b", "b", "a"])
        >>> float(result.agreement), float(result.accuracy)
        (0.5, 0.75)
    """
    confidence = require_number("confidence", confidence, above=0, below=1)
    columns = {"predictions_a": predictions_a, "predictions_b": predictions_b, "labels": labels}
    columns = _joined(columns)
    _, (first, *others) = _class_codes(columns)
    require_paired(columns)
    hits = [int((first == other).sum()) for other in others]
    shares = [_tensor(count / len(first)) for count in hits]
    intervals = [_tensor(_clopper_pearson(count, len(first), confidence)) for count in hits]
    return Agreement(shares[0], shares[1], intervals[0], intervals[1], confidence)


def distributional_gap(
    train: Sequence[Labels], test: Sequence[Labels], *, statistic: Callable[..., Any] | None = None
) -> DistributionalGap:
    """Measures the generalization gap of any statistic: its mean on train, less its mean on test.

    Args:
        train: A tuple of columns with one entry for each example, such as `(labels, predictions)`.
        test: The same columns for the test set.
        statistic: A function of the columns that gives a number, or a row of k numbers, for each
            example. By default it is the 0-1 loss of `(labels, predictions)`, whose gap is negative
            for a model that overfits.

    Returns:
        A `DistributionalGap`, whose tensors are 0-dim or `[k]`.

    Example:
        >>> distributional_gap(([0, 1], [0, 1]), ([0, 1, 1, 1], [0, 1, 1, 0])).gap
        tensor(-0.2500, dtype=torch.float64)
    """
    if statistic is not None and not callable(statistic):
        raise Refusal("statistic must be a function of the columns.")
    sides = [_statistic(train, "train", statistic), _statistic(test, "test", statistic)]
    if sides[0].shape[1:] != sides[1].shape[1:]:
        raise Refusal(
            f"statistic gave {sides[0][0].size} values an example on train, and "
            f"{sides[1][0].size} on test."
        )
    means = [side.mean(0) for side in sides]
    variances = (s.var(0) / (len(s) - 1) if len(s) > 1 else s[0] * np.nan for s in sides)
    return DistributionalGap(*map(_tensor, (means[0] - means[1], *means, np.sqrt(sum(variances)))))


def _statistic(side: Any, name: str, statistic: Callable[..., Any] | None) -> Floats:
    is_tuple = isinstance(side, tuple | list) and side and all(hasattr(c, "__len__") for c in side)
    if not is_tuple or any(isinstance(c, str) for c in side) or (not statistic and len(side) != 2):
        raise Refusal(
            f"{name} must be a tuple of columns: (labels, predictions), or those of statistic."
        )
    columns = {f"{name}[{place}]": column for place, column in enumerate(side)}
    if statistic is None:
        require_paired(columns := _joined(columns))
        return np.not_equal(*_class_codes(columns)[1]).astype(np.float64)
    require_paired(columns)
    for label, column in columns.items():
        require_unmasked(column, label)
    if not len(side[0]):
        raise Refusal(f"{name} is empty.")
    given = (c if isinstance(c, Tensor) else np.asarray(c) for c in side)
    values = as_array(statistic(*given), f"statistic on {name}")
    if values.shape[:1] != (len(side[0]),) or values.ndim > 2:
        raise Refusal(
            f"statistic must give a number, or a row of them, for each of the {len(side[0])} "
            f"examples of {name}, and gave shape {values.shape}."
        )
    if (
        values.shape == (len(values),) * 2
        and {(), (1,)} <= {np.shape(c)[1:] for c in side}
        and len(values) > 1
    ):
        raise Refusal(
            f"statistic gave shape {values.shape} on {name}, as columns of shapes [n] and [n, 1] "
            "broadcast against each other. Flatten the second kind."
        )
    if not np.isfinite(numbers := values.astype(np.float64)).all():
        example = np.argwhere(~np.isfinite(numbers))[0, 0]
        raise Refusal(f"statistic is not finite for example {example} of {name}.")
    return numbers


def _joined(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: joined_batches(column, name) for name, column in columns.items()}


def _class_codes(columns: Mapping[str, Any]) -> tuple[Names, list[Codes]]:
    names, codes = shared_codes(columns)
    if isinstance(names, Tensor) and IGNORED_LABEL in names:
        raise Refusal(f"A label is {IGNORED_LABEL}, which marks padding. Leave those out.")
    present = [np.bincount(column, minlength=len(names)) > 0 for column in codes]
    if min(map(np.sum, present)) > 1 and not np.all(present, 0).any():
        warn(f"No class occurs in all of {listed(columns)}. Are the classes named alike?")
    return names, codes


def _null_tv(counts: Codes, others: int | None, generator: np.random.Generator) -> float:
    """The mean total variation that sampling alone gives, found by resampling.

    `others` is the second sample's size, or None if both have the same examples and features.
    """
    total = counts.sum()
    if others is None:
        sizes, totals = [counts.sum(1)] * 2, [total] * 2
    else:
        counts = counts[counts > 0][None]
        sizes, totals = [np.array([total]), np.array([others])], [total, others]
    shares = counts / counts.sum(1, keepdims=True)
    draws = np.clip(_RESAMPLED_CELLS // counts.size, _FEWEST_RESAMPLES, _MOST_RESAMPLES)
    first, second = (
        generator.multinomial(size, shares, (draws, len(shares))) / whole
        for size, whole in zip(sizes, totals, strict=True)
    )
    return float(np.abs(first - second).sum() / (2 * draws))


def _clopper_pearson(hits: int, count: int, confidence: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    tail = (1 - confidence) / 2
    low = betaincinv(hits, count - hits + 1, tail) if hits else 0.0
    return low, 1 - betaincinv(count - hits, hits + 1, tail) if hits < count else 1.0


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float64))
