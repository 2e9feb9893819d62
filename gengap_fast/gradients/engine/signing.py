"""Takes the `Signature` of a model, loss and forward, and checks a call against one.

Made-up examples show another function whatever data a call has. A sample of the data's own shows
what only real examples do, if they are at hand. A setting that has changed is tried.
"""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.made_up import described, in_the_form_of, made_up, made_up_targets
from gengap_fast.ecosystems.pandas import require_same_columns
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.losses.objectives import Objective, predicted_for, scalars_of
from gengap_fast.gradients.losses.per_example import is_plain_cross_entropy
from gengap_fast.gradients.model.graph import measured_gradients
from gengap_fast.gradients.model.indices import IndexGuard
from gengap_fast.gradients.model.runner import ModelRunner, Prediction
from gengap_fast.gradients.model.settings import (
    Settings,
    changed_settings,
    model_settings,
    on_trial,
)
from gengap_fast.storage import signatures as parts
from gengap_fast.storage.signatures import Signature

Values = dict[str, list[float]]

_RANDOM_EXAMPLES, _MOST_CLASSES, _RANGED_EXAMPLES = 32, 1024, 4096
_LARGEST_BATCH, _KEPT_VALUES, _MOST_FIXED_OUTPUTS = 64, 256, 1 << 20
_MOST_TO_WAIT_FOR = 1024
_FUNCTIONS = ["loss", "forward"]


def signed(
    context: CallContext, examples: Examples, objective: Objective, is_verified: bool = False
) -> Signature:
    """The signature to store with what is computed from `examples`.

    They run alone, unless a pass `is_verified` to leave the examples of a batch independent.
    """
    if (key := (examples, objective.key)) in context.signatures:
        return context.signatures[key]
    sample, size = _sample(examples), _batch_size(context, examples, objective)
    values = _on_sample(context, sample, objective, size if is_verified else 1, with_fixed=True)
    values[parts.GRADIENTS] = _gradient_norm(context, sample, objective, values)
    example = described(_sample(examples, _RANGED_EXAMPLES))
    example["axes"] = [context.runner.class_axis, context.runner.length_axis]
    made = _MadeUp(context, example, objective, sample)
    values |= made.of_the_model(with_gradients=True)
    example["output"] = list(made.prediction().output.shape[1:])
    values |= made.of_the_loss()
    context.signatures[key] = Signature(
        {name: [float(f"{x:.6g}") for x in found] for name, found in values.items() if found},
        example,
        model_settings(context.runner.model),
        [_given(context, objective)],
    )
    return context.signatures[key]


def difference(
    stored: Signature,
    context: CallContext,
    at_hand: tuple[Examples, Objective],
    objective: Objective | None,
    own: Examples | None = None,
) -> str | None:
    """How the call's model, loss and forward differ from those of `stored`, if they do.

    `at_hand` is any data of the call, with what it differentiates there. `objective` is the
    signature's, or None if the call has no use for that. `own` is the signature's own data.
    """
    model, dtype = context.runner.model, context.runner.model_dtype
    names = (stored.example or {}).get("columns", ())
    require_same_columns(
        {"the stored fit": names, at_hand[0].source: at_hand[0].origin.axes.columns}
    )
    # The plan finds the weights that the model caches, which would hide a gradient.
    context.plan(*at_hand)
    changed = changed_settings(model, stored.settings or {})
    if changed and (name := _setting_that_counts(context, stored, changed, *at_hand)):
        return f"the model's {name} was {changed[name]}, and is now {model_settings(model)[name]}"
    given = _given(context, objective or at_hand[1])
    # Where neither call has a user's function, that cannot be what differs.
    doubtful = {name for names in (given, *(stored.given or [_FUNCTIONS])) for name in names}
    found: Values = {}
    if stored.example is not None:
        made = _MadeUp(context, stored.example, objective, at_hand[0])
        with_gradients = parts.MADE_UP_GRADIENTS in stored.values and "forward" in doubtful
        found = made.of_the_model(with_gradients or bool(changed))
        if objective and "loss" in doubtful and parts.TARGET_LOSSES in stored.values:
            found |= made.of_the_loss()
    if differing := stored.differing(Signature(found), dtype):
        if differing <= parts.OF_THE_LOSS:
            return "the loss gives other values or gradients"
        return "the model gives other outputs or gradients"
    if objective and own is not None and parts.LOSSES in stored.values:
        if not _is_same_on_sample(stored, context, own, objective, "loss" in doubtful):
            return "the losses or gradients of its examples differ"
        if stored.example is not None:
            now = stored._replace(settings=model_settings(model), given=[given])
            context.signatures[own, objective.key] = now
        return None
    tried = set(map(parts.kind, stored.values.keys() & found.keys()))
    return _untried_difference(stored, tried, given, objective)


