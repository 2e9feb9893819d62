"""What tracking, the gradient noise and the sharpness cost, on trained models."""

import copy
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import workloads
from benchmarks.report import Passes, Ratio, Seconds, Share
from benchmarks.timing import interleaved, timed
from examples import datasets, training
from gengap_fast import Monitor, gradient_noise, sharpness


def fashion(device):
    try:
        return [t.to(device) for t in datasets.fashion_mnist()[0]]
    except FileNotFoundError as error:
        pytest.skip(str(error))


def _classifier(kind, device, count):
    x, y = (part[:count] for part in fashion(device))
    torch.manual_seed(0)
    model = training.network(kind, x, 128, 2)
    return (
        model,
        TensorDataset(x, y),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def _language_model(device, count):
    model = workloads.small_gpt2(128, 4096).to(device)
    ids = workloads.texts(model, count, 64)["input_ids"]
    data = [{"input_ids": row, "labels": row} for row in ids]
    return model, data, lambda model, batch: model(**batch).loss


MODELS = {
    "MLP": (functools.partial(_classifier, "mlp"), 128),
    "CNN": (functools.partial(_classifier, "cnn"), 128),
    "GPT-2": (_language_model, 16),
}


def _steps(model, optimizer, loader, loss):
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        yield


def _trained(name, device, count, steps=100):
    build, size = MODELS[name]
    model, data, loss = build(device, count)
    run = _steps(model, torch.optim.AdamW(model.parameters()), DataLoader(data, size, True), loss)
    list(itertools.islice(run, steps))
    return model.eval(), data, loss


@pytest.mark.parametrize("name", MODELS)
def test_tracking_and_the_gradient_noise(board, slow, name):
    model, data, loss = _trained(name, board.device, 16 * (size := MODELS[name][1]), steps=20)

    def one_pass():
        for batch in DataLoader(data, size):
            loss(model, batch).backward()

    calls = {"pass": one_pass, "noise": lambda: gradient_noise(model, data, progress=False)}
    assert calls["noise"]().noise > 0
    times = interleaved(calls, 3, board.device)

    runs, monitors = {}, {}
    for label in "bare", "monitor", "tracked":
        own = copy.deepcopy(model).train()
        optimizer, loader = torch.optim.AdamW(own.parameters()), DataLoader(data, size, True)
        if label != "bare":
            monitors[label] = Monitor(own, optimizer)
        if label == "tracked":
            loader = monitors[label].track(loader)
        runs[label] = _steps(own, optimizer, loader, loss)
    # The runs take turns step by step, so that the machine's noise meets them all alike.
    seconds, order = dict.fromkeys(runs, 0), random.Random(0)
    for _ in range(steps := 400):
        for label in order.sample(list(runs), len(runs)):
            seconds[label] += timed(runs[label].__next__, board.device)[0]
    assert monitors["tracked"].examples.seen.sum() == steps * size
    assert len(monitors["tracked"].probe_history["gradient_noise"]) == steps // 100
    cells = {
        "step": Seconds(seconds["bare"] / steps),
        "a monitor adds": Share(seconds["monitor"] / seconds["bare"] - 1),
        "a tracked one adds": Share(seconds["tracked"] / seconds["bare"] - 1),
        "gradient_noise, in passes": Passes(times["noise"].median / times["pass"].median),
    }
    board.add("Tracking", name, cells)


def _pyhessian(model, batches, k, level):
    from pyhessian import hessian

    # With a single batch it keeps the graph, which is its fastest way.
    whole = [torch.cat(parts) for parts in zip(*batches, strict=True)]
    torch.manual_seed(0)
    computer = hessian(model, torch.nn.CrossEntropyLoss(), data=whole, cuda=whole[0].is_cuda)
    return torch.tensor(computer.eigenvalues(300, 10.0 ** -(2 + level / 2), k)[0])


def _eigenthings(model, batches, k, level):
    from hessian_eigenthings import HessianOperator, lanczos, supervised_loss

    operator = HessianOperator(model, batches, supervised_loss(F.cross_entropy))
    return lanczos(operator, k=k, max_iter=2 * k + 2 + level, which="LA", seed=0).eigenvalues


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("name", "count"), [("MLP", 16_384), ("CNN", 1024)])
@pytest.mark.parametrize("k", [1, 5])
def test_sharpness(board, slow, pytestconfig, name, count, k):
    model, data, _ = _trained(name, board.device, count)
    batches = list(zip(*(part.split(256) for part in data.tensors), strict=True))
    calls = {"ours": lambda: sharpness(model, data.tensors, k=k, progress=False).eigenvalues}
    found = calls["ours"]().cpu()
    peers = {"PyHessian": _pyhessian, "hessian-eigenthings": _eigenthings}
    peers = peers if pytestconfig.getoption("--with-peers") else {}
    exact = _eigenthings(model, batches, k, 30).cpu() if peers else found

    def is_right(values):
        return ((values.cpu().sort(descending=True).values - exact).abs() <= 1e-3 * exact).all()

    assert is_right(found)
    for label, peer in peers.items():
        # A peer gets the least work that happens to be as accurate, which its user cannot know.
        tries = (functools.partial(peer, model, batches, k, level) for level in range(20))
        calls[label] = next(call for call in tries if is_right(call()))
    times = interleaved(calls, 3, board.device)
    cells = {f"{p}/ours": Ratio(times[p].median / times["ours"].median) for p in peers}
    board.add("Sharpness", f"{name}, {count:,} images, k={k}", {"ours": times["ours"]} | cells)
