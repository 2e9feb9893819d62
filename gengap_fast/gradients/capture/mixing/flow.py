"""Follows the examples' axis from call to call, and rates how far a pass may mix examples.

The rating only decides how much is tested. It never refuses a model.
"""

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gengap_fast.gradients.capture.mixing import functions
from gengap_fast.gradients.capture.mixing.functions import Known
from gengap_fast.gradients.capture.mixing.places import (
    Place,
    Pooled,
    Rows,
    broadcast,
    indexed,
    restrided,
)

Call = tuple[Sequence[Any], dict[str, Any]]


class Mixing(enum.IntEnum):
    NONE = 0  # every call is known to keep the examples apart
    ROUTING = 1  # rows are picked, reordered or counted, as for experts and packed sequences
    POSSIBLE = 2  # a value from several examples, or from an unknown call, meets their rows


class Flow:
    def __init__(self, count: int, inputs: Sequence[Tensor], has_rows: bool) -> None:
        """Without `has_rows`, as for graphs, the inputs' first axis is not the examples'."""
        self._count, self._has_compared_floats = count, False
        self._places: dict[int, tuple[weakref.ref[Tensor], Place]] = {}
        self.mixing = Mixing.NONE if has_rows or count == 1 or not inputs else Mixing.ROUTING
        for tensor in inputs if has_rows and count > 1 else ():
            self._put(tensor, Rows(0) if tensor.ndim else None)

    def place_of(self, value: Any) -> Place | None:
        # The weak reference is checked too, as Python may have reused the id.
        entry = self._places.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def is_batch_first(self, tensor: Tensor) -> bool:
        inner, remainder = divmod(len(tensor), self._count) if tensor.ndim else (0, 1)
        return not remainder and self.place_of(tensor) == Rows(0, inner)

    def note(self, name: str, call: Call, tensors: list[Tensor], outputs: list[Tensor]) -> None:
        """Places the `outputs` of a call that read the values of `tensors`."""
        if not (placed := [(t, place) for t in tensors if (place := self.place_of(t))]):
            return
        function = functions.known(name)
        if not outputs and function.name in functions.EXITS:
            self._note_exit(function.name, *placed[0])
        for number, output in enumerate(outputs):
            # Most calls leave the rows where they are, and need no more thought.
            if function.is_pointwise and _keeps_rows(placed, output):
                self._put(output, placed[0][1])
                continue
            try:
                place = self._place(function, call, placed, output, number)
            except (TypeError, ValueError, LookupError, RuntimeError):
                # An overload, or a kind of tensor, that the rules were not written for.
                place = Pooled.STATISTIC
            if isinstance(place, Rows) and not 0 <= place.axis < output.ndim:
                place = Pooled.STATISTIC
            self._rate(function.name, placed, output, place)
            self._put(output, place)

    def end(self, outputs: Sequence[Tensor]) -> None:
        """Rates a pass whose rows were lost on the way, as in TorchScript."""
        places = [self.place_of(output) for output in outputs if output.ndim]
        if self._places and places and not any(isinstance(place, Rows) for place in places):
            self.mixing = Mixing.POSSIBLE

    def _put(self, tensor: Tensor, place: Place | None) -> None:
        if place:
            self._places[id(tensor)] = weakref.ref(tensor), place

    def _rate(
        self, name: str, placed: list[tuple[Tensor, Place]], output: Tensor, place: Place | None
    ) -> None:
        source, origin = placed[0]
        if output.dtype == torch.bool and source.is_floating_point():
            self._has_compared_floats |= name not in ("to", "bool")
        if isinstance(place, Rows):
            is_routed = place.inner is None
        else:
            # transformers reduces every mask to one number, but only to skip work.
            is_flag = place is Pooled.COUNT and torch.bool in (source.dtype, output.dtype)
            is_routed = (
                bool(place) and isinstance(origin, Rows) and (output.ndim > 0 or not is_flag)
            )
        if is_routed:
            self.mixing = max(self.mixing, Mixing.ROUTING)

    def _note_exit(self, name: str, source: Tensor, place: Place) -> None:
        is_count = self._pooled("sum", source) is Pooled.COUNT
        if place is Pooled.STATISTIC or (isinstance(place, Rows) and not is_count):
            self.mixing = Mixing.POSSIBLE
        elif isinstance(place, Rows) and name not in ("contains", "equal"):
            # One integer for each row is a length or a choice.
            self.mixing = max(self.mixing, Mixing.ROUTING if source.ndim < 2 else Mixing.POSSIBLE)

    def _pooled(self, name: str, source: Tensor) -> Pooled:
        is_real = source.is_floating_point() or source.is_complex()
        is_real |= source.dtype == torch.bool and self._has_compared_floats
        is_count = name in functions.ORDERS or (name in functions.COUNTS and not is_real)
        return Pooled.COUNT if is_count else Pooled.STATISTIC

    def _joined(self, places: Sequence[Place]) -> Place:
        """The place of a result that is made of several tensors, from the place of each in it."""
        rows = [place for place in places if isinstance(place, Rows)]
        if not rows:
            return Pooled.STATISTIC if Pooled.STATISTIC in places else Pooled.COUNT
        if len(rows) < len(places) or any(other.axis != rows[0].axis for other in rows):
            self.mixing = Mixing.POSSIBLE
        return next((place for place in rows if place.inner), rows[0])

    def _place(
        self,
        function: Known,
        call: Call,
        placed: list[tuple[Tensor, Place]],
        output: Tensor,
        number: int,
    ) -> Place | None:
        name, (args, kwargs), (source, own) = function.name, call, placed[0]
        if name in functions.FACTORIES:
            return None
        is_view = output._base is (source if source._base is None else source._base)
        if isinstance(own, Rows) and (
            (is_view and output is not source) or name in functions.RESHAPES
        ):
            found = restrided(own, self._count, source, output, is_view)
            return found or self._pooled("select", source)
        if name in ("getitem", "index_select"):
            return self._picked(name, args, kwargs)
        if name in ("setitem", "index_put"):
            return self._assigned(*args[:3])
        if name in ("gather", "take_along_dim") and Pooled.STATISTIC in dict(placed).values():
            self.mixing = Mixing.POSSIBLE
        if name in functions.RECURRENT or name == "pad_packed_sequence":
            return _of_sequences(name, args, own, number)
        if name in functions.MOVES or name in ("grouped_mm", "pack_padded_sequence"):
            # An order or an offset only says where the rows go.
            placed = [
                (t, place) for t, place in placed if place is not Pooled.COUNT or t is source
            ] or placed
        if name in ("any", "all") and not output.ndim and bool(output) == (name == "all"):
            return None  # Each example alone would give the same.
        return self._joined(
            [
                self._moved(function, call, t, place, output) if isinstance(place, Rows) else place
                for t, place in placed
            ]
        )

    def _moved(
        self, function: Known, call: Call, source: Tensor, rows: Rows, output: Tensor
    ) -> Place:
        """The place in `output` of the rows of one argument."""
        name, args = function.name, call[0]
        if name in functions.SELECTIONS or (name == "where" and len(args) + len(call[1]) == 1):
            return Rows(0, None)
        is_pairwise = name in ("max", "min") and isinstance(args[-1], Tensor) and len(args) == 2
        if function.is_pointwise or is_pairwise:
            return broadcast(rows, source, output)
        if name in ("repeat", "tile"):
            return rows._replace(axis=rows.axis + output.ndim - source.ndim)
        if name in functions.PRODUCTS:
            return _of_product(call, source, rows, output)
        if name == "einsum":
            return _of_einsum(args, source, rows)
        if function.trailing is not None:
            return rows if rows.axis < source.ndim - function.trailing else Pooled.STATISTIC
        if function.is_batched:
            is_kept = rows.axis == 0 and not call[1].get("training")
            return rows if is_kept else Pooled.STATISTIC
        axes = _axes(function, call, source, output)
        if axes is None or (rows.axis in axes and name != "stack"):
            is_sorted = name == "sort" and not output.is_floating_point()
            if (
                name in functions.BY_INDEX
                and rows.inner
                and source is call[1].get("index", [*args, 0, 0][2])
            ):
                return Pooled.COUNT  # The data itself names a row, which may be another's.
            if name in functions.MOVES or (is_sorted and output.dtype == source.dtype):
                # The two halves of a siamese pair keep their order.
                is_regular = name == "cat" and all(t.shape == source.shape for t in args[0])
                return rows if is_regular else Rows(0 if axes is None else rows.axis, None)
            return Pooled.COUNT if is_sorted else self._pooled(name, source)
        if output.ndim == source.ndim:
            return rows
        shift = sum(axis <= rows.axis for axis in axes)
        return rows._replace(axis=rows.axis + (shift if name == "stack" else -shift))

    def _picked(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Place | None:
        if name == "getitem":
            return indexed(args[0], args[1], self.place_of)
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        before = [slice(None)] * (given["dim"] % given["input"].ndim)
        return indexed(given["input"], (*before, given["index"]), self.place_of)

    def _assigned(self, target: Tensor, key: Any, values: Any) -> Place | None:
        """The place of `target` after `target[key] = values`."""
        own, new = self.place_of(target), self.place_of(values)
        keys = [(k, self.place_of(k)) for k in (key if isinstance(key, tuple | list) else (key,))]
        sources = [(t, at) for t, at in ((values, new), *keys) if isinstance(at, Rows)]
        pooled = [at for at in (own, new) if isinstance(at, Pooled)]
        pooled += [at for _, at in keys if at is Pooled.STATISTIC]
        if any(at is Pooled.COUNT or (isinstance(at, Rows) and not at.inner) for _, at in keys):
            self.mixing = max(self.mixing, Mixing.ROUTING)
        if isinstance(own, Rows) or not sources:
            return self._joined([*filter(None, [own]), *pooled])
        source, rows = sources[0]
        ends = rows.axis + target.ndim - source.ndim, rows.axis
        fitting = (k for k in ends if target.shape[k : k + 1] == (source.shape[rows.axis],))
        found = next((rows._replace(axis=k) for k in fitting), Rows(0, None))
        return self._joined([found, *pooled])


def _keeps_rows(placed: list[tuple[Tensor, Place]], output: Tensor) -> bool:
    rows, shape = placed[0][1], output.shape
    is_alike = all(place == rows and source.shape == shape for source, place in placed)
    return is_alike and output._base is None and output.dtype != torch.bool


def _axes(function: Known, call: Call, source: Tensor, output: Tensor) -> list[int] | None:
    """The axes that a call works along. None for all of them, or if that is not known."""
    args, kwargs = call
    dims = next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), None)
    if dims is None and function.dim:
        position, dims = function.dim
        if position < len(args):
            dims = args[position:] if function.name == "flip" else args[position]
            dims = dims[0] if function.name == "flip" and not isinstance(dims[0], int) else dims
    if dims is None or isinstance(dims, bool) or not output.ndim:
        return None
    count = max(source.ndim, output.ndim)
    return [int(axis) % count for axis in (dims if isinstance(dims, Sequence) else [dims])] or None


