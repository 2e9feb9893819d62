"""Whether scores have the size of the changes that real retraining makes.

"Default" is the curvature that class_sensitivity takes. The texts need Debian's wordnet-base, and
gengap_fast[test] for transformers and peft.
"""

import torch

from examples.experiment import Experiment, panels
from examples.trainings import TRAININGS, Training, count, take
from examples.trust import subsets
from gengap_fast import (
    Retraining,
    class_sensitivity,
    fit_curvature,
    influence_scores,
    self_influence,
)

QUESTIONS, SEARCHED, TINY = 30, 1000, 20


def values(training: Training, model, data, of=None) -> torch.Tensor:
    with torch.no_grad():
        parts = torch.arange(count(data)).split(100)
        found = [training.values(model, take(data, rows), of or training.of) for rows in parts]
    return torch.cat(found).double()


def retrained(training: Training) -> tuple[torch.nn.Module, Retraining]:
    """The model, and runs without some of its examples. The noise is from weights of 1 ± 0.001."""
    model, questions = training.run(), take(training.test, slice(QUESTIONS))
    torch.manual_seed(1)
    keep = subsets(training.runs, len(training), training.share)
    nudged = 1 + 1e-3 * torch.randn(2, len(training)).sign()
    controls, runs = (
        torch.stack([values(training, training.run(row), questions) for row in weights])
        for weights in (nudged, keep)
    )
    noise = (controls - values(training, model, questions)).square().mean(0).sqrt()
    return model, Retraining(keep, runs, noise=noise)


def predicted(real: Retraining, scores):
    return (1 - real.keep.double()) @ scores.double()


def size(real: Retraining, scores):
    """The spread of the predicted changes over that of the real ones."""
    return (predicted(real, scores).var(0).mean() / real.values.var(0).mean()).sqrt()


def losses_without(training: Training, row: int, data):
    return values(training, training.run(torch.arange(len(training)) != row), data, "loss")


def largest(training: Training, model, curvature, pairs: int):
    """The largest scores of `pairs` examples, over the real changes when each is left out."""
    data = take(training.test, slice(SEARCHED))
    scores = influence_scores(model, training.train, data, curvature=curvature, loss=training.loss)
    sizes, columns = scores.abs().max(1)
    rows, before = sizes.topk(pairs).indices.tolist(), values(training, model, data, "loss")
    real = [(losses_without(training, row, data) - before)[columns[row]] for row in rows]
    return sizes[rows].sum() / torch.stack(real).abs().sum()


def measure(experiment: Experiment, name: str, training: Training, ax) -> None:
    model, real = retrained(training)
    train, test, loss = training.train, training.test, training.loss

    def fitted(**options):
        return fit_curvature(model, train, loss=loss, **options)

    def scores(curvature):
        questions, options = take(test, slice(QUESTIONS)), {"of": training.of, "loss": loss}
        return influence_scores(model, train, questions, curvature=curvature, **options)

    losses = [values(training, model, side, "loss") for side in (train, test)]
    groups = {"train_groups": [0] * count(train), "test_groups": [0] * count(test)}
    chosen = class_sensitivity(model, train, test, per_class=QUESTIONS, loss=loss, **groups)
    print(name, chosen.kind, chosen.rank, chosen.calibration, flush=True)
    kind = {"kind": chosen.kind, "rank": chosen.rank}
    default = fitted(**kind, held_out=test if chosen.calibration == "held out" else None)
    found, cells = {"default": scores(default), "EK-FAC": scores(fitted())}, {}
    for method, own in found.items():
        cells |= {f"{method}: size": size(real, own), f"{method}: LDS": real.lds(own).value}
    cells["default: largest"] = largest(training, model, default, experiment.options.pairs)
    cells["over noise"] = (2 * real.values.var(0).mean() / real.noise.square().mean()).sqrt()
    experiment.record(name, cells)
    sides = predicted(real, found["default"]), real.values
    ax.scatter(*((side - side.mean(0)).flatten() for side in sides), s=3)
    ax.axline((0, 0), slope=1, color="grey")
    ax.set(title=name, xlabel="predicted change", ylabel="real change")
    if chosen.kind != "kernel":
        return
    alone = fitted(**kind)
    rise = self_influence(model, train, curvature=alone, loss=loss).mean()
    cells = {
        "size": size(real, scores(alone)),
        "training loss": losses[0].mean(),
        "left-out loss": losses[0].mean() + rise,
        "test loss": losses[1].mean(),
    }
    experiment.record(f"{name}, with no test set", cells)
    if chosen.rank is None:
        # Of the tiny sets, the one with the surest gap is the likeliest to mislead.
        tiny = losses[1][: len(losses[1]) // TINY * TINY].view(-1, TINY)
        first = TINY * int(((tiny.mean(1) - losses[0].mean()) / tiny.std(1)).argmax())
        misled = fitted(**kind, held_out=take(test, slice(first, first + TINY)))
        experiment.record(f"{name}, {TINY} held out", {"size": size(real, scores(misled))})


def main(arguments=None):
    quick = {"trainings": ["digits-by-other-writers"], "pairs": 2}
    experiment = Experiment(__doc__, arguments, quick, trainings=list(TRAININGS), pairs=5, seeds=1)
    names = experiment.options.trainings
    figure, _ = panels(min(4, len(names)), -(-len(names) // 4))
    for seed in experiment.seeds():
        for name, ax in zip(names, figure.axes, strict=False):
            torch.manual_seed(seed)
            measure(experiment, name, TRAININGS[name](), ax)
    for ax in figure.axes[len(names) :]:
        ax.set_axis_off()
    return experiment.finish("sizes", figure)


if __name__ == "__main__":
    main()
