"""Each count at which data is read, summed or resampled in another block, from both sides."""

import ctypes
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gengap_fast as gf
from gengap_fast.common import memory, tensors
from gengap_fast.data import made_up
from gengap_fast.data.collating import Collation
from gengap_fast.data.draws import Draws
from gengap_fast.data.loaders import loader_source
from gengap_fast.data.reading import read_examples
from gengap_fast.experiments.pixels import _mean_and_spread
from gengap_fast.kernels import reference
from gengap_fast.metrics import distributional, tokens
from gengap_fast.retraining.runs import outcome
from gengap_fast.trainer import scoring
from tests import zoo
from tests.limits.problems import around, regression, rows, watching
from tests.oracles import assert_close

SQUARED = {"curvature": "identity", "loss": F.mse_loss}


@pytest.mark.parametrize(("count", "sizes"), [(33, [1, 32]), (34, [1, 32, 1])])
def test_items_are_fetched_32_at_a_time_after_the_first(count, sizes):
    model, data = regression(3, count)
    with watching(Collation, "__call__", lambda _, items: len(items)) as fetched:
        found = gf.gradient_gram(model, list(zip(*data, strict=True)), loss=F.mse_loss)
    assert_close(found, rows(model, data) @ rows(model, data).T, 1e-12)
    assert fetched == sizes


@pytest.mark.parametrize(("count", "sizes"), [(32, [32]), (33, [32, 1])])
def test_a_batch_sampler_that_states_no_size_counts_as_32(count, sizes):
    model, data = regression(3, count)

    def collate(items):
        return tuple(map(torch.stack, zip(*items, strict=True)))

    items, sampler = list(zip(*data, strict=True)), [[k] for k in range(count)]
    loader = DataLoader(items, batch_sampler=sampler, collate_fn=collate)
    found = gf.gradient_gram(model, loader, loss=F.mse_loss)
    assert_close(found, rows(model, data) @ rows(model, data).T, 1e-12)
    # An earlier file is recognized by the batches that the loader itself collates.
    source = loader_source(loader, "train", Draws())
    batches = list(source.padded.read(None, sys.maxsize))
    assert [len(batch) for batch in batches] == sizes
    assert torch.equal(torch.cat([batch.inputs for batch in batches]), data[0])


@pytest.mark.parametrize("more", [0, 1])
def test_256_kib_of_data_stay_in_memory_whatever_max_memory(more):
    """511 examples and their batch take 512 bytes each, and an iterator cannot be read again."""
    model, data = regression(63, count := 511 + more)
    options = SQUARED | {"max_memory": "400KiB"}
    if more:
        with pytest.raises(ValueError, match=r"larger than the 256\.0 KiB"):
            gf.self_influence(model, iter([data]), **options)
    found = gf.self_influence(model, DataLoader([data], None) if more else iter([data]), **options)
    assert_close(found, rows(model, data).square().sum(1) / count, 1e-12)


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc is asked")
@pytest.mark.parametrize("growth", around(8 << 20))
def test_freed_memory_is_handed_back_after_8_mib_at_least(growth, monkeypatch):
    monkeypatch.setattr(memory, "_resident_bytes", lambda: resident)
    resident = 0
    tidy, resident = memory.Tidier(1), growth
    with watching(ctypes.pythonapi, "malloc_trim", int) as calls:
        tidy()
        tidy()
    assert len(calls) == (growth > 8 << 20)


@pytest.mark.parametrize("size", around(1 << 15))
def test_random_directions_are_kept_up_to_2_to_the_18_values(size):
    like = torch.zeros(()).double()
    first = tensors.random_directions(size, 8, like).mul_(2)
    with watching(torch, "randn", lambda *_, **__: 1) as draws:
        second = tensors.random_directions(size, 8, like)
    assert len(draws) == (size > 1 << 15)
    assert torch.equal(first, 2 * second)
    assert second.square().sum(1).mean() == pytest.approx(1, abs=5 * math.sqrt(2 / (8 * size)))


@pytest.mark.parametrize("depth", around(4096, 8191))
def test_the_reference_kernel_sums_4096_products_in_float32(depth):
    """Only the last product is 1 beside one of 2³⁰, which float32 loses and float64 keeps."""
    left, out = torch.zeros(1, depth), torch.zeros(1, 1).double()
    left[0, 0], left[0, -1] = 1 << 15, 1
    reference.dense_gram(out, left, left)
    assert out.item() == (1 << 30) + (depth > 4096)
    left, right, out = torch.randn(3, depth), torch.randn(2, depth), torch.zeros(3, 2).double()
    reference.dense_gram(out, left, right)
    assert_close(out, left.double() @ right.double().T, 1e-5)


