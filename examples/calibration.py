"""A network that fits its training set copies its label noise and class shares on test data."""

import torch

from examples.experiment import Experiment, panels
from examples.training import error, interpolating, predictions
from gengap_fast import corrupt_labels, feature_calibration


def noise_in_one_class(options, train, test, seed):
    """The task is --group against the rest. Some of the group's first class is flipped."""
    group, (x, classes) = torch.tensor(options.group, device=options.device), train
    noisy = classes == group[0]
    labels = torch.isin(classes, group).long()
    clean = predictions(interpolating(options, (x, labels)), test[0])
    labels[noisy] = corrupt_labels(labels[noisy], options.noise, target=0, classes=2, seed=seed)
    model = interpolating(options, (x, labels))
    predicted, truth = predictions(model, test[0]), torch.isin(test[1], group).long()
    rise = (predicted != truth).double() - (clean != truth).double()
    values = {
        "flipped in training": 1 - labels[noisy].double().mean(),
        "flipped in testing": 1 - predicted[test[1] == group[0]].double().mean(),
        "rise in the others' error": rise[test[1] != group[0]].mean(),
        "training error": error(model, (x, labels)),
    }
    return values, feature_calibration(test[1], labels, predicted, label_features=classes)


def confused_classes(options, train, test, seed):
    """Each class gives some of its labels to two random others."""
    x, classes = train
    others = torch.rand(10, 10).fill_diagonal_(0).topk(2).indices
    confusion = ((1 - options.noise) * torch.eye(10)).scatter(1, others, options.noise / 2)
    labels = corrupt_labels(classes, confusion, seed=seed)
    model = interpolating(options, (x, labels))
    found = feature_calibration(
        test[1], labels, predictions(model, test[0]), label_features=classes
    )
    ideal = feature_calibration(test[1], labels, test[1], label_features=classes)
    return _distances(found, "a classifier that ignores the noise", ideal, model, (x, labels))


def unequal_classes(options, train, test, seed):
    """Class c is kept with probability (c + 1)/10, on both sides."""
    train, test = ((x[kept], y[kept]) for x, y in (train, test) for kept in [_thinned(y)])
    model = interpolating(options, train)
    found = feature_calibration(None, train[1], predictions(model, test[0]))
    even = feature_calibration(None, train[1], torch.arange(10))
    return _distances(found, "equal shares", even, model, train)


def _thinned(y):
    return torch.rand(len(y), device=y.device) < (y + 1) / 10


def _distances(found, name, baseline, model, train):
    values = {"total variation": found.tv, "from sampling": found.null_tv, name: baseline.tv}
    return values | {"training error": error(model, train)}, found


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        data="fashion-mnist",
        pool=2,
        size=10_000,
        model="mlp",
        width=256,
        epochs=300,
        batch_size=200,
        noise=0.3,
        group=[0, 1, 2, 3, 4, 6],
    )
    cases = {
        "Noise in one class": noise_in_one_class,
        "Feature calibration": confused_classes,
        "Constant calibration": unequal_classes,
    }
    figure, axes = panels(3)
    for seed in experiment.seeds():
        for ax, (case, run) in zip(axes, cases.items(), strict=True):
            values, calibration = run(experiment.options, *experiment.data(seed), seed)
            experiment.record(case, values)
            if seed == 0:
                calibration.plot(ax).set_title(case)
    figure.set_size_inches(13, 3.6)
    return experiment.finish("calibration", figure)


if __name__ == "__main__":
    main()
