"""How well each kind of influence predicts real retraining.

Each method predicts how a test image's margin changes when some training images are left out.
The script leaves them out, trains again, and compares. --peers adds kronfluence and TRAK, which
need gengap_fast[peers].
"""

import tempfile

import torch
from torch import nn

from examples.experiment import Experiment, panels
from gengap_fast import build_index, fit_curvature, influence_scores, retrain, training_influence

NETWORKS = "mlp-gelu", "mlp-relu", "cnn-relu"
DRAWN = "EK-FAC", "kernel", "training_influence"


def network(name, images):
    kind, activation = name.split("-")
    bend, pixels = {"gelu": nn.GELU, "relu": nn.ReLU}[activation], images[0].numel()
    if kind == "mlp":
        body = nn.Flatten(), nn.Linear(pixels, 128), bend(), nn.Linear(128, 64)
    else:
        first = nn.Conv2d(images.shape[1], 8, 3, padding=1), bend(), nn.AvgPool2d(2)
        second = nn.Conv2d(8, 16, 3, padding=1), bend(), nn.AvgPool2d(2), nn.Flatten()
        body = *first, *second, nn.LazyLinear(64)
    model = nn.Sequential(*body, bend(), nn.Linear(64, 10)).to(images.device)
    model(images[:1])
    return model


def estimates(start, train, test, held_out, recipe, options):
    """Each method's `[n_train, n_test]` scores. Those of one run are of the run with seed 0."""
    derivative = training_influence(start, train, test, **recipe)
    model = derivative.model
    others = [
        training_influence(start, train, test, **recipe, seed=seed)
        for seed in range(1, options.averaged)
    ]
    curvature = fit_curvature(model, train)

    def scores(model=model, **keywords):
        return influence_scores(model, train, test, of="margin", **keywords).double().cpu()

    found = {"identity": scores(curvature="identity"), "K-FAC": scores(curvature="kfac")}
    found["EK-FAC"] = scores(curvature=curvature)
    for name, kind, calibration in (
        ("EK-FAC, scaled", "ekfac", held_out),
        ("kernel", "kernel", held_out),
        ("kernel, with no held-out data", "kernel", None),
    ):
        found[name] = scores(curvature=fit_curvature(model, train, kind=kind, held_out=calibration))
    for damping in options.dampings:
        found[f"EK-FAC, damping {damping:g}"] = scores(curvature=curvature, damping=damping)
    seeds, runs = f"mean of {options.averaged} seeds", [derivative, *others]
    found[f"EK-FAC, {seeds}"] = sum(scores(run.model) for run in runs) / len(runs)
    with tempfile.TemporaryDirectory() as folder:
        index = build_index(model, train, folder, curvature=curvature)
        found["the index"] = index.scores(test, of="margin")
    found["training_influence"] = derivative.scores
    found[f"training_influence, {seeds}"] = sum(run.scores for run in runs) / len(runs)
    if options.peers:
        from benchmarks.influence_peers import kronfluence_margins, trak_margins

        found["kronfluence"] = kronfluence_margins(model, train, test)
        found["TRAK"] = trak_margins([model], train, test)
        found[f"TRAK, {seeds}"] = trak_margins([run.model for run in runs], train, test)
    return found


def slope(real, scores):
    """Of the real changes on the predicted ones, by least squares. It is 1 if the sizes fit."""
    predicted = (1 - real.keep.double()) @ scores.double().cpu()
    x, y = (side - side.mean(0) for side in (predicted, real.values))
    return (x * y).sum() / x.square().sum()


def subsets(runs, count, share):
    """Each run leaves out that share of the examples."""
    return torch.rand(runs, count).argsort(1) >= round(share * count)


def main(arguments=None):
    quick = {"networks": ["mlp-gelu"], "runs": 4, "questions": 2, "averaged": 2, "repeats": 1}
    experiment = Experiment(
        __doc__,
        arguments,
        quick | {"dampings": [0.01]},
        data="fashion-mnist",
        pool=2,
        size=2000,
        networks=list(NETWORKS),
        epochs=15,
        batch_size=100,
        lr=0.03,
        runs=60,
        repeats=3,
        questions=20,
        averaged=3,
        dampings=[1e-8, 1e-3, 1e-1],
        peers=False,
        seeds=1,
    )
    options = experiment.options
    recipe = {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, options.lr, momentum=0.9),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, options.epochs
        ),
        "epochs": options.epochs,
        "batch_size": options.batch_size,
        "of": "margin",
    }
    figure, axes = panels(len(options.networks), len(DRAWN))
    for seed in experiment.seeds():
        train, held_out = experiment.data(seed)
        test = [side[: options.questions] for side in held_out]
        few, half = (subsets(options.runs, options.size, share) for share in (0.02, 0.5))
        for name, column in zip(options.networks, axes.reshape(len(DRAWN), -1).T, strict=True):
            start = network(name, train[0])
            new_seeds = {"seed": options.averaged, "repeats": options.repeats}
            truths = {
                "2% out": retrain(start, train, test, few, **recipe, control=False),
                "half out": retrain(start, train, test, half, **recipe, **new_seeds, control=False),
            }
            found = estimates(start, train, test, held_out, recipe, options)
            for method, scores in found.items():
                cells = {}
                for task, real in truths.items():
                    lds = real.lds(scores)
                    cells[f"LDS, {task}"] = lds.value
                    cells[f"from, {task}"], cells[f"to, {task}"] = lds.interval
                    cells[f"slope, {task}"] = slope(real, scores)
                experiment.record(f"{name}: {method}", cells)
            for method, ax in zip(DRAWN, column, strict=True) if seed == 0 else ():
                truths["2% out"].plot(ax, scores=found[method]).set_title(f"{name}: {method}")
    return experiment.finish("trust", figure)


if __name__ == "__main__":
    main()
