"""A report's table of bounds. Each may apply or not."""

from collections.abc import Callable
from typing import Any

from gengap_fast.bounds import (
    Bound,
    sensitivity_bounds,
    spectral_margin_bound,
    vc_bound,
)
from gengap_fast.bounds.constants import Chain
from gengap_fast.bounds.pac_bayes import bound_below
from gengap_fast.common.messages import Refusal
from gengap_fast.networks.network import Network, whole_model_context
from gengap_fast.reporting.attempts import Missing
from gengap_fast.reporting.page import Block, Table
from gengap_fast.reporting.subject import Subject
from gengap_fast.training.stability import monitored_bound

# PAC-Bayes is left out if parameters times examples exceeds this.
_MOST_NOISY_WORK = 10**9
_NOISY_SAMPLES = 50


def bounds(subject: Subject) -> list[Block]:
    subject.train.require_classes()
    settings = subject.settings
    data = subject.model, subject.train.labelled(settings.loss)
    options: dict[str, Any] = {name: subject.shared[name] for name in ("forward", "batch_size")}

    def noisy() -> Bound | None:
        if sum(p.numel() for p in subject.model.parameters()) * len(data[1]) > _MOST_NOISY_WORK:
            raise Refusal(
                "It takes hundreds of passes over the data, and this model or train is large. "
                "Call bounds.pac_bayes_bound."
            )
        draws = {"samples": _NOISY_SAMPLES, "seed": settings.seed, **options}
        return bound_below(1, *data, settings.start, progress=settings.options.progress, **draws)

    def from_influence() -> Any:
        largest = max(side.require_losses().max() for side in (subject.train, subject.test))
        return sensitivity_bounds(
            subject.sensitivity(), max_loss=float(largest), delta=0.05, eta=0.01
        )

    kinds: dict[tuple[str, str], Callable[[], Bound | None]] = {
        ("Stability of SGD, α = 1", "test error"): lambda: _monitored(subject),
        ("Spectral margin, γ = 1", "test error"): lambda: spectral_margin_bound(
            *data, start=settings.start, margin=1, **options
        ),
        ("VC", "test error"): lambda: vc_bound(*data, **options),
        (f"PAC-Bayes, {_NOISY_SAMPLES} draws", "noisy test error"): noisy,
        ("Locally elastic, η = 0.01", "gap in loss"): lambda: from_influence().locally_elastic,
        ("Uniform stability", "gap in loss"): lambda: from_influence().uniform,
    }
    rows: list[list[Any]] = []
    subject.results["bounds"] = {}
    for (name, bounded), compute in kinds.items():
        if isinstance(found := subject.attempt(compute), Missing):
            rows.append(
                [name, None, "failed" if found.fault else "left out", bounded, found.reason]
            )
        elif found is None:
            rows.append([name, None, "vacuous", bounded, "It is above 1 at every width."])
        else:
            subject.results["bounds"][name] = found
            verdict = "vacuous" if found.vacuous else "an estimate" if found.unmet else "holds"
            rows.append([name, found.value, verdict, bounded, " ".join(found.unmet)])
    header = ["bound", "value", "verdict", "on", "unmet assumptions, or why it is left out"]
    mute = [row for row in rows if row[2] in ("vacuous", "left out")]
    rest = [row for row in rows if row[2] not in ("vacuous", "left out")]
    blocks: list[Block] = [
        Table("Upper bounds", header, rest) if rest else "No bound says anything here."
    ]
    if mute:
        blocks.append(Table("The bounds that are vacuous or do not apply", header, mute, True))
    return [*blocks, "Bounds on the gap take the largest loss seen as the most that one can be."]


def _monitored(subject: Subject) -> Bound:
    monitor, batch_size = subject.settings.monitor, subject.settings.train_batch_size
    forward, train = subject.settings.options.forward, subject.train.labelled(subject.settings.loss)
    if monitor is None or batch_size is None:
        # Ask for these arguments only if the bound would cover the model.
        with whole_model_context(subject.model, forward) as context:
            Chain.of(Network.read(context, train))
        raise Refusal("Pass the run's monitor= and train_batch_size=.")
    return monitored_bound(monitor, train, batch_size=batch_size, forward=forward)
