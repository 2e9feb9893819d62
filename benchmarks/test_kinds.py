"""Calls with a target on models and data of other kinds, in training passes as users batch them."""

import functools

import pytest
import torch

from benchmarks import calls, kinds
from benchmarks.calls import CALLS, OF_CLASSIFIERS
from benchmarks.report import Passes, Seconds
from benchmarks.timing import timed

narrow_table = functools.partial(kinds.table, widths=(48,))
# The target, the threads, the call, the model, and its numbers of examples and questions.
TARGETS = {
    "T5 Gram, 256 texts": (3, 1, CALLS["gradient_gram"], kinds.t5, 256, 1),
    "Mixtral fit, 128 texts": (8, 1, CALLS["fit_curvature"], kinds.mixtral, 128, 1),
    "GCN fit, 2,000 graphs": (10, 1, CALLS["fit_curvature"], kinds.graphs, 2000, 1),
    "ResNet-18 fit, 32": (9, 1, CALLS["fit_curvature"], kinds.resnet18, 32, 1),
    "ResNet report, 256": (20, 1, CALLS["report"], kinds.resnet, 256, 16),
    "ResNet training_influence, 256": (10, 1, CALLS["training_influence"], kinds.resnet, 256, 2),
    "ConvNeXt real steps, 32": (30, 1, calls.real_steps, kinds.convnext, 32, 1),
    "Table real steps, 1,000": (700, 1, calls.real_steps, kinds.table, 1000, 1),
    "Table class_stiffness, 30,000": (
        6,
        1,
        OF_CLASSIFIERS["class_stiffness"],
        kinds.table,
        30_000,
        1,
    ),
    "Table index, 30,000": (20, 1, CALLS["build_index"], kinds.table, 30_000, 1),
    "Table dense GGN, 5,000": (600, 1, calls.dense_ggn, narrow_table, 5000, 1),
    "Table iterative GGN, 5,000": (500, 1, calls.iterative_ggn, kinds.table, 5000, 1),
    "Llama fit, 128 texts": (3.5, 2, CALLS["fit_curvature"], kinds.llama, 128, 1),
    "LoRA top, 256 texts": (2, 2, CALLS["top_influences"], kinds.lora, 256, 8),
    "DoRA top, 256 texts": (2, 2, CALLS["top_influences"], kinds.dora, 256, 8),
    "bfloat16 Llama Gram, 256": (2.5, 2, CALLS["gradient_gram"], kinds.bfloat16_llama, 256, 1),
    "MobileNet self_influence, 256": (2, 2, CALLS["self_influence"], kinds.mobilenet, 256, 1),
    "ConvNeXt self_influence, 512": (2, 2, CALLS["self_influence"], kinds.convnext, 512, 1),
    "ViT self_influence, 256": (2, 2, CALLS["self_influence"], kinds.vit, 256, 1),
    "U-Net self_influence, 1,024": (2, 2, CALLS["self_influence"], kinds.unet, 1024, 1),
}


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.filterwarnings("ignore")
def test_kinds(board, slow, request, name):
    target, threads, set_up, build, *counts = TARGETS[name]
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    problem = kinds.on(board.device, build, *counts)
    call, units, times = set_up(problem), [], []
    for _ in range(2):
        units += [timed(problem.training_pass, board.device)[0] for _ in range(2)]
        seconds, found = timed(call, board.device)
        times.append(seconds)
        assert not isinstance(found, torch.Tensor) or found.isfinite().all()
    cells = {"threads": threads, "time": Seconds(min(times))}
    board.add(
        "Other kinds", name, cells | {"passes": Passes(min(times) / min(units)), "target": target}
    )
