"""Checks on real batches: what they refuse, what they mend, and what they leave alone."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from gengap_fast import (
    fallback_parameters,
    fit_curvature,
    gradient_gram,
    influence_scores,
    kernelized_similarity,
    stiffness,
)
from gengap_fast.gradients.checks import verification
from tests import zoo
from tests.gradients.exactness import assert_exact, captured
from tests.gradients.odd_models import Backward, hooked
from tests.oracles import assert_close, dense_hessian, dense_scores, flat_gradients, loop_gram


def two(function, width=6):
    return zoo.Net(function, a=nn.Linear(width, 8), b=nn.Linear(8, 3)).double()


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large model's batches are too dear to check on every example."""
    if request.param == "large":
        monkeypatch.setattr(verification, "_ALLOWANCE", 0)


def capacity(net, x):
    wants = x[:, 0] > 0
    return net.b(net.a(x).tanh() * (1 + (wants & (wants.cumsum(0) <= 4))[:, None]))


MIXING = {
    "capacity": capacity,
    "maximum": lambda net, x: net.b(net.a(x / x.abs().max()).tanh()),
    "position": lambda net, x: net.b(
        net.a(x) * (torch.arange(len(x), device=x.device) < 19)[:, None]
    ),
    "size": lambda net, x: net.b(net.a(x) * (1 + (len(x) > 16))),
}


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MIXING)
def test_interaction_is_refused_and_the_way_out_works(name, dtype):
    for seed in range(8):
        torch.manual_seed(seed)
        model, data = two(MIXING[name]).to(dtype), zoo.labelled(20, 6)
        data[0][-8:, 0] = data[0][-8:, 0].abs()
        data[0][seed] *= 3
        with pytest.raises(ValueError, match=r"Examples interact.*batch_size=1"):
            gradient_gram(model, data)
    model.double()
    assert_close(gradient_gram(model, data, batch_size=1), loop_gram(model, *data), 1e-12)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize(
    "scaled", [lambda x: x / x.abs().max().clamp_min(9), lambda x: x / 2 if (x > 9).any() else x]
)
def test_interaction_in_one_late_batch(scaled):
    model, data = two(lambda net, x: net.b(net.a(scaled(x)).tanh())), zoo.labelled(200, 6)
    data[0][133, 2] = 20
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(model, data, batch_size=8)


def test_a_branch_that_every_batch_takes_and_one_example_would_not():
    model, (x, y) = two(lambda n, x: n.b(n.a(x / 2 if (x > 9).any() else x))), zoo.labelled(150, 6)
    x[torch.arange(150) != 77, 0] = 10
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(model, (x, y))


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(kernelized_similarity, lr=0.1),
        functools.partial(fit_curvature, kind="hessian"),
        functools.partial(fit_curvature, kind="ggn", solver="iterative"),
    ],
)
def test_calls_that_capture_nothing_check_their_batches_too(call):
    with pytest.raises(ValueError, match="Examples interact"):
        call(two(capacity), zoo.labelled(20, 6))


@pytest.mark.usefixtures("size", "no_fallback")
def test_independent_examples_whose_inner_rows_move_are_not_refused():
    def optional_context(net, x):
        h = net.a(torch.cat([x[:, 0], x[:, 1:].flatten(0, 1)]))
        return net.b(h[: len(x)] + h[len(x) :].view(len(x), -1, 8).mean(1) * (x[:, 0, :1] > 0))

    for seed in range(8):
        torch.manual_seed(seed)
        model, data = two(optional_context), zoo.labelled(9, 4, 6)
        assert_close(gradient_gram(model, data), loop_gram(model, *data), 1e-12)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize(
    ("step", "slow"),
    [
        (lambda h: hooked(h, lambda g: 0.1 * g), []),
        (lambda h: hooked(h, lambda g: g.clamp(-0.3, 0.3)), ["a", "b"]),
        (lambda h: hooked(h, lambda g: g / g.norm()), ["a", "b"]),
        (lambda h: Backward.apply(h, lambda g: g / len(g)), ["a", "b"]),
    ],
)
def test_a_hook_or_a_backward_pass_counts_for_its_own_layer_too(step, slow):
    model, data = two(lambda net, x: step(net.b(net.a(x).tanh()))), zoo.labelled(10, 6)
    assert_exact(model, *data)
    assert sorted({name[0] for name in fallback_parameters(model, data)}) == slow


