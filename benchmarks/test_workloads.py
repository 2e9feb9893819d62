"""Each test checks our result against the reference back end, and adds a row to the table."""

import copy
import functools

import pytest
import torch

from benchmarks import floors, influence_peers, plain_torch, workloads
from benchmarks.board import Peer
from benchmarks.gram_peers import gram_peers
from gengap_fast import class_sensitivity, fit_curvature, gradient_gram, layer_angle_distance, zeta


@pytest.mark.parametrize(
    ("name", "build", "dtype"),
    [
        ("ResNet-50", workloads.resnet50, torch.float32),
        ("GPT-2", workloads.gpt2, torch.float32),
        ("GPT-2 bf16", workloads.gpt2, torch.bfloat16),
    ],
    ids=["ResNet-50", "GPT-2", "GPT-2-bf16"],
)
def test_weight_metrics(board, name, build, dtype):
    torch.manual_seed(0)
    a = build().to(board.device, dtype)
    b = copy.deepcopy(a)
    for v, w in zip(a.parameters(), b.parameters(), strict=True):
        v.grad = 1e-3 * torch.randn_like(v)
        w.data += v.grad
    read = 2 * sum(w.nbytes for w in a.parameters() if w.ndim >= 2)
    race = functools.partial(
        board.race, tolerances=(1e-9, 1e-2), rounds=3, floor=read / board.bandwidth
    )
    race(
        f"{name} distance",
        lambda: layer_angle_distance(a, b),
        plain=[lambda: plain_torch.distance(a, b)],
    )
    race(
        f"{name} zeta",
        lambda: zeta(a),
        plain=[lambda: plain_torch.zeta(a)],
        peers={"_foreach_norm": Peer(lambda: plain_torch.zeta_by_foreach(a))},
    )


@pytest.mark.parametrize(
    ("name", "build", "count"),
    [
        ("MLP", workloads.mlp, 4096),
        ("CNN", workloads.cnn, 1024),
        ("ResNet-18", workloads.small_image_resnet18, 64),
    ],
    ids=["MLP", "CNN", "ResNet-18"],
)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_gram(board, pytestconfig, name, build, count):
    model, (x, y) = workloads.classifier_with_data(build, [count], board.device)
    # We run the CNN channels last, so rivals get to try that too.
    layouts = {"": x} | (
        {", channels last": x.to(memory_format=torch.channels_last)} if name == "CNN" else {}
    )
    # The others form every gradient, which for thousands of examples takes minutes and many GiB.
    is_few = count < 1000
    peers = {
        label + layout: Peer(run)
        for layout, inputs in layouts.items()
        for label, run in gram_peers(model, inputs, y).items()
        if is_few or label in ("ASDL", "nngeometry")
    }
    board.race(
        f"{name} Gram, {count:,}",
        lambda: gradient_gram(model, (x, y), progress=False),
        plain=[functools.partial(plain_torch.gram, model, x, y)] * is_few,
        peers=peers if pytestconfig.getoption("--with-peers") else {},
        tolerances=(1e-5, 2e-4),
        rounds=3,
        floor=floors.gram_operations(floors.layer_sizes(model, x), count) / board.flops,
        passes=floors.passes(model, x, y),
    )


@pytest.mark.parametrize(
    ("name", "build", "counts"),
    [("MLP", workloads.mlp, (2048, 512)), ("ResNet-18", workloads.small_image_resnet18, (256, 32))],
    ids=["MLP", "ResNet-18"],
)
def test_class_sensitivity(board, request, pytestconfig, name, build, counts):
    if board.device.type == "cpu":
        request.getfixturevalue("slow")
    model, train, test = workloads.classifier_with_data(build, counts, board.device)
    x, y = (torch.cat(parts) for parts in zip(train, test, strict=True))
    # The peers leave out batch norm.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.requires_grad_(False)
    peers = _influence_peers(model, train, test) if pytestconfig.getoption("--with-peers") else {}
    board.race(
        f"{name} sensitivity",
        lambda: class_sensitivity(model, train, test, curvature="ekfac", progress=False).matrix,
        plain=[lambda: plain_torch.class_sensitivity(model, train, test)] * (name == "MLP"),
        peers={k: peer for k, peer in peers.items() if name == "MLP" or k == "kronfluence"},
        tolerances=(1e-4, 1e-2),
        rounds=2,
        floor=floors.score_operations(floors.layer_sizes(model, x), *counts) / board.flops,
        passes=floors.passes(model, x, y),
    )


def _influence_peers(model, train, test, damping=1e-4):
    def as_curvlinops():
        curvature = fit_curvature(model, train, fisher="empirical", progress=False)
        options = {"curvature": curvature, "damping": damping, "progress": False}
        return class_sensitivity(model, train, test, **options).matrix

    sides = model, train, test
    # With all the queries in one batch, kronfluence passes over the training set only once.
    sizes = min(256, len(train[1]) // 4), len(test[1])
    return {
        "kronfluence": Peer(lambda: influence_peers.kronfluence_sensitivity(*sides, sizes)),
        "curvlinops": Peer(
            lambda: influence_peers.curvlinops_sensitivity(*sides, damping), as_curvlinops
        ),
    }
