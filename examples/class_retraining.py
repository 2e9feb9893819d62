"""Class sensitivity by real retraining, beside two ways to estimate it without.

Each of some training examples is left out in turn, and the model is trained again.
"""

import functools

import torch
import torch.nn.functional as F

from examples.class_sensitivity import CASES, locality, stable_rate
from examples.experiment import Experiment, panels
from examples.training import network
from gengap_fast import fit_curvature, influence_scores, retrain, training_influence


def first_of_each_class(labels, count):
    return torch.cat([(labels == label).nonzero()[:count, 0] for label in labels.unique()]).cpu()


def class_means(changes, row_labels, column_labels):
    rows, columns = (F.one_hot(x.cpu()).double() for x in (row_labels, column_labels))
    return (rows / rows.sum(0)).T @ changes.abs() @ (columns / columns.sum(0))


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        quick={"left_out": 1, "asked": 1, "width": 4},
        data="digits",
        pool=1,
        size=1200,
        width=32,
        epochs=50,
        batch_size=50,
        lr=0.02,
        damping=0.01,
        left_out=25,
        asked=10,
    )
    options = experiment.options
    figure, axes = panels(3, len(CASES))
    for seed in experiment.seeds():
        train, held_out = experiment.mixed(seed)
        rows = first_of_each_class(train[1], options.left_out)
        test = [side[first_of_each_class(held_out[1], options.asked)] for side in held_out]
        # The first run keeps every example.
        keep = torch.ones(1 + len(rows), options.size)
        keep[1 + torch.arange(len(rows)), rows] = 0
        for own_axes, (case, (hidden, loss)) in zip(axes, CASES.items(), strict=True):
            start, lr = network("mlp", train[0], options.width, hidden), options.lr
            recipe = {
                "optimizer": functools.partial(torch.optim.SGD, lr=stable_rate(lr, train, loss)),
                "epochs": options.epochs,
                "batch_size": options.batch_size,
                "loss": loss,
                "seed": seed,
            }
            losses = retrain(start, train, test, keep, **recipe, control=False).values
            derivative = training_influence(start, train, test, **recipe)
            model, keywords = derivative.model, {"curvature": "ggn", "damping": options.damping}
            if loss is F.cross_entropy:
                kernel = fit_curvature(model, train, kind="kernel", held_out=held_out, loss=loss)
                keywords = {"curvature": kernel}
            scores = influence_scores(model, train, test, loss=loss, **keywords)
            found = {
                "retraining": losses[1:] - losses[0],
                "training_influence": derivative.scores[rows],
                "influence_scores": scores.cpu().double()[rows],
            }
            for ax, (method, changes) in zip(own_axes, found.items(), strict=True):
                matrix = class_means(changes, train[1][rows], test[1])
                pair = torch.stack([changes.flatten(), found["retraining"].flatten()])
                values = {
                    "own class over others": locality(matrix),
                    "sup β": (largest := changes.abs().max()),
                    "sup E β": (largest_mean := changes.abs().mean(1).max()),
                    "ratio": largest / largest_mean,
                    "correlation with retraining": pair.corrcoef()[0, 1],
                }
                experiment.record(f"{case}, {method}", values)
                if seed == 0:
                    figure.colorbar(ax.imshow(matrix))
                    ax.set(title=f"{case}\n{method}", xlabel="test class", ylabel="training class")
    return experiment.finish("class_retraining", figure)


if __name__ == "__main__":
    main()
