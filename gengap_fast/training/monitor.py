"""Records ζ, norms and distances at each optimizer step of a training run."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import WEIGHTS
from gengap_fast.common.messages import Refusal, listed, require_flag, require_integer, warn
from gengap_fast.common.naming import Selector
from gengap_fast.data.reading import Data
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.storage.files import require_not_among
from gengap_fast.training.examples import ExampleHistory
from gengap_fast.training.faults import Faults
from gengap_fast.training.findings import NOISE, Names, RunFindings, run_findings
from gengap_fast.training.history import LAYER_TURN, History, StepRecord
from gengap_fast.training.logs import Log, is_first_rank, writer_for
from gengap_fast.training.optimizers import refuse_deepspeed, stepping_optimizers
from gengap_fast.training.probes import Probe, Probes
from gengap_fast.training.reference import Reference
from gengap_fast.training.results import probe_curves, scalars
from gengap_fast.training.step_hooks import StepHooks
from gengap_fast.training.terms import Terms
from gengap_fast.training.tracking.feed import Feed
from gengap_fast.training.tracking.state import Tracking
from gengap_fast.training.watched import DefaultLayers, WatchedLayers
from gengap_fast.weights.files.checkpoints import checkpoint_files
from gengap_fast.weights.files.nesting import MONITOR_FORMAT
from gengap_fast.weights.layer_norms import compare_layers
from gengap_fast.weights.ratios import Tau
from gengap_fast.weights.shards import is_sharded
from gengap_fast.weights.sources import Weights

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Monitor"]

_STATE_VERSION = 3

Loader = TypeVar("Loader")


class _Step(NamedTuple):
    optimizer: int
    record: StepRecord | None
    probed: dict[str, Any]
    before: Reference | None  # the weights, if the step's turn is wanted


def _opened(state: Any) -> Any:
    """A monitor's state with its nested records moved to the top level, as in version 1."""
    keys = state if isinstance(state, Mapping) else ()
    key = next((key for key in keys if str(key).startswith("records")), None)
    return state if key is None else {**state, **state[key][0]}


