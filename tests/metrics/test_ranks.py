"""Two gloo ranks under torchrun, against one process."""

import re

import pytest
import torch

from tests.metrics import ranks
from tests.oracles import assert_close
from tests.training.runs import run_on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("metric ranks")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run_on_two_ranks("tests.metrics.ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [*ranks.CALLS, "resumed", "ddp"])
def test_two_ranks_equal_one(saved, name):
    first, second = (results[name] for results in saved)
    assert torch.equal(first, second)
    assert_close(first, ranks.CALLS[{"resumed": "scores", "ddp": "gram"}.get(name, name)](), 1e-9)


def test_two_ranks_build_and_ask_the_index_of_one(saved, tmp_path):
    scores, top, count = ranks.indexed(tmp_path)
    for own_scores, own_top, own_count in (results["index"] for results in saved):
        assert_close(own_scores, scores, 1e-6)
        assert_close(own_top, top, 1e-9)
        assert own_count < 0.65 * count


def test_each_rank_does_about_half_the_work(saved):
    whole = ranks.examples_run()
    assert all(0.5 * whole < results["examples run"] < 0.6 * whole for results in saved)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((f"in pass {call}", "RuntimeError: out of luck") for call in (0, 9, 17, 24)),
        ("argument", "damping must be"),
        ("model", "model must be"),
        ("setting", "same damping. Rank 0 has 1.0, and rank 1 has 2.0"),
        ("weights", "same weights.*'0.weight'"),
        ("data", "same data as train.*11 examples.*10 examples"),
        ("loss", "same loss"),
        ("curvature", "same curvature"),
        ("call", "same call"),
        ("folder", "is a file"),
    ],
)
def test_an_error_on_one_rank_ends_the_call_on_both(saved, name, message):
    for results in saved:
        assert re.search(message, results["errors"][name])
    if name.startswith("in pass"):
        assert saved[0]["errors"][name].startswith("ValueError: The call failed on rank 1")