def _of_product(call: Call, source: Tensor, rows: Rows, output: Tensor) -> Place:
    *_, left, right = (x for x in (*call[0], *call[1].values()) if isinstance(x, Tensor))
    summed = source.ndim - 1 if source is left else max(source.ndim - 2, 0)
    if rows.axis == summed and (source is left or source is right):
        return Pooled.STATISTIC
    return rows if right.ndim == 1 else broadcast(rows, source, output)


def _of_einsum(args: Sequence[Any], source: Tensor, rows: Rows) -> Place:
    operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
    terms, result = args[0].replace(" ", "").split("->")
    term = terms.split(",")[[id(operand) for operand in operands].index(id(source))]
    hidden = "".join(map(str, range(source.ndim - len(term.replace("...", "")))))
    letter = term.replace("...", hidden)[rows.axis]
    axis = result.replace("...", hidden).find(letter)
    return rows._replace(axis=axis) if axis >= 0 else Pooled.STATISTIC


def _of_sequences(name: str, args: Sequence[Any], own: Place, number: int) -> Place:
    """The place in a result of a recurrent layer, or of unpacking sequences."""
    if not isinstance(own, Rows):
        return own
    if name == "pad_packed_sequence":
        return Rows(int(not (number or args[2])), None)
    is_packed = not isinstance(args[3], bool)
    if not is_packed and own.axis != int(not args[-1]):
        return Pooled.STATISTIC
    return own._replace(axis=1) if number else own
