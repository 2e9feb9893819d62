"""Intercepts the calls in which a parameter meets the data."""

import contextlib
import functools
import itertools
import math
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from gengap_fast.common.tensors import is_wrapper
from gengap_fast.gradients.capture.expansions import EXPANSIONS
from gengap_fast.gradients.capture.footprint import Footprint, saving_hooks
from gengap_fast.gradients.capture.mixing.flow import Flow, Mixing
from gengap_fast.gradients.capture.origins import Origins
from gengap_fast.gradients.capture.rules import RULES
from gengap_fast.gradients.capture.rules.base import LayerCall
from gengap_fast.gradients.capture.rules.embedding import EmbeddingCall, is_one_number
from gengap_fast.gradients.capture.uses import Operand, Use
from gengap_fast.gradients.model.graph import refuse_inside_reentrant_checkpoint
from gengap_fast.gradients.model.standard_losses import STANDARD_LOSSES

# These take only a shape, a dtype or a device from their other arguments.
_LIKE = frozenset([Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as])
# These are taken to use only a shape, a dtype or a device from any of their arguments.
_CONSTANTS = frozenset([Tensor.new_ones, Tensor.new_zeros, Tensor.new_full, Tensor.new_tensor])
_IN_PLACE = frozenset([Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_])
_BROADCASTING = frozenset(
    getattr(o, k) for o in (torch, Tensor) for k in ("add", "sub", "mul", "div")
)
# Errors that mean another overload, or a mistake that the original function reports better.
_MISFITS = TypeError, ValueError, RuntimeError, IndexError