@documented(WEIGHTS)
class Monitor:
    """Follows a training run, and leaves it bit for bit the same.

    At optimizer steps it records ζ = Σ_l τ_l · ‖∇W_l‖ / ‖W_l‖, each layer's norms, and the distance
    from a reference. Making one attaches it. `close`, or the end of a `with` block, detaches it.

    Args:
        model: The network that is trained.
        optimizer: Its optimizer, or a list of them.
        every: Records at steps 0, `every`, 2·`every` and so on.
        layers: Which tensors are layers, as in `zeta`. By default, the weights with two or more
            axes that the optimizer holds.
        reference: What to measure the distance from: `"start"` for the weights at the first step,
            or any weights or checkpoint. By default there is no distance.
        turn: Whether to record how far each step turns the layers: the normalized distance between
            the weights before and after it. That copies the weights.
        probes: Names, each with a function `model -> result` to run now and then, such as a test
            loss or a `class_sensitivity`.
        probe_every: How many steps lie between probes, or a list of the steps to probe at.
        log: Where to send the numbers: a function `(values, step)`, a TensorBoard writer, or the
            path of a JSON Lines file.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 4.0]])
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        >>> with Monitor(model, optimizer, log=print) as monitor:
        ...     model(torch.tensor([1.0, 0.0])).backward()
        ...     optimizer.step()
        {'zeta': 0.2, 'lr': 0.5} 0
        >>> monitor.history["weight_norm"]
        tensor([[5.]], dtype=torch.float64)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        every: int = 1,
        layers: Selector | None = None,
        tau: Tau = 1.0,
        reference: Weights | None = None,
        turn: bool = False,
        probes: Mapping[str, Probe] | None = None,
        probe_every: int | Iterable[int] = 100,
        log: Log | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        refuse_deepspeed(model)
        optimizers = stepping_optimizers(optimizer)
        self._model = model
        self._every = require_integer("every", every, 1)
        self._step = 0
        self._faults = Faults()
        if isinstance(layers, Iterator):
            layers = list(layers)
        self._watched = watched = WatchedLayers(model, optimizers, layers, tau)
        terms = None
        if require_flag("turn", turn) or reference is not None:
            choice = None if isinstance(layers, DefaultLayers) else layers
            terms = Terms(model, watched.layers, watched.taus, choice)
        self._turning, self._reference = terms if turn else None, None
        if terms and reference is not None:
            self._reference = Reference(reference, model, terms, watched.weights)
        self._history = self._new_history()
        self._probes = Probes(probes, probe_every, ("step", *self._history.scalars), self._faults)
        self._tracking = Tracking(model, self._faults)
        is_start = self._reference is not None and self._reference.is_start
        self._files = [] if is_start else [path.absolute() for path in checkpoint_files(reference)]
        if isinstance(log, str | os.PathLike):
            require_not_among(self._files, path := Path(log).expanduser(), "log", "the reference")
            self._files.append(path.absolute())
        self._log = log
        self._writer = None if log is None else writer_for(log)
        self._hooks: list[StepHooks] = []
        if math.gcd(self._every, len(optimizers)) > 1:
            warn(
                f"Each optimizer's step counts, so if the {len(optimizers)} optimizers take turns, "
                f"every={every} never records some of them. Choose a number with no factor in "
                f"common with {len(optimizers)}."
            )
        self._attach(optimizers)

    @property
    def layer_names(self) -> list[str]:
        """The columns of `history["grad_norm"]` and `history["weight_norm"]`."""
        return list(self._watched.names)

    @property
    def history(self) -> dict[str, Tensor]:
        """A copy of the records, as CPU tensors with one row for each.

        The keys are `"step"`, `"lr"`, `"zeta"`, `"distance"` if there is a reference, `"turn"`
        under `turn=True`, and `"grad_norm"` and `"weight_norm"`, which are `[records, layers]`.
        """
        return {name: own for name, own in self._history.tensors().items() if name != LAYER_TURN}

    @property
    def layer_turns(self) -> dict[str, Tensor]:
        """Under `turn=True`, how far each layer turned at each record, before `tau`."""
        if self._turning is None:
            return {}
        return dict(zip(self._turning.names, self._history.tensors()[LAYER_TURN].T, strict=True))

    @property
    def examples(self) -> ExampleHistory:
        """What training has shown of each example so far. It needs `track`."""
        if (found := examples_of(self)) is None:
            raise Refusal(
                "The monitor tracks no examples. Train on monitor.track(loader), or pass "
                "track=True to the callback."
            )
        return found

    @property
    def findings(self) -> list[str]:
        """What the records show of the run, in plain sentences."""
        return findings_of(self, examples_of(self)).sentences

    @documented()
    def track(
        self,
        loader: Loader,
        *,
        validation: Data | None = None,
        loss: Loss | None = None,
        forward: Forward | None = None,
    ) -> Loader:
        """Follows each example of a loader through the training's own forward passes.

        That fills `examples`, and adds the probe `"gradient_noise"` on the step's batch. Where the
        monitor cannot tell which output is whose, as under mixup, it warns and records nothing.

        Args:
            loader: The training `DataLoader`, over a data set with an index.
            validation: Examples that are not trained on, in any form of data. They add the probe
                `"loss"`, which is their mean loss.

        Returns:
            The loader, with the same batches, length and random draws.
        """
        self._track(loader, self._tracking.feed, validation, loss, forward)
        return loader

    def _track(
        self,
        loader: Any,
        feed: Feed,
        validation: Data | None = None,
        loss: Loss | None = None,
        forward: Forward | None = None,
    ) -> None:
        if not self._hooks:
            raise Refusal("The monitor is closed, and would see no step. Make a new one.")
        self._probes.add_own(self._tracking.probes(validation, loss, forward))
        self._tracking.start(loader, feed, loss, forward)

    @property
    def probe_history(self) -> dict[str, list[tuple[int, Any]]]:
        """Each probe's `(step, result)` pairs, where step is how many steps had been taken."""
        return {name: list(entries) for name, entries in self._probes.history.items()}

    def probe(self) -> dict[str, Any]:
        """Runs the probes now. Their results are kept, logged and returned."""
        results = self._probes.run(self._model, self._step)
        self._probes.keep(results, self._step)
        self._publish(self._step, None, results)
        return results

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws ζ and any distance by step, with the turn, the probes and the `findings` below.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.history import plot_history

        found = findings_of(self, examples_of(self))
        return plot_history(self.history, curves_of(self), found.lowest_step, found.sentences, ax)

    def close(self) -> None:
        """Detaches the monitor. Its history stays, and `probe` still works."""
        self._detach()
        self._tracking.close(self._step)
        if hasattr(self._log, "add_scalar") and (flush := getattr(self._log, "flush", None)):
            self._faults.attempt("The log", self._step, flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        sizes = f"{len(self._watched.names)} layers, {self._step} steps"
        return f"Monitor({sizes}, {len(self._history)} records{'' if self._hooks else ', closed'})"

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs, as types that `torch.load(weights_only=True)` accepts."""
        return self._state(gather=False)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state, as when a run is resumed.

        Args:
            state: From `state_dict`. One from other layers, `tau` or `reference` is refused, and
                changes nothing.
        """
        self._require_compatible(state := _opened(state))
        history = self._new_history()
        try:
            examples = self._tracking.decode(state.get("examples"))
            step, probe_history = int(state["step"]), self._probes.decode(state["probe_history"])
            history.replace(state["history"])
            if self._reference is not None:
                self._reference.load(state["reference"], self._watched.weights, state["version"])
        except KeyError as error:
            raise Refusal(f"The monitor's state is damaged: it lacks {error}.") from error
        self._step, self._history, self._probes.history = step, history, probe_history
        self._tracking.restore(examples)
        if (
            state["version"] == 1
            and step
            and self._reference
            and self._reference.terms.are_in_parts
        ):
            warn(
                f"The state's distances, before step {step}, are between the stored parts of "
                "weights, such as LoRA's factors. From here on they are between the weights that "
                "the network uses, so the two do not compare."
            )

    def _new_history(self) -> History:
        watched, turn_taus = self._watched, self._turning.taus if self._turning else None
        return History(watched.names, watched.taus, self._reference is not None, turn_taus)

    def _attach(self, optimizers: Sequence[Optimizer]) -> None:
        self._detach()
        self._watched.optimizers = stepping_optimizers(list(optimizers))
        self._hooks = [StepHooks(one, self._read, self._finish) for one in self._watched.optimizers]

    def _detach(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        self._hooks = []

    def _state(self, *, gather: bool) -> dict[str, Any]:
        records: dict[str, Any] = {"history": self._history.tensors()}
        records["probe_history"] = self._probes.state()
        records["examples"] = self._tracking.state(self._step)
        records["reference"] = (
            None if self._reference is None else self._reference.state(gather=gather)
        )
        # torch.distributed.checkpoint loads a tensor only into one of its size, and a tuple whole.
        # Of the ranks' values under one key it keeps one.
        is_own = not gather and self._reference and any(map(is_sharded, self._watched.weights))
        is_own = is_own or (not gather and self._tracking.is_by_rank)
        key = f"records of rank {torch.distributed.get_rank()}" if is_own else "records"
        return {
            "format": MONITOR_FORMAT,
            "version": _STATE_VERSION,
            "step": self._step,
            "layer_names": self.layer_names,
            "distance_names": self._distance_names(),
            "tau": self._watched.taus.tolist(),
            key: (records,),
        }

    def _require_compatible(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != MONITOR_FORMAT:
            raise Refusal("This is no monitor's state. Pass what Monitor.state_dict() returned.")
        if state.get("version") not in range(1, _STATE_VERSION + 1):
            raise Refusal(
                f"The monitor's state has version {state.get('version')!r}, and this gengap_fast "
                f"reads versions up to {_STATE_VERSION}. Upgrade gengap_fast."
            )
        names, stored = self._watched.names, state.get("layer_names", [])
        # Pruning in mid-run renames a weight.
        if [n.removesuffix("_orig") for n in stored] != [n.removesuffix("_orig") for n in names]:
            raise Refusal(
                "The state is of other layers, or of the same in another order. Only in the "
                f"state: {listed(name for name in stored if name not in names)}. Only in this "
                f"monitor: {listed(name for name in names if name not in stored)}. "
                'Choose the same ones, with layers=state["layer_names"].'
            )
        if state.get("tau") != self._watched.taus.tolist():
            raise Refusal("The state was recorded with another tau. Pass the same one.")
        if (state.get("reference") is None) != (self._reference is None):
            had = "no" if state.get("reference") is None else "a"
            raise Refusal(f"The state was recorded with {had} reference. Pass the same one.")
        if "turn" in state.get("history", ()) and self._turning is None:
            raise Refusal("The state was recorded with turn=True. Pass that again.")
        if state["version"] > 1 and state.get("distance_names") != self._distance_names():
            raise Refusal(
                f"The state's distance is over {listed(state.get('distance_names', []), 2)}, and "
                f"this monitor's over {listed(self._distance_names(), 2)}. Pass the same layers= "
                "as then."
            )

    def _distance_names(self) -> list[str]:
        return [] if self._reference is None else list(self._reference.terms.names)

    def _read(self, optimizer: Optimizer, scale: float) -> _Step:
        record = before = None
        if self._step % self._every == 0:
            lr = optimizer.param_groups[0].get("lr")
            # A scheduler changes a tensor in place, and Adafactor may have no rate.
            if isinstance(lr, Tensor):
                # From the weights' GPU, it arrives before the reading that follows it.
                is_beside = lr.device == self._watched.weights[0].device
                lr = lr.detach().to("cpu", non_blocking=is_beside, copy=True)
            lr = math.nan if lr is None else lr
            record = StepRecord(
                self._step, lr, self._watched.read(optimizer, scale, self._reference)
            )
            if terms := self._turning:
                before = Reference("start", self._model, terms, watched := self._watched.weights)
                before.beside(terms.weights(watched), watched)
        if self._step == 0 and all(
            parameter.grad is None for parameter in self._model.parameters()
        ):
            self._faults.warn_once(
                "The model has no gradient at the first step, so zeta is 0. An optimizer that "
                "steps during the backward pass cannot be monitored."
            )
        is_due = self._step in self._probes.steps
        probed = self._probes.run(self._model, self._step) if is_due else {}
        return _Step(self._watched.optimizers.index(optimizer), record, probed, before)

    def _finish(self, taken: _Step | None) -> None:
        step, self._step = self._step, self._step + 1
        self._tracking.end_step(step)
        if taken is None:
            self._faults.warn_once(
                "The optimizer stepped without calling its closure, so that step has no record."
            )
            return
        self._probes.keep(taken.probed, step)
        if taken.record is not None:
            turns = None
            if taken.before is not None:
                weights = taken.before.terms.weights(watched := self._watched.weights)
                turns = compare_layers(weights, taken.before.beside(weights, watched)).distance
            self._history.add(taken.record._replace(turns=turns))
        self._publish(step, None if taken.record is None else taken.optimizer, taken.probed)

    def _publish(self, step: int, recorded_by: int | None, probed: Mapping[str, Any]) -> None:
        if (writer := self._writer) is not None and is_first_rank():
            values = {} if recorded_by is None else self._history.row(-1)
            values.pop("step", None)
            if values := values | scalars(probed):
                self._faults.attempt("The log", step, lambda: writer(values, step))


def examples_of(monitor: Monitor) -> ExampleHistory | None:
    return monitor._tracking.history(monitor._step)


def findings_of(
    monitor: Monitor, examples: ExampleHistory | None, names: Names | None = None
) -> RunFindings:
    # An untracked monitor's probes are the user's, whatever their names.
    probes = monitor.probe_history if monitor._tracking.has_tracked else {}
    steps, sizes = monitor.history["step"], monitor._tracking.batch_sizes
    return run_findings(probes, examples, steps, monitor.layer_turns, sizes, names)


def curves_of(monitor: Monitor) -> dict[str, list[tuple[int, float]]]:
    """The numbers that are drawn below ζ."""
    history, curves = monitor.history, probe_curves(monitor.probe_history)
    if "turn" in history:
        turns = zip(history["step"].tolist(), history["turn"].tolist(), strict=True)
        curves = {"turn": list(turns)} | curves
    if monitor._tracking.has_tracked:
        others = [f"{NOISE}/{name}" for name in ("signal", "noise", "coherence")]
        curves = {name: curve for name, curve in curves.items() if name not in others}
    return curves


def require_monitor(monitor: object) -> None:
    if not isinstance(monitor, Monitor):
        raise Refusal(
            f"monitor is a {type(monitor).__name__}. Pass a Monitor, or a callback's .monitor."
        )


def require_watching(monitor: Monitor, model: nn.Module) -> None:
    if set(map(id, monitor._watched.weights)).isdisjoint(map(id, model.parameters())):
        raise Refusal(
            "monitor watches another model. For a copy or a checkpoint of that model, make a "
            "Monitor on it and call load_state_dict(monitor.state_dict())."
        )


def monitor_files(monitor: Monitor) -> list[Path]:
    """Its log and its reference, which nothing may overwrite."""
    return list(monitor._files)
