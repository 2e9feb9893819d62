"""The normalized and the Euclidean bound from twin runs: by label noise, and Adam against SGD."""

import functools
from collections import defaultdict

import torch

from examples.experiment import Experiment, draw_seeds, panels
from examples.training import late_decay, network
from gengap_fast import corrupt_labels, twin_runs


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        quick={"noises": [0.0]},
        data="fashion-mnist",
        pool=2,
        size=10_000,
        model="mlp",
        width=128,
        epochs=40,
        batch_size=1000,
        noises=[0.0, 0.1, 0.2, 0.3],
        lr=0.1,
        adam_lr=0.001,
        adam_noise=0.1,
    )
    options, runs = experiment.options, defaultdict(list)
    if options.model == "resnet18":
        raise SystemExit("No stability bound covers a ResNet. Use --model mlp or cnn.")
    sgd = functools.partial(torch.optim.SGD, lr=options.lr)
    cases = {f"SGD, noise {noise:g}": (sgd, noise) for noise in options.noises}
    adam = functools.partial(torch.optim.Adam, lr=options.adam_lr)
    cases[f"Adam, noise {options.adam_noise:g}"] = adam, options.adam_noise
    for seed in experiment.seeds():
        (x, y), test = experiment.data(seed)
        model = network(options.model, x, options.width, 5, batch_norm=True)
        for case, (optimizer, noise) in cases.items():
            twins = twin_runs(
                model,
                (x, corrupt_labels(y, noise, seed=seed)),
                test,
                optimizer=optimizer,
                scheduler=functools.partial(late_decay, epochs=options.epochs),
                epochs=options.epochs,
                batch_size=options.batch_size,
                control=1e-4,
                seed=seed,
            )
            runs[case].append(twins)
            values = {
                "d": twins.distance[0, -1],
                "d of the control": twins.control_distance[0, -1],
                "normalized bound": twins.bound,
                "Euclidean bound": twins.euclidean_bound,
                "test error": twins.held_out_error[0, -1],
            }
            experiment.record(case, values)

    figure, (left, middle, right) = panels(3)
    for index, (case, pairs) in enumerate(runs.items()):
        draw_seeds(left, [twins.distance[0] for twins in pairs], case)
        for twins in pairs:
            middle.loglog(float(twins.bound), float(twins.euclidean_bound), f"C{index}o")
            right.loglog(twins.alphas, twins.bound_by_alpha, f"C{index}", linewidth=0.8)
    middle.axline((1, 1), (10, 10), color="grey", linestyle=":")
    left.set(ylabel="d(f, g)")
    middle.set(xlabel="normalized bound", ylabel="Euclidean bound")
    right.set(xlabel="α", ylabel="normalized bound")
    return experiment.finish("twin_bounds", figure)


if __name__ == "__main__":
    main()
