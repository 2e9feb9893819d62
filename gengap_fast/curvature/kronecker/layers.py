"""Which weights are Kronecker blocks, and the pass that gathers their factors.

A block is a weight that is one call of a layer whenever an example runs alone. So it depends on the
model, and not on how a batch happened to be sorted, cut into chunks or routed.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor

from gengap_fast.common.memory import memory_budget
from gengap_fast.curvature.kronecker.moments import Detail, LayerMoments
from gengap_fast.curvature.kronecker.positions import Yardstick, read_masks
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.algebra.terms import FactoredGradient, Form, Gradients
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.lessons import Lessons
from gengap_fast.gradients.engine.live import LiveGradients, Pass
from gengap_fast.gradients.engine.placement import Take


def gather_moments(
    live: LiveGradients, first_pass: Pass, has_lead: bool, detail: Detail
) -> Iterator[dict[str, LayerMoments]]:
    """Yields the blocks' moments by weight name, in the model's order.

    Each pass over the data gathers as many as fit on the device. With `has_lead`, the first
    component only shows which rows have a gradient.
    """
    for number, chosen in enumerate(_groups(live, detail)):
        gatherer = _Gatherer(live, has_lead, chosen, detail)
        with live.context.placement.collecting(gatherer.take) as send:
            for batch, components in live.each("Kronecker factors") if number else first_pass:
                gatherer.add(batch, components, send)
        moments = gatherer.joined()
        del gatherer, send
        yield moments


def _groups(live: LiveGradients, detail: Detail) -> Iterator[set[str]]:
    context, terms = live.context, live.plan.sample.outer
    placement = context.placement
    devices = {placement.device_of(name) for name in context.parameters}
    room = min(context.ranks.gather(min(memory_budget(None, device) for device in devices)))
    chosen: set[str] = set()
    sizes = Counter[object]()
    for name, weight in context.parameters.items():
        groups, *sides = terms[name].shape if name in terms else (1, *_sides(weight.shape))
        own = 8 * groups * sum(math.prod(detail.sums_shape(side)) for side in sides)
        if own and (size := sizes[placement.place_of(name)]) and size + own > room:
            yield chosen
            chosen, sizes = set(), Counter()
        chosen.add(name)
        sizes[placement.place_of(name)] += own
    yield chosen


def _sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The output and input sizes of a weight that the first examples did not use, if a matrix."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else ()


class _Gatherer:
    def __init__(
        self, live: LiveGradients, has_lead: bool, chosen: set[str], detail: Detail
    ) -> None:
        self._chosen, self._detail, context = chosen, detail, live.context
        self._context, self._fisher, self._has_lead = context, live.objective, has_lead
        self._alone = Capture(context.runner, context.parameters, Lessons())
        self._alone.wants_factors = True
        self._moments: dict[str, LayerMoments] = {}
        self._irregular: set[str] = set()
        self._yardstick = Yardstick(live.plan.sample)

    def add(self, batch: Batch, components: Iterator[Gradients], send: Take) -> None:
        first = next(components)
        layers, others = sorted_out(first)
        doubtful = others - self._irregular
        for position in range(len(batch)):
            # One example settles those that are no layers at all, such as a norm's gain.
            if doubtful <= self._irregular:
                break
            self._add_alone(batch.take([position]), doubtful, send)
        self._add_components(
            {k: v for k, v in layers.items() if k not in doubtful}, first, components, send
        )

    def take(
        self, terms: dict[str, FactoredGradient], is_first: bool, scales: Tensor | None
    ) -> None:
        """Adds one component's terms to the moments."""
        for name, masks in read_masks(terms, self._yardstick, scales).items():
            moments = self._moments_of(name, terms[name].form)
            if terms[name].form != moments.form:
                self._irregular.add(name)
                continue
            if is_first:
                moments.add_inputs(terms[name], masks)
            if not (is_first and self._has_lead):
                moments.add_gradients(terms[name], masks)

    def joined(self) -> dict[str, LayerMoments]:
        """The moments of the weights that are blocks on every rank, summed over the ranks."""
        context, irregular = self._context, set()
        forms = {name: moments.form for name, moments in self._moments.items()}
        for others, found in context.ranks.gather((dict(forms), self._irregular)):
            irregular |= found | {
                k for k, form in others.items() if forms.setdefault(k, form) != form
            }
        owners = Counter(form.bias for form in forms.values() if form.bias)
        irregular |= {bias for bias, count in owners.items() if count > 1}
        regular = {}
        for name in context.parameters:
            if (
                name in forms
                and name in self._chosen
                and irregular.isdisjoint((name, forms[name].bias))
            ):
                regular[name] = self._moments_of(name, forms[name])
                regular[name].join(context.ranks, context.placement.peers)
        return regular

    def _moments_of(self, name: str, form: Form) -> LayerMoments:
        if name not in self._moments:
            device = self._context.placement.device_of(name)
            self._moments[name] = LayerMoments(form, device, self._detail)
        return self._moments[name]

    def _add_alone(self, example: Batch, doubtful: set[str], send: Take) -> None:
        trace = self._alone.trace(example, self._fisher)
        component, first = next(found := self._alone.gradients(trace, self._fisher))
        components = (gradients for _, gradients in found)
        layers, others = sorted_out(first)
        # A rule that failed its check in a batch may hold for an example alone, or fail there too.
        if not doubtful.isdisjoint(self._context.attempts.lessons.looped - self._irregular):
            others |= self._context.verifier.differing_alone(trace, component, first)
        self._irregular |= others
        layers = {k: term for k, term in layers.items() if not doubtful.isdisjoint((k, term.bias))}
        doubtful.update(layers)
        self._add_components(layers, first, components, send)
        for name in layers.keys() & self._moments.keys():
            self._moments[name].is_selective = True

    def _add_components(
        self,
        layers: dict[str, FactoredGradient],
        first: Gradients,
        later: Iterator[Gradients],
        send: Take,
    ) -> None:
        """Adds to the moments: `layers` from the objective's `first` component, then `later`."""
        layers = {name: term for name, term in layers.items() if name not in self._irregular}
        for name, term in layers.items():
            self._moments_of(name, term.form)
        send(self._in_form(layers, layers), True, self._yardstick.scales(first))
        for gradients in later if layers else ():
            send(self._in_form(layers, gradients.outer), False, None)

    def _in_form(
        self, names: Collection[str], terms: Mapping[str, FactoredGradient]
    ) -> dict[str, FactoredGradient]:
        """The named terms that this pass gathers. One that has another form is no block."""
        self._irregular.update(
            k for k in names if k not in terms or terms[k].form != self._moments[k].form
        )
        return {k: terms[k] for k in names if k in self._chosen and k not in self._irregular}


def sorted_out(gradients: Gradients) -> tuple[dict[str, FactoredGradient], set[str]]:
    """Splits gradients into the factored ones of layers, and the names of all other parameters."""
    layers = {name: term for name, term in gradients.outer.items() if term.is_layer}
    return layers, set(gradients.names()).difference(layers, (t.bias for t in layers.values()))