@pytest.mark.parametrize(("count", "tiles"), [(8, [8]), (9, [4, 5])])
def test_a_tile_of_token_influence_has_4_batches(count, tiles):
    """Second derivatives take half of `batch_size`."""
    model = nn.Linear(2, 4, bias=False).double()
    x, y = torch.randn(count, 3, 2).double(), torch.randint(4, (count, 3))
    slopes = (model(x).softmax(2) - F.one_hot(y, 4)).detach()[..., None] * x[:, :, None] / 3
    with watching(tokens._Batches, "panel", lambda _, span, __: len(span)) as sizes:
        found = gf.token_influence(
            model, (x, y), (x[:1], y[:1]), curvature="identity", batch_size=4
        )
    assert_close(found[:, 0], (slopes * slopes[0].sum(0)).sum((2, 3)) / count, 1e-12)
    assert sizes == tiles


@pytest.mark.parametrize("count", around(64))
def test_the_mean_and_spread_of_pixels_are_read_64_images_at_a_time(count):
    x, y = zoo.labelled(count, 1)
    x[-1] = 100
    found = _mean_and_spread(read_examples((x, y), "train"))
    assert found == pytest.approx((x.double().mean().item(), x.double().std().item()), rel=1e-12)


@pytest.mark.parametrize(("count", "batch", "most"), [(64, 4, 64), (65, 4, 33), (65, 65, 65)])
def test_a_run_is_scored_in_batches_of_64_at_least(count, batch, most):
    """At a learning rate of 0, the errors are those of the model as it is."""
    model, train, (x, y) = nn.Linear(2, 3), zoo.labelled(batch, 2), zoo.labelled(count, 2)
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0), "epochs": 1, "batch_size": batch}
    with watching(scoring, "_sums", lambda _, batch: len(batch)) as sizes:
        found = gf.randomization_test(model, train, (x, y), **recipe)
    assert found.test_error[0] == pytest.approx((model(x).argmax(1) != y).double().mean())
    assert max(sizes) == most


@pytest.mark.parametrize("size", around(32))
def test_a_runs_weights_are_told_apart_by_32_sums(size):
    (model,) = regression(size)
    weights = model.weight[0].tolist()
    found = outcome(model, torch.zeros(1))["weights"]
    assert found.tolist() == [pytest.approx([sum(weights[k::32]) for k in range(32)], rel=1e-12)]


@pytest.mark.parametrize(("classes", "count"), [(7, 8), (8, 8), (9, 9)])
def test_made_up_targets_take_every_label_in_8_examples_at_least(classes, count):
    data = torch.randn(classes, 2), torch.arange(classes)
    batch = made_up.made_up_targets(made_up.described(read_examples(data, "train")), 100)
    assert (len(batch), batch.targets.unique().tolist()) == (count, list(range(classes)))


@pytest.mark.parametrize("highest", [2, 3, 4])
def test_a_made_up_input_has_tokens_up_to_3(highest):
    data = torch.full((1, 8), highest), torch.tensor([0])
    (batch,) = made_up.made_up(made_up.described(read_examples(data, "train")))
    assert batch.inputs.unique().tolist() == list(range(1, min(highest, 3) + 1))


@pytest.mark.parametrize(
    ("cells", "draws"),
    [(1048, 1000), (1049, 999), (349_525, 3), (349_526, 2), (524_288, 2), (524_289, 2)],
)
def test_a_null_tv_resamples_a_million_cells_2_to_1000_times(cells, draws):
    """With one example in each cell, its two counts are nearly independent Poisson draws."""
    generator = SimpleNamespace(multinomial=np.random.default_rng(0).multinomial)
    with watching(generator, "multinomial", lambda *args: args[2][0]) as resamples:
        found = distributional._null_tv(np.ones((1, cells), int), cells, generator)
    assert resamples == [draws] * 2
    counts = np.arange(12)
    chances = np.array(
        [math.comb(cells, k) / cells**k * (1 - 1 / cells) ** (cells - k) for k in range(12)]
    )
    expected = chances @ np.abs(counts - counts[:, None]) @ chances / 2
    # Half a difference has a standard deviation below 1/2.
    assert found == pytest.approx(expected, abs=5 * 0.5 / math.sqrt(cells * draws))
