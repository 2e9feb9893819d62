"""Adds up the terms of all uses into each parameter's gradient, factored where it can be."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.algebra.stacks import StackRows
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients, Lookup, are_one_matrix
from gengap_fast.gradients.capture.rules.base import Term
from gengap_fast.gradients.capture.uses import Operand, Use, View


class Assembly:
    """Collects the gradient terms of one batch's recorded calls, and sums them by parameter.

    Parameters in `slow` take the fallback, so their terms are dropped. A stack of matrices whose
    members get very unequal numbers of rows is formed, unless `wants_factors`. `reserve` is told
    the bytes that its factors then take.
    """

    def __init__(
        self,
        count: int,
        parameters: Mapping[str, Tensor],
        slow: Collection[str],
        wants_factors: bool,
        reserve: Callable[[int], None],
    ) -> None:
        self._wants_factors, self._reserve, self._padded = wants_factors, reserve, 0
        self._stacks: dict[str, Tensor] = {}  # formed, from their members
        self._count = count
        self._parameters = parameters
        self._slow = slow
        self._outers: dict[str, list[FactoredGradient]] = defaultdict(list)
        self._lookups: dict[str, list[Lookup]] = defaultdict(list)
        self._members: dict[str, dict[tuple[int, int], list[FactoredGradient]]] = defaultdict(dict)
        self._steps = Counter[str]()
        self._dense: dict[str, Tensor] = {}
        self._derived: dict[tuple[object, int], tuple[Operand, Tensor]] = {}

    def add(self, use: Use, inputs: Tensor | None, gradients: Tensor) -> None:
        terms = use.call.terms(inputs, gradients)
        weight, bias = (terms, None) if isinstance(terms, FactoredGradient) else terms
        if isinstance(terms, FactoredGradient) and use.bias:
            if self._is_parameter(use.weight) and (name := self._is_parameter(use.bias)):
                weight = replace(terms, bias=name)
            else:
                bias = terms.bias_gradients().flatten(1)
        if use.is_step and (name := self._is_parameter(use.weight)):
            self._steps[name] += 1
        for operand, term in ((use.weight, weight), (use.bias, bias)):
            if operand and term is not None:
                self._add_term(operand, term)

    def gradients(self, routed: Mapping[str, bool]) -> Gradients:
        """The summed gradients. `routed` says of such weights whether each row showed its owner."""
        self._pull_back()
        self._join_layers()
        result = Gradients(self._count)
        biases = [term.bias for terms in self._outers.values() for term in terms]
        for terms in self._outers.values():
            for index, term in enumerate(terms):
                if (bias := term.bias) and (
                    len(terms) > 1 or biases.count(bias) > 1 or self._has_other_terms(bias)
                ):
                    self._add_dense(bias, term.bias_gradients().flatten(1))
                    terms[index] = replace(term, bias=None)
        for name in dict.fromkeys((*self._outers, *self._lookups)):
            outers, lookups = self._outers.get(name, []), self._lookups.get(name, [])
            parts: list[FactoredGradient | Lookup] = [*outers, *lookups]
            if name in self._dense or (len(parts) > 1 and not are_one_matrix(outers, lookups)):
                for part in parts:
                    self._add_dense(name, part.formed())
                    if isinstance(part, FactoredGradient) and part.bias:
                        self._add_dense(part.bias, part.bias_gradients().flatten(1))
                continue
            if lookups:
                result.lookups[name] = Lookup.joined(lookups)
            if outers:
                term = FactoredGradient.joined(outers)
                # An example's only row counts in a curvature even with no gradient.
                is_whole = routed.get(name, True) or term.is_stack or term.gradients.shape[3] > 1
                is_layer = term.is_layer and not lookups and is_whole
                result.outer[name] = replace(term, is_layer=is_layer, has_filler=name in routed)
        result.dense = self._dense
        return result

    def _join_layers(self) -> None:
        """The steps of a recurrent layer, and the members of a stack, become one term each."""
        for name, count in self._steps.items():
            terms = self._outers.get(name, [])
            if len(terms) == count and all(map(terms[0].matches, terms)):
                terms[:] = [
                    replace(FactoredGradient.joined(terms), bias=terms[0].bias, is_layer=True)
                ]
        for name, members in self._members.items():
            if len({(term.form, at[1]) for at, terms in members.items() for term in terms}) == 1:
                joined = {at[0]: FactoredGradient.joined(terms) for at, terms in members.items()}
                _, count = next(iter(members))
                most = max(term.inputs.nbytes + term.gradients.nbytes for term in joined.values())
                if self._stays_factored(_is_smaller_formed(joined.values(), count), count * most):
                    self._outers[name].append(FactoredGradient.stacked(joined, count))
                    continue
            for member, terms in members.items():
                for term in terms:
                    self._add_member(name, member, term.formed())
        for name, values in self._stacks.items():
            self._add_dense(name, values)

    def _stays_factored(self, is_smaller_formed: bool, size: int) -> bool:
        if is_smaller_formed and self._wants_factors:
            self._padded += size
            self._reserve(self._padded)
        return self._wants_factors or not is_smaller_formed

    def _add_member(self, name: str, member: tuple[int, int], values: Tensor) -> None:
        (number, count), size = member, values.shape[1]
        if name not in self._stacks:
            self._stacks[name] = values.new_zeros(self._count, count * size)
        self._stacks[name][:, number * size : (number + 1) * size] += values

    def _is_parameter(self, operand: Operand | None) -> str | None:
        view = operand and operand.view
        is_whole = view and view.rows_around == (0, 0) and not view.member
        return view.name if view and is_whole and view.name not in self._slow else None

    def _has_other_terms(self, name: str) -> bool:
        return name in self._dense or name in self._outers or name in self._lookups

    def _add_term(self, operand: Operand, term: Term) -> None:
        view = operand.view
        if isinstance(term, StackRows) and view and view == View(view.name, view.transposed):
            term, view = term._replace(transposed=not view.transposed), View(view.name)
            if not self._stays_factored(term.is_smaller_formed, term.factored_bytes):
                self._add_dense(view.name, term.formed())
                return
            term = term.factored()
        if view is None:
            key, formed = operand.edge[:2], _formed(term)
            earlier = self._derived.get(key)
            self._derived[key] = operand, formed + earlier[1] if earlier else formed
        elif view.name in self._slow:
            return
        elif isinstance(term, FactoredGradient) and (placed := _placed(term, view)):
            if view.member:
                self._members[view.name].setdefault(view.member, []).append(placed)
            else:
                self._outers[view.name].append(placed)
        elif isinstance(term, Lookup) and view == View(view.name):
            self._lookups[view.name].append(term)
        else:
            values = _formed(term).view(self._count, *operand.shape)
            values = values.mT if view.transposed else values
            if any(view.rows_around):
                values = F.pad(values.reshape(*values.shape[:2], -1), (0, 0, *view.rows_around))
            if view.member:
                self._add_member(view.name, view.member, values.reshape(self._count, -1))
            else:
                self._add_dense(view.name, values.reshape(self._count, -1))

    def _add_dense(self, name: str, values: Tensor) -> None:
        if name not in self._slow:
            self._dense[name] = self._dense[name] + values if name in self._dense else values

    def _pull_back(self) -> None:
        """Backpropagates computed operands' gradients to their parameters, example by example."""
        if not self._derived:
            return
        operands, formed = zip(*self._derived.values(), strict=True)
        self._derived = {}
        leaves = list(dict.fromkeys(name for operand in operands for name in operand.leaves))
        lookups = list(dict.fromkeys(use for operand in operands for use in operand.lookups))
        # A leaf's gradient takes in every path to it, so its lookups must not count again.
        lookups = [use for use in lookups if use.names[0] not in leaves]
        wanted = [*(self._parameters[name] for name in leaves), *(use.output for use in lookups)]
        shapes = [self._parameters[name].shape for name in leaves]
        shapes += [use.output_shape for use in lookups]
        found = [formed[0].new_zeros(self._count, *shape) for shape in shapes]
        for example in range(self._count):
            seeds = [
                values[example].view(operand.shape).to(operand.device, operand.dtype)
                for operand, values in zip(operands, formed, strict=True)
            ]
            edges = [operand.edge for operand in operands]
            parts = torch.autograd.grad(edges, wanted, seeds, retain_graph=True, allow_unused=True)
            for out, part in zip(found, parts, strict=True):
                if part is not None:
                    out[example] = part.to_dense()
        for name, values in zip(leaves, found, strict=False):
            self._add_dense(name, values.view(self._count, -1))
        for use, values in zip(lookups, found[len(leaves) :], strict=True):
            indices = use.call.input_rows()
            assert indices is not None
            indices = indices.to(values.device).expand(self._count, -1)
            self.add(use, indices, values.view(self._count, use.rows, -1))


def _is_smaller_formed(members: Collection[FactoredGradient], count: int) -> bool:
    """Whether a stack's gradient is smaller formed than as factors that are mostly padding."""
    rows, (_, q, p) = [term.positions for term in members], next(iter(members)).shape
    return count * max(rows) > 2 * sum(rows) and max(rows) * (q + p) > q * p


def _formed(term: Term) -> Tensor:
    return term if isinstance(term, Tensor) else term.formed()


def _placed(term: FactoredGradient, view: View) -> FactoredGradient | None:
    """Converts a term for `view` to one for the whole parameter. None if it must be formed."""
    if view == View(view.name):
        return term
    if not term.is_linear:
        return None
    term = replace(term, transposed=term.transposed != view.transposed)
    if not any(view.rows_around):
        return term
    if term.shape[1] == 1:
        return None
    if term.transposed:
        return replace(term, is_layer=False, inputs=F.pad(term.inputs.mT, view.rows_around).mT)
    return replace(term, is_layer=False, gradients=F.pad(term.gradients.mT, view.rows_around).mT)
