"""Elasticity clustering against k-means, on two classes that are mixed into one."""

import torch
from sklearn.cluster import KMeans
from torch import nn

from examples.experiment import Experiment, panels
from gengap_fast import elasticity_clustering, gradient_gram


def accuracy(clusters, is_first):
    """Under the better of the two ways to name the clusters."""
    matches = (torch.as_tensor(clusters).cpu() == is_first.cpu()).double().mean()
    return max(matches, 1 - matches)


def main(arguments=None):
    experiment = Experiment(
        __doc__,
        arguments,
        quick={"tasks": ["0,6,3"]},
        data="fashion-mnist",
        pool=2,
        size=2000,
        width=1024,
        tasks=["0,6,3", "2,4,6", "5,7,9", "7,9,5"],
    )
    options = experiment.options
    for seed in experiment.seeds():
        (x, y), _ = experiment.data(seed)
        x = x.flatten(1)
        model = nn.Sequential(
            nn.Linear(x.shape[1], options.width), nn.ReLU(), nn.Linear(options.width, 1)
        ).to(options.device)
        for task in options.tasks:
            first, second, other = map(int, task.split(","))
            mixed = (y == first) | (y == second)
            primary, auxiliary, is_first = x[mixed], x[y == other], y[mixed] == first
            lr = 0.1 / float(gradient_gram(model, primary, of="output").diagonal().mean())
            found = {"k-means": KMeans(2, n_init=10, random_state=seed).fit_predict(primary.cpu())}
            for kind in ("kernelized", "relative"):
                found[kind] = elasticity_clustering(
                    model, primary, auxiliary, n_clusters=2, lr=lr, similarity=kind, seed=seed
                ).labels
            scores = {name: accuracy(clusters, is_first) for name, clusters in found.items()}
            experiment.record(f"{first} and {second}, beside {other}", scores)

    figure, ax = panels(1)
    for place, methods in enumerate(experiment.results.values()):
        for index, (name, scores) in enumerate(methods.items()):
            places = [place + 0.2 * (index - 1)] * len(scores)
            ax.plot(places, scores, f"C{index}o", label=None if place else name)
    ax.set_xticks(range(len(options.tasks)), options.tasks)
    ax.set(xlabel="the two classes, and the auxiliary one", ylabel="accuracy")
    ax.legend(fontsize=8)
    return experiment.finish("clustering", figure)


if __name__ == "__main__":
    main()
