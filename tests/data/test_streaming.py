"""Data that is read again and again gives what data that is held does, in bounded memory."""

import gc
import multiprocessing
import random
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, get_worker_info

import gengap_fast as gf
from tests import stored, zoo
from tests.data.test_forms import Items, Stream
from tests.oracles import assert_close

RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 4}
CALLS = {
    "gram": lambda m, d, **k: gf.gradient_gram(m, d, max_memory="30KiB", **k),
    "real steps": lambda m, d, **k: gf.relative_similarity(m, d, lr=0.1, **k),
    "class stiffness": lambda m, d, **k: gf.class_stiffness(m, d, max_memory="30KiB", **k).matrix,
    "top": lambda m, d, **k: gf.top_influences(m, d, d, 3, max_memory="30KiB", **k).scores,
    "top's rows": lambda m, d, **k: gf.top_influences(m, d, d, 3, max_memory="30KiB", **k).indices,
    "mean": lambda m, d, **k: gf.mean_influence(m, d, d, curvature="ggn", damping=0.1, **k),
    "self": lambda m, d, **k: gf.self_influence(m, d, max_memory="30KiB", **k),
    "sensitivity": lambda m, d, **k: (
        gf.class_sensitivity(m, d, d, per_class=3, max_memory="30KiB", **k).stderr
    ),
}
MORE_CALLS = {
    "bound": lambda m, d, **k: gf.bounds.spectral_margin_bound(m, d, margin=1, **k).terms,
    "PAC-Bayes": lambda m, d, **k: gf.bounds.pac_bayes_bound(m, d, samples=2, sigma=0.1, **k).terms,
    "twins": lambda m, d, **k: gf.twin_runs(m, d, d, **RECIPE, **k).bound.terms,
    "pixels": lambda m, d, **k: (
        gf.randomization_test(m, d, d, pixels=["random", "gaussian"], **RECIPE, **k).curve
    ),
}


@pytest.fixture
def hold_nothing(monkeypatch):
    return lambda: monkeypatch.setattr("gengap_fast.data.reading.room_for_data", lambda *_: 0)


def augmented(index):
    return torch.full((4,), index / 9) + torch.randn(
        4
    ) + np.random.rand() + random.random(), index % 3


def small_network():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)).double()


@pytest.mark.parametrize("call", CALLS | MORE_CALLS)
def test_every_call_gives_the_same_bits_whether_or_not_the_data_is_held(call, hold_nothing):
    model, run, reads = small_network(), (CALLS | MORE_CALLS)[call], []
    data = Items(12, lambda index: reads.append(index) or augmented(index))
    held = run(model, data)
    # Once for each argument, and training reads a new draw in each epoch.
    once = len(reads)
    assert once > 24 if call in ("twins", "pixels") else once in (12, 24)
    hold_nothing()
    state = torch.get_rng_state()
    found = run(model, data, collate_fn=torch.utils.data.default_collate)
    torch.testing.assert_close(found, held, rtol=0, atol=0, equal_nan=True)
    assert len(reads) > 2 * once
    assert torch.equal(state, torch.get_rng_state())


def test_the_report_reads_again(tmp_path, hold_nothing):
    model, data = small_network(), Items(12, augmented)
    held = gf.report(model, data, data, path=tmp_path / "a.html", max_examples=8)
    hold_nothing()
    again = gf.report(model, data, data, path=tmp_path / "b.html", max_examples=8)
    assert held.path.read_bytes() == again.path.read_bytes()


def ragged_problem():
    def run(net, x):
        return net.b((net.a(x).tanh() * x.any(2, keepdim=True)).sum(1))

    items = [(torch.randn(2 + k * k % 3 + k % 2, 4).double(), k % 3) for k in range(14)]
    padded = pad_sequence([x for x, _ in items], True), torch.arange(14) % 3
    return zoo.Net(run, a=nn.Linear(4, 5), b=nn.Linear(5, 3)).double(), items, padded


@pytest.mark.parametrize("call", CALLS)
def test_ragged_examples_come_back_in_the_data_sets_order(call):
    model, items, padded = ragged_problem()
    torch.testing.assert_close(CALLS[call](model, items), CALLS[call](model, padded))


