"""`einsum`, as products of the data with one weight at a time."""

import itertools
import math
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.gradients.capture.expansions.host import Host
from gengap_fast.gradients.capture.expansions.stacks import MOST_MEMBERS, are_too_many


class _Labelled(NamedTuple):
    values: Tensor
    labels: str

    def ordered(self, labels: str) -> Tensor:
        """The values with their axes in the order of `labels`, summed over all other axes."""
        return torch.einsum(f"{self.labels}->{labels}", self.values)


def einsum(host: Host, equation: str, *operands: Any) -> Tensor | None:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    inputs, output = _spelled_out(equation, tensors)
    pairs = [
        pair for t, k in zip(tensors, inputs, strict=True) for pair in zip(k, t.shape, strict=True)
    ]
    sizes = dict(pairs)
    if len(set(pairs)) > len(sizes) or any(len(set(labels)) < len(labels) for labels in inputs):
        return None  # It broadcasts, or takes a diagonal.
    parts = list(map(_Labelled, tensors, inputs))
    weights = [part for part in parts if host.is_weight(part.values)]
    data = [part for part in parts if not host.is_weight(part.values)]

    def needed(labels: Iterable[str], later: Sequence[_Labelled]) -> str:
        wanted = output + "".join(weight.labels for weight in later)
        return "".join(dict.fromkeys(label for label in labels if label in wanted))

    labels = needed("".join(part.labels for part in data), weights)
    joint = f"{','.join(part.labels for part in data)}->{labels}"
    result: _Labelled | None = _Labelled(torch.einsum(joint, *(x for x, _ in data)), labels)
    while weights and result:
        weight = weights.pop(0)
        result = _times(host, result, weight, needed(result.labels + weight.labels, weights), sizes)
    if result is None:
        return None
    # The caller may go on with view(), so the strides must be torch's.
    with torch._C.DisableTorchFunction():
        like = torch.einsum(equation, *(torch.empty_like(t, device="meta") for t in tensors))
    stored = "".join(sorted(output, key=lambda label: -like.stride(output.index(label))))
    return _Labelled(result.ordered(stored).contiguous(), stored).ordered(output)


def _spelled_out(equation: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the output, with letters for an ellipsis."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    inputs, most = [], 0
    for labels, tensor in zip(left.split(","), tensors, strict=True):
        hidden = tensor.ndim - len(labels.replace("...", ""))
        inputs.append(labels.replace("...", spare[:hidden][::-1]))
        most = max(most, hidden)
    if not arrow:
        output = "..." + "".join(sorted(k for k in left if k.isalpha() and left.count(k) == 1))
    return inputs, output.replace("...", spare[:most][::-1])


def _times(
    host: Host, data: _Labelled, weight: _Labelled, kept: str, sizes: dict[str, int]
) -> _Labelled | None:
    """Contracts `data` with one weight by calls that have a rule, or returns None.

    Each axis of the weight is summed with the data's ("p"), new ("q"), or shared with it ("s").
    """
    kinds = {k: "q" if k not in data.labels else "s" if k in kept else "p" for k in weight.labels}
    rows = "".join(label for label in data.labels if label not in kinds)

    def those(labels: str, of: str) -> str:
        return "".join(label for label in labels if kinds[label] in of)

    def shape(*labels: str) -> list[int]:
        return [sizes[label] for part in labels for label in part]

    def size(labels: str) -> int:
        return math.prod(shape(labels))

    if not those(weight.labels, "p"):
        spread = [1 if kinds[label] == "q" else sizes[label] for label in weight.labels]
        values = data.ordered(rows + those(weight.labels, "s")).reshape(*shape(rows), *spread)
        return _Labelled(values * weight.values, rows + weight.labels)

    # The last axes make a matrix, and the others a stack of them. So the weight stays a view.
    runs = ["".join(run) for _, run in itertools.groupby(weight.labels, kinds.__getitem__)]
    last = list(itertools.takewhile(lambda run: kinds[run[0]] != "s", runs[:-3:-1]))
    matrix = "".join(reversed(last))
    stack, values = weight.labels.removesuffix(matrix), weight.values
    if not those(matrix, "p") or size(stack) > MOST_MEMBERS:
        stack, matrix = (
            those(weight.labels, "s"),
            those(weight.labels, "q") + those(weight.labels, "p"),
        )
        values = weight.ordered(stack + matrix)
    p, q, own = those(matrix, "p"), those(matrix, "q"), those(stack, "sp")
    inputs = data.ordered(own + rows + p).reshape(-1, *shape(rows), size(p)).unbind()
    if matrix.startswith(p):
        members = values.reshape(-1, size(p), size(q))
    else:
        members = values.reshape(-1, size(q), size(p)).mT
    if are_too_many(host, members):
        return None
    numbers = torch.arange(len(inputs), device="cpu").view(
        [sizes[k] if k in own else 1 for k in stack]
    )
    chosen = numbers.expand(shape(stack)).flatten().tolist()
    products = torch.stack(
        [inputs[k] @ member for k, member in zip(chosen, members.unbind(), strict=True)]
    )
    whole = _Labelled(products.reshape(shape(stack, rows, q)), stack + rows + q)
    labels = "".join(label for label in whole.labels if label in kept)
    return _Labelled(whole.ordered(labels), labels)