def test_the_hessian_of_a_model_whose_gradients_mix():
    model = two(lambda net, x: net.b(net.a(x - x.mean(0).detach() / 2)), 2)
    nn.init.zeros_(model.b.weight)
    data = zoo.labelled(5, 2)
    rows = flat_gradients(model, data)
    expected = dense_scores(dense_hessian(model, data), rows, rows, 3)
    assert_close(
        influence_scores(model, data, data, curvature="hessian", damping=3), expected, 1e-7
    )


@pytest.mark.usefixtures("size")
def test_a_late_check_starts_the_call_again_on_data_that_is_read_once():
    model, (x, y) = zoo.with_a_late_fault()
    batches = zip(x.split(4), y.split(4), strict=True)
    assert_close(gradient_gram(model, batches, batch_size=4), loop_gram(model, x, y), 1e-12)
    reasons = fallback_parameters(model, (x, y), batch_size=4)
    assert list(reasons) == ["a.weight", "a.bias"]
    assert "differs from autograd" in reasons["a.weight"]


def test_a_restart_discards_what_was_stored_and_is_remembered(tmp_path, monkeypatch):
    """The fault is there all along, and only the test data's check comes upon it."""

    def faulty(net, x):
        out = net.a(x)
        if out.requires_grad:
            out.grad_fn.register_hook(
                lambda found, _: tuple(g if g is None else 3 * g for g in found)
            )
        return net.b(out.tanh())

    model, train, test = two(faulty), zoo.labelled(40, 6), zoo.labelled(37, 6)
    options = {"curvature": "identity", "max_memory": 40_000, "resume_dir": tmp_path}
    choose = verification.Verifier.choose
    monkeypatch.setattr(
        verification.Verifier,
        "choose",
        lambda self, *rest: choose(self, *rest) if len(list(tmp_path.glob("tile*"))) > 1 else None,
    )
    expected = flat_gradients(model, train) @ flat_gradients(model, test).T / 40
    result = influence_scores(model, train, test, **options)
    assert_close(result, expected, 1e-12)
    monkeypatch.setattr(verification.Verifier, "choose", lambda *_: None)
    max(tmp_path.glob("tile*")).unlink()
    assert torch.equal(influence_scores(model, train, test, **options), result)


def test_a_large_call_is_checked_at_growing_intervals_on_other_positions(monkeypatch):
    monkeypatch.setattr(verification, "_ALLOWANCE", 0)
    model, alone = two(lambda net, x: net.b(net.a(x).tanh())), []
    model.register_forward_pre_hook(
        lambda _, x: alone.append(int(x[0][0, 0])) if len(*x) == 1 else None
    )
    x, y = zoo.labelled(800, 6)
    x[:, 0] = torch.arange(800)
    fallback_parameters(model, (x, y), batch_size=16)
    assert [number // 16 for number in alone] == [0, 8, 40]
    assert len({number % 16 for number in alone}) > 1


@pytest.mark.parametrize("apart", [1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize("kind", ["linear", "convolution", "embedding"])
def test_a_siamese_pair_is_as_accurate_as_a_float32_loop(kind, apart):
    first = {
        "linear": nn.Linear(64, 64),
        "convolution": nn.Sequential(
            nn.Unflatten(1, (16, 2, 2)), nn.Conv2d(16, 64, 2), nn.Flatten()
        ),
        "embedding": nn.Embedding(500, 64),
    }[kind]

    def function(net, x, ids):
        h = net.a(x.flatten(0, 1)).view(x.shape) if kind != "embedding" else net.a(ids) + x
        return net.b(h.tanh()).diff(dim=1)[:, 0]

    model = zoo.Net(function, a=first, b=nn.Linear(64, 1).requires_grad_(False))
    x = torch.randn(16, 1, 64) + apart * torch.randn(16, 2, 64)
    data = (x, torch.arange(16)[:, None].repeat(1, 2)), torch.ones(16, 1)
    loss = F.binary_cross_entropy_with_logits
    expected = loop_gram(model, *data, scalar=loss)
    assert_close(gradient_gram(model, data, loss=loss), expected, 1e-6 / apart)
    cosines = expected / expected.diag().sqrt().outer(expected.diag().sqrt())
    assert_close(stiffness(model, data, loss=loss), cosines, 1e-6 / apart)


LAYOUTS = {
    "time first": lambda net, x: net.b(net.a(x.transpose(0, 1)).tanh().mean(0)),
    "reversed": lambda net, x: net.b(net.a(x[:, 0].flip(0)).tanh().flip(0)),
    "routed": zoo.AWKWARD["routed tokens"][0]().function,
}


@pytest.mark.usefixtures("size", "no_fallback")
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("faint", [slice(None), slice(1, None)])
@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [(torch.float64, 1e-60, 1e-12), (torch.float32, 1e-32, 1e-5), (torch.float16, 3e-5, 0.02)],
)
def test_rows_find_their_owners_however_small_their_gradients(name, faint, dtype, scale, tolerance):
    model = zoo.Net(LAYOUTS[name], a=nn.Linear(6, 6), b=nn.Linear(6, 3)).to(dtype)
    x, scales = torch.randn(9, 12, 6).to(dtype), torch.ones(9, dtype=torch.float64)
    scales[faint] = scale

    def loss(output, target):
        return (target * output.double()[:, 0]).sum()

    found = captured(model, (x, scales), loss=loss).formed("a.weight").double()
    for own, example, factor in zip(found, x.split(1), scales, strict=True):
        (true,) = torch.autograd.grad(loss(model(example), factor), model.a.weight)
        assert_close(own / factor, true.flatten().double() / factor, tolerance)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float64, 1e-40), (torch.float32, 1e-26)])
