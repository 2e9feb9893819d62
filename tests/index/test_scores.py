"""The estimates against exact scores, and what is exact in them."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gengap_fast as gf
from tests import zoo
from tests.curvature.test_language_models import tiny_gpt2
from tests.metrics.test_influence import MODELS
from tests.oracles import assert_close, flat_gradients

# The error of a cosine is at most about 1.25 / sqrt(bits).
ERROR = 1.25 / (8 * 4096) ** 0.5


def cosine_errors(index, model, train, test, **options):
    exact = gf.influence_scores(model, train, test, normalize=True, **options)
    return index.scores(test, normalize=True) - exact


@pytest.fixture(scope="module")
def digits():
    """A trained network with more parameters than the index has bits."""
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    layers = nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:600]), y[:600]).backward()
        optimizer.step()
    return model, (x[:600], y[:600]), (x[-20:], y[-20:])


def test_a_trained_network(digits, tmp_path):
    model, train, test = digits
    index, options = (
        gf.build_index(model, train, tmp_path),
        {"curvature": gf.fit_curvature(model, train)},
    )
    exact, estimates = gf.influence_scores(model, train, test, **options), index.scores(test)
    assert len(index) == 600
    assert cosine_errors(index, model, train, test, **options).std() < ERROR
    assert abs((exact * estimates).sum() / exact.square().sum() - 1) < 0.03
    own = gf.self_influence(model, train, **options)
    torch.testing.assert_close(index.self_influence, own, rtol=1e-3, atol=0)

    correlations = [
        torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(exact.T, estimates.T, strict=True)
    ]
    listed, best = estimates.T.topk(30).indices, exact.T.topk(3).indices
    fidelity = index.fidelity(train, test, k=3)
    assert_close(fidelity.correlation, torch.stack(correlations).mean(), 1e-4)
    assert_close(fidelity.recall, (best[..., None] == listed[:, None]).any(2).double().mean(), 1e-6)
    assert fidelity.correlation > 0.9
    assert fidelity.recall > 0.95
    assert index.fidelity(train, test, k=3, shortlist=3).recall < fidelity.recall
    assert "600 training examples" in repr(fidelity)

    stored = sum(file.stat().st_size for file in tmp_path.glob("[sm]*"))
    assert stored <= 600 * (4096 + 32)


@pytest.mark.parametrize("size", [63, 252])
def test_the_error_falls_with_the_root_of_the_bytes_and_has_no_bias(digits, size, tmp_path):
    model, train, test = digits
    options = {"curvature": gf.fit_curvature(model, train, kind="kfac"), "damping": 1e-3}
    exact = gf.influence_scores(model, train, test, normalize=True, **options)
    indexes = (
        gf.build_index(model, train, tmp_path / str(seed), example_bytes=size, seed=seed, **options)
        for seed in range(8)
    )
    errors = torch.stack([index.scores(test, normalize=True) - exact for index in indexes])
    assert 0.85 < errors.std() / (1.25 / (8 * size) ** 0.5) < 1.15
    assert errors.mean(0).std() < 1.2 * errors.std() / 8**0.5


def test_identity_against_a_loop(device, tmp_path):
    model, train, test = zoo.cnn().to(device), zoo.labelled(3, 2, 8, 8), zoo.labelled(2, 2, 8, 8)
    left, right = (F.normalize(flat_gradients(model, side)) for side in (train, test))
    index = gf.build_index(model, train, tmp_path, curvature="identity", example_bytes=64)
    assert (index.scores(test, normalize=True).cpu() - left @ right.T).abs().max() < 0.12


@pytest.mark.parametrize("fit", [{"kind": "identity"}, {}, {"rank": 2}], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("cnn", "thin", "embedding") else pytest.mark.slow)
        for name in MODELS
    ],
)
@pytest.mark.filterwarnings("ignore:No layer has Kronecker factors")
def test_any_model(name, fit, tmp_path):
    build, shape = MODELS[name]
    model, train, test = build(), zoo.labelled(19, *shape), zoo.labelled(4, *shape)
    curvature = gf.fit_curvature(model, train, **fit)
    index = gf.build_index(model, train, tmp_path, curvature=curvature)
    assert cosine_errors(index, model, train, test, curvature=curvature).abs().max() < 3 * ERROR


@pytest.mark.parametrize("kind", ["identity", "ekfac"])
def test_texts_of_any_length_share_one_sketch(kind, tmp_path):
    """A short text's gradient is factored, a long one's is formed, and the head is tied."""
    model, rows = tiny_gpt2(), [torch.randint(4, (2 + k % 3,)) for k in range(140)]
    data = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids} for ids in rows]
    options = {"curvature": gf.fit_curvature(model, data, kind=kind)}
    index = gf.build_index(model, data, tmp_path, **options)
    assert cosine_errors(index, model, data, data[:6], **options).abs().max() < 3 * ERROR
    assert_close(index.self_influence, gf.self_influence(model, data, **options), 1e-5)
    reordered = [dict(reversed(row.items())) for row in data]
    found = index.top(data[:6], 140, train=reordered)
    assert_close(
        found.scores, gf.top_influences(model, data, data[:6], 140, **options).scores, 1e-5
    )


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("asked", [{}, {"normalize": True, "of": "margin"}], ids=str)
def test_the_top_over_many_tiles(asked, largest, tmp_path):
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).double()
    train, test = zoo.labelled(150, 6), zoo.labelled(9, 6)
    index = gf.build_index(model, train, tmp_path, example_bytes=24)
    estimates, exact = index.scores(test, **asked), gf.influence_scores(model, train, test, **asked)
    asked = asked | {"largest": largest, "max_memory": 40_000}
    top, (values, indices) = index.top(test, 12, **asked), estimates.T.topk(12, largest=largest)
    assert torch.equal(top.indices, indices)
    assert_close(top.scores, values, 1e-12)
    top = index.top(test, 4, train=train, shortlist=12, **asked)
    values, places = exact.T.gather(1, indices).topk(4, largest=largest)
    assert torch.equal(top.indices, indices.gather(1, places))
    assert_close(top.scores, values, 1e-9)


class Noisy(torch.utils.data.Dataset):
    """It notes what is read, and augments at random."""

    def __init__(self, count):
        self.data, self.read = zoo.labelled(count, 6), set()

    def __len__(self):
        return len(self.data[1])

    def __getitem__(self, row):
        self.read.add(row)
        return self.data[0][row] + torch.randn(6), self.data[1][row]


@pytest.mark.parametrize("form", [lambda x: x, lambda x: torch.utils.data.DataLoader(x, 7, True)])
def test_only_the_shortlist_is_read(form, tmp_path):
    model, train, test = zoo.mlp(), Noisy(200), zoo.labelled(2, 6)
    index, exact = (
        gf.build_index(model, form(train), tmp_path),
        gf.influence_scores(model, train, test),
    )
    train.read.clear()
    listed = index.top(test, 20).indices
    assert not train.read
    top = index.top(test, 2, train=form(train))
    assert train.read == set(listed.flatten().tolist())
    assert_close(top.scores, exact.T.gather(1, top.indices), 1e-4)


def test_a_stream_is_read_as_far_as_the_shortlist(tmp_path):
    model, (x, y), test = zoo.mlp(), zoo.labelled(50, 6), zoo.labelled(2, 6)
    index = gf.build_index(model, zip(x.split(8), y.split(8), strict=True), tmp_path)
    top = index.top(test, 2, train=zip(x.split(5), y.split(5), strict=True))
    assert torch.equal(top.indices, gf.top_influences(model, (x, y), test, 2).indices)
    with pytest.raises(ValueError, match="train ends before example"):
        index.top(test, 2, train=iter([(x[:3], y[:3])]))


def test_fidelity_takes_a_sample_of_a_large_index(tmp_path, monkeypatch):
    monkeypatch.setattr("gengap_fast.index.questions._FIDELITY_SAMPLE", 5)
    model, train = zoo.mlp(), Noisy(400)
    index = gf.build_index(model, train, tmp_path)
    train.read.clear()
    assert index.fidelity(train, zoo.labelled(3, 6), k=2).correlation > 0.95
    assert len(train.read) == 5


def test_a_confident_example_keeps_its_direction(tmp_path):
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    data = torch.tensor([[150.0, 0], [0, 0], [1, 1]]), torch.tensor([0, 0, 1])
    index = gf.build_index(model, data, tmp_path, curvature="identity")
    expected = [[1, 0, -(0.5**0.5)], [0, 0, 0], [-(0.5**0.5), 0, 1]]
    assert_close(index.scores(data, normalize=True), expected, 0.02)
    assert not index.scores(data)[:2].any()
    assert_close(index.top(data, 1, train=data, normalize=True).scores, [[1], [0], [1]], 1e-6)


def test_some_blocks_of_a_curvature_from_a_sample(tmp_path):
    model, (x, y), test = zoo.mlp(), zoo.labelled(40, 6), zoo.labelled(3, 6)
    options = {"curvature": gf.fit_curvature(model, (x[:20], y[:20])), "params": "[02].*"}
    gf.build_index(model, (x, y), tmp_path, **options)
    index, exact = (
        gf.load_index(tmp_path, model),
        gf.top_influences(model, (x, y), test, 4, **options),
    )
    assert cosine_errors(index, model, (x, y), test, **options).abs().max() < 3 * ERROR
    assert_close(index.top(test, 4, train=(x, y)).scores, exact.scores, 1e-4)


def test_a_loss_and_a_forward_of_ones_own(tmp_path):
    model, data = nn.Linear(6, 2), (torch.randn(30, 6), torch.randn(30))
    own = {"loss": F.mse_loss, "forward": lambda model, x: model(x).prod(1)}
    scores = gf.build_index(model, data, tmp_path, **own).scores(data)
    assert_close(scores, gf.influence_scores(model, data, data, **own), 0.03)
    assert torch.equal(gf.load_index(tmp_path, model, **own).scores(data), scores)
    index = gf.load_index(tmp_path, model)
    assert torch.equal(index.scores(data, **own), scores)
    for name, other in ("loss", "forward"), ("forward", "loss"):
        with pytest.raises(ValueError, match=f"built with {name}="):
            index.scores(data, **{other: own[other]})
    with pytest.raises(ValueError, match="another loss"):
        index.top(data, 1, train=data, shortlist=1, **own | {"loss": F.l1_loss})


@pytest.mark.parametrize(
    ("ask", "error", "message"),
    [
        (lambda index, d: index.top(d, 13), ValueError, "the index has 12"),
        (lambda index, d: index.top(d, 0), ValueError, "k must"),
        (lambda index, d: index.top(d, 3, shortlist=5), ValueError, "needs train="),
        (lambda index, d: index.top(d, 3, train=d, shortlist=2), ValueError, "shortlist must"),
        (lambda index, d: index.top(d, 1, largest=1), TypeError, "True or False"),
        (lambda index, d: index.top(d, 1, train=[x[1:] for x in d]), ValueError, "has 11 examples"),
        (lambda index, d: index.top(d, 1, train=[x.flip(0) for x in d]), ValueError, "other data"),
        (lambda index, d: index.fidelity((d[0], d[1] * 0), d), ValueError, "example 1 of train"),
        (lambda index, d: index.scores((d[0] / 0, d[1])), ValueError, "not finite"),
    ],
)
def test_mistakes_in_a_question(ask, error, message, tmp_path):
    index = gf.build_index(zoo.mlp(), data := zoo.labelled(12, 6), tmp_path)
    with pytest.raises(error, match=message):
        ask(index, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_bytes": 0}, "example_bytes"),
        ({"example_bytes": 2**21}, "at most 1,048,576"),
        ({"curvature": "ggn"}, "curvature"),
        ({"damping": -1}, "damping"),
    ],
)
def test_a_mistake_in_a_build_leaves_nothing(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gf.build_index(zoo.mlp(), zoo.labelled(12, 6), tmp_path / "index", **options)
    assert not any(tmp_path.iterdir())
