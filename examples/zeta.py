"""ζ, weight norms and gradient norms against the learning rate, and ζ against label noise."""

from collections import defaultdict

import torch

from examples.experiment import Experiment, draw_seeds, panels
from examples.training import epochs_of, error, late_decay, network
from gengap_fast import Monitor, corrupt_labels


def monitored_run(options, train, lr):
    """The trained model, and each epoch's mean ζ, weight norm and gradient norm."""
    model = network(options.model, train[0], options.width, 5, batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    scheduler = late_decay(optimizer, options.epochs)
    with Monitor(model, optimizer) as monitor:
        for _ in epochs_of(model, optimizer, train, options.epochs, options.batch_size):
            scheduler.step()
    history = monitor.history
    by_step = {
        "ζ": history["zeta"],
        "norm of layer 3": history["weight_norm"][:, 2],
        "gradient norm": history["grad_norm"].norm(dim=1),
    }
    return model, {name: v.view(options.epochs, -1).mean(1) for name, v in by_step.items()}


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        data="fashion-mnist",
        pool=2,
        size=10_000,
        model="mlp",
        width=128,
        epochs=40,
        batch_size=1000,
        rates=[0.05, 0.1, 0.5],
        noises=[0.0, 0.1, 0.2, 0.3],
        lr=0.1,
    )
    options, curves = experiment.options, defaultdict(lambda: defaultdict(list))
    by_rate = {f"rate {lr:g}": (lr, 0.0) for lr in options.rates}
    by_noise = {f"noise {noise:g}": (options.lr, noise) for noise in options.noises}
    for seed in experiment.seeds():
        (x, y), test = experiment.data(seed)
        for case, (lr, noise) in (by_rate | by_noise).items():
            torch.manual_seed(seed)
            model, found = monitored_run(options, (x, corrupt_labels(y, noise, seed=seed)), lr)
            late = {name: curve[options.epochs * 3 // 4 :].mean() for name, curve in found.items()}
            experiment.record(case, late | {"test error": error(model, test)})
            for name, curve in found.items():
                curves[name][case].append(curve)
        for claim, cases, sign in (
            ("falls with the rate", by_rate, -1),
            ("rises with noise", by_noise, 1),
        ):
            steps = torch.stack([curves["ζ"][case][-1] for case in cases]).diff(dim=0)
            experiment.record(
                f"ζ {claim}", {"in this many epochs": (sign * steps > 0).all(0).sum()}
            )

    figure, axes = panels(2, 2)
    shown = [*((name, by_rate) for name in curves), ("ζ", by_noise)]
    for ax, (name, cases) in zip(axes.flat, shown, strict=True):
        for case in cases:
            draw_seeds(ax, curves[name][case], case)
        ax.set_ylabel(name)
    return experiment.finish("zeta", figure)


if __name__ == "__main__":
    main()