def test_alternating_lengths_take_no_more_passes_than_sorted_ones():
    (model, *_), sizes = ragged_problem(), []
    model.register_forward_hook(lambda _, given, __: sizes[-1].append(given[0].shape[:2]))
    items = [(torch.randn(2 + k % 2, 4), k % 3) for k in range(40)]
    for data in (items, items[::2] + items[1::2]):
        sizes.append([])
        gf.gradient_gram(model, data)
    assert {(20, 2), (20, 3)} <= set(sizes[0])
    assert len(sizes[0]) <= len(sizes[1]) + 2


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_a_loaders_workers_read_it_and_end_with_the_call(hold_nothing):
    def in_a_worker(index):
        assert get_worker_info() is not None
        return augmented(index)

    model, before = small_network(), multiprocessing.active_children()
    expected = CALLS["top"](model, Items(12, augmented))
    hold_nothing()
    found = CALLS["top"](model, DataLoader(Items(12, in_a_worker), 5, num_workers=2))
    assert torch.equal(found, expected)
    assert multiprocessing.active_children() == before


def test_a_stream_is_read_again_from_its_start(hold_nothing):
    model, (x, y) = small_network(), zoo.labelled(14, 4)
    hold_nothing()
    for data in (Stream(x, y), list(zip(x.split(4), y.split(4), strict=True))):
        for call in ("top", "sensitivity", "real steps"):
            assert torch.equal(CALLS[call](model, data), CALLS[call](model, (x, y)))
    with pytest.raises(ValueError, match="has no index"):
        gf.twin_runs(model, Stream(x, y), (x, y), **RECIPE)


def test_what_cannot_be_read_again_is_refused_once_it_is_too_large():
    model, generator, reads = nn.Linear(4096, 2), torch.Generator().manual_seed(0), []

    def drawn(index):
        reads.append(index)
        return torch.randn(4096, generator=generator), index % 2

    once = ((x[None], torch.tensor([y])) for x, y in map(drawn, range(1000)))
    for data in (Items(1000, drawn), once):
        reads.clear()
        with pytest.raises(ValueError, match=r"same examples twice.*raise max_memory"):
            gf.self_influence(model, data, max_memory="1MiB")
        assert len(reads) < 100


def test_an_example_that_changes_between_reads_is_noticed(hold_nothing):
    counts = [0] * 30

    def item(index):
        counts[index] += 1
        return torch.full((4,), float(index == 20 and counts[index] > 1)), 0

    hold_nothing()
    with pytest.raises(ValueError, match="same examples twice"):
        gf.self_influence(small_network(), Items(30, item))


@pytest.mark.parametrize("call", [gf.gradient_gram, gf.stiffness, gf.influence_scores])
def test_a_result_that_is_too_large_is_refused_before_any_example_is_read(call):
    data = Items(10**7, lambda index: pytest.fail("an example was read"))
    with pytest.raises(ValueError, match="result needs"):
        call(nn.Linear(4, 3), data, data)


def test_a_curvature_knows_its_data_in_any_form(hold_nothing):
    model, (x, y) = small_network(), zoo.labelled(12, 4)
    curvature = gf.fit_curvature(model, (x, y))
    hold_nothing()
    for data in (Items(12, lambda k: (x[k], y[k])), Stream(x, y)):
        with pytest.raises(ValueError, match="another loss"):
            gf.self_influence(model, data, curvature=curvature, loss=nn.MultiMarginLoss())


@pytest.mark.parametrize("form", ["rows", "padded"])
def test_ragged_data_resumes_from_a_folder_of_version_1(tmp_path, form):
    model, data = stored.ragged_problem(form)
    shutil.copytree(stored.FOLDER / f"resume-1-{form}", folder := tmp_path / "folder")
    kept = {path: path.read_bytes() for path in folder.glob("tile-*")}
    options = {"curvature": "identity", "max_memory": "8KiB"}
    found = gf.influence_scores(model, data, data, resume_dir=folder, **options)
    assert_close(found, gf.influence_scores(model, data, data, **options), 1e-12)
    assert kept == {path: path.read_bytes() for path in kept} != {}


def test_ragged_data_resumes_in_another_form(tmp_path, hold_nothing):
    model, items, _ = ragged_problem()
    options = {"max_memory": "30KiB", "resume_dir": tmp_path}
    expected = gf.influence_scores(model, items, items, **options)
    tiles = sorted(tmp_path.glob("tile-*"))
    assert len(tiles) > 3
    for tile in tiles[1::2]:
        tile.unlink()
    hold_nothing()
    stream = Stream(*zip(*items, strict=True))
    assert torch.equal(gf.influence_scores(model, stream, stream, **options), expected)


