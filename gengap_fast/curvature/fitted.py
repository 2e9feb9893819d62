"""A curvature to keep: fitting, saving and loading it, and using it only where it belongs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.lazy import Lazy, forget_fetched
from gengap_fast.common.messages import Refusal, listed, require_choice, require_integer, warn
from gengap_fast.common.naming import Selector, walk_modules
from gengap_fast.common.results import plain_json
from gengap_fast.curvature import kinds
from gengap_fast.curvature.fisher import FISHERS
from gengap_fast.curvature.held_out import HELD_OUT, sizes_note
from gengap_fast.curvature.kernel.fit import require_fit_for_kernel, stored_bytes
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.ecosystems.wrappers import ddp_wrapper
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.context import CallContext, Options, opening, run_call
from gengap_fast.gradients.engine.link import linked
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.placement import Placement, is_spread
from gengap_fast.gradients.engine.ranks import joined, require_all_ranks
from gengap_fast.gradients.engine.signing import difference, may_wait, signed
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.parameters import (
    choose_parameters,
    parameter_names,
    require_module,
)
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.gradients.model.state import evaluating
from gengap_fast.storage.files import checked_path
from gengap_fast.storage.fingerprints import matching_names, weights_difference, weights_fingerprint
from gengap_fast.storage.records import Format, Record
from gengap_fast.storage.signatures import GRADIENTS, MADE_UP_GRADIENTS, Signature
from gengap_fast.storage.versions import WEIGHTS_CANCELLED, current_curvature, current_operator

__all__ = ["Curvature", "fit_curvature", "load_curvature"]

FORMAT = Format("gengap_fast curvature", 3, "Copy it again, or fit it again.")

_PLAIN_FIELDS = ("kind", "fisher", "seed", "params", "n_train")


@dataclass(frozen=True, eq=False, repr=False)
class Curvature:
    """A fitted curvature, to reuse in the influence calls and to save.

    It comes from `fit_curvature` or `load_curvature`. It serves any damping, but only the weights,
    loss and forward that it was fitted with. A kernel also serves only its own training set.

    Attributes:
        kind: `"ekfac"`, `"kfac"`, `"kernel"`, `"ggn"`, `"hessian"` or `"identity"`.
        fisher: The `fisher` of the fit, or None unless the kind is `"ekfac"` or `"kfac"`.
        seed: That of the fit, or None unless the Fisher is `"sampled"`.
        params: The names of the parameters that it covers.
        n_train: How many examples it was fitted on.
    """

    kind: str
    fisher: str | None
    seed: int | None
    params: tuple[str, ...]
    n_train: int
    _record: Record = field(kw_only=True)
    _weights: dict[str, str] = field(kw_only=True)
    _data: str = field(kw_only=True)
    _signature: Signature = field(kw_only=True)
    _examples: Examples | None = field(kw_only=True, default=None)

    @property
    def rank(self) -> int | None:
        """The most eigenvectors on each side of a block, or a kernel's landmarks. None is all."""
        rank: int | None = self._record.fields.get("rank")
        return rank

    @property
    def diagonal(self) -> tuple[str, ...]:
        """The parameters that got a diagonal factor."""
        return kinds.diagonal(self._record)

    @property
    def solver(self) -> str | None:
        """Either "dense" or "iterative" for an exact kind, and None for the others."""
        return self._record.fields["form"] if self.kind in kinds.EXACT else None

    @property
    def calibration(self) -> str | None:
        """What has set the size of its scores: "held out", "training loss" or None."""
        return kinds.calibration(self._record)

    @property
    def damping(self) -> float | None:
        """The damping that a kernel was calibrated to. The other kinds have None."""
        damping: float | None = self._record.fields.get("damping")
        return damping

    def __repr__(self) -> str:
        shown = (
            name for name in ("kind", "fisher", "rank", "solver", "n_train") if getattr(self, name)
        )
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        if self.damping is not None:
            settings += f", damping={self.damping:.3g}"
        return (
            f"Curvature({settings}, {len(self.params)} params, diagonal: {listed(self.diagonal)})\n"
            + sizes_note(self.kind, self.calibration, self.rank)
        )

    def to_dict(self) -> dict[str, Any]:
        """What was fitted, as plain JSON types. The factors are not included."""
        names = *_PLAIN_FIELDS, "rank", "solver", "diagonal", "calibration", "damping"
        return {name: plain_json(getattr(self, name)) for name in names}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file for `load_curvature`.

        The file can identify its training examples, so share it as you would the data. If the model
        was sharded, all ranks call this, and rank 0 writes the one file.

        Args:
            path: The file. If writing fails, what was there stays.
        """
        if not is_spread(self._record):
            write_curvature(checked_path("path", path), self)
            return forget_fetched()
        require_all_ranks("save")
        device = next(iter(self._record.tensors.values())).device
        with TURN, joined(device, True) as ranks, linked(ranks, device):
            ranks.from_first(lambda: write_curvature(checked_path("path", path), self))


@documented()
def fit_curvature(
    model: nn.Module,
    train: Data,
    *,
    kind: str = "ekfac",
    held_out: Data | None = None,
    fisher: str = "sampled",
    seed: int = 0,
    rank: int | None = None,
    solver: str = "auto",
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
    resume_dir: str | os.PathLike[str] | None = None,
) -> Curvature:
    """Fits the curvature of the training loss once, for many influence calls to use.

    The curvature H says how firmly the training set holds the weights in each direction. An
    influence score is g_zᵀ(H + λI)⁻¹g_i / n.

    Args:
        kind: `"ekfac"` and `"kfac"` approximate H with one block for each layer, and suit any
            network. `"ggn"` (Gauss-Newton) and `"hessian"` are exact, and suit small models.
            `"identity"` is no curvature at all. `"kernel"` leaves each example out by a solve with
            the Gram matrix, which gives scores of the right size.
        held_out: Data of the training set's kind that was not trained on. It sets the kernel's
            damping, or one scale for `"ekfac"` or `"kfac"`, so that the mean loss of an example
            that is left out equals the held-out loss.
        fisher: How the approximations weigh the outputs: `"sampled"` takes one random direction for
            each example, `"exact"` takes the expectation of that with a pass for each output, and
            `"empirical"` takes the true labels, which works for any loss.
        seed: Sets the random directions.
        rank: Keeps only this many eigenvectors on each side of a block. That is a further
            approximation, for layers that are too wide to diagonalize or store. For a kernel it
            is a number of landmarks, which makes a large training set affordable.
        solver: For the exact kinds: `"dense"` forms H, and `"iterative"` passes over the data for
            each solve. `"auto"` is dense up to 8,192 parameters.

    Returns:
        A `Curvature`, to pass as `curvature=`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
        >>> fit_curvature(model, (torch.randn(10, 4), torch.arange(10) % 3)).diagonal
        ('1.weight', '1.bias')
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(context: CallContext) -> Curvature:
        recipe = _checked_recipe(kind, fisher, seed, rank, solver)
        if held_out is not None and kind not in (*kinds.FACTORED, "kernel"):
            raise Refusal(f'Only "kernel", "kfac" and "ekfac" take held_out, and kind is "{kind}".')
        weights, examples = weights_fingerprint(model), context.read(train, "train")
        settings = {"call": "fit_curvature", **recipe._asdict()}
        sides, size = {"train": examples}, 0
        if kind == "kernel":
            require_fit_for_kernel(context, len(examples), recipe.rank)
            size = stored_bytes(len(examples), recipe.rank)
        # A default is None, as older resume folders omit it.
        settings["use of held_out"] = held_out is not None or None
        if held_out is not None:
            sides["held_out"] = context.read(held_out, "held_out")
            # Bad data should not wait for the fit to end.
            live_gradients(context, sides["held_out"], Scalar("loss", loss))
        context = resumable(context, resume_dir, Call(weights, sides, settings, loss), size)
        return fitted(context, examples, recipe, loss, weights, held_out=sides.get("held_out"))

    return run_call(model, options, work)


