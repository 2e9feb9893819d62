"""Finds mislabelled training examples by their self-influence.

    python -m examples.mislabelled [--data fashion-mnist]

It gives some examples a wrong label, trains a small network, and looks at those that score highest.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import datasets
from gengap_fast import self_influence


def trained(x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    return model


def main(arguments: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description="Finds mislabelled examples by self-influence.")
    parser.add_argument("--data", choices=datasets.BY_NAME, default="digits")
    parser.add_argument("--noise", type=float, default=0.1, help="the share of wrong labels")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    try:
        (x, truth), _ = datasets.BY_NAME[options.data]()
    except FileNotFoundError as error:
        parser.error(str(error))
    count = round(options.noise * len(x))
    if not 0 < count <= len(x):
        parser.error("--noise must be a share that gives at least one example a wrong label.")
    wrong = torch.randperm(len(x)) < count
    y = torch.where(wrong, (truth + torch.randint_like(truth, 1, 10)) % 10, truth)
    model = trained(x, y, options.epochs)

    scores = self_influence(model, (x, y))

    losses = F.cross_entropy(model(x), y, reduction="none")
    found, by_loss = (float(wrong[v.topk(count).indices].float().mean()) for v in (scores, losses))
    print(f"{count} of {len(x)} labels are wrong. Among the {count} highest examples,")
    print(f"{found:.0%} are wrong by self-influence, and {by_loss:.0%} by loss.")
    print("example  self-influence  label  true class")
    for i in scores.argsort(descending=True)[:10].tolist():
        print(f"{i:7}  {scores[i]:14.3g}  {y[i]:5}  {truth[i]:10}")
    return found


if __name__ == "__main__":
    main()
