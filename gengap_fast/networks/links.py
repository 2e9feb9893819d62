"""What lies between one layer and the next, and whether it is homogeneous.

That is found by running it: each layer's output is replaced by noise, and then by multiples of that
noise, which must scale the next layer's input by a power of the same multiple.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gengap_fast.common.messages import listed
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.model.graph import nodes_under
from gengap_fast.networks.gains import Growth, growth_of
from gengap_fast.networks.layers import (
    ChainLayer,
    FunctionCall,
    NotHomogeneousError,
    perform_plainly,
    run_layers,
)

# Far from 1 both ways, to meet a cap such as ReLU6's whatever the data.
_MULTIPLES = (2.0**20, 2.0**-20)


class Link(NamedTuple):
    """From a layer's output to the next one's input, or to the model's output."""

    degree: int
    gain: float  # as in `Growth`
    operations: tuple[str, ...]
    uncovered: str | None  # why no bound holds, in which case `gain` means nothing


class _Trial:
    """One pass with noise in place of the layers' outputs."""

    def __init__(
        self, context: CallContext, batch: Batch, layers: Sequence[ChainLayer], multiple: float
    ) -> None:
        self._layers, self._multiple = layers, multiple
        self._generator = torch.Generator().manual_seed(0)
        self._signal: dict[int, Tensor] = {}
        self.noises: list[Tensor] = []
        self.inputs: list[Tensor] = []
        self.steps: list[list[tuple[str, Growth | None]]] = [[] for _ in range(len(layers) + 1)]
        self.inputs.append(run_layers(context, batch, layers, self._produce, self._perform).output)

    def _produce(self, index: int, inputs: Tensor) -> Tensor:
        self.inputs.append(inputs)
        noise = torch.randn(
            self._layers[index].output_shape, generator=self._generator, device="cpu"
        )
        self.noises.append(noise.to(inputs.device).requires_grad_())
        output = self.noises[-1] * self._multiple
        self._signal = {id(output): output}
        return output

    def _perform(self, layers_run: int, call: FunctionCall) -> Any:
        operands = [x for x in tree_leaves((call.args, call.kwargs)) if id(x) in self._signal]
        if operands and layers_run == len(self._layers) and call.name == "log_softmax":
            # Cross-entropy takes one anyway, so the logits are the network's output.
            return operands[0]
        result = perform_plainly(layers_run, call)
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.requires_grad]
        if (operands and tensors) or (not layers_run and call.name == "batch_norm"):
            self._signal |= {id(tensor): tensor for tensor in tensors}
            is_wanted = operands and self._multiple == 1
            growth = growth_of(call, operands, tensors[0]) if is_wanted else None
            self.steps[layers_run].append((call.name, growth))
        return result


def find_links(
    context: CallContext, batch: Batch, layers: Sequence[ChainLayer]
) -> tuple[list[Link], str | None]:
    """The link after each layer, and why no bound covers what precedes the first, or None."""
    plain, *scaled = (_Trial(context, batch, layers, multiple) for multiple in (1.0, *_MULTIPLES))
    names = {id(parameter): name for name, parameter in context.parameters.items()}
    noises = {id(noise): index for index, noise in enumerate(plain.noises)}

    def leaves_of(position: int) -> tuple[list[int], list[str]]:
        nodes = nodes_under([plain.inputs[position].clone()])
        found = [node.variable for node in nodes if hasattr(node, "variable")]
        if wide := [
            names[id(x)]
            for x in found
            if id(x) in names and x.ndim > 1 and x.numel() > max(x.shape)
        ]:
            raise NotHomogeneousError(
                f"{listed(sorted(wide))} is not the weight of a linear layer or a convolution."
            )
        sources = sorted(noises[id(x)] for x in found if id(x) in noises)
        return sources, sorted(names[id(x)] for x in found if id(x) in names)

    _, learned = leaves_of(0)
    before = f"{listed(learned)} is learned outside the layers" if learned else None
    if plain.steps[0]:
        before = "a batch norm comes before the first layer"
    links = []
    for index, layer in enumerate(layers):
        end = repr(layers[index + 1].name) if index + 1 < len(layers) else "the output"
        operations = tuple(dict.fromkeys(name for name, _ in plain.steps[index + 1]))
        where = f"between {layer.name!r} and {end}"
        sources, learned = leaves_of(index + 1)
        if sources != [index]:
            raise NotHomogeneousError(f"there is a skip connection or a branch {where}.")
        degree = _degree(plain.inputs[index + 1], [trial.inputs[index + 1] for trial in scaled])
        if degree is None:
            raise NotHomogeneousError(
                f"what lies {where} ({', '.join(operations)}) does not scale with its input. "
                f"{_advice(operations, end)}"
            )
        growth, uncovered = Growth(), None
        for name, step in plain.steps[index + 1]:
            growth = growth.then(step or Growth())
            uncovered = uncovered or (None if step else f"the gain of {name} {where} is not known")
        if learned:
            uncovered = f"{listed(learned)} is learned outside the layers"
        elif growth.degree != degree:
            uncovered = uncovered or f"the gain of what lies {where} is not known"
        links.append(Link(degree, growth.gain, operations, uncovered))
    return links, before


def _degree(plain: Tensor, scaled: Sequence[Tensor]) -> int | None:
    """The k for which the multiples gave c^k times the plain result, if there is one."""
    plain, size = plain.detach(), float(plain.detach().norm())
    ratio = float(scaled[0].detach().norm()) / size if size else math.nan
    if not 0 < ratio < math.inf or (degree := round(math.log(ratio, _MULTIPLES[0]))) < 1:
        return None
    errors = (
        (values.detach() / multiple**degree - plain).norm()
        for values, multiple in zip(scaled, _MULTIPLES, strict=True)
    )
    return degree if all(error <= 1e-10 * size for error in errors) else None


def _advice(operations: Sequence[str], end: str) -> str:
    if "batch_norm" in operations:
        return "Batch norm needs running statistics, and must follow its layer directly."
    if "add" in operations:
        return "It may add a skip connection, or a constant."
    if end == "the output":
        return "Pass forward= to get the logits."
    return "ReLU, leaky ReLU, pooling and powers do."
