"""What is stored serves only the model, loss and forward that it was made with, on any data."""

import contextlib
import copy
import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gengap_fast as gf
from gengap_fast.curvature import fitted
from gengap_fast.storage.signatures import LOSSES
from tests import stored, zoo
from tests.gradients import test_adapted_models as adapted
from tests.oracles import assert_close

OTHER = "another loss or forward"


def asking(owner, model, train, folder, **options):
    """Stores something, and gives a function that uses it on data that it has never seen."""
    curvature = gf.fit_curvature(model, train, fisher="empirical", **options)
    if owner == "index":
        gf.build_index(model, train, folder, curvature=curvature, example_bytes=16, **options)
        return lambda data, **now: gf.load_index(folder, model, **now).scores(data)
    curvature.save(folder / "file")
    curvature = gf.load_curvature(folder / "file", model)
    return lambda data, **now: gf.self_influence(
        model, data, curvature=curvature, n_train=1000, **now
    )


def classes(count):
    return torch.randn(count, 6), torch.arange(count) % 20


def long_tailed(count):
    return torch.randn(count, 6), torch.randn(count, 20) * (1 + 30 * (torch.arange(count) == 7))[
        :, None
    ]


def focal(is_detached):
    def loss(output, labels):
        plain = F.cross_entropy(output, labels, reduction="none")
        weights = 1 - (-plain).exp()
        return ((weights.detach() if is_detached else weights) * plain).mean()

    return loss


def weighted(last):
    return nn.CrossEntropyLoss(torch.tensor([*[1.0] * 19, last]), reduction="sum")


CHANGES = {
    "smoothing left out": (classes, {"loss": nn.CrossEntropyLoss(label_smoothing=0.02)}, {}),
    "smoothing added": (classes, {}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.02)}),
    "one class's weight": (classes, {"loss": weighted(1)}, {"loss": weighted(2)}),
    "the loss's gradient": (classes, {"loss": focal(True)}, {"loss": focal(False)}),
    "an outlier's loss": (
        long_tailed,
        {"loss": nn.HuberLoss(delta=99)},
        {"loss": nn.HuberLoss(delta=9)},
    ),
    "temperature": (classes, {"forward": lambda m, x: m(x) / 2}, {"forward": lambda m, x: m(x)}),
    "large inputs": (classes, {}, {"forward": lambda m, x: m(x.clamp(-2, 2))}),
    "the model's gradient": (classes, {}, {"forward": lambda m, x: m[2](m[:2](x).detach())}),
}


@pytest.mark.parametrize("owner", ["curvature", "index"])
@pytest.mark.parametrize("change", CHANGES)
def test_another_function_is_refused_on_other_data(change, owner, tmp_path):
    make, then, now = CHANGES[change]
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 20))
    ask, other = asking(owner, model, make(60), tmp_path, **then), make(3)
    assert ask(other, **then).any()
    with pytest.raises(ValueError, match=f"{OTHER}|built with loss="):
        ask(other, **now)


@pytest.mark.parametrize("owner", ["curvature", "index"])
def test_the_same_function_in_other_words_is_taken(owner, tmp_path):
    model, other = zoo.mlp(), zoo.labelled(3, 6)
    ask = asking(owner, model, zoo.labelled(40, 6), tmp_path)
    now = {"loss": lambda z, y: F.nll_loss(z.log_softmax(1), y), "forward": lambda m, x: m(x)}
    assert_close(ask(other, **now), ask(other), 2e-2)


ODD = {
    "booleans": torch.arange(12).view(6, 2) % 3 == 0,
    "unsigned": torch.arange(12).view(6, 2).to(torch.uint16),
    "negative": -torch.arange(6),
    "an additive mask": torch.tensor([[0, -torch.inf], [torch.finfo().min, 0]] * 3),
    "half": torch.linspace(-6e4, 6e4, 6).half(),
    "empty": torch.zeros(6, 0),
    "complex": torch.ones(6, 2, dtype=torch.complex64),
}


