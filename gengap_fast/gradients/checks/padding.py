"""Whether examples of several lengths may share a batch: only if padding changes nothing.

A trial settles that for a model and its loss, and each padded batch is checked again.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from gengap_fast.data.padding import Padding, lengths_of, outline_of
from gengap_fast.data.trees import leaves, map_leaves, tensors_in
from gengap_fast.ecosystems.transformers import pad_token
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.lessons import Lessons, Restart
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.gradient_check import GradientCheck
from gengap_fast.gradients.checks.output_check import gaps
from gengap_fast.gradients.checks.verification import Sample
from gengap_fast.gradients.losses.objectives import Objective, predicted_for, scalars_of
from gengap_fast.gradients.losses.per_example import for_each_example, ignored_label
from gengap_fast.gradients.model.indices import IndexGuard
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, Prediction

# With fewer shapes, the trial costs more than it saves.
FEWEST_SHAPES = 8
# A batch's fixed cost, in positions: reading the weights, and Python's time for each parameter.
# The second is in multiply-adds, of which a GPU does far more in that time.
_READING, _CALLING_ON_A_CPU, _CALLING_ON_A_GPU = 32, 5e6, 5e8
# How many times their usual size the values are that stand in the padding during the trial.
_NOISE = 8
_STRIDES = 8
# Functions that choose among values. Those of the first group leave one or a few along an axis.
_CHOOSING = re.compile(
    r"((?:a|arg)?m(?:ax|in)|aminmax|topk|kthvalue|(?:nan)?(?:median|quantile))"
    r"|.*max_pool.*|(?:arg)?sort|cumm(?:ax|in)|embedding_bag"
)


def find_padding(capture: Capture, examples: Examples, objective: Objective) -> Padding | None:
    """How to pad `examples`, if a short one has the same output and gradient at the full length."""
    if (ragged := examples.short_and_longest(FEWEST_SHAPES)) is None:
        return None
    try:
        return _tried(capture.fork(torch.inf), *ragged, objective)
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


class PaddingCheck:
    """Checks the padded batches of one call, and starts the call again with none if one fails."""

    def __init__(self, padding: Padding, objective: Objective) -> None:
        self.padding, self._function = padding, objective.users_function
        self._remainders: set[tuple[int, int]] = set()

    def run(self, trace: Trace, sample: Sample | None) -> None:
        if not self._holds(trace, sample):
            trace.lessons.never_pads = True
            raise Restart

    def _holds(self, trace: Trace, sample: Sample | None) -> bool:
        lengths = [own for part in trace.batch.unpadded for own in [lengths_of(part)] * len(part)]
        order = sorted(range(len(lengths)), key=lambda k: sum(lengths[k]))
        groups = [[k] for k in {order[0], *(sample.differentiated if sample else ())}]
        # A stride drops the end of some lengths only, so each remainder is tried once.
        for k in order[: (len(order) + 1) // 2]:
            if new := set(enumerate(n % _STRIDES for n in lengths[k])) - self._remainders:
                self._remainders |= new
                groups += [[k]] * ([k] not in groups)
        # Without the longest, all others have less padding, which shows even a rare effect.
        groups += [[k for k in order if lengths[k] != lengths[order[-1]]]] * bool(sample)
        for rows in groups:
            longest = tuple(map(max, zip(*(lengths[k] for k in rows), strict=True)))
            part = self.padding.padded(trace.batch.take(rows), longest)
            if not _is_start(trace.runner.predict(part, trace.with_labels), trace, rows):
                return False
        return not trace.prediction.output.isnan().any() and self._has_same_losses(trace)

    def _has_same_losses(self, trace: Trace) -> bool:
        """A user's function may read the padding for some labels only, so all are compared."""
        batch, output, growing = trace.batch, trace.prediction.output.detach(), self.padding.growing
        longest, own = lengths_of(batch), []
        if self._function is None or (not growing and not _has_ragged_targets(batch)):
            return True
        for part, rows in zip(
            batch.unpadded, output.split([*map(len, batch.unpadded)]), strict=True
        ):
            for axis, k in growing:
                rows = rows.narrow(axis, 0, rows.shape[axis] - longest[k] + lengths_of(part)[k])
            own.append(
                for_each_example(*self._function, rows, trace.runner.targets(part, rows), part)
            )
        found = for_each_example(*self._function, output, trace.prediction.targets, batch)
        close = tolerances.OUTPUTS[trace.runner.dtype].close
        return torch.allclose(found, torch.cat(own), close, close * float(found.abs().median()))


def _has_ragged_targets(batch: Batch) -> bool:
    return len({lengths_of(replace(part, inputs=None)) for part in batch.unpadded}) > 1


def _tried(
    capture: Capture, short: Batch, longest: Sequence[int], objective: Objective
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
    padded = replace(padded, inputs=map_leaves(_with_noise, padded.inputs, short.inputs))
    with _NoisyEmbeddings(short, padded):
        with _Choices() as choices:
            trace = capture.trace(padded, objective)
        if choices.sizes != own_choices.sizes or not _is_start(alone, trace, [0]):
            return None
        component, gradients = next(capture.gradients(trace, objective))
        values = component(trace.prediction, slice(None)).detach()
    # The scalars must be as many, and there may be one for each position.
    others = itertools.islice(objective.components(trace.prediction, padded), 1, 2)
    if alone.output.shape != (output := trace.prediction.output).shape and any(others):
        return None
    own = scalars_of(objective, alone, short)
    if gaps(values, own.detach(), 1).max() > tolerances.OUTPUTS[trace.precision].close:
        return None
    if not GradientCheck(capture.parameters).agrees(gradients, own[0], trace.precision):
        return None
    # Where two tensors have grown alike, the later one is the targets.
    tensors = {b - a: k for k, (a, b) in enumerate(zip(lengths_of(short), longest, strict=True))}
    gains = dict(enumerate(b - a for a, b in zip(alone.output.shape, output.shape, strict=True)))
    if not all(gain in tensors for gain in gains.values() if gain):
        return None
    return replace(padding, growing=tuple((axis, tensors[n]) for axis, n in gains.items() if n))


def _is_start(alone: Prediction, padded: Trace, rows: list[int]) -> bool:
    """Whether the outputs of `rows` in a padded batch start with those under less padding."""
    own, whole = alone.output.detach(), padded.prediction.output.detach()
    start = whole[tuple(map(slice, (len(whole), *own.shape[1:])))][rows]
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