def fitted(
    context: CallContext,
    examples: Examples,
    recipe: kinds.FitSettings,
    loss: Loss | None,
    weights: Mapping[str, str],
    damping: float | None = None,
    held_out: Examples | None = None,
) -> Curvature:
    record = kinds.fit(context, examples, recipe, loss, damping, held_out=held_out)
    if held_out is not None and kinds.calibration(record) == HELD_OUT:
        record = record._replace(fields=record.fields | {"held out": held_out.fingerprint()})
    if kinds.needs_data(record):
        # There is nothing to fit, but what cannot be solved is refused now.
        kinds.operator(context, record, recipe.kind, examples, loss)
    signature = Signature({})
    if recipe.kind != "identity":
        signature = signed(context, examples, Scalar("loss", loss), is_verified=True)
    return Curvature(
        recipe.kind,
        recipe.fisher,
        recipe.seed,
        tuple(context.parameters),
        len(examples),
        _record=record,
        _weights=dict(weights),
        _data=examples.fingerprint(),
        _signature=signature,
        _examples=examples if kinds.needs_data(record) else None,
    )


def load_curvature(path: str | os.PathLike[str], model: nn.Module) -> Curvature:
    """Opens a curvature that was saved, on any device.

    Args:
        path: A file from `Curvature.save`.
        model: The network, with the weights that the curvature was fitted on. Others are refused.
            If it is sharded, all ranks call this, and each keeps a part of the curvature.

    Returns:
        A `Curvature`, to pass as `curvature=`.

    Example:
        >>> import tempfile
        >>> model, train = nn.Linear(4, 3), (torch.randn(10, 4), torch.arange(10) % 3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit_curvature(model, train).save(f"{folder}/curvature.safetensors")
        ...     load_curvature(f"{folder}/curvature.safetensors", model)
        Curvature(kind='ekfac', fisher='sampled', n_train=10, 2 params, diagonal: none)
        not calibrated: quote ranks, not sizes
    """
    require_module(model)
    with opening(model, "load_curvature") as placement:
        curvature = read_curvature(checked_path("path", path), placement)
        difference = model_difference(curvature, model)
    if difference:
        raise Refusal(
            f"The curvature in {path} was fitted on other weights: {difference}. "
            "Load the checkpoint that it belongs to, or fit again."
        )
    return curvature