@pytest.mark.parametrize("name", ODD)
def test_any_tensor_may_be_among_the_inputs_and_targets(name, tmp_path):
    model, (x, y) = nn.Linear(6, 3), zoo.labelled(6, 6)
    beside = y if name in ("unsigned", "complex") else ODD[name]
    data, loss = ((x, ODD[name]), (y, beside)), lambda z, t: F.cross_entropy(z, t[0])
    ask = asking("index", model, data, tmp_path, loss=loss, forward=lambda m, x: m(x[0]))
    assert ask(data, loss=loss, forward=lambda m, x: m(x[0])).any()
    with pytest.raises(ValueError, match=OTHER):
        ask(data, loss=loss, forward=lambda m, x: 2 * m(x[0]))


class Tagger(nn.LSTM):
    """Its output is as long as the batch's longest example."""

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0], True)[0]


@pytest.mark.parametrize("is_padded", [True, False])
def test_the_same_function_is_taken_whatever_each_data_set_shows_of_its_axes(is_padded, tmp_path):
    def tagged(lengths):
        is_padding = torch.arange(6) >= (lengths := torch.tensor(lengths))[:, None]
        tags = torch.randint(4, is_padding.shape).masked_fill(is_padding, -100)
        return (torch.randn(len(lengths), 6, 2), lengths), tags

    model, sides = Tagger(2, 4, batch_first=True), [tagged([6, 2, 5, 3]), tagged([6, 6])]
    train, other = sides if is_padded else reversed(sides)
    assert asking("curvature", model, train, tmp_path)(other).all()


class Named(nn.Linear):
    """Its inputs are words, which cannot be made up."""

    def forward(self, words):
        return super().forward(
            torch.tensor([[len(w), ord(w[0]) - 99.0] for w in words]).to(self.weight)
        )


def test_where_no_input_can_be_made_up_the_loss_is_still_compared(tmp_path):
    model, smoothed = Named(2, 3), {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}
    train, other = [("a" * k, k % 3) for k in range(1, 9)], [("be", 0), ("can", 1)]
    ask = asking("curvature", model, train, tmp_path, **smoothed)
    assert ask(other, **smoothed).all()
    with pytest.raises(ValueError, match="the loss gives other values"):
        ask(other)
    with pytest.raises(ValueError, match="only one of the two calls has forward="):
        ask(other, forward=lambda m, x: 2 * m(x), **smoothed)


class Gated(nn.Linear):
    """Only one pattern of inputs shows `damps`, and only a large hidden value shows `limit`."""

    def __init__(self):
        super().__init__(4, 3)
        self.damps, self.limit, self.calls, self.drop = False, 1e3, 0, nn.Dropout(0.1)

    def forward(self, x):
        self.calls += 1
        is_odd = (x[:, :1] == x[:, 1:2]) & self.damps
        return self.drop(super().forward(x)).clamp(max=self.limit) / (1 + is_odd)


@pytest.mark.parametrize("owner", ["curvature", "folder"])
def test_a_setting_that_moves_one_example_of_many_is_refused(owner, tmp_path):
    model, (x, y) = Gated(), zoo.labelled(500, 4)
    x[333, 1] = x[333, 0]
    options = {"resume_dir": tmp_path}
    if owner == "curvature":
        options = {"curvature": gf.fit_curvature(model, (x, y))}
    expected = gf.self_influence(model, (x, y), **options)
    model.damps = True
    with pytest.raises(ValueError, match="the model's damps was False, and is now True"):
        gf.self_influence(model, (x, y), **options)
    model.damps, model.drop.p = False, 0.5
    assert torch.equal(gf.self_influence(model, (x, y), **options), expected)
    assert (model.drop.p, model.limit) == (0.5, 1e3)


@pytest.mark.parametrize("owner", ["curvature", "index"])
def test_a_threshold_is_refused_where_the_data_that_it_moves_is_not_at_hand(owner, tmp_path):
    model = Gated()
    model.bias.data += 5
    ask = asking(owner, model, zoo.labelled(30, 4), tmp_path)
    model.limit = 500.0
    with pytest.raises(ValueError, match=r"limit was 1000\.0, and is now 500\.0"):
        ask(zoo.labelled(2, 4))


class WithTable(nn.Linear):
    """Keeps a table of positions, which it makes anew for a longer sequence."""

    def __init__(self):
        super().__init__(4, 3)
        self.length, self.table = 0, None

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1]).to(x).cos()[:, None]
        return super().forward(x * self.table[: x.shape[1]]).mean(1)


