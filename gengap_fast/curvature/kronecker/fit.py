"""Fits the bases in one pass over the data, and then the eigenvalues that they do not give."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.lazy import at_home
from gengap_fast.common.messages import Refusal, warn
from gengap_fast.curvature.fisher import RANDOM_SIGNS, ModelFisher
from gengap_fast.curvature.kronecker.blocks import blocks_of
from gengap_fast.curvature.kronecker.layers import gather_moments
from gengap_fast.curvature.kronecker.moments import Detail, LayerMoments
from gengap_fast.curvature.kronecker.squares import MeanSquares
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import Form
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record, Tensors

_BASES = "a_basis/", "s_basis/"


class Fisher(NamedTuple):
    kind: str
    seed: int
    loss: Loss | None

    @property
    def has_lead(self) -> bool:
        """Whether an extra first component shows which rows have a gradient."""
        return self.kind == "exact"

    def gradients(self, context: CallContext, examples: Examples) -> LiveGradients:
        objective: Objective = Scalar("loss", self.loss)
        if self.kind != "empirical":
            objective = ModelFisher(self.loss, self.kind == "sampled", self.seed, self.has_lead)
        live = live_gradients(context, examples, objective, lambda gradients: gradients)
        return replace(live, wants_factors=True)


def fit_kronecker(
    context: CallContext,
    examples: Examples,
    fisher: Fisher,
    is_corrected: bool,
    detail: Detail,
    rider: LiveGradients | None,
) -> Record:
    """Fits K-FAC, or EK-FAC if `is_corrected`. `rider` keeps its gradients from the first pass."""
    live = fisher.gradients(context, examples)
    squares = MeanSquares(live, fisher.has_lead, is_corrected, detail.rank is not None)
    bases = context.store.stage("bases", lambda: _fit_bases(live, fisher, detail, squares, rider))
    homes = bases._replace(tensors={key: at_home(x) for key, x in bases.tensors.items()})
    blocks, others = blocks_of(homes), bases.fields["others"]
    if not blocks and any(context.parameters[name].ndim > 1 for name in others):
        warn(
            "No layer has Kronecker factors, so this curvature is a diagonal. They need a linear "
            "map or a convolution that is not scripted, shared or computed."
        )
    means = squares.of(blocks if is_corrected else [], others)

    def eigenvalues_of(name: str) -> Tensor:
        if (values := means.get(name)) is None:
            a, s = (homes.tensors[f"{side}_spectrum/{name}"] for side in "as")
            values = s[:, :, None] * a[:, None]
        if not values.sum().isfinite():
            raise Refusal(
                f"The squared gradients of {name!r} overflow {context.dtype}. "
                "Check the scale of the data, or use model.double()."
            )
        return values

    eigenvalues = context.placement.each(eigenvalues_of, [*(b.weight for b in blocks), *others])
    tensors = {key: tensor for key, tensor in bases.tensors.items() if key.startswith(_BASES)}
    tensors |= {f"eigenvalues/{name}": values for name, values in eigenvalues.items()}
    wide = [block.weight for block in blocks if block.a.vectors is None or block.s.vectors is None]
    return Record({"form": "kronecker", **bases.fields, "diagonal": [*wide, *others]}, tensors)


def _fit_bases(
    live: LiveGradients,
    fisher: Fisher,
    detail: Detail,
    squares: MeanSquares,
    rider: LiveGradients | None,
) -> Record:
    fields: dict[str, Any] = {"estimator": RANDOM_SIGNS if fisher.kind == "sampled" else None}
    fields |= {"selective": False, "float32 factors": detail.dtype == torch.float32}
    forms: dict[str, Form] = {}
    tensors: Tensors = {}
    first_pass = squares.watching(live.each("Kronecker factors", rider))
    for moments in gather_moments(live, first_pass, fisher.has_lead, detail):
        # This tells the fit from an earlier version's, which left out fewer positions.
        selections = (2 if layer.skips_zeros else layer.is_selective for layer in moments.values())
        fields["selective"] = max([fields["selective"], *selections])
        forms |= {name: layer.form for name, layer in moments.items()}
        tensors |= _eigen(live.context, moments, len(live.examples))
    blocks = [
        {"weight": name, "bias": form.bias, "shape": form.shape, "transposed": form.transposed}
        for name, form in forms.items()
    ]
    in_blocks = {*forms, *(form.bias for form in forms.values())}
    others = [name for name in live.context.parameters if name not in in_blocks]
    return Record({**fields, "rank": detail.rank, "blocks": blocks, "others": others}, tensors)


def _eigen(context: CallContext, moments: dict[str, LayerMoments], examples: int) -> Tensors:
    """Each layer's eigenvectors and spectra. This empties `moments`.

    Only one rank decomposes each layer, as two might choose different signs.
    """
    tensors: Tensors = {}
    with context.progress_bar("Eigenvectors", len(moments)) as advance:

        def eigen(name: str) -> Tensors:
            advance(1)
            return moments.pop(name).eigen(examples, context.dtype)

        for name, found in context.placement.once(eigen, list(moments)):
            tensors |= {f"{part}/{name}": x for part, x in found.items()}
            moments.pop(name, None)
    return tensors
