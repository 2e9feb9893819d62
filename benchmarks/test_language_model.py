"""The Gram matrix of distilgpt2, all parameters, under its own loss."""

import pytest
import torch

from benchmarks import floors, plain_torch, workloads
from gengap_fast import gradient_gram


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_language_model(board, pytestconfig):
    if board.device.type == "cpu" and not pytestconfig.getoption("--with-slow"):
        pytest.skip("runs with --with-slow: plain torch needs minutes and about 16 GiB")
    torch.manual_seed(0)
    model = workloads.distilgpt2().to(board.device).eval()
    ids = torch.randint(model.config.vocab_size, (32, 64), device=board.device)
    matrices = [
        p.shape for name, p in model.named_parameters() if p.ndim == 2 and "wpe" not in name
    ]
    operations = floors.gram_operations([(ids.shape[1], *shape) for shape in matrices], len(ids))
    board.race(
        "distilgpt2 Gram",
        lambda: gradient_gram(model, {"input_ids": ids, "labels": ids}, progress=False),
        plain=[
            lambda: plain_torch.language_model_gram(model, ids),
            lambda: plain_torch.language_model_gram_by_vmap(model, ids),
        ],
        tolerances=(1e-5, 1e-2),
        rounds=2,
        floor=operations / board.flops,
        passes=floors.language_model_passes(model, ids),
    )
