"""Tracked runs, and a history of examples that is kept by hand."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

COUNT = 44


def examples(count=COUNT):
    """The first feature is the example's number, so that a test can read it from a batch."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 6, generator=generator, device="cpu")
    x[:, 0] = torch.arange(count, device="cpu") / 64
    labels = (x[:, 1:4] + torch.randn(count, 3, generator=generator, device="cpu")).argmax(1)
    return TensorDataset(x, labels)


def numbers(x):
    return (64 * x[:, 0].float()).round().long().tolist()


def network():
    torch.manual_seed(0)
    layers = nn.Linear(6, 16), nn.LayerNorm(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    return nn.Sequential(*layers)


class ByHand:
    def __init__(self, count=COUNT):
        self.count, self.notes = count, []

    def note(self, step, rows, logits, labels, loss=F.cross_entropy):
        """The logits may have an axis of positions, before that of classes."""
        for row, own, label in zip(rows, logits.detach().cpu().double(), labels.cpu(), strict=True):
            own, label = own.view(-1, own.shape[-1]), label.view(-1)
            own, label = own[label != -100], label[label != -100]
            chosen = own.gather(1, label[:, None])[:, 0]
            others = own.scatter(1, label[:, None], -math.inf)
            margin, gap = (chosen - others.logsumexp(1)).mean(), (chosen - others.amax(1)).mean()
            self.notes.append((step, row, float(loss(own, label)), float(margin), bool(gap > 0)))

    def check(self, history, tolerance=1e-5):
        assert self.notes
        expected = {k: [] for k in ("seen", "mean_loss", "mean_margin", "learned_at", "forgotten")}
        for example in range(self.count):
            own = sorted((n for n in self.notes if n[1] == example), key=lambda note: note[0])
            since, forgotten = -1, 0
            for step, *_, is_right in own:
                forgotten += since >= 0 and not is_right
                since = (step if since < 0 else since) if is_right else -1
            means = [sum(n[k] for n in own) / len(own) if own else math.nan for k in (2, 3)]
            values = len(own), *means, since, forgotten
            for column, value in zip(expected.values(), values, strict=True):
                column.append(value)
        for name, column in expected.items():
            wanted = torch.tensor(column, dtype=torch.float64, device="cpu")
            found = getattr(history, name).double()
            torch.testing.assert_close(
                found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True
            )


def train(model, optimizer, loader, hand=None, epochs=3, together=1, first_step=0, cast=False):
    step, device = first_step, next(model.parameters()).device
    for _ in range(epochs):
        for number, (x, y) in enumerate(loader, 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=cast):
                output = model(x.to(device))
                loss = F.cross_entropy(output, y.to(device))
            loss.backward()
            if hand:
                hand.note(step, numbers(x), output, y)
            if number % together == 0 or number == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                step += 1
    return step
