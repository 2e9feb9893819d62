"""S_rel against distance along a curve wound round a torus, with and without ReLU."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from examples.experiment import Experiment, panels
from examples.training import epochs_of
from gengap_fast import gradient_gram, relative_similarity

RADIUS, TURNS = 8, 8


def curve(angles, phase):
    around = RADIUS + torch.cos(TURNS * angles + phase)
    height = torch.sin(TURNS * angles + phase)
    return torch.stack([around * angles.cos(), around * angles.sin(), height], 1)


def distances_along(points):
    """Between the points of a closed curve, the shorter way round."""
    places = (points - points.roll(1, 0)).norm(dim=1).cumsum(0)
    one_way = (places[:, None] - places).abs()
    return torch.minimum(one_way, places[-1] - one_way)


def main(arguments=None):
    experiment = Experiment(
        __doc__, arguments, size=200, width=512, epochs=1000, batch_size=100, lr=0.01
    )
    options, (figure, axes) = experiment.options, panels(2)
    angles = torch.arange(options.size, device=options.device) * 2 * math.pi / options.size
    # Two interleaved curves, with the targets +1 and −1. S_rel is read on the first.
    points, ones = curve(angles, 0), torch.ones_like(angles)[:, None]
    train = torch.cat([points, curve(angles, math.pi)]), torch.cat([ones, -ones])
    others = ~torch.eye(options.size, dtype=torch.bool, device=options.device)
    distance = distances_along(points)[others].cpu()

    def measure(case, model):
        # A step on one example then takes a fifth off its error.
        lr = 0.1 / float(gradient_gram(model, points, of="output").diagonal().mean())
        similarity = relative_similarity(model, (points, ones), lr=lr, loss=F.mse_loss)[
            others
        ].cpu()
        values = {
            "correlation with distance": torch.stack([distance, similarity]).corrcoef()[0, 1],
            "training loss": F.mse_loss(model(train[0]), train[1]).detach(),
        }
        experiment.record(case, values)
        return similarity

    for seed in experiment.seeds():
        for ax, (case, middle) in zip(
            axes, (("ReLU", nn.ReLU), ("linear", nn.Identity)), strict=True
        ):
            layers = nn.Linear(3, options.width), middle(), nn.Linear(options.width, 1)
            model = nn.Sequential(*layers).to(options.device)
            measure(f"{case}, untrained", model)
            optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
            for _ in epochs_of(
                model, optimizer, train, options.epochs, options.batch_size, F.mse_loss
            ):
                schedule.step()
            similarity = measure(f"{case}, trained", model)
            if seed == 0:
                ax.plot(distance, similarity, ",", alpha=0.3)
                ax.set(xlabel="distance along the curve", ylabel="S_rel", title=f"{case}, trained")
    return experiment.finish("torus", figure)


if __name__ == "__main__":
    main()
