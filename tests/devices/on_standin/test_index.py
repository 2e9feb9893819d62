import pytest
import torch

import gengap_fast as gf
from tests import zoo
from tests.devices.standin import DEVICE, ledger
from tests.oracles import assert_close


@pytest.mark.parametrize("normalize", [False, True])
def test_an_index_of_the_cpu_answers_on_a_device(normalize, tmp_path):
    model, rows = zoo.mlp().double(), zoo.labelled(150, 6)
    test, options = zoo.labelled(3, 6), {"normalize": normalize}

    def answers(index):
        top, fidelity = index.top(test, 2, train=rows, **options), index.fidelity(rows, test)
        found = index.scores(test, **options), index.top(test, 2, **options).scores
        return *found, top.scores, top.indices, index.self_influence, fidelity.recall

    expected = answers(gf.build_index(model, rows, tmp_path, example_bytes=32))
    for found, own in zip(
        answers(gf.load_index(tmp_path, model.to(DEVICE))), expected, strict=True
    ):
        assert found.device.type == torch.device(DEVICE).type
        assert_close(found, own, 1e-9)


@pytest.mark.parametrize(
    ("max_memory", "stays"), [(6 * 150 * 4096, True), (6 * 150 * 4096 - 6, False)]
)
def test_an_index_that_fits_is_sent_once(max_memory, stays, tmp_path):
    model, rows = zoo.mlp().to(DEVICE), zoo.labelled(150, 6)
    index, test = gf.build_index(model, rows, tmp_path), zoo.labelled(1, 6)
    first = index.scores(test, max_memory=max_memory)
    with ledger() as spent:
        second = index.scores(test, max_memory=max_memory)
    assert any("index/shards.py" in place for place in spent.waits) != stays
    assert torch.equal(first, second)
