"""What a GPU would pay for, by the stand-in device's ledger."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gengap_fast as gf
from tests import zoo
from tests.devices.standin import DEVICE, ledger
from tests.oracles import assert_close


def text(has_no_rule):
    def run(net, ids):
        hidden = net.table(ids)
        return net.head(net.mix(*[hidden] * (1 + has_no_rule)).tanh().mean(1))

    mix = nn.Bilinear(8, 8, 8) if has_no_rule else nn.Linear(8, 8)
    return zoo.Net(run, table=nn.Embedding(40, 8), mix=mix, head=nn.Linear(8, 3))


MODELS = {
    "images": (zoo.cnn, lambda n: torch.randn(n, 2, 8, 8)),
    "text": (lambda: text(False), lambda n: torch.randint(40, (n, 4))),
    "fallback": (lambda: text(True), lambda n: torch.randint(40, (n, 2))),
}


@pytest.mark.parametrize("home", ["cpu", DEVICE])
@pytest.mark.parametrize(
    ("kind", "call"),
    [(kind, gf.gradient_gram) for kind in MODELS]
    + [(k, gf.fit_curvature) for k in ("images", "text")],
)
def test_the_waits_for_a_batch_do_not_depend_on_its_size(kind, call, home, monkeypatch):
    # Otherwise a small call would have more of its batches checked than a large one.
    monkeypatch.setattr("gengap_fast.gradients.checks.verification._ALLOWANCE", 0)
    build, inputs = MODELS[kind]
    model = build().to(DEVICE)

    def waits(batches, size):
        data = inputs(batches * size).to(home), (torch.arange(batches * size) % 3).to(home)
        with ledger() as spent:
            call(model, data, batch_size=size)
        return spent.waits

    sizes = (4, 20) if kind == "fallback" else (40, 130)
    small, large = (waits(3, size) - waits(2, size) for size in sizes)
    assert small == large
    assert 0 < small.total() <= 16


@pytest.mark.parametrize("lr", [0.1, "tensor"])
def test_a_monitored_step_never_waits(lr):
    model, (x, y) = nn.Linear(6, 3).to(DEVICE), (t.to(DEVICE) for t in zoo.labelled(8, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    optimizer.param_groups[0]["lr"] = 0.1 if lr == 0.1 else torch.tensor(0.1, device=DEVICE)
    monitor, norms = gf.Monitor(model, optimizer), []
    with ledger() as spent:
        for _ in range(50):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            norms.append(model.weight.grad.norm())
            optimizer.step()
    assert not spent.waits
    assert len(monitor._history._waiting) < 20
    assert_close(monitor.history["grad_norm"][:, 0], torch.stack(norms), 1e-6)
    assert monitor.history["lr"].tolist() == pytest.approx([0.1] * 50)


@pytest.mark.parametrize("home", ["cpu", DEVICE])
def test_a_training_step_of_an_experiment_never_waits(home):
    def waits(batch_size):
        recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1}
        with ledger() as spent:
            gf.randomization_test(model, data, data, batch_size=batch_size, **recipe)
        return spent.waits

    model, data = zoo.mlp().to(DEVICE), tuple(t.to(home) for t in zoo.labelled(24, 6))
    assert waits(4) == waits(24)


def test_kronecker_factors_are_multiplied_in_the_models_dtype():
    with ledger() as spent:
        gf.fit_curvature(zoo.cnn().to(DEVICE), zoo.labelled(300, 2, 8, 8))
    assert spent.products[torch.float64] < spent.products[torch.float32] / 100


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_float32_factors_never_meet_a_damping_that_would_show_their_rounding(kind):
    model, (x, y) = nn.Linear(6, 3), zoo.labelled(300, 6)
    model.bias.data -= model.weight.data.sum(1) * 100
    data, exact = (x + 100, y), copy.deepcopy(model).double()

    def error(curvature, damping):
        expected = gf.influence_scores(exact, data, data, curvature=kind, damping=damping)
        found = gf.influence_scores(model, data, data, curvature=curvature, damping=damping)
        return found.cpu().dist(expected) / expected.norm()

    fitted = gf.fit_curvature(model.to(DEVICE), data, kind=kind)
    assert max(error(fitted, None), error(fitted, 1.0), error(kind, 1e-3)) < 1e-3
    with pytest.raises(ValueError, match="multiplied in float32"):
        error(fitted, 1e-3)


def test_second_derivatives_plan_for_plain_attention(monkeypatch):
    def attend(net, x):
        heads = net.a(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads).mean((1, 2))

    model, data = zoo.Net(attend, a=nn.Linear(2, 3)).to(DEVICE), zoo.labelled(32, 256, 2)
    # The stand-in has no fused attention, so only the second derivatives are watched.
    from gengap_fast.curvature.exact.derivatives import SecondDerivatives

    sizes, add = [], SecondDerivatives.add_products
    monkeypatch.setattr(
        SecondDerivatives, "add_products", lambda *args: sizes.append(len(args[3])) or add(*args)
    )
    gf.fit_curvature(model, data, kind="hessian", max_memory="16MiB")
    assert 0 < max(sizes) * 256 * 256 * 4 <= (16 << 20) / 16


def test_a_batch_stays_below_the_limit_of_fused_attention():
    model, sizes = nn.Linear(2, 3).to(DEVICE), []
    model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    gf.self_influence(model, zoo.labelled(70_000, 2), curvature="identity", batch_size=70_000)
    assert 1000 < max(sizes) <= 4096


def wide():
    return nn.Sequential(nn.Linear(4, 500), nn.Tanh(), nn.Linear(500, 3)).double().to(DEVICE)


@pytest.mark.parametrize("kind", ["identity", "ekfac"])
@pytest.mark.filterwarnings("ignore:The device ran out")
def test_running_out_of_memory_halves_the_batch(kind):
    def spread(model, x):
        return model((x[:, :, None] * torch.ones(2000, device=x.device)).mean(2))

    model, data = zoo.mlp().double().to(DEVICE), zoo.labelled(60, 6)
    scores = functools.partial(
        gf.influence_scores, model, data, data, curvature=kind, forward=spread
    )
    with ledger() as roomy:
        expected = scores()
    with ledger(memory_limit=roomy.largest_tensor / 5):
        assert_close(scores(), expected, 1e-10)
    with ledger(memory_limit=1000), pytest.raises(torch.OutOfMemoryError):
        scores()


def test_running_out_of_memory_keeps_the_finished_tiles(tmp_path):
    model, data = wide(), zoo.labelled(60, 4)
    options = {"curvature": "identity", "max_memory": "1MiB"}
    expected = gf.influence_scores(model, data, data, resume_dir=tmp_path, **options)
    *kept, last = sorted(tmp_path.glob("tile-*"))
    last.unlink()
    stamps, failures = [path.stat().st_mtime_ns for path in kept], [torch.OutOfMemoryError()]

    def crowded(_, inputs, output):
        if len(output) > 4 and failures and torch.is_grad_enabled():
            raise failures.pop()

    model.register_forward_hook(crowded)
    with pytest.warns(UserWarning, match="ran out of memory"):
        resumed = gf.influence_scores(model, data, data, resume_dir=tmp_path, **options)
    assert not failures
    assert stamps == [path.stat().st_mtime_ns for path in kept] != []
    assert_close(resumed, expected, 1e-12)


@pytest.mark.parametrize(
    "call", [gf.gradient_gram, functools.partial(gf.fit_curvature, kind="kfac")]
)
@pytest.mark.parametrize("lengths", [lambda k: 6, lambda k: 6 + k // 4, lambda k: 6 + k])
def test_the_waits_for_a_batch_do_not_grow_with_depth(call, lengths, monkeypatch):
    monkeypatch.setattr("gengap_fast.gradients.checks.verification._ALLOWANCE", 0)

    def waits(depth, batches):
        sizes = {
            "vocab_size": 30,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_attention_heads": 2,
        }
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=depth)
        model = transformers.LlamaForCausalLM(config).to(DEVICE)
        texts = (torch.randint(30, (20 + lengths(k),)) for k in range(4 * batches))
        rows = [{"input_ids": ids, "labels": ids} for ids in texts]
        with ledger() as spent:
            call(model, rows, batch_size=4)
        return spent.waits.total()

    shallow, deep = (waits(depth, 4) - waits(depth, 3) for depth in (2, 8))
    assert 0 < deep <= shallow
