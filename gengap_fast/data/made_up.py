"""Examples that are made up from a data set's shapes and ranges, as no file may hold real ones.

Files store the description, so what is made of it is part of their formats.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import leaves, map_leaves

# How many different integers a made-up input has. On equal tokens, attention would have no effect.
_VALUES = 3
_MOST_LABELS, _FEWEST_TARGETS = 1024, 8
_READ_BYTES = 4 << 20


def described(examples: Examples) -> dict[str, Any]:
    """The shapes of the smallest of `examples`, and the ranges of them all, as plain JSON."""
    *_, smallest = examples.shapes()
    example, size = smallest.first(1), next(examples.shapes()).first(1).nbytes()
    seen: dict[tuple[str, int], Tensor] = {}
    for batch in examples.batches(max(1, _READ_BYTES // max(1, size))):
        for side in ("inputs", "targets"):
            for place, leaf in enumerate(leaves(getattr(batch, side))):
                if type(leaf) is Tensor and (leaf.is_floating_point() or side == "targets"):
                    parts = _extremes(leaf), seen.get((side, place))
                    seen[side, place] = torch.cat([x for x in parts if x is not None]).unique()
    found: dict[str, Any] = {
        "label_key": example.label_key,
        "columns": examples.origin.axes.columns,
    }
    for side in ("inputs", "targets"):
        tree = getattr(example, side)
        ranges = (seen.get((side, place)) for place in range(len(leaves(tree))))
        found[side] = _described(tree, ranges)
    return found


def made_up(description: dict[str, Any]) -> list[Batch]:
    """Batches of one example. If it has real inputs, later ones spread over their whole range."""
    inputs = _tensors(description["inputs"])
    if None in inputs:
        return []
    count = 3 if any(len(tensor) > 3 for tensor in inputs) else 1
    batches = [
        _batch(description, _filled(description["inputs"], range(k, k + 1)), range(k, k + 1))
        for k in range(count)
    ]
    padded = replace(batches[0], inputs=map_leaves(_with_padding, batches[0].inputs))
    has_mask = any(
        a is not b for a, b in zip(*(leaves(x.inputs) for x in (padded, batches[0])), strict=True)
    )
    return batches + [padded] * has_mask


def _with_padding(leaf: Any) -> Any:
    """A leaf that may be a mask, with zeros in its last third. Any other as it is."""
    if not is_labels(leaf) or leaf.ndim < 2 or leaf.shape[-1] < 2 or not (leaf == 1).all():
        return leaf
    return (
        (torch.arange(leaf.shape[-1], device="cpu") < 2 * leaf.shape[-1] // 3)
        .to(leaf)
        .expand_as(leaf)
    )


def made_up_targets(description: dict[str, Any], most: int) -> Batch | None:
    """A batch of at most `most` examples with no inputs, whose targets take every label."""
    targets = _tensors(description["targets"])
    if None in targets:
        return None
    labels = (
        len(_labels(*tensor[3])) for tensor in targets if tensor[3:] and tensor[2] is not None
    )
    return _batch(description, None, range(min(most, max([_FEWEST_TARGETS, *labels]))))


def in_the_form_of(batch: Batch, real: Batch) -> Batch:
    """`batch`, with its labels as `real` has them: named or not, in a column, or as floats."""
    labels, like = batch.targets, real.targets
    if is_labels(labels) and isinstance(like, Tensor) and labels[0].numel() == like[0].numel():
        labels = labels.to(like.dtype).view(len(batch), *like.shape[1:])
    key = real.label_key if isinstance(batch.inputs, dict) else batch.label_key
    return replace(batch, targets=labels, label_key=key)


def _batch(description: dict[str, Any], inputs: Any, numbers: range) -> Batch:
    targets = _filled(description["targets"], numbers)
    rows = torch.arange(len(numbers), device="cpu")
    return Batch(inputs, targets, rows, "a made-up example", description["label_key"])


def _extremes(leaf: Tensor) -> Tensor:
    """The least and greatest of real values, or the labels that are valid in every column."""
    if not leaf.numel() or leaf.is_complex() or leaf.layout != torch.strided:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    if leaf.is_floating_point():
        return torch.stack(leaf.detach().double().nan_to_num(0, 0, 0).aminmax()).cpu()
    # Columns may be tasks with different numbers of classes.
    labels = leaf.long().cpu().reshape(-1, leaf.shape[-1] if leaf.ndim > 1 else 1)
    tops = labels.amax(0)
    top = tops.masked_fill(tops < 0, tops.max()).min()
    valid: Tensor = labels[labels <= top].unique()
    return valid.double()


def _described(tree: Any, ranges: Any) -> Any:
    if isinstance(tree, dict):
        return ["dict", [[str(key), _described(value, ranges)] for key, value in tree.items()]]
    if type(tree) is tuple:
        return ["tuple", [_described(value, ranges) for value in tree]]
    seen, *_ = (*(next(ranges) for _ in leaves(tree)), None)
    if type(tree) is not Tensor or tree.layout != torch.strided:
        return ["none" if tree is None else "other", None]
    # Integers stay in a range that the example shows to be valid, so a mask stays all ones.
    is_whole = not (tree.is_floating_point() or tree.is_complex())
    top = min(max([0, *tree.long().unique().tolist()]), _VALUES) if is_whole else None
    plain = [list(tree.shape), str(tree.dtype).removeprefix("torch."), top]
    if seen is None or not len(seen):
        return ["tensor", plain]
    if top is None:
        return ["tensor", [*plain, [0 - _rounded(-float(seen[0])), _rounded(float(seen[-1]))]]]
    # The lowest and the highest may be marks for "ignore", far from the classes.
    return ["tensor", [*plain, [int(seen[0]), int(seen[-2:][0]), int(seen[-1])]]]


def _rounded(bound: float) -> float:
    """Down to three bits, so that it is no example's value, and is as valid as theirs."""
    fraction, exponent = math.frexp(max(bound, 0))
    return math.ldexp(math.floor(8 * fraction), exponent - 3)


