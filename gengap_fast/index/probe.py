"""Tells whether a model still computes what it did, where its weights alone cannot.

LoRA's scaling, an activation or `forward=` may differ. An index holds no example to try, so it
keeps the model's outputs on a made-up one of the same shapes.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import leaves
from gengap_fast.gradients.model.runner import ModelRunner

_KEPT_OUTPUTS = 256
# How many different integers a made-up input has. On equal tokens, attention would have no effect.
_VALUES = 3


def take_probe(runner: ModelRunner, examples: Examples) -> dict[str, Any] | None:
    """A made-up example's description and the model's outputs on it, as plain JSON.

    None if the examples are not just tensors, or the made-up one does not run.
    """
    *_, smallest = examples.shapes()
    example = smallest.first(1)
    tree = example.inputs, example.targets
    if not all(leaf is None or type(leaf) is Tensor for leaf in leaves(tree)):
        return None
    probe = {"example": _described(tree), "label_key": example.label_key}
    outputs = _outputs(runner, probe)
    return None if outputs is None else {**probe, "outputs": outputs.tolist()}


def require_same_function(runner: ModelRunner, probe: dict[str, Any] | None) -> None:
    if probe is None or (found := _outputs(runner, probe)) is None:
        return
    before = found.new_tensor(probe["outputs"])
    tolerance = max(1e-3, 16 * torch.finfo(runner.model_dtype).eps)
    if found.shape != before.shape or (found - before).norm() > tolerance * before.norm():
        raise Refusal(
            "The model has the weights that the index was built on, but gives other outputs. Look "
            "for another forward=, activation, configuration or scaling of an adapter. To ask "
            "about another function of the output, pass it as of=."
        )


def _outputs(runner: ModelRunner, probe: dict[str, Any]) -> Tensor | None:
    inputs, targets = _made_up(probe["example"])
    row = torch.zeros(1, dtype=torch.int64, device="cpu")
    batch = Batch(inputs, targets, row, "a made-up example", probe["label_key"])
    try:
        # Use a copy, as a runner adapts to the inputs that it has seen.
        output = copy.copy(runner).predict(batch, runner.takes_labels(batch)).output
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model can raise anything for values that it never expects.
        return None
    values = output.detach().flatten()
    return values[:: -(-len(values) // _KEPT_OUTPUTS)].cpu().double().nan_to_num(0, 0, 0)


def _described(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        # Integers stay in a range that the example shows to be valid, so a mask stays all ones.
        top = None if tree.is_floating_point() else min(max([0, *tree.unique().tolist()]), _VALUES)
        return ["tensor", [list(tree.shape), str(tree.dtype).removeprefix("torch."), top]]
    if isinstance(tree, dict):
        return ["dict", [[str(key), _described(value)] for key, value in tree.items()]]
    if tree is None:
        return ["none", None]
    return ["tuple", list(map(_described, tree))]


def _made_up(description: Any) -> Any:
    match description:
        case ["tensor", [shape, dtype, top]]:
            steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
            values = steps.sin() * 0.45 + 0.5 if top is None else top - steps % max(top, 1)
            return values.view(shape).to(getattr(torch, dtype))
        case ["dict", items]:
            return {key: _made_up(value) for key, value in items}
        case ["none", _]:
            return None
    return tuple(map(_made_up, description[1]))