def model_difference(curvature: Curvature, model: nn.Module) -> str | None:
    # A model may change its weights as it enters eval mode, where the fingerprint was taken.
    with evaluating(model, ()):
        before, now = curvature._weights, weights_fingerprint(model)
    if ddp_wrapper(model) is not None or any(isinstance(p, Lazy) for p in model.parameters()):
        # Each rank has its own statistics until a call takes rank 0's, and checks those.
        buffers = {prefix + name for prefix, _, m in walk_modules(model) for name in m._buffers}
        now |= {name: before[name] for name in buffers & before.keys()}
    return weights_difference(before, now)


def write_curvature(path: Path, curvature: Curvature, **more: str) -> None:
    """Saves a curvature. `more` are extra fields that identify the call that owns the file."""
    fields = {name: getattr(curvature, name) for name in _PLAIN_FIELDS}
    fields |= {
        "weights": curvature._weights,
        "data": curvature._data,
        "operator": curvature._record.fields,
    }
    fields |= {"estimator": curvature._record.fields.get("estimator"), "rank": curvature.rank}
    fields["signature"] = curvature._signature._asdict()
    FORMAT.write(path, Record(fields | more, curvature._record.tensors))


def read_curvature(path: Path, placement: Placement, remedy: str = FORMAT.remedy) -> Curvature:
    file = placement.read(
        functools.partial(FORMAT._replace(remedy=remedy).read, path), on_first=False
    )
    assert file is not None
    fields, tensors, version = current_curvature(file)
    fields["params"], record = tuple(fields["params"]), Record(fields["operator"], tensors, version)
    return Curvature(
        **{name: fields[name] for name in _PLAIN_FIELDS},
        _record=current_operator(record, fields["fisher"], "Fit it again."),
        _weights=fields["weights"],
        _data=fields["data"],
        _signature=Signature(**fields["signature"]),
    )


def require_own_model(curvature: Curvature, weights: dict[str, str]) -> None:
    if difference := weights_difference(curvature._weights, weights):
        raise Refusal(
            f"The model's weights or buffers have changed since the curvature was fitted: "
            f"{difference}. Call fit_curvature again, or build_index for an index."
        )


def names_in(curvature: Curvature, model: nn.Module) -> dict[str, str]:
    """What `model` calls each of the curvature's parameters, as far as it has them."""
    return matching_names(curvature.params, curvature._weights, parameter_names(model))


def chosen_part(curvature: Curvature, model: nn.Module, params: Selector | None) -> list[str]:
    """The curvature's parameters that `params` chooses, or an empty list if it chooses all."""
    if params is None:
        return []
    names = {own: stored for stored, own in names_in(curvature, model).items()}
    if not set(chosen := choose_parameters(model, params)).issubset(names):
        raise Refusal(
            f"The curvature was fitted on the parameters {listed(names)}, and params= "
            "chooses others. Leave params= out, or fit again."
        )
    return [names[name] for name in chosen] if len(chosen) < len(names) else []


def part_of(curvature: Curvature, names: list[str]) -> Curvature:
    """The curvature restricted to the parameters `names`, or all of it if there are none."""
    if not names:
        return curvature
    record = kinds.restricted(curvature._record, names)
    signature = curvature._signature.without([GRADIENTS, MADE_UP_GRADIENTS])
    return replace(curvature, params=tuple(names), _record=record, _signature=signature)


