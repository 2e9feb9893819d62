"""K-FAC and EK-FAC: a diagonal in the eigenbasis of each layer's Kronecker factors.

K-FAC's diagonal is the outer product of the factors' spectra. EK-FAC's is the Fisher's own.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.messages import warn
from gengap_fast.curvature.base import Inverse, default_damping
from gengap_fast.curvature.blocks import Block
from gengap_fast.curvature.fisher import RANDOM_SIGNS, ModelFisher
from gengap_fast.curvature.layers import gather_moments
from gengap_fast.curvature.moments import LayerMoments
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.contractions import add_squares
from gengap_fast.gradients.algebra.terms import Form, Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record, Tensors

# Up to here, float32 factors move the scores by less than about 0.1%.
_MOST_COARSE_CONDITION = 1e5
_BASES = "a_basis/", "s_basis/"


class Kronecker:
    def __init__(self, record: Record, dtype: torch.dtype) -> None:
        self._blocks, self._others = _blocks(record), record.fields["others"]
        names = *(block.weight for block in self._blocks), *self._others
        # float64 [groups, q, rank]; [1, 1, elements] for the others
        self._eigenvalues = {name: record.tensors[f"eigenvalues/{name}"] for name in names}
        self._dtype, self._is_coarse = dtype, record.fields.get("float32 factors", False)

    def inverse(self, damping: float | None) -> Inverse:
        widths = {block.weight: block.width for block in self._blocks}
        weights, outside_weights, condition = {}, {}, 1.0
        for name, values in self._eigenvalues.items():
            _, q, rank = values.shape
            width = widths.get(name, rank)
            shift = default_damping(values.sum((1, 2), keepdim=True) / max(1, q * width))
            if damping is not None:
                if damping == 0:
                    _require_invertible(name, values, rank < width)
                if values.numel() and damping < shift.max():
                    least = 0 if rank < width else float(values.min())
                    condition = max(condition, float(values.max()) / (least + damping))
                shift = values.new_tensor(damping)
            weights[name] = (values + shift).reciprocal_().to(self._dtype)
            if rank < width:
                outside_weights[name] = 1 / float(shift)
        if self._is_coarse and condition > _MOST_COARSE_CONDITION:
            raise ValueError(
                "This curvature's factors were multiplied in float32, as its GPU is slow in "
                f"float64, and their rounding would show at damping={damping}. Raise damping, fit "
                "it on model.double(), or pass its kind as curvature=, so that the call fits it in "
                "float64."
            )
        prepare = functools.partial(_rotated, self._blocks, self._others, outside_weights)
        return Inverse(prepare, weights, None, condition)


def fit_kronecker(
    context: CallContext,
    examples: Examples,
    loss: Loss | None,
    kind: str,
    seed: int,
    corrected: bool,
    dtype: torch.dtype,
) -> Record:
    """One pass for the bases, and one for the eigenvalues that they do not give.

    `kind` is that of the Fisher, and `dtype` that of the factors' products.
    """
    fisher = _fisher(loss, kind, seed)
    bases = context.store.stage(
        "bases", lambda: _fit_bases(context, examples, loss, kind, seed, dtype)
    )
    blocks, others = _blocks(bases), bases.fields["others"]
    if not blocks and any(context.parameters[name].ndim > 1 for name in others):
        warn(
            "No layer has Kronecker factors, so this curvature is a diagonal. They need a linear "
            "or convolutional layer that is not scripted, shared or computed."
        )
    eigenvalues = _mean_squares(context, examples, fisher, blocks if corrected else [], others)
    for name in () if corrected else (block.weight for block in blocks):
        a, s = (bases.tensors[f"{side}_spectrum/{name}"] for side in "as")
        eigenvalues[name] = s[:, :, None] * a[:, None]
    for name, values in eigenvalues.items():
        if not values.sum().isfinite():
            raise ValueError(
                f"The squared gradients of {name!r} overflow {context.dtype}. "
                "Check the scale of the data, or use model.double()."
            )
    tensors = {key: tensor for key, tensor in bases.tensors.items() if key.startswith(_BASES)}
    tensors |= {f"eigenvalues/{name}": values for name, values in eigenvalues.items()}
    wide = [block.weight for block in blocks if block.a_basis is None or block.s_basis is None]
    return Record({"form": "kronecker", **bases.fields, "diagonal": [*wide, *others]}, tensors)


def _fisher(loss: Loss | None, kind: str, seed: int, lead: bool = False) -> Objective:
    if kind == "empirical":
        return Scalar("loss", loss)
    return ModelFisher(loss, kind == "sampled", seed, lead)


def _fit_bases(
    context: CallContext,
    examples: Examples,
    loss: Loss | None,
    kind: str,
    seed: int,
    dtype: torch.dtype,
) -> Record:
    lead = kind == "exact"
    fields: dict[str, Any] = {"estimator": RANDOM_SIGNS if kind == "sampled" else None}
    fields |= {"selective": False, "float32 factors": dtype == torch.float32}
    forms: dict[str, Form] = {}
    tensors: Tensors = {}
    for moments in gather_moments(context, examples, _fisher(loss, kind, seed, lead), lead, dtype):
        fields["selective"] |= any(layer.is_selective for layer in moments.values())
        forms |= {name: layer.form for name, layer in moments.items()}
        tensors |= _eigen(context, moments, len(examples))
    blocks = [
        {"weight": name, "bias": form.bias, "shape": form.shape, "transposed": form.transposed}
        for name, form in forms.items()
    ]
    in_blocks = {*forms, *(form.bias for form in forms.values())}
    others = [name for name in context.parameters if name not in in_blocks]
    return Record({**fields, "blocks": blocks, "others": others}, tensors)


def _eigen(context: CallContext, moments: dict[str, LayerMoments], examples: int) -> Tensors:
    """Empties `moments`. One rank finds each, as two might choose different signs."""
    tensors: Tensors = {}
    with context.progress_bar("Eigenvectors", len(moments)) as advance:
        for name, found in context.ranks.map(
            lambda k: moments[k].eigen(examples, context.dtype), list(moments)
        ):
            tensors |= {f"{part}/{name}": x.to(context.device) for part, x in found.items()}
            del moments[name]
            advance(1 / context.ranks.size)
    return tensors


def _mean_squares(
    context: CallContext,
    examples: Examples,
    fisher: Objective,
    blocks: Sequence[Block],
    others: Sequence[str],
) -> Tensors:
    shapes = {block.weight: block.rotated_shape for block in blocks}
    shapes |= {name: (1, 1, context.parameters[name].numel()) for name in others}
    sums = {
        name: torch.zeros(shape, dtype=torch.float64, device=context.device)
        for name, shape in shapes.items()
    }
    if sums:
        rotate = functools.partial(_rotated, blocks, others, {})
        for _, components in live_gradients(context, examples, fisher, rotate).each("Eigenvalues"):
            for gradients in components:
                add_squares(sums, gradients, context.scratch_bytes)
    return {name: context.mean_(total, examples) for name, total in sums.items()}


def _blocks(record: Record) -> list[Block]:
    return [
        Block(
            entry["weight"],
            entry["bias"],
            tuple(entry["shape"]),
            entry["transposed"],
            record.tensors.get(f"a_basis/{entry['weight']}"),
            record.tensors.get(f"s_basis/{entry['weight']}"),
        )
        for entry in record.fields["blocks"]
    ]


def _require_invertible(name: str, eigenvalues: Tensor, is_thin: bool) -> None:
    if is_thin or (eigenvalues.numel() and eigenvalues.min() <= 1e-10 * eigenvalues.max()):
        raise ValueError(f"The curvature of {name!r} is singular, so damping must be above 0.")


def _rotated(
    blocks: Sequence[Block],
    others: Sequence[str],
    outside_weights: Mapping[str, float],
    gradients: Gradients,
) -> Gradients:
    rotated = Gradients(gradients.count)
    for block in blocks:
        block.rotate(gradients, rotated, outside_weights.get(block.weight))
    for name in others:
        lookup = None if name in gradients.outer else gradients.lookups.get(name)
        if lookup and lookup.rows > lookup.indices.shape[1]:
            rotated.lookups[name] = lookup
        elif (formed := gradients.formed(name)) is not None:
            rotated.dense[name] = formed
    return rotated