def test_the_checks_have_no_least_size(dtype, scale):
    data = zoo.labelled(10, 6)
    mixing = two(lambda net, x: scale * net.b(net.a(x - x.mean(0)))).to(dtype)
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(mixing, data)
    halving = two(lambda n, x: scale * n.b(Backward.apply(n.a(x), lambda g: g / len(g)))).to(dtype)
    assert list(fallback_parameters(halving, data)) == ["a.weight", "a.bias"]


def test_float64_inputs_reach_a_model_that_takes_them():
    def function(net, times, features):
        return net.b(net.a(((times - 1.7e9) / 100).to(net.a.weight)).tanh() + net.a(features))

    model, y = two(function).float(), torch.arange(10) % 3
    inputs = 1.7e9 + 100 * torch.randn(10, 6).double(), torch.randn(10, 6)
    expected = loop_gram(model, inputs, y)
    for features in (inputs[1], inputs[1].double()):
        assert_close(gradient_gram(model, ((inputs[0], features), y)), expected, 1e-5)


def test_float64_targets_and_outputs_keep_their_digits():
    model, x = nn.Linear(6, 1), torch.randn(10, 6)
    y = 1.7e9 + torch.randn(10, 1).double()
    expected = loop_gram(model, x, y - 1.7e9, scalar=F.mse_loss)
    for options in (
        {"loss": lambda output, target: F.mse_loss(output, target - 1.7e9)},
        {"loss": F.mse_loss, "forward": lambda model, x: model(x).double() + 1.7e9},
    ):
        assert_close(gradient_gram(model, (x, y), **options), expected, 1e-5)


class Cosine(nn.Linear):
    """Its `store` is how it keeps its normalized weight."""

    def __init__(self, store):
        super().__init__(8, 3)
        self.store, self.cache, self.caches, self.is_ready = store, None, {}, False

    @functools.cached_property
    def lazily(self):
        return F.normalize(self.weight)

    def forward(self, x):
        return F.linear(x, self.normalized(x.device), self.bias)

    def normalized(self, device):
        if self.store == "none":
            return F.normalize(self.weight)
        if self.store == "property":
            return self.lazily
        if self.store == "dict":
            if device not in self.caches:
                self.caches[device] = F.normalize(self.weight)
            return self.caches[device]
        if self.store == "flag":
            if not self.is_ready:
                self.cache, self.is_ready = F.normalize(self.weight), True
            return self.cache
        if self.cache is None and self.store != "once":
            self.cache = F.normalize(
                self.weight.detach() if self.store == "no_grad" else self.weight
            )
        return self.cache


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("store", ["attribute", "dict", "property", "flag"])
def test_a_cached_weight_gets_its_true_gradient(store, is_warm):
    model, plain, data = Cosine(store).double(), Cosine("none").double(), zoo.labelled(9, 8)
    plain.load_state_dict(model.state_dict())
    if is_warm:
        with torch.no_grad():
            model(data[0].double())
    kept = model.cache
    assert_close(gradient_gram(model, data), loop_gram(plain, *data), 1e-12)
    steps = (kernelized_similarity(net, data, lr=0.1) for net in (model, plain))
    assert_close(*steps, 1e-9)
    assert model.cache is kept
    assert model.is_ready == (is_warm and store == "flag")
    copy.deepcopy(model)


