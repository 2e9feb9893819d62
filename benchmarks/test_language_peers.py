"""Influence on two small transformers, with its fit, beside the libraries that do the same."""

import functools

import pytest

from benchmarks import language_peers, targets
from benchmarks.board import Peer
from gengap_fast import fit_curvature, influence_scores


@pytest.mark.parametrize("name", ["LoRA transformer", "full transformer"])
@pytest.mark.filterwarnings("ignore")
def test_language_peers(board, pytestconfig, tmp_path_factory, name):
    if not pytestconfig.getoption("--with-peers"):
        pytest.skip("runs with --with-peers")
    model, train, test = targets.language(name, board.device)
    options = {"params": [f"{layer}.*" for layer in language_peers.covered_layers(model)]}
    scores = functools.partial(influence_scores, model, train, test, progress=False, **options)
    empirical = fit_curvature(model, train, fisher="empirical", progress=False, **options)

    def peer(make, damping=None):
        set_up = functools.cache(lambda: make(model, train, test, tmp_path_factory.mktemp(name)))
        return Peer(
            lambda: set_up()(), lambda: scores(curvature=empirical, damping=damping), set_up
        )

    peers = {
        "kronfluence": peer(language_peers.kronfluence),
        "bergson": peer(language_peers.bergson),
        "dattri": peer(language_peers.dattri, language_peers.DATTRI_DAMPING),
    }
    board.race(f"{name} scores", scores, plain=[], peers=peers, tolerances=(1e-4, 2e-2), rounds=2)