def may_wait(stored: Signature, context: CallContext, examples: Examples, loss: Objective) -> bool:
    """Whether to seek a `difference` after a pass over `examples`, which will note their losses.

    That saves a pass over the sample. It suits little data, and a call that no user's function
    makes likely to differ.
    """
    is_plain = stored.given == [[]] and not _given(context, loss)
    if waits := is_plain and len(examples) <= _MOST_TO_WAIT_FOR and context.ranks.size == 1:
        context.noted[examples.identity, loss.key] = []
    return waits


def require_same_on_ranks(context: CallContext, examples: Examples, objective: Objective) -> None:
    if (key := (examples.identity, objective.key)) in context.agreed:
        return
    sample = _sample(examples)
    size = _batch_size(context, examples, objective)
    own = Signature(_on_sample(context, sample, objective, size, with_fixed=False))
    first, *others = context.ranks.gather(own)
    for rank, other in enumerate(others, 1):
        if first.differing(other, context.runner.model_dtype):
            raise Refusal(
                "With distributed=True, every rank must pass the same loss, forward and of. "
                f"They give other values on rank {rank} than on rank 0."
            )
    context.agreed.add(key)


def _given(context: CallContext, objective: Objective) -> list[str]:
    functions = {"loss": objective.users_function, "forward": context.options.forward}
    return [name for name, function in functions.items() if function is not None]


def _untried_difference(
    stored: Signature, tried: set[str], given: list[str], objective: Objective | None
) -> str | None:
    """Of a function that no value shows, it is known only whether the calls were given one."""
    untried = set() if parts.OUTPUTS in tried else {"forward"}
    if objective and not tried & parts.OF_THE_LOSS:
        loss = objective.users_function and objective.users_function[0]
        untried |= set() if is_plain_cross_entropy(loss) else {"loss"}
    lone = [untried & ({*then} ^ {*given}) for then in stored.given or ()]
    return f"only one of the two calls has {min(lone[0])}=" if lone and all(lone) else None


def _setting_that_counts(
    context: CallContext,
    stored: Signature,
    changed: Settings,
    examples: Examples,
    objective: Objective,
) -> str | None:
    """One of the `changed` settings that the outputs depend on, as they do not on dropout's rate.

    The data that it matters for may be elsewhere. So a made-up example is tried with a value far
    from the usual, under which a threshold or a window is likely to act.
    """
    runner = copy.copy(context.runner)

    def outputs(batch: Batch, settings: Settings) -> Tensor:
        with on_trial(runner.model, settings):
            return _with_any_labels(runner, batch).output.detach().nan_to_num(0, 0, 0)

    def counts(batch: Batch, settings: Settings) -> bool:
        with _trying(runner):
            sides = outputs(batch, settings), outputs(batch, {})
            return not parts.are_same_outputs(*sides, runner.model_dtype)
        return False

    now, size = model_settings(runner.model), _batch_size(context, examples, objective)
    made = made_up(stored.example) if stored.example else []
    for batch in itertools.chain(made, examples.by_shape().batches(size)):
        if counts(batch, changed):
            return next((k for k in changed if counts(batch, {k: changed[k]})), min(changed))
    for name, batch in itertools.product(changed, made):
        unusual = 2 if now[name] == 1 else 1
        if counts(batch, {name: float(unusual) if isinstance(now[name], float) else unusual}):
            return name
    return None


