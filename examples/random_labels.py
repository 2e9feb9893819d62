"""A network fits random labels and random pixels, and takes little longer to do so."""

import torch

from examples.experiment import Experiment, panels
from examples.training import network
from gengap_fast import randomization_test


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        data="fashion-mnist",
        pool=2,
        size=2000,
        model="mlp",
        width=256,
        epochs=300,
        batch_size=100,
        lr=0.001,
    )
    options, (figure, ax) = experiment.options, panels(1)
    for seed in experiment.seeds():
        train, test = experiment.data(seed)
        fits = randomization_test(
            network(options.model, train[0], options.width, 2),
            train,
            test,
            optimizer=lambda parameters: torch.optim.Adam(parameters, lr=options.lr),
            epochs=options.epochs,
            batch_size=options.batch_size,
            pixels=("shuffled", "random", "gaussian"),
            seed=seed,
        )
        for index, case in enumerate(fits.cases):
            values = {
                "epochs to fit": fits.epochs_to_fit[index],
                "over true labels'": fits.epochs_to_fit[index] / fits.epochs_to_fit[0],
                "training error": fits.train_error[index],
                "test error": fits.test_error[index],
            }
            experiment.record(case, values)
        experiment.record("Rademacher complexity", {"at least": fits.rademacher})
        if seed == 0:
            fits.plot(ax)
    figure.set_size_inches(7, 4)
    return experiment.finish("random_labels", figure)


if __name__ == "__main__":
    main()