def test_trying_a_setting_leaves_a_models_cache_whole(tmp_path):
    model, long = WithTable(), zoo.labelled(2, 9, 4)
    ask = asking("index", model, zoo.labelled(9, 3, 4), tmp_path)
    assert torch.equal(ask(long), ask(long))
    assert model.length == len(model.table) == 9


def test_a_setting_in_a_config_is_refused(tmp_path):
    model = adapted.causal_model()
    ask = asking("index", model, adapted.DATA, tmp_path)
    expected = ask(adapted.DATA)
    model.config.use_cache = False
    assert torch.equal(ask(adapted.DATA), expected)
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match=r"config\.num_hidden_layers was 2"):
        ask(adapted.DATA)


def test_a_signature_holds_no_value_of_an_example(tmp_path):
    model, (x, y) = nn.Linear(3, 1), (torch.randn(1, 3), torch.randn(1, 1))
    gf.fit_curvature(model, (x, y), loss=F.mse_loss).save(tmp_path / "file")
    signature = fitted.FORMAT.read(tmp_path / "file").fields["signature"]
    assert len(signature["values"][LOSSES]) == 1
    for value in (*x.flatten().tolist(), y.item()):
        assert repr(abs(value))[:7] not in json.dumps(signature)


def test_a_folder_from_a_call_that_was_refused_serves_its_advice(tmp_path):
    model, data = nn.Linear(6, 3), zoo.labelled(12, 6)
    options = {"forward": lambda m, x: m(x - x.mean(0) / 2), "resume_dir": tmp_path}
    with pytest.raises(ValueError, match="batch_size=1"):
        gf.fit_curvature(model, data, **options)
    assert gf.fit_curvature(model, data, batch_size=1, **options).n_train == 12


def test_a_path_is_free_again_after_a_fit_that_was_refused(tmp_path):
    model, data, own = zoo.mlp(), zoo.labelled(12, 6), {"loss": focal(True)}
    with pytest.raises(ValueError, match="Pass curvature=fit_curvature"):
        gf.build_index(model, data, tmp_path, **own)
    curvature = gf.fit_curvature(model, data, fisher="empirical", **own)
    assert len(gf.build_index(model, data, tmp_path, curvature=curvature, **own)) == 12


@pytest.fixture(scope="module")
def loadings(tmp_path_factory):
    """One adapter: as it was trained, and frozen as transformers and as peft load it."""
    folder, load = tmp_path_factory.mktemp("adapter"), transformers.LlamaForCausalLM.from_pretrained
    torch.manual_seed(0)
    adapted.causal_model().save_pretrained(folder / "base")
    (model := adapted.with_lora(load(folder / "base"))).save_pretrained(folder / "adapter")
    named = peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter", "mine")
    return model, load(folder / "adapter"), named


@pytest.mark.parametrize(("maker", "user"), [(0, 1), (1, 2)])
def test_an_adapter_is_the_same_however_it_was_loaded(maker, user, loadings, tmp_path):
    first, model, data = loadings[maker], loadings[user], adapted.DATA
    options = {"params": "*lora_*", "resume_dir": tmp_path / "resume"}
    scores = gf.influence_scores(first, data, data, **options)
    next((tmp_path / "resume").glob("tile-*")).unlink()
    assert_close(gf.influence_scores(model, data, data, **options), scores, 1e-4)

    built = gf.build_index(first, data, folder := tmp_path / "index", params="*lora_*")
    index = gf.load_index(folder, model)
    assert_close(index.scores(data), built.scores(data), 1e-4)
    assert_close(index.top(data, 1, train=data).scores[:, 0], scores.amax(0), 1e-4)

    curvature = gf.load_curvature(folder / "curvature.safetensors", model)
    parts = (
        gf.self_influence(model, data, curvature=curvature, params=f"*.{k}.*lora_*") for k in "01"
    )
    assert_close(sum(parts), scores.diag(), 1e-4)


def test_another_adapter_is_other_weights(loadings):
    curvature, model = gf.fit_curvature(loadings[0], adapted.DATA), copy.deepcopy(loadings[1])
    next(p for name, p in model.named_parameters() if "lora_B" in name).data += 0.01
    with pytest.raises(ValueError, match=r"the values of .*lora_B"):
        gf.self_influence(model, adapted.DATA, curvature=curvature)