def test_no_batch_waits_for_the_garbage_collector(request):
    model, given = small_network(), []
    model.register_forward_pre_hook(lambda _, inputs: given.append(weakref.ref(inputs[0])))
    request.addfinalizer(gc.enable)
    gc.disable()
    CALLS["top"](model, Items(12, augmented))
    assert [reference() for reference in given] == [None] * len(given) != []


MEASURE = """
import torch, gengap_fast as gf
from torch import nn
from benchmarks.timing import with_peak_memory

class Images(torch.utils.data.Dataset):
    def __init__(self, count): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, index): return torch.full((3, 224, 224), index / self.count), index % 10

class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.Linear(4, 2)
        self.large = nn.Sequential(nn.Linear(4, 1 << 15), nn.Tanh(), nn.Linear(1 << 15, 2))
    def forward(self, x):
        out, rare = self.small(x), x[:, 0] > 5
        return out.index_add(0, rare.nonzero()[:, 0], self.large(x[rare])) if rare.any() else out

def added(call):
    return with_peak_memory(call, torch.device("cpu"))[0] >> 20

model = nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(48, 10))
top = lambda count: gf.top_influences(model, Images(count), Images(4), 2, max_memory="32MiB")
top(8)
print(added(lambda: top(60)), added(lambda: top(600)))
x = torch.randn(1500, 4)
x[600:1400, 0] = 6
gf.gradient_gram(branching := Branching(), (x[598:602], torch.zeros(4).long()))
data, options = (x, torch.arange(1500) % 2), {"curvature": "identity", "max_memory": "64MiB"}
print(added(lambda: gf.self_influence(branching, data, **options)))
# The same with no wide weight, which would tell the size.
wide = lambda x: (x[:, :2, None] * torch.ones(1 << 15)).mean(2)
branching.large = nn.Linear(4, 2)
branching.large.register_forward_hook(lambda layer, inputs, output: wide(output))
print(added(lambda: gf.self_influence(branching, data, **options)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_max_memory_holds_for_the_data_and_on_a_branch_that_the_first_examples_skip():
    few, many, *branching = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURE]).split()
    )
    assert max(few, many) < 32
    assert max(branching) < 64


def test_a_larger_branch_changes_no_result():
    def run(net, x):
        is_rare = x[:, :1] > 5
        return net.a(x) + net.c(net.b(x).tanh()) * is_rare if is_rare.any() else net.a(x)

    model = zoo.Net(run, a=nn.Linear(4, 3), b=nn.Linear(4, 500), c=nn.Linear(500, 3)).double()
    x, y = zoo.labelled(200, 4)
    x[150:160, 0] = 6
    assert_close(
        gf.gradient_gram(model, (x, y), max_memory="1MiB"), gf.gradient_gram(model, (x, y)), 1e-12
    )


class CountedStream(torch.utils.data.IterableDataset):
    """Sequences of 30 lengths, in no order."""

    def __init__(self, has_tags):
        lengths, self.passes = [2 + 7 * k % 30 for k in range(60)], 0
        self.items = [(torch.randn(n, 3), torch.randint(3, (n,) * has_tags)) for n in lengths]

    def __iter__(self):
        self.passes += 1
        return iter(self.items)


@pytest.mark.parametrize("call", ["top", "fidelity", "tokens"])
def test_a_ragged_stream_is_not_read_again_for_each_length(call, hold_nothing, tmp_path):
    stream = CountedStream(has_tags=call == "tokens")
    model, questions = stored.Pooled(nn.Linear(3, 3)), stream.items[:4]
    options = {"collate_fn": torch.utils.data.default_collate}
    if call == "tokens":
        run = lambda train: gf.token_influence(model[0], train, questions[:1], **options)  # noqa: E731
    else:
        index = gf.build_index(model, stream.items, tmp_path, example_bytes=16, **options)
        run = {
            "top": lambda train: index.top(questions, 5, train=train).scores,
            "fidelity": lambda train: index.fidelity(train, questions).correlation,
        }[call]
    expected = run(stream.items)
    hold_nothing()
    assert_close(run(stream), expected, 1e-4)
    assert stream.passes <= 15
