"""Whether examples of several lengths may share a batch: only if padding changes nothing.

A trial settles that for a model and its loss, and each padded batch is checked again.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.common import tolerances
from gengap_fast.common.tensors import norms, random_directions
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.padding import Padding, outline_of
from gengap_fast.data.trees import leaves, map_leaves, tensors_in
from gengap_fast.ecosystems.transformers import pad_token
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.lessons import Lessons, Restart
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.gradient_check import GradientCheck
from gengap_fast.gradients.checks.output_check import gaps
from gengap_fast.gradients.losses.objectives import Objective, predicted_for
from gengap_fast.gradients.losses.per_example import ignored_label
from gengap_fast.gradients.model.indices import IndexGuard
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, Prediction

# With fewer shapes, the trial costs more than it saves.
FEWEST_SHAPES = 8
# A batch's fixed cost, in positions: reading the weights, and Python's time for each parameter.
# The second is in multiply-adds, of which a GPU does far more in that time.
_READING, _CALLING_ON_A_CPU, _CALLING_ON_A_GPU = 32, 5e6, 5e8
# How many times their usual size the values are that stand in the padding during the trial.
_NOISE = 8
# Functions that choose among values. Those of the first group leave one or a few along an axis.
_CHOOSING = re.compile(
    r"((?:a|arg)?m(?:ax|in)|aminmax|topk|kthvalue|(?:nan)?(?:median|quantile))"
    r"|.*max_pool.*|(?:arg)?sort|cumm(?:ax|in)|embedding_bag"
)


def find_padding(
    capture: Capture, examples: Examples, objective: Objective, scratch_bytes: int
) -> Padding | None:
    """How to pad `examples`, if a short one has the same output and gradient at the full length."""
    if (ragged := examples.short_and_longest(FEWEST_SHAPES)) is None:
        return None
    try:
        return _tried(capture.fork(torch.inf), *ragged, objective, scratch_bytes)
    except (torch.OutOfMemoryError, Restart):
        raise
    except Exception:  # A user's code can raise anything at values that it never expects.
        return None


@contextlib.contextmanager
def blaming_padding(batch: Batch, lessons: Lessons) -> Iterator[None]:
    """An error in a padded batch starts the call again with no padding, to see if it stays."""
    try:
        yield
    except USER_CODE_ERRORS as error:
        if not batch.unpadded or isinstance(error, torch.OutOfMemoryError):
            raise
        lessons.never_pads = True
        raise Restart from None


def require_unchanged(trace: Trace, positions: Sequence[int]) -> None:
    """Starts the call again with no padding, if that has moved an output.

    It compares the shortest example of the batch, and those at `positions`.
    """
    if not (parts := trace.batch.unpadded):
        return
    places = [(part, k) for part in parts for k in range(len(part))]
    sizes = [size for part in parts for size in [part.nbytes() // len(part)] * len(part)]
    for position in {sizes.index(min(sizes)), *positions}:
        part, k = places[position]
        alone = trace.runner.predict(part.take([k]), trace.with_labels)
        if not _is_start(alone, trace, position) or trace.prediction.output.isnan().any():
            trace.lessons.never_pads = True
            raise Restart


def _tried(
    capture: Capture, short: Batch, longest: Sequence[int], objective: Objective, scratch: int
) -> Padding | None:
    runner = capture.runner
    with _Choices() as own_choices:
        alone = predicted_for(runner, objective, short)
    sizes = [parameter.numel() for parameter in runner.model.parameters()]
    calling = _CALLING_ON_A_CPU if runner.device.type == "cpu" else _CALLING_ON_A_GPU
    label = ignored_label(objective.users_function and objective.users_function[0], alone)
    padding = Padding(
        outline_of(short),
        pad_token(runner.model),
        label,
        _READING + calling * len(sizes) / sum(sizes),
    )
    padded = padding.padded(short, tuple(longest))
    targets = zip(leaves(short.targets), leaves(padded.targets), strict=True)
    if not all(own is long or is_labels(own) for own, long in targets):
        return None
    inputs = map_leaves(lambda long, own: _with_noise(long, own), padded.inputs, short.inputs)
    padded = Batch(inputs, padded.targets, short.rows, short.source, short.label_key)
    with _NoisyEmbeddings(short, padded):
        with _Choices() as choices:
            trace = capture.trace(padded, objective)
        if choices.sizes != own_choices.sizes or not _is_start(alone, trace, 0):
            return None
        found = capture.gradients(trace, objective)
        component, gradients = next(found)
        values = component(trace.prediction, slice(None)).detach()
        if alone.output.shape != (output := trace.prediction.output).shape:
            # The scalars must be as many, and must not read the output's padding.
            noisy = trace.prediction.with_output(_with_noise(output.detach(), alone.output))
            others = list(itertools.islice(objective.components(noisy, padded), 2))
            if len(others) > 1 or not others[0](noisy, slice(None)).detach().allclose(values):
                return None
    own = next(iter(objective.components(alone, short)))(alone, slice(None))
    if gaps(values, own.detach(), 1).max() > tolerances.OUTPUTS[trace.precision].close:
        return None
    check = GradientCheck(capture.parameters, scratch)
    return padding if check.agrees(gradients, own[0], trace.precision) else None


def _is_start(alone: Prediction, padded: Trace, position: int) -> bool:
    """Whether an example's output in a padded batch starts with the one that it has alone."""
    own, whole = alone.output.detach(), padded.prediction.output.detach()
    start = whole[position : position + 1][tuple(map(slice, own.shape))]
    return bool(gaps(start, own).max() <= tolerances.OUTPUTS[padded.precision].close)


def _with_noise(long: Any, own: Any) -> Any:
    """`long`, with large random values where `own` has none."""
    if not isinstance(long, Tensor) or not long.is_floating_point() or long.shape == own.shape:
        return long
    scale = _NOISE * (1 + norms(long.detach().nan_to_num(0, 0, 0)) / long.numel() ** 0.5)
    noise = random_directions(long.numel(), 1, long).view(long.shape) * scale.to(long)
    noise[tuple(map(slice, own.shape))] = 0
    return long + noise


class _Choices(TorchFunctionMode):
    """Notes among how many floats a pass chooses, as by a maximum.

    If padding adds to them, it may win for some examples only, which no trial would show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[tuple[str, float]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if match := _CHOOSING.fullmatch(name := getattr(func, "__name__", "")):
            source, *others = tensors_in((args, kwargs))
            if name == "embedding_bag" or (source.is_floating_point() and not others):
                first = found if isinstance(found, Tensor) else found[0]
                self.sizes.add((name, source.numel() / (max(1, first.numel()) if match[1] else 1)))
        return found


class _NoisyEmbeddings(IndexGuard):
    """Adds noise to the embeddings of the padding, as a ReLU might hide the usual ones."""

    def __init__(self, short: Batch, padded: Batch) -> None:
        super().__init__()
        pairs = zip(*(leaves((b.inputs, b.targets)) for b in (short, padded)), strict=True)
        self._lengths: dict[int, int] = {}
        for own, long in pairs:
            if own is not long and isinstance(own, Tensor) and own.shape != long.shape:
                self._lengths[long.shape[1]] = max(
                    own.shape[1], self._lengths.get(long.shape[1], 0)
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = super().__torch_function__(func, types, args, kwargs)
        if func is not F.embedding:
            return found
        own = tuple(slice(self._lengths.get(size)) for size in found.shape[:-1])
        return _with_noise(found, found[own])
