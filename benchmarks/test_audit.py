"""The report's search for wrong labels beside cross-validation, and for planted leaks."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.report import Bytes, Seconds, Share
from benchmarks.test_training_loop import fashion
from benchmarks.timing import timed, with_peak_memory
from examples import training
from gengap_fast import Monitor, report

COUNT, WRONG = 3000, 240
# For each class, the one that it is most easily taken for: a shirt for a T-shirt, and so on.
SIMILAR = torch.tensor([6, 3, 4, 6, 2, 7, 0, 9, 6, 7])


def _train(x, y, epochs, is_tracked=False):
    model = training.network("cnn", x, 128, 2)
    optimizer, loader = (
        torch.optim.AdamW(model.parameters()),
        DataLoader(TensorDataset(x, y), 64, True),
    )
    monitor = Monitor(model, optimizer) if is_tracked else None
    loader = monitor.track(loader) if is_tracked else loader
    for inputs, labels in (batch for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval(), monitor


def _cross_validated(x, y):
    losses, folds = torch.zeros_like(y).float(), torch.arange(len(y), device=y.device) % 3
    for is_out in (folds == fold for fold in range(3)):
        model, _ = _train(x[~is_out], y[~is_out], 11)
        losses[is_out] = F.cross_entropy(model(x[is_out]), y[is_out], reduction="none").detach()
    return losses


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_wrong_labels(board, slow, tmp_path, seed):
    torch.manual_seed(seed)
    rows = torch.randperm(60_000)[:COUNT]
    x, truth = (part[rows] for part in fashion(board.device))
    y, half = truth.clone(), WRONG // 2
    y[:half] = SIMILAR.to(y)[y[:half]]
    y[half:WRONG] = (y[half:WRONG] + torch.randint_like(y[:half], 1, 10)) % 10
    model, monitor = _train(x, y, 50, is_tracked=True)
    assert (model(x[:WRONG]).argmax(1) == y[:WRONG]).float().mean() > 0.9

    def audit(**options):
        options |= {"path": tmp_path / "report.html", "sections": "Doubtful labels"}
        return report(model, (x, y), (x[:2], y[:2]), **options).results

    def found(scores):
        return int((scores.topk(WRONG).indices < WRONG).sum())

    alone = audit()
    ours, tracked = timed(lambda: audit(monitor=monitor), board.device)
    theirs, losses = timed(lambda: _cross_validated(x, y), board.device)
    flagged = tracked["doubtful_labels"]
    cells = {"ours": found(tracked["label_doubts"]), "untracked": found(alone["label_doubts"])}
    cells |= {"cross-validation": found(losses), "our time over its": Share(ours / theirs)}
    cells |= {"flagged": len(flagged), "rightly": int((flagged < WRONG).sum())}
    board.add("Wrong labels", f"seed {seed}", cells)


def _images(count, device):
    x = fashion(device)[0][:count].flatten(1).clone()
    x[-100:] = x[:100] + 0.05 * (x.max() - x.min()) * torch.randn_like(x[:100])
    return torch.nn.Linear(784, 2), x


def _texts(count, device):
    ids = (torch.rand(count, 48) ** 4 * 20_000).long()
    ids[-100:] = ids[:100].where(torch.rand(100, 48) > 0.05, ids[100:200])
    return torch.nn.EmbeddingBag(20_000, 2), ids.to(device)


@pytest.mark.parametrize("count", [15_000, 60_000])
@pytest.mark.parametrize("build", [_images, _texts])
def test_leaks(board, slow, tmp_path, build, count):
    torch.manual_seed(0)
    (model, x), cut = build(count, board.device), count * 5 // 6
    sides = [(part, torch.arange(len(part), device=x.device) % 2) for part in (x[:cut], x[cut:])]
    options = {"path": tmp_path / "report.html", "sections": "Duplicates and leaks"}
    memory, (seconds, page) = with_peak_memory(
        lambda: timed(lambda: report(model.to(x.device), *sides, **options), x.device), x.device
    )
    planted = int((page.results["leaks"][:, 1] >= count - cut - 100).sum())
    cells = {"found of 100": planted, "others": len(page.results["leaks"]) - planted}
    cells |= {"time": Seconds(seconds), "memory": Bytes.of(memory)}
    board.add("Leaks", f"{count:,} {build.__name__[1:]}", cells)
