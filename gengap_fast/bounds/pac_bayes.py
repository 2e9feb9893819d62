"""McAllester's PAC-Bayes bound, for a Gaussian about the trained weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.bounds.result import Bound, bound, checked_delta
from gengap_fast.bounds.starts import UNMOVED, model_at
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import BOUNDS
from gengap_fast.common.messages import Refusal, listed, require_integer, require_number
from gengap_fast.data.batches import Batch
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.model.copies import copy_of, require_independent, require_own_parameters
from gengap_fast.gradients.model.runner import Forward, Prediction
from gengap_fast.networks.classifier import read_logits
from gengap_fast.networks.network import whole_model_context
from gengap_fast.weights.sources import Weights

__all__ = ["pac_bayes_bound"]

_SIGMAS = tuple(2.0**-power for power in range(12))
_BATCH_SIZE = 256


@documented(BOUNDS)
def pac_bayes_bound(
    model: nn.Module,
    data: Data,
    *,
    start: Weights | None = None,
    sigma: float | Sequence[float] = _SIGMAS,
    samples: int = 200,
    delta: float = 0.05,
    seed: int = 0,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Bound:
    """Bounds the test error of any classifier whose weights get Gaussian noise of width σ.

    It is that noisy model's training error + sqrt((KL + ln(m/δ)) / (2(m − 1))), for m examples,
    with KL = ‖w − w⁰‖²/(2σ²) and w⁰ the `start`.

    Args:
        sigma: The widths to try. The best is taken, and that choice is paid for in δ.
        samples: How many draws of noise estimate the error. Their uncertainty is added.
        seed: Sets those draws.

    Returns:
        A `Bound`.

    Example:
        >>> model, x = nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [-1.0]]).repeat(500, 1)
        >>> _ = nn.init.ones_(model.weight)
        >>> pac_bayes_bound(model, (x, (x > 0).long()), sigma=0.25).vacuous
        False
    """
    options = forward, collate_fn, batch_size, progress
    found = bound_below(math.inf, model, data, start, sigma, samples, delta, seed, *options)
    assert found is not None
    return found


def bound_below(
    ceiling: float,
    model: nn.Module,
    data: Data,
    start: Weights | None,
    sigma: float | Sequence[float] = _SIGMAS,
    samples: int = 200,
    delta: float = 0.05,
    seed: int = 0,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Bound | None:
    """The bound, or None as soon as it is sure to lie above `ceiling`."""
    sigmas = sorted(
        {require_number("sigma", s, above=0) for s in np.ravel(sigma).tolist()}, reverse=True
    )
    if not sigmas:
        raise Refusal("sigma is empty. Give a width, or several to choose from.")
    samples, seed = require_integer("samples", samples, 1), require_integer("seed", seed, 0)
    # Half of delta goes to the theorem and half to the sampling, shared among the widths.
    confidence = math.log(2 * len(sigmas)) - math.log(checked_delta(delta))
    sampling = math.sqrt(confidence / (2 * samples))
    noisy = copy_of(model)
    prior = None if start is None else model_at(model, start)
    if next(noisy.parameters(), torch.ones(1)).dtype.itemsize < 4:
        # Half precision would round the noise away.
        noisy.float()
    moved, distance, unmet = _moved_parameters(noisy, prior)

    with whole_model_context(noisy, forward, collate_fn, batch_size, progress) as context:
        examples = context.read(data, "data")
        count = require_integer("The size of data", len(examples), 2)
        require_independent(output := context.runner.predict(examples.first(2)).output, model)
        if output.requires_grad:
            require_own_parameters(output, list(context.runner.model.parameters()))
        best: dict[str, float] = {}
        value = ceiling
        for width in sigmas:
            kl = distance / width * distance / width / 2
            capacity = math.sqrt((kl + math.log(count) + confidence) / (2 * (count - 1)))
            is_first = not best and ceiling == math.inf
            if not is_first and capacity + sampling >= value:
                break  # Narrower ones cost more still.
            most = math.inf if is_first else value - sampling - capacity
            error = _noisy_error(context, examples, moved, width, samples, seed, most)
            if is_first or error + sampling + capacity < value:
                value = error + sampling + capacity
                best = {"noisy_error": error, "sampling": sampling, "capacity": capacity}
                best |= {"sigma": width, "kl": kl}
    return bound("PAC-Bayes bound", value, best, 1, unmet) if best else None


def _moved_parameters(
    model: nn.Module, prior: nn.Module | None
) -> tuple[list[nn.Parameter], float, list[str]]:
    """The parameters that get noise, their distance from the prior, and any unmet assumptions."""
    before = {} if prior is None else dict(prior.named_parameters())
    moved, distances = [], []
    for name, parameter in model.named_parameters():
        offset = parameter.detach().double() - (before[name].detach() if before else 0)
        if not offset.isfinite().all():
            raise Refusal(f"{name!r} is not finite, in the model or in start.")
        # A frozen weight that the prior has too is the same under both.
        if parameter.is_floating_point() and (parameter.requires_grad or offset.any()):
            moved.append(parameter)
            distances.append(float(offset.norm()))
    stored = model.state_dict()
    learned = [
        name
        for name, buffer in model.named_buffers()
        if name in stored
        and not (prior is not None and torch.equal(buffer, prior.get_buffer(name).to(buffer)))
    ]
    unmet = [f"Buffers are not in the KL, and these may come from the data: {listed(learned, 3)}."]
    unmet = unmet * bool(learned) + [UNMOVED] * (prior is not None and not any(distances))
    return moved, math.hypot(*distances), unmet


@torch.no_grad()
def _noisy_error(
    context: CallContext,
    examples: Examples,
    moved: Sequence[Tensor],
    width: float,
    samples: int,
    seed: int,
    most: float,
) -> float:
    """The mean error over the draws, or infinity as soon as that is sure to exceed `most`."""

    def predictions() -> Iterator[tuple[Batch, Prediction, float]]:
        for batch in examples.by_shape().batches(context.options.batch_size or _BATCH_SIZE):
            yield batch, context.runner.predict(batch), 0.0

    centres, generator, errors = [p.data for p in moved], torch.Generator().manual_seed(seed), 0
    with context.progress_bar(f"σ = {width:.3g}", samples) as advance:
        for _ in range(samples):
            for parameter, centre in zip(moved, centres, strict=True):
                noise = torch.randn(
                    centre.shape, generator=generator, dtype=centre.dtype, device="cpu"
                )
                parameter.data = centre + width * noise.to(centre.device)
            # An output that is not finite is an error too.
            errors += int((~(read_logits(predictions()).margins() > 0)).sum())
            advance(1)
            if is_over := errors > most * samples * len(examples):
                break
    for parameter, centre in zip(moved, centres, strict=True):
        parameter.data = centre
    return math.inf if is_over else errors / (samples * len(examples))
