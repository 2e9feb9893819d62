"""Influence on texts of many lengths, with its fit, beside the libraries that do the same."""

import functools

import pytest
import torch

from benchmarks import language_peers, targets
from benchmarks.board import Peer
from gengap_fast import fit_curvature, influence_scores


@pytest.mark.filterwarnings("ignore")
def test_language_peers(board, pytestconfig, tmp_path_factory):
    if not pytestconfig.getoption("--with-peers"):
        pytest.skip("runs with --with-peers")
    model, *_ = targets.language("LoRA transformer", board.device)
    texts = (torch.randint(8000, (length,)) for length in torch.randint(8, 121, (136,)))
    rows = [{"input_ids": ids, "labels": ids} for ids in texts]
    train, test = rows[: -targets.QUESTIONS], rows[-targets.QUESTIONS :]
    options = {"params": [f"{layer}.*" for layer in language_peers.covered_layers(model)]}
    options["loss"] = language_peers.summed_loss
    scores = functools.partial(influence_scores, model, train, test, progress=False, **options)
    empirical = fit_curvature(model, train, fisher="empirical", progress=False, **options)

    def peer(make):
        set_up = functools.cache(lambda: make(model, train, test, tmp_path_factory.mktemp("peer")))
        return Peer(lambda: set_up()(), lambda: scores(curvature=empirical), set_up)

    peers = {name: peer(getattr(language_peers, name)) for name in ("kronfluence", "bergson")}
    board.race("LoRA scores", scores, plain=[], peers=peers, tolerances=(1e-4, 2e-2), rounds=2)
