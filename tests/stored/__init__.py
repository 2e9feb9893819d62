"""Files in each released format, which must open for good, and the model and data behind them."""

import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

FOLDER = Path(__file__).parent
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 8.0], dtype=torch.float64))
SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.25)
RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.25), "epochs": 2, "batch_size": 5}
KEEP = 1 - torch.eye(10)[:3]


def results():
    """What version 0.1 gave with its files, by their names."""
    return load_file(FOLDER / "results-1.safetensors")


def problem():
    """Made of exact fractions, so that it is the same on every machine and with every torch."""

    def fractions(*shape):
        steps = torch.arange(torch.Size(shape).numel())
        return ((steps * steps * 7 + steps * 3) % 31 - 15).view(shape).double() / 16

    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3)).double()
    for parameter in model.parameters():
        parameter.data = fractions(*parameter.shape)
    x, y = fractions(14, 3), torch.arange(14) % 3
    return model, (x[:10], y[:10]), (x[10:], y[10:])


def monitored_run(kind):
    """The first weight is "plain", "normed" or has "lora". The last result takes steps."""
    model, (x, y), _ = problem()
    if kind == "normed":
        nn.utils.parametrizations.weight_norm(model[0])
    if kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"])).double()
        for factor in (p for p in model.parameters() if p.requires_grad):
            factor.data = x.flatten()[: factor.numel()].view(factor.shape).clone()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.25)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    return model, optimizer, train


class Pooled(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) * x.any(2, keepdim=True)).sum(1)


def ragged_problem(form):
    """Sequences of three lengths, as "rows" of a data set, or "padded" by a loader."""

    def pad(items):
        inputs, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(inputs, True), torch.stack(labels)

    model, (x, y), _ = problem()
    rows = torch.utils.data.Subset([(x[k : k + 1 + k % 3], y[k]) for k in range(8)], range(8))
    loader = torch.utils.data.DataLoader(rows, 3, collate_fn=pad)
    return Pooled(*model), rows if form == "rows" else loader


class Noisy(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + random.getrandbits(8) / 256, self.y[index]


def augmented_problem():
    """Both sides are augmented, and the training set is a Subset. 0.2 gave them other draws."""
    model, train, test = problem()
    return model, torch.utils.data.Subset(Noisy(*train), range(9, 1, -1)), Noisy(*test)
