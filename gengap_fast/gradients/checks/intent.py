"""Trials that refuse data which the model can run, but not as the user must have meant."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import by_position, class_axes, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import examples_or_batches
from gengap_fast.data.trees import bundle_in, leaves, map_leaves
from gengap_fast.ecosystems.transformers import is_model, is_one_text, optional_keys
from gengap_fast.gradients.losses.objectives import Objective, predicted_for, scalars_of
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, ModelRunner

_ANY_FAILURE = (*USER_CODE_ERRORS, TypeError, AttributeError, KeyError)
# A wrapper may apply these to every argument, used or not.
_MOVES = frozenset(
    [Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.clone, Tensor.contiguous, Tensor.detach]
)


def require_as_meant(runner: ModelRunner, examples: Examples, objective: Objective) -> None:
    """Raises for an ambiguous list, a column that is ignored, and labels that need shifting."""
    # What the runner would learn from these passes is not true of the real ones.
    runner = copy.copy(runner)
    if (entry := examples.origin.doubtful_entry) is not None and _runs(runner, objective, entry):
        raise examples_or_batches(examples.source, "of different sizes")
    for one in examples.one_with_each_set_of_columns():
        inputs = bundle.value if (bundle := bundle_in(one.inputs)) else one.inputs
        if is_model(runner.model) and is_one_text(inputs) and runner.forward is None:
            raise Refusal(
                f"The input_ids of {one.source} have no axis of examples. If they are one example, "
                f"put it in a list: [{one.source}]."
            )
        _require_columns_used(runner, objective, one, inputs)
        _require_shifted(runner, objective, one)


def _runs(runner: ModelRunner, objective: Objective, batch: Batch) -> bool:
    try:
        with torch.no_grad():
            scalars_of(objective, predicted_for(runner, objective, batch), batch)
    except _ANY_FAILURE:
        return False
    return True


class _Unread(TorchFunctionMode):
    """Strikes a name from `names` once a function other than a move takes one of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._tensors: dict[int, tuple[str, Tensor]] = {}  # kept alive, or an id could be reused

    def watch(self, name: str, value: Any) -> None:
        self.names.add(name)
        self._tensors |= {id(x): (name, x) for x in tree_leaves(value) if isinstance(x, Tensor)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.names and getattr(func, "__name__", "") != "__get__":
            for found in map(self._tensors.get, map(id, tree_leaves((args, kwargs)))):
                if found and func in _MOVES:
                    self._tensors[id(result)] = found[0], result
                elif found:
                    self.names.discard(found[0])
        return result


def _require_columns_used(
    runner: ModelRunner, objective: Objective, one: Batch, inputs: Any
) -> None:
    """A column in `**kwargs` is used if the pass reads it, or gives another result without it."""
    if isinstance(runner.model, torch.jit.ScriptModule):
        return  # TorchScript has no **kwargs, and its methods may have no signature.
    arguments = runner.signature.parameters
    if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        return
    keys = inputs.keys() if isinstance(inputs, dict) else set()
    if runner.forward is None and not keys - arguments.keys() - optional_keys(keys):
        return
    unread = _Unread()

    def results(change: Callable[[dict[str, Any]], Any]) -> list[Tensor]:
        def hook(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            change(kwargs := dict(kwargs))
            return args, kwargs

        with runner.model.register_forward_pre_hook(hook, with_kwargs=True), unread:
            output, _, own, *_ = predicted_for(runner, objective, one)
        return [output.detach(), *([own.value.detach()] if own else [])]

    def watch(kwargs: dict[str, Any]) -> None:
        for name in kwargs.keys() - arguments.keys() - optional_keys(kwargs):
            # The others are settings, such as output_hidden_states=True.
            if isinstance(kwargs[name], Tensor | list):
                unread.watch(name, kwargs[name])

    def is_ignored(name: str) -> bool:
        try:
            found = results(lambda kwargs: kwargs.pop(name, None))
        except _ANY_FAILURE:
            return False
        return len(found) == len(whole) and all(map(_are_equal, found, whole))

    try:
        whole = results(watch)
    except _ANY_FAILURE:
        return  # The real pass says why.
    if ignored := list(filter(is_ignored, sorted(unread.names))):
        named = [name for name, one in arguments.items() if one.kind is not one.VAR_KEYWORD]
        raise Refusal(
            f"The model takes the column {listed(ignored)} of {one.source} in **kwargs, and does "
            f"not use it. If it matters, put it in a form that the model reads, such as "
            f"{listed(named, 4)}. If it does not, drop it from the data."
        )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def _require_shifted(runner: ModelRunner, objective: Objective, one: Batch) -> None:
    """Raises if a causal model's output at each token is scored against that same token."""
    labels, users = one.targets, objective.users_function
    if (
        not is_labels(labels)
        or labels.ndim != 2
        or labels.shape[1] < 3
        or (users and users[1] == "of")
    ):
        return
    if objective.uses_own_loss and is_model(runner.model) and runner.takes_labels(one):
        return
    counted = labels >= 0
    columns = (x for x in leaves(one.inputs) if is_labels(x) and x.shape == labels.shape)
    ids = next((x for x in columns if (x == labels)[counted].all()), None)
    # Where a token repeats, shifted labels are the same.
    if ids is None or not (telling := counted & (ids != ids.roll(-1, 1))).any():
        return
    prediction = predicted_for(runner, objective, one)
    output, axes = prediction.logits, class_axes(prediction.output, labels)
    if (prediction.own_loss and objective.uses_own_loss) or not axes or not output.requires_grad:
        return
    scalars = scalars_of(objective, prediction, one)
    if not scalars.requires_grad:
        return
    (slopes,) = torch.autograd.grad(scalars.sum(), output, materialize_grads=True)
    axis = prediction.class_axis or axes[0]
    sizes, steepest = by_position(slopes, axis).abs().cpu().max(2)
    is_own_token = (steepest == labels.cpu()) & (sizes > 0)
    if is_own_token[telling.cpu()].float().mean() <= 0.5:
        return
    # Padding repeats, so this is a token of the text.
    place = int(telling.nonzero()[:, 1].cpu().median().clamp(1, ids.shape[1] - 2))
    if _is_causal(runner, one, ids, place, axis):
        raise Refusal(
            f"The model is causal, and the targets of {one.source} are its own inputs, so each "
            "token would be scored on predicting itself. Shift them: (ids[:, :-1], ids[:, 1:]). "
            'Or pass {"input_ids": ids, "labels": ids} with no loss=, if the model shifts its '
            "labels itself, as those of transformers do."
        )


def _is_causal(runner: ModelRunner, one: Batch, ids: Tensor, place: int, axis: int) -> bool:
    """Whether the token at `place` changes outputs after its own, and none before it."""

    def outputs(tokens: Tensor) -> Tensor:
        inputs = map_leaves(lambda leaf: tokens if leaf is ids else leaf, one.inputs)
        with torch.no_grad():
            return by_position(runner.predict(replace(one, inputs=inputs)).output, axis)[0]

    changed = ids.clone()
    changed[0, place] = ids[ids != ids[0, place]][0]
    before = outputs(ids)
    moves = (outputs(changed) - before).abs().amax(1)
    is_moved = moves > 1e-4 * moves.max()
    return bool(is_moved[place + 1 :].any() and not is_moved[:place].any())