def _sample(examples: Examples, count: int = _RANDOM_EXAMPLES) -> Examples:
    """`count` random examples and the first of each class, as classes may be weighted."""
    chosen = np.random.RandomState(0).permutation(len(examples)) < count
    if is_labels(labels := examples.labels()) and labels.ndim == 1:
        _, firsts = np.unique(labels.numpy(), return_index=True)
        chosen[firsts[:_MOST_CLASSES]] = True
    return examples.select(chosen)


def _batch_size(context: CallContext, examples: Examples, objective: Objective) -> int:
    plan = context.plan(examples, objective)
    fitting = context.budget // 4 // (plan.pass_bytes + 3 * plan.data_bytes + 1)
    size = min(fitting, context.options.batch_size or _LARGEST_BATCH)
    lessons = context.attempts.lessons
    return 1 if plan.one_at_a_time or lessons.length_axis else max(1, size >> lessons.halvings)


def _is_same_on_sample(
    stored: Signature, context: CallContext, own: Examples, objective: Objective, fixed: bool
) -> bool:
    if len(sample := _sample(own)) != len(stored.values[parts.LOSSES]):
        return False
    found = {parts.GRADIENTS: _gradient_norm(context, sample, objective, stored.values)}
    if noted := context.noted.get((own.identity, objective.key)):
        rows, losses = map(torch.cat, zip(*noted, strict=True))
        by_row = dict(zip(rows.tolist(), _listed(losses), strict=True))
        found[parts.LOSSES] = [
            by_row.get(k, math.nan) for k in sample.places_in(own.whole).tolist()
        ]
        if not stored.differing(Signature(found), context.runner.model_dtype):
            return True
    for size in sorted({_batch_size(context, sample, objective), 1}, reverse=True):
        found |= _on_sample(context, sample, objective, size, fixed)
        if not stored.differing(Signature(found), context.runner.model_dtype):
            return True
    return False


def _on_sample(
    context: CallContext, sample: Examples, objective: Objective, size: int, with_fixed: bool
) -> Values:
    """The losses, and those at a fixed output, which are free of the model's rounding."""
    values: Values = defaultdict(list)
    for batch in sample.batches(size):
        context.attempts.at_once = len(batch)
        prediction = predicted_for(context.runner, objective, batch)
        component = next(iter(objective.components(prediction, batch)))
        losses = component(prediction, slice(None)).detach()
        require_finite([("loss or output", losses)], "{}", batch)
        values[parts.LOSSES] += _listed(losses)
        if with_fixed and prediction.own_loss is None:
            fixed = prediction.with_output(_fixed(prediction.output, prediction.output.shape))
            values[parts.FIXED_LOSSES] += _listed(component(fixed, slice(None)))
    return dict(values)


def _gradient_norm(
    context: CallContext, sample: Examples, objective: Objective, values: Values
) -> list[float]:
    """That of the example with the largest loss, which is least a matter of rounding."""
    batch = sample.batch([int(np.argmax(values[parts.LOSSES]))])
    loss = scalars_of(objective, predicted_for(context.runner, objective, batch), batch).sum()
    return [math.hypot(*_norms(loss, context.parameters))]


