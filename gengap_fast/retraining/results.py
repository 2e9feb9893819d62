"""What retraining gives, and how well some scores predict it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.messages import Refusal
from gengap_fast.common.results import Result, plain_json
from gengap_fast.common.tensors import Numbers, from_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Lds", "Retraining", "TrainingInfluence"]

_LEAST_RUNS, _RESAMPLES = 3, 500
# Runs stand clear of the noise if they differ by this many times as much.
_CLEAR = 2


@dataclass(frozen=True, eq=False, repr=False)
class Lds(Result):
    """The linear datamodeling score: how well some scores predict retraining.

    Attributes:
        value: 1 if the scores rank the runs as retraining does, and 0 for chance.
        interval: `[2]`: its 95% interval, from resampling the runs.
    """

    value: Tensor
    interval: Tensor
    _caveat: str = ""

    def __repr__(self) -> str:
        low, high = self.interval.tolist()
        return f"LDS {self.value:.3f} (95% interval {low:.3f} to {high:.3f}){self._caveat}"


@dataclass(frozen=True, eq=False, repr=False)
class Retraining(Result):
    """What each of several runs gave on the test examples, from `retrain`.

    Attributes:
        keep: `[runs, n_train]`: each example's weight in each run, on the CPU.
        values: Float64 `[runs, n_test]` on the CPU: each test example's value after each run.
        stderr: `[runs, n_test]`: each value's standard error over `repeats`, and NaN with one.
        noise: `[n_test]`: how far a value moves for no reason, or None with `control=False`. It is
            the RMS difference between a full run and others, whose weights are 1 ± 0.001 or which,
            under `fit`, have other seeds.
    """

    keep: Tensor
    values: Tensor
    stderr: Tensor = None  # type: ignore[assignment]
    noise: Tensor | None = None
    _full: Tensor | None = None  # the values after a run on all the examples

    def __post_init__(self) -> None:
        if self.stderr is None:
            vars(self)["stderr"] = torch.full_like(self.values, torch.nan)

    def __repr__(self) -> str:
        (runs, count), spread = self.values.shape, self.values.std(0, correction=0).mean()
        text = (
            f"Retraining: {[runs, count]} values, by run and test example. They have a mean of "
            f"{self.values.mean():.4g} and vary by {spread:.3g} between runs"
        )
        if self.stderr.isfinite().all():
            text += f", with a standard error of {self.stderr.mean():.3g}"
        if (sizes := self._difference_and_noise()) is None:
            return text
        if not sizes[1]:
            return (
                f"{text}.\nThe control runs are all alike. If a fit= shuffles or has dropout, it "
                "ignores its seed, and the noise is not measured."
            )
        pair = "Two runs differ" if runs > 1 else "This run differs from a full one"
        verdict = (
            "The differences do not stand clear of the noise. Leave out more examples, or raise "
            "repeats."
            if self._is_noise()
            else "The differences stand clear of it."
        )
        return (
            f"{text}.\n{pair} by {sizes[0]:.3g} (RMS), and the noise is {sizes[1]:.3g}. {verdict}"
        )

    def lds(self, scores: Numbers) -> Lds:
        """Scores how well some influence scores predict these runs.

        For each test example, it takes Spearman's correlation over the runs between `values` and (1
        − keep) · scores. The result is their mean. A test example whose value is the same in all
        runs is left out.

        Args:
            scores: `[n_train, n_test]`, as `influence_scores` gives them for the same `of`.

        Returns:
            An `Lds`, with a `.value` and an `.interval`.
        """
        if len(self.keep) < _LEAST_RUNS:
            raise Refusal(
                f"A rank correlation needs {_LEAST_RUNS} runs, and there are {len(self.keep)}."
            )
        sides = self.values.numpy(), self._predicted(scores).numpy()
        if np.isnan(value := _mean_spearman(*sides)):
            raise Refusal("Every test example has the same value in all runs, so there is no rank.")
        draws = np.random.default_rng(0).integers(len(self.keep), size=(_RESAMPLES, len(self.keep)))
        resampled = [_mean_spearman(*(side[runs] for side in sides)) for runs in draws]
        interval = np.nanquantile(resampled, [0.025, 0.975])
        caveat = ". The runs do not stand clear of the noise, so no scores could predict them well."
        score = torch.tensor(value, dtype=torch.float64, device="cpu")
        return Lds(score, torch.from_numpy(interval), caveat * self._is_noise())

    @documented()
    def plot(self, ax: Axes | None = None, *, scores: Numbers | None = None) -> Axes:
        """Draws each test example's values, or with `scores`, the real changes against theirs.

        Args:
            scores: `[n_train, n_test]`, as for `lds`.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.experiment_plots import plot_retraining

        predicted = None if scores is None else self._predicted(scores)
        return plot_retraining(
            self.values, predicted, self.stderr, self.noise, self._is_noise(), ax
        )

    def _difference_and_noise(self) -> tuple[float, float] | None:
        """The RMS difference between two runs, or between the only one and a full run."""
        runs = self.values
        if len(runs) == 1 and self._full is not None:
            runs = torch.cat([runs, self._full[None]])
        if self.noise is None or len(runs) == 1:
            return None
        return float((2 * runs.var(0)).mean().sqrt()), float(self.noise.square().mean().sqrt())

    def _is_noise(self) -> bool:
        sizes = self._difference_and_noise()
        return sizes is not None and sizes[0] <= _CLEAR * sizes[1]

    def _predicted(self, scores: Any) -> Tensor:
        if isinstance(scores, Result):
            raise Refusal(f"scores is a {type(scores).__name__}. Pass its .scores.")
        scores = scores if isinstance(scores, Tensor) else from_array(np.asarray(scores))
        if list(scores.shape) != (shape := [self.keep.shape[1], self.values.shape[1]]):
            raise Refusal(
                f"scores has the shape {list(scores.shape)}, and must be [n_train, n_test], "
                f"which is {shape}."
            )
        if not scores.isfinite().all():
            raise Refusal("scores holds NaN or infinity.")
        predicted: Tensor = (1 - self.keep.double()) @ scores.detach().cpu().double()
        return predicted


@dataclass(frozen=True, eq=False, repr=False)
class TrainingInfluence(Result):
    """Each training example's effect through a whole run, from `training_influence`.

    Attributes:
        scores: Float64 `[n_train, n_test]` on the CPU: −∂(test value)/∂w_i.
        model: The trained copy, in eval mode.
    """

    scores: Tensor
    model: nn.Module

    def __repr__(self) -> str:
        low, high = self.scores.aminmax()
        return f"TrainingInfluence: {list(self.scores.shape)} scores, from {low:.3g} to {high:.3g}"

    def to_dict(self) -> dict[str, Any]:
        """The scores as plain JSON types. The model is not included."""
        return {"scores": plain_json(self.scores)}

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws the first few questions' scores, from the largest to the least.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.experiment_plots import plot_training_influence

        return plot_training_influence(self.scores, ax)


def _mean_spearman(real: NDArray[np.float64], predicted: NDArray[np.float64]) -> float:
    """The mean rank correlation over test examples. Constant predictions count as 0."""
    from scipy.stats import rankdata

    x, y = (rankdata(side, axis=0) - (len(side) + 1) / 2 for side in (real, predicted))
    varies, norms = x.any(0), np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
    correlations = (x * y).sum(0) / np.where(norms > 0, norms, 1)
    return float(correlations[varies].mean()) if varies.any() else np.nan
