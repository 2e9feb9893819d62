"""Sizes that fill a GPU. On a CPU they shrink to a rehearsal, whose times say nothing."""

import torch

from benchmarks import workloads
from benchmarks.report import Bytes, Ratio, Seconds
from benchmarks.timing import timed, with_peak_memory
from gengap_fast import class_sensitivity, gradient_gram, use_backend


def beside_the_reference(board, name, call, tolerance):
    """Each runs once, so ours includes its compiling."""
    plain, expected = timed(use_backend("reference")(call), board.device)
    memory, (seconds, found) = with_peak_memory(lambda: timed(call, board.device), board.device)
    assert found.dist(expected) <= tolerance * expected.norm()
    cells = {"time": Seconds(seconds), "reference/ours": Ratio(plain / seconds)}
    board.add("Large", name, cells | {"memory": Bytes.of(memory)})


def test_class_sensitivity_of_resnet18(board, slow):
    is_real = board.device.type != "cpu"
    counts, per_class = ((50_000, 10_000), 100) if is_real else ((20, 20), 2)
    model, *sides = workloads.classifier_with_data(
        workloads.small_image_resnet18, counts, board.device
    )
    options = {"per_class": per_class, "params": None if is_real else "layer1.*", "progress": False}
    options["curvature"] = "ekfac"
    name = "ResNet-18, {:,} × {:,}".format(*counts)
    beside_the_reference(
        board, name, lambda: class_sensitivity(model, *sides, **options).matrix, 1e-3
    )


def test_gram_of_gpt2(board, slow):
    torch.manual_seed(0)
    shape = (256, 128) if board.device.type != "cpu" else (2, 4)
    model, ids = workloads.gpt2().to(board.device), torch.randint(50_257, shape)
    data, name = {"input_ids": ids, "labels": ids}, "GPT-2, {} × {} tokens".format(*shape)
    beside_the_reference(board, name, lambda: gradient_gram(model, data, progress=False), 1e-5)