def test_retraining_goes_on_with_the_adapter_loaded_in_another_way(loadings, tmp_path):
    other, options = copy.deepcopy(loadings[1]), stored.RECIPE | {"resume_dir": tmp_path}
    for name, parameter in other.named_parameters():
        parameter.requires_grad = "lora_" in name
    first, second = (
        gf.retrain(model.train(), adapted.DATA, adapted.DATA, [[1, 0, 1, 1, 1]], **options).values
        for model in (copy.deepcopy(loadings[0]), other)
    )
    assert torch.equal(first, second)


RETRAINING = {
    "retrain": lambda *a, **k: gf.retrain(*a, stored.KEEP, **stored.RECIPE, **k).values,
    "training_influence": lambda *a, **k: gf.training_influence(*a, **stored.RECIPE, **k).scores,
}


@pytest.mark.parametrize(
    ("version", "name"), [(2, "retrain"), (2, "training_influence"), (3, "retrain")]
)
def test_a_stored_retraining_folder_goes_on(version, name, tmp_path):
    folder = shutil.copytree(stored.FOLDER / f"resume-{version}-{name}", tmp_path / "copy")
    kept, (model, *data) = {f: f.stat().st_mtime_ns for f in folder.iterdir()}, stored.problem()
    found = RETRAINING[name](model, *data, resume_dir=folder)
    assert_close(found, RETRAINING[name](model, *data), 1e-9)
    assert kept == {file: file.stat().st_mtime_ns for file in kept}
    with pytest.raises(ValueError, match=OTHER):
        RETRAINING[name](model, *data, resume_dir=folder, loss=stored.SMOOTHED)


@pytest.mark.parametrize(
    ("name", "loss", "is_taken"),
    [
        ("2-smoothed", stored.SMOOTHED, True),
        ("2-smoothed", None, False),
        ("2-default", F.cross_entropy, True),
        ("2-default", stored.SMOOTHED, False),
        ("3-ekfac", None, True),
        ("3-ekfac", stored.SMOOTHED, False),
    ],
)
def test_a_stored_curvature_knows_its_loss(name, loss, is_taken):
    model, train, test = stored.problem()
    curvature = gf.load_curvature(stored.FOLDER / f"curvature-{name}.safetensors", model)
    for data in train, test:
        with contextlib.nullcontext() if is_taken else pytest.raises(ValueError, match=OTHER):
            assert gf.self_influence(model, data, curvature=curvature, n_train=10, loss=loss).all()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_index_knows_its_loss_and_forward(version):
    model, train, test = stored.problem()
    index = gf.load_index(stored.FOLDER / f"index-{version}-ekfac", model)
    for other in {"loss": stored.SMOOTHED}, {"forward": lambda model, x: 2 * model(x)}:
        with pytest.raises(ValueError, match=OTHER):
            index.scores(test, **other)
        with pytest.raises(ValueError, match=OTHER):
            index.top(test, 2, train=train, **other)


def test_a_forward_that_drops_the_mask_is_refused_on_other_data():
    def pooled(net, ids, mask):
        return net.head((net.table(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    model = zoo.Net(pooled, table=nn.Embedding(9, 4), head=nn.Linear(4, 3))
    ids, mask = torch.randint(9, (12, 6)), (torch.arange(6) < torch.randint(2, 7, (12, 1))).long()
    curvature = gf.fit_curvature(model, ((ids, mask), labels := torch.arange(12) % 3))
    part, options = ((ids[:4], mask[:4]), labels[:4]), {"curvature": curvature, "n_train": 12}
    gf.self_influence(model, part, forward=lambda m, x: m(*x), **options)
    with pytest.raises(ValueError, match=OTHER):
        gf.self_influence(model, part, forward=lambda m, x: m(x[0], x[1] | 1), **options)


def test_the_same_loss_on_labels_of_another_form():
    model, (x, y) = nn.Linear(3, 1), zoo.labelled(12, 3)
    curvature, floats = gf.fit_curvature(model, (x, y % 2)), (x, (y % 2).float()[:, None])
    found = gf.self_influence(model, floats, curvature=curvature, loss=nn.BCEWithLogitsLoss())
    assert_close(found, gf.self_influence(model, (x, y % 2), curvature=curvature), 1e-5)
    with pytest.raises(ValueError, match=OTHER):
        gf.self_influence(model, floats, curvature=curvature, loss=nn.MSELoss())