class Recorder(TorchFunctionMode):
    """Records the uses of parameters, without changing the tensors that a checkpoint saves.

    A call on parameters and constants alone makes another operand, which is captured where it
    meets the data. But one with an axis as long as the batch, such as an expanded class token, is
    guessed to have the examples' rows, unless its site is in `shared_sites`.
    """

    def __init__(
        self,
        origins: Origins,
        flow: Flow,
        examples: int,
        shared_sites: set[Hashable],
        copy_inputs: bool,
        reserve: Callable[[int], None],
    ) -> None:
        """`reserve` is told the bytes that the pass has made or is about to make."""
        super().__init__()
        self._footprint = Footprint(reserve)
        self._origins, self.flow = origins, flow
        self._examples = examples
        self._shared_sites = shared_sites
        self.copies_inputs = copy_inputs
        self.uses: list[Use] = []
        self.unruled: dict[str, str] = {}  # parameters that met the data in another function
        self.dtypes: set[torch.dtype] = set()  # of those that come from the data
        self.signature = 0  # of the functions that met the data, in order
        self.has_hooks = False  # which may do anything to a gradient
        self._is_stepping = self._is_expanding = False

    @property
    def output_bytes(self) -> int:
        """The bytes of the tensors that the pass has made and holds at once."""
        return self._footprint.total

    def is_weight(self, value: Any) -> bool:
        return self._origins.operand(value) is not None

    def is_part_of_parameter(self, value: Any) -> bool:
        return bool((operand := self._origins.operand(value)) and operand.view)

    @contextlib.contextmanager
    def steps(self) -> Iterator[None]:
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def unwatched(self, run: Callable[[], list[Tensor]], size: int) -> list[Tensor]:
        self._footprint.add(size)
        with torch._C.DisableTorchFunction():
            results = run()
        for tensor in results:
            self._origins.mark_as_data(tensor)
        return results

    def inputs_are_intact(self) -> bool:
        uses = (*self.uses, *self._origins.lookups.values())
        return all(getattr(use.call.input, "_version", None) == use.input_version for use in uses)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _opened(func)(*args, **kwargs)
        if func is F.scaled_dot_product_attention and torch.is_grad_enabled():
            args, kwargs = self._with_mask_by_example(*args, **kwargs)
        # A scalar index picks a view, such as an expert's weights, even if it comes from the data.
        is_pick = func is Tensor.__getitem__ and is_one_number(args[1])
        tensors = list(
            _tensors(args[:1] if func in _LIKE or is_pick else (*args, *kwargs.values()))
        )
        meets_data = func not in _CONSTANTS and any(map(self._origins.is_data, tensors))
        operands: dict[int, Operand] = {}
        if torch.is_grad_enabled() and (meets_data or func in RULES):
            operands = {id(t): found for t in tensors if (found := self._origins.operand(t))}
        elif not torch.is_grad_enabled() and any(map(self._origins.is_chosen, tensors)):
            refuse_inside_reentrant_checkpoint()

        call = _rule_call(func, args, kwargs, tensors, operands) if operands else None
        if call is None and operands and meets_data and func in EXPANSIONS:
            expanded = self._expanded(func, args, kwargs, tensors)
            if expanded is not None:
                self._follow(func, args, kwargs, tensors, list(_tensors((expanded,))))
                return expanded
        site = None
        if call is not None and call.weight is not None:
            self._footprint.expect(call.output_size * call.weight.itemsize)
        elif func in _BROADCASTING and len(tensors) == 2 and all(map(_is_plain, tensors)):
            axes = itertools.zip_longest(*(t.shape[::-1] for t in tensors), fillvalue=1)
            self._footprint.expect(math.prod(map(max, axes)) * tensors[0].itemsize)
        if call is not None and not meets_data:
            site = self._guessed_site(func, call, operands)
        if call is not None and (meets_data or site):
            output, use = self._record(call, func, args, kwargs, tensors, operands)
            use.guessed_site, meets_data = site, True
            self.uses.append(use)
            self._footprint.keep(output, call.input)
            self._origins.outputs.add(use.output[:2])
        elif isinstance(call, EmbeddingCall) and operands[id(call.weight)].edge is None:
            output, use = self._record(call, func, args, kwargs, tensors, operands)
            self._origins.lookups[use.output[:2]] = use
        else:
            output = func(*args, **kwargs)
        if operands and meets_data:
            self._note_unruled(func, call, operands)
        if meets_data:
            self.signature = hash((self.signature, func))
            self.has_hooks |= func is Tensor.register_hook

        outputs = list(_tensors((args[0] if func is Tensor.__setitem__ else output,)))
        if meets_data:
            self._follow(func, args, kwargs, tensors, outputs)
        if call is not None and meets_data:
            is_guessed = bool(site) and output.shape[:1] == (self._examples,)
            use.is_batch_first = is_guessed or self.flow.is_batch_first(output)
        for tensor in outputs:
            if meets_data:
                self._origins.mark_as_data(tensor)
                self.dtypes.add(tensor.dtype)
            if type(tensor) is Tensor and _is_plain(tensor) and not tensor._is_view():
                self._footprint.add(tensor.nbytes)
        return output

    def _expanded(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        if not all(_is_plain(t) and not t.is_complex() and t.numel() for t in tensors):
            return None
        # A checkpoint reruns the original function and expects the same saved tensors. So the
        # expansion saves its tensors apart, and the original function runs too.
        is_hooked = saving_hooks() is not None
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        was_expanding, self._is_expanding = self._is_expanding, True
        try:
            with self, keeping if is_hooked else contextlib.nullcontext():
                output = EXPANSIONS[func](self, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except _MISFITS:
            return None
        finally:
            self._is_expanding = was_expanding
        if is_hooked and output is not None:
            func(*args, **kwargs)
        return output

    def _follow(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        # A model's own loss is a mean over the batch, and is split by example elsewhere.
        is_followed = not self._is_expanding and func not in STANDARD_LOSSES
        if is_followed and self.flow.mixing < Mixing.POSSIBLE:
            self.flow.note(getattr(func, "__name__", ""), (args, kwargs), tensors, outputs)

    def _with_mask_by_example(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Broadcasts a learned attention bias over the batch by an addition, which has a rule."""
        if query.ndim > 2 and self._origins.is_data(query) and self._origins.operand(attn_mask):
            zeros = attn_mask.new_zeros(len(query), *[1] * (query.ndim - 1))
            self._origins.mark_as_data(zeros)
            self.flow.note("zeros_like", ((query,), {}), [query], [zeros])
            attn_mask = self.__torch_function__(torch.add, (), (zeros, attn_mask))
        return (query, key, value, attn_mask, *args), kwargs

    def _guessed_site(self, func: Any, call: LayerCall, operands: dict[int, Operand]) -> Hashable:
        if operands.keys() - {id(call.weight), id(call.bias)}:
            return None
        site = func, *(name for operand in operands.values() for name in operand.names)
        shape = call.row_shape
        # The batch axis may be flattened with another, in data that is no longer marked as data.
        may_be_joined = (
            len(shape) == 1 and call.input is not None and call.input.is_floating_point()
        )
        if self._examples not in shape and not (may_be_joined and shape[0] % self._examples == 0):
            if self._examples > 1:
                self._shared_sites.add(site)
            return None
        return None if site in self._shared_sites else site

    def _record(
        self,
        call: LayerCall,
        func: Callable[..., Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        operands: dict[int, Operand],
    ) -> tuple[Tensor, Use]:
        others = list(tensors)
        for own in (call.weight, call.bias):
            if id(own) in operands:
                # Once only: in `w * w`, the other use is still to be accounted for.
                del others[[id(tensor) for tensor in others].index(id(own))]
        upstream = [get_gradient_edge(tensor) for tensor in others if tensor.requires_grad]
        is_copied = func in _IN_PLACE or (self.copies_inputs and not self._is_stepping)
        if call.input is not None and is_copied:
            original, call.input = call.input, call.input.clone()
            if func not in _IN_PLACE:
                # So that autograd saves the copy too.
                args = tuple(call.input if value is original else value for value in args)
                kwargs = {k: call.input if v is original else v for k, v in kwargs.items()}
        output = func(*args, **kwargs)
        if output._is_view() and not self._is_stepping:
            # An in-place operation on a view would cut its edge out of the graph.
            output = output.clone()
        weight, bias = (operands.get(id(tensor)) for tensor in (call.weight, call.bias))
        edge, version = get_gradient_edge(output), getattr(call.input, "_version", None)
        return output, Use(
            call, weight, bias, edge, output.shape, upstream, version, self._is_stepping
        )

    def _note_unruled(
        self, func: Any, call: LayerCall | None, operands: dict[int, Operand]
    ) -> None:
        for key in operands.keys() - ({id(call.weight), id(call.bias)} if call else set()):
            for name in operands[key].names:
                self.unruled.setdefault(name, getattr(func, "__name__", str(func)))


def _rule_call(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    operands: dict[int, Operand],
) -> LayerCall | None:
    if func not in RULES or not all(_is_plain(t) and not t.is_complex() for t in tensors):
        return None
    if not all(operand.shape.numel() for operand in operands.values()):
        return None
    if func in _IN_PLACE and (args[0]._is_view() or id(args[0]) in operands):
        return None
    try:
        call = RULES[func](lambda value: id(value) in operands, *args, **kwargs)
    except _MISFITS:
        return None
    is_covered = call is not None and (id(call.weight) in operands or id(call.bias) in operands)
    return call if is_covered else None


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


@functools.cache
def _opened(func: Any) -> Any:
    """A copy of a torch function without its dispatch check, so its inner calls are recorded."""
    namespace = {**func.__globals__, "has_torch_function": lambda _: False}
    opened = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__)
    opened.__kwdefaults__ = func.__kwdefaults__
    return opened


def _is_plain(tensor: Tensor) -> bool:
    """Not sparse or nested, and not a wrapper that vmap or the like has put round the values."""
    if is_wrapper(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
