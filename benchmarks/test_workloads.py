"""Each test checks our result against the reference back end, and adds a row to the table."""

import copy
import functools

import pytest
import torch

from benchmarks import floors, peers, plain_torch, workloads
from gengap_fast import class_sensitivity, gradient_gram, layer_angle_distance, zeta


@pytest.mark.parametrize(
    ("name", "build", "dtype"),
    [
        ("W1", workloads.resnet50, torch.float32),
        ("W2", workloads.gpt2, torch.float32),
        ("W2 bf16", workloads.gpt2, torch.bfloat16),
    ],
    ids=["W1", "W2", "W2-bf16"],
)
def test_weight_metrics(board, name, build, dtype):
    torch.manual_seed(0)
    a = build().to(board.device, dtype)
    b = copy.deepcopy(a)
    for v, w in zip(a.parameters(), b.parameters(), strict=True):
        v.grad = 1e-3 * torch.randn_like(v)
        w.data += v.grad
    read = 2 * sum(w.nbytes for w in a.parameters() if w.ndim >= 2)
    race = functools.partial(board.race, tolerance=1e-9, rounds=5, floor=read / board.bandwidth)
    race(
        f"{name} distance",
        lambda: layer_angle_distance(a, b),
        plain=lambda: plain_torch.distance(a, b),
    )
    race(f"{name} zeta", lambda: zeta(a), plain=lambda: plain_torch.zeta(a))


@pytest.mark.parametrize(
    ("name", "build", "count"),
    [
        ("A", workloads.mlp, 512),
        ("B", workloads.cnn, 256),
        ("C", workloads.small_image_resnet18, 64),
    ],
    ids=["A", "B", "C"],
)
def test_gram(board, name, build, count):
    model, (x, y) = workloads.classifier_with_data(build, [count], board.device)
    board.race(
        f"{name} Gram",
        lambda: gradient_gram(model, (x, y), progress=False),
        plain=lambda: plain_torch.gram(model, x, y),
        tolerance=1e-5,
        rounds=3,
        floor=floors.gram_operations(floors.layer_sizes(model, x), count) / board.flops,
        passes=floors.passes(model, x, y),
    )


@pytest.mark.parametrize(
    ("name", "build", "counts"),
    [("D", workloads.mlp, (2048, 512)), ("E", workloads.cnn, (1024, 256))],
    ids=["D", "E"],
)
def test_class_sensitivity(board, pytestconfig, name, build, counts):
    model, train, test = workloads.classifier_with_data(build, counts, board.device)
    x, y = (torch.cat(parts) for parts in zip(train, test, strict=True))
    on_cpu = board.device.type == "cpu"
    with_plain = pytestconfig.getoption("--with-slow") or not on_cpu
    # With all the queries in one batch, it passes over the training set only once.
    kronfluence = functools.partial(
        peers.kronfluence_sensitivity, model, train, test, (256, counts[1])
    )
    board.race(
        f"{name} sensitivity",
        lambda: class_sensitivity(model, train, test, progress=False).matrix,
        plain=(lambda: plain_torch.class_sensitivity(model, train, test)) if with_plain else None,
        plain_once=on_cpu,
        peers={"kronfluence": kronfluence} if pytestconfig.getoption("--with-peers") else {},
        tolerance=1e-4,
        rounds=3,
        floor=floors.score_operations(floors.layer_sizes(model, x), *counts) / board.flops,
        passes=floors.passes(model, x, y),
    )
