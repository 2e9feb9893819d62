"""What a monitor's records show of a run, as sentences that state what was measured."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.messages import joined
from gengap_fast.metrics.noise import GradientNoise
from gengap_fast.training.examples import ExampleHistory
from gengap_fast.training.results import probe_curves

LOSS, NOISE = "loss", "gradient_noise"

# From labels to the classes' names.
Names = Callable[[Tensor], Sequence[str]]
Probed = Mapping[str, Sequence[tuple[int, Any]]]

# By what share of its lowest value the validation loss must have risen.
_RISE = 0.05
_MOST_NAMED, _LEAST_CLASS = 3, 5
# How many times the step of the median example makes a class late.
_LATE = 2


class RunFindings(NamedTuple):
    sentences: list[str]
    lowest_step: int | None  # of the validation loss, if it has risen since


def run_findings(
    probes: Probed,
    examples: ExampleHistory | None,
    steps: Tensor,
    turns: Mapping[str, Tensor],
    batch_sizes: Mapping[int, int],
    names: Names | None,
) -> RunFindings:
    curve = probe_curves({LOSS: probes.get(LOSS, ())}).get(LOSS, [])
    opening, lowest = _validation(curve)
    sentences = [opening]
    if examples is not None and not examples.mean_margin.isnan().all():
        sentences += [_learned(examples, lowest), _late_classes(examples, names)]
        sentences.append(_forgotten(examples, names))
    sentences += [_turning(steps, turns, lowest), _noise(probes.get(NOISE, ()), batch_sizes)]
    return RunFindings([sentence for sentence in sentences if sentence], lowest)


def _validation(curve: Sequence[tuple[int, float]]) -> tuple[str, int | None]:
    if curve and not math.isfinite(curve[-1][1]):
        step = next(step for step, value in curve if not math.isfinite(value))
        return f"The run diverged: by step {step:,} the validation loss was not finite.", None
    if len(curve := [point for point in curve if math.isfinite(point[1])]) < 2:
        return "", None
    (step, least), (last, final) = min(curve, key=lambda point: point[1]), curve[-1]
    if final > least + _RISE * abs(least):
        return (
            f"The validation loss turned: it was lowest at step {step:,}, at {least:.3g}, and had "
            f"risen to {final:.3g} by step {last:,}."
        ), step
    return (
        f"The validation loss has not turned: at step {last:,} it was {final:.3g}, within "
        f"{_RISE:.0%} of its lowest."
    ), None


def _learned(examples: ExampleHistory, lowest: int | None) -> str:
    steps = examples.learned_at[examples.seen > 0]
    text = f"Of the {len(steps):,} examples seen, {(steps < 0).sum():,} were wrong the last time"
    if lowest is None:
        return f"{text}."
    return f"{text}, and {(steps > lowest).sum():,} were learned only after step {lowest:,}."


def _late_classes(examples: ExampleHistory, names: Names | None) -> str:
    labels, steps = examples.labels[examples.labels >= 0], examples.learned_at[examples.labels >= 0]
    steps = steps.double().where(steps >= 0, torch.inf)
    classes, sizes = labels.unique(return_counts=True)
    if len(classes) < 2 or math.isinf(usual := float(steps.median())):
        return ""
    parts = steps[labels.argsort(stable=True)].split(sizes.tolist())
    medians = torch.stack([part.median() for part in parts]).where(sizes >= _LEAST_CLASS, 0)
    late = medians.argsort(descending=True, stable=True)[:_MOST_NAMED]
    if not len(late := late[medians[late] > _LATE * usual]):
        return ""
    times = (
        f"{'not yet so' if math.isinf(step) else f'step {step:,.0f}'} for {name}"
        for name, step in zip(_named(classes[late], names), medians[late].tolist(), strict=True)
    )
    return f"Half of all examples were learned by step {usual:,.0f}. That was {joined(times)}."


def _forgotten(examples: ExampleHistory, names: Names | None) -> str:
    times = examples.forgotten
    if not times.any():
        return "No example was forgotten." * bool((examples.seen > 1).any())
    worst = times.argsort(descending=True, stable=True)[:_MOST_NAMED]
    worst = worst[times[worst] > 1]
    counts = (f"{row} ({times[row]}×)" for row in worst.tolist())
    text = f"{times.count_nonzero():,} went from right to wrong at least once"
    if len(labels := examples.labels[(times > 0) & (examples.labels >= 0)]):
        label = labels.mode().values
        text += f", {(labels == label).sum():,} of them in {_named(label[None], names)[0]}"
    most = f" Forgotten most often: {joined(counts)}." if len(worst) else ""
    return f"Of the examples, {text}.{most}"


def _named(labels: Tensor, names: Names | None) -> list[str]:
    return [f"class “{name}”" for name in (names(labels) if names else labels.tolist())]


def _turning(steps: Tensor, turns: Mapping[str, Tensor], lowest: int | None) -> str:
    if lowest is None or not turns or not (steps >= lowest).any():
        return ""
    table = torch.stack(list(turns.values()), 1)
    after, whole = table[steps >= lowest].sum(0), table.sum(0)
    if not whole.isfinite().all() or not after.any():
        return ""
    most, layers = after.argsort(descending=True, stable=True)[:_MOST_NAMED], list(turns)
    parts = (f"{layers[k]} ({after[k] / whole[k]:.0%})" for k in most[after[most] > 0].tolist())
    return (
        f"From step {lowest:,} on, these layers turned most, each with the share of all its "
        f"recorded turning that came then: {joined(parts)}."
    )


def _noise(probed: Sequence[tuple[int, Any]], batch_sizes: Mapping[int, int]) -> str:
    """One batch gives a rough estimate, so the later half of them are pooled."""
    own = [(s, r) for s, r in probed if s in batch_sizes and isinstance(r, GradientNoise)]
    if not (own := own[len(own) // 2 :]):
        return ""
    signal, noise = (sum(float(getattr(r, name)) for _, r in own) for name in ("signal", "noise"))
    size = sum(batch_sizes[step] for step, _ in own) / len(own)
    when = f"At step {own[0][0]:,}"
    if len(own) > 1:
        when = f"Over {len(own)} batches from step {own[0][0]:,} to {own[-1][0]:,}"
    if signal <= 0:
        return f"{when}, a step's {size:,.0f} examples showed no common gradient above their noise."
    scale = "under 1" if noise < signal else f"roughly {noise / signal:,.0f}"
    return f"{when}, the gradient noise scale was {scale}, beside a batch of {size:,.0f}."