def _labels(lowest: int, next_highest: int, highest: int) -> list[int]:
    inner = range(max(lowest + 1, 0), min(next_highest, max(lowest, 0) + _MOST_LABELS) + 1)
    return list(dict.fromkeys([*inner[:1], highest, lowest, *inner]))


def _tensors(description: Any) -> list[Any]:
    """The description of each tensor, and None for each thing that cannot be made up."""
    kind, content = description
    if kind in ("dict", "tuple"):
        parts = (value for _, value in content) if kind == "dict" else content
        return [tensor for part in parts for tensor in _tensors(part)]
    return [] if kind == "none" else [content]


def _filled(description: Any, numbers: range) -> Any:
    kind, content = description
    if kind == "dict":
        return {key: _filled(value, numbers) for key, value in content}
    if kind == "tuple":
        return tuple(_filled(value, numbers) for value in content)
    if kind != "tensor":
        return None
    shape, dtype, top, *seen = content
    if not shape:
        return _values(1, top, seen, 0)[0].to(getattr(torch, dtype))
    count = math.prod(shape)
    if top is not None and seen:
        steps = torch.arange(count * numbers.start, count * numbers.stop, device="cpu")
        labels = steps.new_tensor(_labels(*seen[0]))
        values = labels[steps % len(labels)]
    else:
        values = torch.cat([_values(count, top, seen, number) for number in numbers])
    return values.view(len(numbers), *shape[1:]).to(getattr(torch, dtype))


def _values(count: int, top: int | None, seen: list[list[float]], number: int) -> Tensor:
    steps = torch.arange(count, dtype=torch.float64, device="cpu")
    if top is not None:
        return top - steps % max(top, 1)
    if not (number and seen):
        return steps.sin() * 0.45 + 0.5
    # In turn the whole range, and the part near zero, where most of a long-tailed data set lies.
    low, high = (bound / (1 if number % 2 else 8) for bound in seen[0])
    return low + (high - low) * ((steps + number).sin() * 0.499 + 0.5)
