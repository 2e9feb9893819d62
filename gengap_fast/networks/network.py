"""A homogeneous network, with its weights scaled to any norms."""

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal, listed, require_number
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.model.runner import Forward, Prediction
from gengap_fast.networks.layers import (
    ChainLayer,
    NotHomogeneousError,
    perform_plainly,
    read_layers,
    run_layers,
)
from gengap_fast.networks.links import Link, find_links

Alpha = float | Sequence[float] | Mapping[str, float] | Tensor | np.ndarray[Any, Any]

_BATCH_BYTES = 64 << 20


class NotCoveredError(Refusal):
    pass


@contextlib.contextmanager
def whole_model_context(
    model: nn.Module,
    forward: Forward | None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
    progress: bool | None = False,
) -> Iterator[CallContext]:
    """A call context over all floating-point parameters, frozen ones included."""
    options = Options(
        forward, lambda _, p: p.is_floating_point(), batch_size, None, progress, False, collate_fn
    )
    with attempts_at(model, options) as attempts, open_context(model, options, attempts) as context:
        yield context


def folded_layers(context: CallContext, examples: Examples) -> list[ChainLayer]:
    return read_layers(context.runner, context.parameters, examples.first(2))[0]


@dataclass
class Network:
    """A model read as a homogeneous chain of layers. It is valid only while its context is open."""

    _context: CallContext
    layers: list[ChainLayer]
    links: list[Link]
    _before: str | None  # why no bound covers what comes before the first layer
    classes: int
    _examples_read: int

    @classmethod
    def read(cls, context: CallContext, examples: Examples) -> Self:
        """Finds the model's layers and links, and checks that they are a homogeneous chain."""
        batch = next(examples.shapes()).batch([0, -1][: context.options.batch_size])
        layers, prediction = read_layers(context.runner, context.parameters, batch)
        if not layers:
            raise NotHomogeneousError("no linear layer or convolution was seen to run.")
        if broken := [layer.name for layer in layers if not layer.weight.isfinite().all()]:
            raise Refusal(f"The weights of {listed(broken)} are not finite.")
        require_finite([("output", prediction.output.detach())], "{}", batch)
        links, before = find_links(context, batch, layers)
        network = cls(context, layers, links, before, prediction.output[0].numel(), len(batch))
        network._require_reproduced(batch, prediction.output.detach())
        return network

    @functools.cached_property
    def norms(self) -> list[float]:
        peaks = (float(layer.weight.abs().max()) or 1.0 for layer in self.layers)
        return [
            peak * float((x.weight / peak).norm())
            for peak, x in zip(peaks, self.layers, strict=True)
        ]

    def activations(self, layer: ChainLayer) -> int:
        """How many outputs `layer` has for one example."""
        return math.prod(layer.output_shape) // self._examples_read

    def require_covered(self) -> None:
        if reason := self.uncovered:
            raise NotCoveredError(f"The bound does not cover this architecture: {reason}.")

    @property
    def uncovered(self) -> str | None:
        return next(filter(None, (self._before, *(link.uncovered for link in self.links))), None)

    @property
    def unmet(self) -> tuple[str, ...]:
        """The theory's assumptions that these layers break: batch norm and biases."""
        found = []
        if any(layer.has_batch_norm for layer in self.layers):
            found.append("The theory has no batch norm. It is folded into the layers here.")
        if any(layer.bias is not None and layer.bias.any() for layer in self.layers):
            found.append("The theory has no biases, and the layers have some.")
        return tuple(found)

    def alphas(self, alpha: Alpha) -> list[float]:
        names = [layer.name for layer in self.layers]
        values: Any = alpha.tolist() if isinstance(alpha, Tensor | np.ndarray) else alpha
        if isinstance(values, numbers.Real):
            values = [values] * len(names)
        elif isinstance(values, Mapping) and values.keys() == set(names):
            values = [values[name] for name in names]
        if isinstance(values, Mapping | str) or np.shape(values) != (len(names),):
            raise Refusal(
                f"alpha must be a number, or have one entry for each of the {len(names)} layers: "
                f"{listed(names, 20)}."
            )
        return [require_number("alpha", value, above=0) for value in values]

    def normalized(self, alphas: Sequence[float]) -> list[ChainLayer]:
        """The layers scaled to the norms `alphas`.

        Each bias takes the scale of its layer's output, so no predicted class changes.
        """
        layers, scale = [], np.float64(1)
        with np.errstate(over="ignore"):
            for layer, link, norm, alpha in zip(
                self.layers, self.links, self.norms, alphas, strict=True
            ):
                ratio = alpha / norm if norm else 0.0
                scale *= ratio
                bias = None if layer.bias is None else layer.bias * float(scale)
                layers.append(replace(layer, weight=layer.weight * ratio, bias=bias))
                scale **= link.degree
        return layers

    def predictions(
        self, examples: Examples, layers: Sequence[ChainLayer]
    ) -> Iterator[tuple[Batch, Prediction, float]]:
        """Yields each batch, its float64 prediction with `layers`, and its largest input norm."""
        largest = max(map(self.activations, self.layers))
        size = self._context.options.batch_size or max(1, _BATCH_BYTES // (32 * largest))
        for batch in examples.by_shape().batches(size):
            prediction, radius = self._predict(batch, layers)
            require_finite([("output", prediction.output)], "{}", batch)
            yield batch, prediction, radius

    def _predict(self, batch: Batch, layers: Sequence[ChainLayer]) -> tuple[Prediction, float]:
        radii = []

        def produce(index: int, inputs: Tensor) -> Tensor:
            if index == 0:
                radii.append(float(inputs.detach().reshape(len(batch), -1).norm(dim=1).max()))
            return layers[index].function(inputs, layers[index].weight, layers[index].bias)

        prediction = run_layers(self._context, batch, layers, produce, perform_plainly)
        return prediction.with_output(prediction.output.detach()), radii[0]

    def _require_reproduced(self, batch: Batch, expected: Tensor) -> None:
        """Checks that the folded layers give the model's output, on each example alone."""
        for position in range(len(batch)):
            found = self._predict(batch.take([position]), self.layers)[0].output[0]
            if not (found - expected[position]).norm() <= 1e-8 * expected.norm():
                raise NotHomogeneousError(
                    "its layers alone do not give its output. Examples may interact, or a weight "
                    "depend on the data."
                )