@pytest.mark.parametrize("store", ["no_grad", "once", "attribute"])
def test_a_cache_that_cannot_show_its_weight_is_refused_by_name(store):
    model, data = Cosine(store), zoo.labelled(9, 8)
    model.cache = F.normalize(model.weight.detach() + (store == "attribute"))
    with pytest.raises(
        ValueError, match=r"'weight' reaches the output only through (Cosine\.cache|a stored)"
    ):
        gradient_gram(model, data)
    slopes = model(data[0]).softmax(1).detach() - F.one_hot(data[1])
    assert_close(gradient_gram(model, data, params="bias"), slopes @ slopes.T, 1e-5)


def test_constants_beside_an_unused_parameter_are_no_cache():
    model = two(lambda net, x: net.b(net.a(x - net.mean)), 20)
    model.mean, model.unused = torch.randn(20).double(), nn.Linear(20, 1).double()
    assert_exact(model, *zoo.labelled(5, 20))


def test_a_weight_that_is_computed_in_each_pass_stays_on_its_module():
    model = zoo.mlp()
    prune.l1_unstructured(model[0], "weight", 0.3)
    gradient_gram(model, zoo.labelled(5, 6))
    prune.l1_unstructured(model[0], "weight", 0.3)
    assert (model[0].weight == 0).sum() == 27


@pytest.mark.parametrize("is_training", [False, True])
def test_weights_that_eval_fuses_are_refused(is_training):
    class Fusing(nn.Sequential):
        @torch.no_grad()
        def train(self, mode=True):
            self.fused = None if mode else self[1].weight @ self[0].weight
            return super().train(mode)

        def forward(self, x):
            return self[2](x @ self.fused.T)

    model = Fusing(nn.Linear(6, 5, False), nn.Linear(5, 4, False), nn.Linear(4, 3)).train(
        is_training
    )
    with pytest.raises(ValueError, match=r"'0.weight', '1.weight' reaches.*eval\(\) makes"):
        gradient_gram(model, zoo.labelled(5, 6))
    assert (model.training, model.fused is None) == (is_training, is_training)


def test_a_merged_adapter_is_refused():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["0"], modules_to_save=["4"], init_lora_weights=False)
    model, data = get_peft_model(zoo.mlp(), config).double(), zoo.labelled(5, 6)
    model.merge_adapter()
    with pytest.raises(ValueError, match=r"lora_A.*merged weight.*unmerge"):
        gradient_gram(model, data)
    model.unmerge_adapter()
    assert_close(gradient_gram(model, data), loop_gram(model, *data), 1e-12)


def test_a_models_own_autocast_is_judged_at_its_precision():
    def forward(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    assert fallback_parameters(zoo.mlp(), zoo.labelled(20, 6), forward=forward) == {}


def test_levit_after_a_validation_pass():
    import timm

    sizes = {"embed_dim": (16, 16, 16), "key_dim": 4, "num_heads": (2, 2, 2), "depth": (1, 1, 1)}
    model = timm.create_model("levit_128s", img_size=64, num_classes=3, **sizes)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model, data = model.double().eval(), zoo.labelled(3, 3, 64, 64)
    expected = gradient_gram(model, data, params="*attention_biases")
    with torch.no_grad():
        model(data[0].double())
    assert expected.diag().min() > 0
    assert_close(gradient_gram(model, data, params="*attention_biases"), expected, 1e-12)
