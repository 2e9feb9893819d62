"""Fitting a curvature, and making sure that it is used with the weights that it was fitted on."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gengap_fast.common.messages import listed, require_choice, require_integer
from gengap_fast.common.naming import Selector, walk_modules
from gengap_fast.curvature.base import Operator
from gengap_fast.curvature.ekfac import fit_ekfac
from gengap_fast.curvature.fisher import FISHERS, ModelFisher
from gengap_fast.curvature.identity import Identity
from gengap_fast.gradients.batches import Examples
from gengap_fast.gradients.data import Data, read_examples
from gengap_fast.gradients.forward import Forward
from gengap_fast.gradients.job import Job, start_job
from gengap_fast.gradients.losses import Loss
from gengap_fast.gradients.objectives import Scalar
from gengap_fast.gradients.parameters import choose_parameters

KINDS = ("identity", "ekfac")


@dataclass(frozen=True, eq=False, repr=False)
class Curvature:
    """What `fit_curvature` returns. It can be reused with any damping and any training set."""

    kind: str
    fisher: str
    params: tuple[str, ...]
    diagonal: tuple[str, ...]  # the parameters that got a diagonal factor
    n_train: int  # how many examples it was fitted on
    _operator: Operator = field(kw_only=True)
    _fingerprint: str = field(kw_only=True)

    def __repr__(self) -> str:
        return (
            f"Curvature(kind={self.kind!r}, fisher={self.fisher!r}, n_train={self.n_train}, "
            f"{len(self.params)} params, diagonal: {listed(self.diagonal)})"
        )

    def to_dict(self) -> dict[str, Any]:
        """What was fitted, as plain JSON types. The factors are not included."""
        names = {"params": list(self.params), "diagonal": list(self.diagonal)}
        return {"kind": self.kind, "fisher": self.fisher, "n_train": self.n_train, **names}


def fit_curvature(
    model: nn.Module,
    train: Data,
    *,
    kind: str = "ekfac",
    fisher: str = "sampled",
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
) -> Curvature:
    """Fits the curvature H of the mean loss on `train`, for `class_sensitivity` to use.

    `kind` is "ekfac", an approximation with one block for each layer, or "identity". `fisher` is
    "sampled" (one label an example, drawn from the model with `seed`), "exact" (the expectation of
    that) or "empirical" (the true labels).

    >>> model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    >>> fit_curvature(model, (torch.randn(10, 4), torch.arange(10) % 3)).diagonal
    ('1.weight', '1.bias')
    """
    require_choice("kind", kind, KINDS)
    require_choice("fisher", fisher, FISHERS)
    seed = require_integer("seed", seed, 0)
    with start_job(model, forward, params, batch_size, max_memory, progress) as job:
        examples = read_examples(train, "train")
        operator = fit_operator(job, examples, kind, fisher, seed, loss)
    names = tuple(job.capture.parameters)
    return Curvature(
        kind,
        fisher,
        names,
        operator.diagonal,
        len(examples),
        _operator=operator,
        _fingerprint=_fingerprint(model),
    )


def fit_operator(
    job: Job, examples: Examples, kind: str, fisher: str, seed: int, loss: Loss | None
) -> Operator:
    empirical = Scalar("loss", loss)
    if kind == "identity":
        return Identity()
    if fisher == "empirical":
        return fit_ekfac(job, examples, empirical)
    return fit_ekfac(job, examples, ModelFisher(loss, fisher == "sampled", seed))


def fitted_operator(curvature: Curvature, model: nn.Module, params: Selector | None) -> Operator:
    """Refuses other weights, and other parameters, than those that were fitted."""
    if params is not None and tuple(choose_parameters(model, params)) != curvature.params:
        raise ValueError(
            f"The curvature was fitted on the parameters {listed(curvature.params)}, and params= "
            "chooses others. Leave params= out, or fit again."
        )
    if _fingerprint(model) != curvature._fingerprint:
        raise ValueError(
            "The model's weights or buffers, or their dtype or device, have changed since the "
            "curvature was fitted. Call fit_curvature again."
        )
    return curvature._operator


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for prefix, _, module in walk_modules(model):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            # The others are caches, such as a table of rotary angles.
            if tensor is not None and name not in module._non_persistent_buffers_set:
                digest.update(
                    repr((prefix + name, tensor.shape, tensor.dtype, tensor.device)).encode()
                )
                # A copy: NumPy would make the storage of the original unresizable.
                values = tensor.detach().to_dense().flatten().to("cpu", copy=True).contiguous()
                digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
