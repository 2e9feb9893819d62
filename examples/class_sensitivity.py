"""Class sensitivity through training, for a network and for linear models."""

import itertools

import torch
import torch.nn.functional as F

from examples.experiment import Experiment, panels
from examples.training import epochs_of, error, network
from gengap_fast import class_sensitivity


def squared_loss(output, labels):
    return (output - torch.eye(10, device=output.device)[labels]).square().sum(1).mean() / 2


# Each with its number of hidden layers, and its loss.
CASES = {
    "network": (1, F.cross_entropy),
    "softmax regression": (0, F.cross_entropy),
    "linear, squared loss": (0, squared_loss),
}


def stable_rate(lr, train, loss):
    """SGD diverges on a quadratic from 2 over its largest eigenvalue."""
    largest = float(torch.linalg.matrix_norm(train[0].flatten(1), 2)) ** 2 / len(train[0])
    return min(lr, 1 / largest) if loss is squared_loss else lr


def locality(matrix):
    """The mean of the diagonal, over the mean of the rest."""
    own = torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)
    return matrix[own].mean() / matrix[~own].mean()


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        quick={"at": [0, 2], "width": 4},
        data="digits",
        pool=1,
        size=1200,
        model="mlp",
        width=32,
        at=[0, 10, 50],
        batch_size=50,
        lr=0.02,
        damping=0.01,
        per_class=10_000,
    )
    options = experiment.options
    moments = sorted(set(options.at))
    figure, axes = panels(len(moments), len(CASES))
    for seed in experiment.seeds():
        train, test = experiment.mixed(seed)
        for row, (case, (hidden, loss)) in zip(axes.reshape(3, -1), CASES.items(), strict=True):
            kind = options.model if hidden else "mlp"
            model = network(kind, train[0], options.width, hidden).eval()
            optimizer = torch.optim.SGD(model.parameters(), stable_rate(options.lr, train, loss))
            run = epochs_of(model, optimizer, train, moments[-1], options.batch_size, loss)
            for epoch in filter(moments.__contains__, itertools.chain([0], run)):
                keywords = {"per_class": options.per_class, "loss": loss}
                if loss is squared_loss:
                    # Ten outputs have no kernel, and a linear model's exact matrix is small.
                    keywords |= {"curvature": "ggn", "damping": options.damping}
                found = class_sensitivity(model, train, test, **keywords)
                values = {
                    "own class over others": locality(found.matrix),
                    "sup β": found.sup_beta,
                    "sup E β": found.sup_mean_beta,
                    "ratio": found.ratio,
                    "test error": error(model, test),
                }
                experiment.record(f"{case}, epoch {epoch}", values)
                if seed == 0:
                    found.plot(row[moments.index(epoch)]).set_title(f"{case}, epoch {epoch}")
    return experiment.finish("class_sensitivity", figure)


if __name__ == "__main__":
    main()