class _MadeUp:
    """Values on the examples that `example` describes. One that cannot be had is an empty list."""

    def __init__(
        self,
        context: CallContext,
        example: dict[str, Any],
        objective: Objective | None,
        real: Examples,
    ) -> None:
        # A copy, as a runner adapts to the inputs that it has seen.
        self._runner, self._parameters = copy.copy(context.runner), context.parameters
        if "axes" in example:
            # What the data of the signature showed, and the call's may not.
            self._runner.class_axis, self._runner.length_axis = example["axes"]
        self._example, self._objective, self._real = example, objective, real
        self._first: Prediction | None = None

    def of_the_model(self, with_gradients: bool) -> Values:
        values: Values = {}
        with on_trial(self._runner.model, {}):
            for number, batch in enumerate(made_up(self._example)):
                values |= self._on(
                    batch, f"/{number}" * bool(number), with_gradients and not number
                )
        return values

    def prediction(self) -> Prediction:
        """One that shows what kind of output the model has, and whether it has its own loss."""
        if self._first is None:
            assert self._objective is not None
            self._first = predicted_for(self._runner, self._objective, self._real.first(1))
        return self._first

    def of_the_loss(self) -> Values:
        """The loss alone, at a fixed output. A model's own loss cannot be given one."""
        shape, like = self._example["output"], self.prediction()
        most = max(1, _MOST_FIXED_OUTPUTS // max(1, math.prod(shape)))
        batch = made_up_targets(self._example, most)
        if batch is None or self._objective is None or like.own_loss is not None:
            return {}
        with _trying(self._runner):
            output = _fixed(like.output, (len(batch), *shape)).requires_grad_()
            batch = self._as_called(batch)
            fixed = like._replace(targets=self._runner.targets(batch, output)).with_output(output)
            losses = scalars_of(self._objective, fixed, batch)
            (slopes,) = torch.autograd.grad(losses.sum(), output, materialize_grads=True)
            sizes = (slopes * output).abs().reshape(len(batch), -1).sum(1)
            return {parts.TARGET_LOSSES: _listed(losses), parts.TARGET_SLOPES: _listed(sizes)}
        return {parts.TARGET_LOSSES: []}

    def _as_called(self, batch: Batch) -> Batch:
        """In the form of the call's training data, which one loss may take in several."""
        return (
            in_the_form_of(batch, self._real.first(1))
            if self._objective and self._real.source == "train"
            else batch
        )

    def _on(self, batch: Batch, suffix: str, with_gradients: bool) -> Values:
        batch = self._as_called(batch)
        objective, outputs, losses = (
            self._objective,
            parts.OUTPUTS + suffix,
            parts.MADE_UP_LOSSES + suffix,
        )
        values: Values = {outputs: [], losses: []} if objective else {outputs: []}
        with _trying(self._runner):
            prediction = _with_any_labels(self._runner, batch)
            values[outputs] = _listed(_thinned(output := prediction.output))
            if with_gradients:
                total = (output * (_fixed(output, output.shape) - 0.4)).sum()
                values[parts.MADE_UP_GRADIENTS] = _norms(total, self._parameters)
            if objective:
                own_loss = prediction.own_loss if objective.offers_labels else None
                prediction = prediction._replace(own_loss=own_loss)
                self._first = self._first or prediction
                values[losses] = _listed(scalars_of(objective, prediction, batch))
        return values


@contextlib.contextmanager
def _trying(runner: ModelRunner) -> Iterator[None]:
    """Ends the block at an error, as a user's code can raise any for values it never expects."""
    try:
        with contextlib.nullcontext() if runner.device.type == "cpu" else IndexGuard():
            yield
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return


def _with_any_labels(runner: ModelRunner, batch: Batch) -> Prediction:
    """With the labels if the model can take them, so that the output is the same for any loss."""
    with _trying(runner):
        if runner.takes_labels(batch):
            return runner.predict(batch, True)
    return runner.predict(batch)


def _fixed(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An output in (0, 1), where losses on probabilities are defined too."""
    steps = torch.arange(math.prod(shape[1:]), dtype=torch.float64, device="cpu")
    return (steps.sin() * 0.45 + 0.5).to(like).view(1, *shape[1:]).expand(shape).clone()


def _norms(scalar: Tensor, parameters: Mapping[str, Tensor]) -> list[float]:
    """The norm of each parameter's gradient."""
    found = measured_gradients(
        scalar, parameters, lambda _, x: x.to_dense().float().norm().to(scalar.device)
    )
    zero = scalar.new_zeros((), dtype=torch.float32)
    return _listed(torch.stack([found.get(name, zero) for name in parameters]))


def _thinned(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    return values[:: -(-len(values) // _KEPT_VALUES)]


def _listed(values: Tensor) -> list[float]:
    return values.detach().cpu().double().nan_to_num(0, 0, 0).tolist()
