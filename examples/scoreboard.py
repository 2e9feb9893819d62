"""Trains a grid of small models, and ranks each measure by Kendall's τ with their true gap."""

import copy
import csv
import functools
import itertools

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from examples import measures
from examples.experiment import Experiment, print_table
from examples.measures import USES_TEST_DATA
from examples.ranking import factor_tau, overall_tau
from examples.training import epochs_of, error, network, predictions
from gengap_fast import Monitor, agreement, corrupt_labels, feature_calibration, twin_runs

FACTORS = "rates", "widths", "batch_sizes", "decays", "noises"
FITTED = 0.01


def scored_model(options, sets, seed, lr, width, batch_size, decay, noise):
    """Its measures, and its predictions on the test set."""
    # The test labels are as noisy as the others: a gap is between samples of one distribution.
    train, spare, test = (
        (x, corrupt_labels(y, noise, seed=3 * seed + index, classes=10))
        for index, (x, y) in enumerate(sets)
    )
    sgd = functools.partial(torch.optim.SGD, lr=lr, weight_decay=decay)
    torch.manual_seed(seed)
    start = network(options.model, train[0], width, 2)
    model = copy.deepcopy(start)
    with Monitor(model, optimizer := sgd(model.parameters())) as monitor:
        run = epochs_of(model, optimizer, train, options.epochs, batch_size)
        epochs = next((epoch for epoch in run if error(model, train) <= FITTED), options.epochs)
    swapped = spare[0][:1], spare[1][:1]
    twins = twin_runs(
        start, train, swapped, optimizer=sgd, epochs=epochs, batch_size=batch_size, seed=seed
    )
    predicted = predictions(model, test[0])
    values = {
        "training error": error(model, train),
        "gap": error(model, test) - error(model, train),
        "noise rate (baseline)": noise,
        **measures.from_the_run(monitor, model, start, train, batch_size),
        **measures.from_the_weights(model, start, train),
        **measures.from_gradients(model, train, test),
        **measures.from_twins(twins),
        f"constant calibration{USES_TEST_DATA}": feature_calibration(None, train[1], predicted).tv,
    }
    return {name: float(value) for name, value in values.items()}, predicted


def add_other_seeds(models, predicted, labels, settings):
    """Compares each model with that of the seed before, which drew its own training set."""
    for index, model in enumerate(models):
        agreed = agreement(predicted[index], predicted[index - settings], labels).agreement
        model[f"disagreement with another seed{USES_TEST_DATA}"] = 1 - float(agreed)
        model[f"the gap under another seed (baseline){USES_TEST_DATA}"] = models[index - settings][
            "gap"
        ]


def ranked(models, seeds, varied):
    """Each measure's τ by column. Label noise swamps the rest, so those at equal noise lead."""
    shape = seeds, *varied.values()
    values = {name: np.reshape([model[name] for model in models], shape) for name in models[0]}
    gap, _ = values.pop("gap"), values.pop("training error")
    columns = {"overall": overall_tau}
    if "noises" in varied:
        columns["at equal noise"] = functools.partial(overall_tau, held=len(varied) - 1)
    leading = list(columns)[-1]
    columns |= {name: functools.partial(factor_tau, factor=k) for k, name in enumerate(varied)}
    board = {name: {c: tau(v, gap) for c, tau in columns.items()} for name, v in values.items()}
    return dict(sorted(board.items(), key=lambda item: -item[1][leading].value))


def picture(board, columns):
    figure = Figure(figsize=(13, 1 + 0.25 * len(board)), layout="constrained")
    axes = figure.subplots(1, len(columns), sharex=True, sharey=True)
    for ax, title in zip(axes, columns, strict=True):
        value, low, high = np.transpose([row[title] for row in board.values()])
        ax.hlines(list(board), low, high)
        ax.plot(value, list(board), "o", markersize=4)
        ax.axvline(0, color="grey", linewidth=0.8)
        ax.set(title=title.replace("_", " "), xlabel="τ", xlim=(-1.05, 1.05))
    axes[0].invert_yaxis()
    return figure


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        quick={
            "widths": [16],
            "batch_sizes": [20],
            "decays": [0.0],
            "noises": [0.0, 0.3],
            "seeds": 2,
        },
        data="fashion-mnist",
        pool=2,
        size=500,
        model="mlp",
        epochs=500,
        rates=[0.08, 0.2],
        widths=[64, 256],
        batch_sizes=[50, 125],
        decays=[0.0, 0.002],
        noises=[0.0, 0.1, 0.3],
    )
    options = experiment.options
    levels = [getattr(options, factor) for factor in FACTORS]
    varied = {factor: len(own) for factor, own in zip(FACTORS, levels, strict=True) if len(own) > 1}
    if options.model == "resnet18" or len(varied) < 2:
        raise SystemExit("Give two factors or more several values, and use --model mlp or cnn.")
    grid = list(itertools.product(range(options.seeds), *levels))
    scored = [
        scored_model(options, experiment.data(seed, sets=2), seed, *setting)
        for seed, *setting in tqdm(grid, disable=None)
    ]
    models, predicted = zip(*scored, strict=True)
    if options.seeds > 1:
        add_other_seeds(models, predicted, experiment.data(0)[-1][1], len(grid) // options.seeds)
    with (options.out / "scoreboard.csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([*setting, *model.values()] for setting, model in zip(grid, models, strict=True))
        csv.writer(file).writerows([["seed", *FACTORS, *models[0]], *rows])

    board = ranked(models, options.seeds, varied)
    columns, form = list(next(iter(board.values()))), "{:.2f} ({:.2f}, {:.2f})"
    rows = [[name, *(form.format(*tau) for tau in row.values())] for name, row in board.items()]
    print_table(["τ (95% interval)", *columns], rows)
    unfitted = sum(model["training error"] > FITTED for model in models)
    print(f"{unfitted} of {len(models)} models did not fit.{USES_TEST_DATA} uses test data.")
    experiment.save("scoreboard", picture(board, columns))
    return board


if __name__ == "__main__":
    main()
