"""The formulas that make a weight from its parts. They work in float64, on slabs if they can."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gengap_fast.weights.deferred import (
    Deferred,
    Rows,
    new_slab,
    refused,
    rows_of,
    slabs,
    values_of,
)

Parts = Mapping[str, Tensor]


class Misfit(Exception):
    """The parts make no weight. The text goes on from "<name> of <side> ..."."""


def as_stored(parts: Parts) -> Tensor:
    """The formula for a weight that a wrapper has only renamed."""
    (part,) = parts.values()
    return part


def pruned(parts: Parts) -> Tensor:
    weight, mask = parts["weight"], parts["mask"]

    def open() -> Rows:
        values, masks = rows_of(weight), rows_of(mask)
        return lambda rows: _wide(values(rows), weight) * masks(rows).to(weight.device)

    return Deferred(weight.shape, open, device=weight.device)


def weight_normed(parts: Parts) -> Tensor:
    """g·v/‖v‖, with the norm over the axes on which g has one entry."""
    g, v = parts["g"], parts["v"]
    return _rescaled(v, g, g.shape if g.ndim == v.ndim else (1,) * v.ndim)


def is_gain_of(g: Tensor, v: Tensor) -> bool:
    """Whether g has a shape that weight norm would give it."""
    kept = [(own, full) for own, full in zip(g.shape, v.shape, strict=False) if own != 1]
    return g.ndim in (0, v.ndim) and len(kept) <= 1 and all(own == full for own, full in kept)


def _rescaled(v: Tensor, g: Tensor, shape: Sequence[int]) -> Deferred:
    axes = [axis + 1 for axis, size in enumerate(shape) if size == 1]

    def squares(slab: Tensor) -> Tensor:
        # An axis is added, since a sum over no axes would be over all.
        return slab[None].square().sum([0, *axes], keepdim=True)[0]

    def open() -> Rows:
        gains, read = _wide(values_of(g), v).reshape(*shape), rows_of(v)
        if shape[0] == 1:
            scales = gains / torch.as_tensor(sum(squares(_wide(s, v)) for (s,) in slabs(v))).sqrt()
            return lambda rows: _wide(read(rows), v) * scales

        def by_row(rows: slice) -> Tensor:
            slab = _wide(read(rows), v)
            return slab * (gains[rows] / squares(slab).sqrt())

        return by_row

    return Deferred(v.shape, open, device=v.device)


def spectral_normed(parts: Parts) -> Tensor:
    """W/(uᵀWv), with the vectors as they were stored."""
    weight = parts["weight"]

    def make() -> Tensor:
        values, u, v = (_wide(values_of(parts[role]), weight) for role in ("weight", "u", "v"))
        # The axis of u is not stored. On the right one, u and v give the largest singular value.
        sigmas = [
            u @ values.movedim(axis, 0).reshape(len(u), -1) @ v
            for axis, size in enumerate(values.shape)
            if size == len(u)
        ]
        return values / max(sigmas, key=abs)

    return _made_whole(weight.shape, make, weight)


@dataclass(frozen=True)
class LowRank:
    """W + s·B·A, which DoRA then scales to a given magnitude for each output."""

    scaling: float
    # Whether a square W is [inputs, outputs], as in GPT-2. Any other shows it by its shape.
    is_transposed: bool = False
    is_embedding: bool = False

    def __call__(self, parts: Parts) -> Tensor:
        a, b, base = parts["A"], parts["B"], parts["base"]
        shape, is_transposed = (len(b), *a.shape[1:]), self.is_embedding
        if base.ndim == 2 and not self.is_embedding:
            is_transposed = (
                self.is_transposed if len(base) == base.shape[1] else base.shape != shape
            )
        if is_transposed:
            shape = shape[::-1]
        _require_base_of(shape, base)

        def open() -> Rows:
            left, right = (_wide(values_of(part), a).flatten(1) for part in (b, a))
            if is_transposed:
                left, right = right.T, left.T
            read = rows_of(base)

            def merged(rows: slice) -> Tensor:
                stored = read(rows)
                slab = new_slab(stored.shape, left.dtype, left.device).copy_(stored)
                slab.view(len(slab), -1).addmm_(left[rows], right, alpha=self.scaling)
                return slab

            return merged

        weight = Deferred(shape, open, device=a.device)
        if "magnitude" not in parts:
            return weight
        gains = [size if axis == is_transposed else 1 for axis, size in enumerate(shape)]
        return _rescaled(weight, parts["magnitude"], gains)


def _require_base_of(shape: tuple[int, ...], base: Tensor) -> None:
    if base.shape != shape:
        raise Misfit(
            f"changes a weight of shape {shape}, and its base has {tuple(base.shape)}. "
            "Pass the base that it was trained on."
        )


@dataclass(frozen=True)
class OnParameter:
    """LoRA on a bare matrix, or on a stack of experts, each with its own part of A and B."""

    scaling: float
    is_transposed: bool  # whether an expert is [inputs, outputs]

    def __call__(self, parts: Parts) -> Tensor:
        a, b, base = parts["A"], parts["B"], parts["base"]
        if base.ndim == 2:
            return LowRank(self.scaling)(parts)
        count, sizes = len(base), (len(b), a.shape[1])
        if len(a) % count:
            raise Misfit(f"is not for {count} experts. Pass the base that it was trained on.")
        _require_base_of((count, *(sizes[::-1] if self.is_transposed else sizes)), base)

        def open() -> Rows:
            # A goes expert by expert, and B rank by rank.
            left = _wide(values_of(b), a).unflatten(1, (-1, count)).permute(2, 0, 1)
            right = _wide(values_of(a), a).unflatten(0, (count, -1))
            if self.is_transposed:
                left, right = right.mT, left.mT
            read = rows_of(base)
            return lambda rows: _wide(read(rows), a) + self.scaling * left[rows] @ right[rows]

        return Deferred(base.shape, open, device=a.device)


@dataclass(frozen=True)
class ReplacedRows:
    """An embedding or a head with trained tokens."""

    tokens: tuple[int, ...]

    def __call__(self, parts: Parts) -> Tensor:
        new, base = parts["rows"], parts["base"]
        if len(new) != len(self.tokens):
            raise Misfit(f"has {len(new)} tokens, and its configuration {len(self.tokens)}.")
        _require_base_of((max(len(base), max(self.tokens, default=0) + 1), new.shape[1]), base)

        def open() -> Rows:
            read, values = rows_of(base), _wide(values_of(new), new)
            homes = torch.full([len(base)], -1, device=new.device)
            homes[list(self.tokens)] = torch.arange(len(new), device=new.device)
            return lambda rows: values[homes[rows]].where(
                homes[rows, None] >= 0, _wide(read(rows), new)
            )

        return Deferred(base.shape, open, device=new.device)


@dataclass(frozen=True)
class AddedBias:
    """What LoRA with `lora_bias` makes of a bias."""

    scaling: float

    def __call__(self, parts: Parts) -> Tensor:
        own = parts["bias"]

        def make() -> Tensor:
            base = _wide(values_of(parts["base"]), own) if "base" in parts else 0
            return base + self.scaling * _wide(values_of(own), own)

        return _made_whole(own.shape, make, own)


@dataclass(frozen=True)
class Refusal:
    """The formula for a weight whose real one is unknown. Reading that weight raises `reason`."""

    reason: str

    def __call__(self, parts: Parts) -> Tensor:
        return refused(self.reason, parts["base"].shape if "base" in parts else (0, 0))


@dataclass(frozen=True)
class OnCopy:
    """A formula that runs a module to make the weight, on a float64 copy that spares the module."""

    module: nn.Module
    paths: tuple[tuple[str, str], ...]  # each role, and where the module holds that part
    make: Callable[[nn.Module], Tensor] = field(compare=False)
    shape: tuple[int, ...] | None  # None if only making the weight tells

    def __call__(self, parts: Parts) -> Tensor:
        like = next(iter(parts.values()))

        def make() -> Tensor:
            held = dict(self.module.named_parameters(remove_duplicate=False))
            held |= dict(self.module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
            copies = {id(held[path]): _copy(parts[role], held[path]) for role, path in self.paths}
            # peft keeps a layer's arguments, and those may be views that cannot be copied.
            arguments = getattr(self.module, "kwargs", None)
            memo = {**copies, id(arguments): arguments}
            with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
                return self.make(copy.deepcopy(self.module, memo).double().eval())

        return _made_whole(make().shape if self.shape is None else self.shape, make, like)


def _copy(part: Tensor, held: Tensor) -> Tensor:
    dtype = torch.float64 if held.is_floating_point() else held.dtype
    values = values_of(part).to(held.device, dtype, copy=True)
    return nn.Parameter(values, False) if isinstance(held, nn.Parameter) else values


def _made_whole(shape: Sequence[int], make: Callable[[], Tensor], like: Tensor) -> Deferred:
    return Deferred(shape, lambda: rows_of(_wide(make(), like)), device=like.device)


def _wide(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device, torch.float64)