def fitted_examples(
    curvature: Curvature,
    context: CallContext,
    train: Examples,
    objective: Objective,
    loss: Loss | None,
    later: list[Callable[[], None]] | None = None,
) -> Examples:
    """The examples that the curvature was fitted on, or `train` if those are not needed.

    This also checks that the model, loss and forward are those of the fit. `objective` is what
    the call differentiates on `train`. The check may be added to `later`, for after that pass.
    """
    at_hand = (examples for examples in (train, curvature._examples) if examples is not None)
    found = next((e for e in at_hand if e.as_stored(curvature._data)), None)
    if found is None and curvature.kind == "kernel":
        raise Refusal(
            f"A kernel serves only the data that it was fitted on ({curvature._data}), in that "
            f"order, and train is other data ({train.fingerprint()}). Pass that as train and pick "
            'rows of the result, or fit "ekfac", which serves any.'
        )
    if found is None and kinds.needs_data(curvature._record):
        raise Refusal(
            f"An iterative curvature solves on the data that it was fitted on ({curvature._data}), "
            "and train is other data. Its own is not saved with it, and must not be changed in "
            "place. Pass that as train, or call fit_curvature again, which costs little."
        )
    stored, dtype = curvature._signature, context.runner.model_dtype
    if any(stored.differing(other, dtype) for other in context.ranks.gather(stored)):
        raise Refusal("With distributed=True, every rank must pass the same curvature.")
    at_fit = Scalar("loss", loss)

    def check() -> None:
        if fault := difference(stored, context, (train, objective), at_fit, found):
            note = f" {WEIGHTS_CANCELLED}" if curvature._record.fields.get("fitted_by") == 1 else ""
            raise Refusal(
                f"The curvature was fitted with another loss or forward pass: {fault}. Use the "
                f"loss=, forward= and model's settings of the fit, or fit again.{note}"
            )

    if later is not None and found is train and may_wait(stored, context, train, at_fit):
        later.append(check)
    elif stored.values:
        check()
    return train if found is None else found


def require_scale_holds(curvature: Curvature, count: int, damping: float | None) -> None:
    """Refuses a training set of another size than the one that the scores were scaled for."""
    if kinds.calibration(curvature._record, damping) and count != curvature.n_train:
        raise Refusal(
            f"held_out has scaled this curvature for a training set of {curvature.n_train} "
            f"examples, and this one has {count}. Fit it on the whole set, or without held_out."
        )


def with_curvature(call: Call, curvature: Curvature) -> Call:
    """`call`, with what identifies its fitted curvature regardless of rounding."""
    settings = {**call.settings, "curvature": f"fitted {curvature.kind}"}
    settings["curvature data"] = curvature._data
    settings |= {
        f"curvature {k}": getattr(curvature, k) for k in ("fisher", "seed", "rank", "solver")
    }
    fields = curvature._record.fields
    names = "estimator", "selective", "held out"
    settings |= {f"curvature {k}": fields.get(k) or None for k in names}
    return call._replace(settings=settings, curvature=curvature._signature)


def record_of(curvature: Curvature) -> Record:
    return curvature._record


def unsigned(curvature: Curvature) -> Curvature:
    """The curvature for an owner that checks a signature of its own."""
    return replace(curvature, _signature=Signature({}))


def _checked_recipe(
    kind: str, fisher: str, seed: int, rank: int | None, solver: str
) -> kinds.FitSettings:
    require_choice("kind", kind, kinds.KINDS)
    require_choice("fisher", fisher, FISHERS)
    require_choice("solver", solver, kinds.SOLVERS)
    if kind == "kernel" and fisher == "empirical":
        warn('kind="kernel" has no Fisher matrix, so fisher="empirical" has no effect.')
    if kind in kinds.EXACT and fisher == "empirical":
        warn(f'kind="{kind}" is exact, so fisher="empirical" has no effect.')
    if kind not in kinds.EXACT and solver != "auto":
        raise Refusal(f'Only "ggn" and "hessian" take a solver, and kind is "{kind}".')
    if kind not in (*kinds.FACTORED, "kernel") and rank is not None:
        raise Refusal(f'Only "kernel", "kfac" and "ekfac" take a rank, and kind is "{kind}".')
    rank = None if rank is None else require_integer("rank", rank, 1)
    return kinds.FitSettings.of(kind, fisher, require_integer("seed", seed, 0), rank, solver)
