"""The kernel's scores, against Newton steps in the space of the weights and against real refits."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from tests import zoo
from tests.curvature.problems import (
    blobs,
    mlp,
    newton_changes,
    newton_scores,
    output,
    overfitted,
    ridge_fit,
    softplus,
    trained,
)
from tests.oracles import assert_close, class_means

KERNEL = {"curvature": "kernel", "damping": 0.02}
WEIGHTS = torch.tensor([0.5, 1.0, 3.0], dtype=torch.float64)


@pytest.fixture
def problem():
    return trained(mlp(), train := blobs(24, 1), 40), train, blobs(9, 2)


# The small budget cuts both sides into several panels.
@pytest.mark.parametrize("max_memory", [None, 33_000])
def test_every_call_equals_a_newton_step_without_each_example(problem, max_memory):
    (model, train, test), options = problem, KERNEL | {"max_memory": max_memory}
    expected = newton_scores(*problem, 0.02)
    assert_close(gf.influence_scores(*problem, **options), expected, 1e-10)
    margins = gf.influence_scores(*problem, of="margin", **options)
    assert_close(margins, newton_changes(*problem, 0.02), 1e-10)
    assert_close(gf.mean_influence(*problem, **options), expected.mean(1), 1e-10)
    own = newton_scores(model, train, train, 0.02).diagonal()
    assert_close(gf.self_influence(model, train, **options), own, 1e-10)
    for largest in (True, False):
        top, best = gf.top_influences(*problem, 3, largest=largest, **options), expected.T
        assert torch.equal(top.indices, best.topk(3, largest=largest).indices)
        assert_close(top.scores, best.topk(3, largest=largest).values, 1e-10)
    found = gf.class_sensitivity(*problem, **options)
    assert_close(found.matrix, class_means(expected.abs(), train[1], test[1]), 1e-10)
    assert_close(found.signed, class_means(expected, train[1], test[1]), 1e-10)
    assert_close(found.sup_beta, expected.abs().max(), 1e-10)
    assert_close(found.sup_mean_beta, expected.abs().mean(1).max(), 1e-10)
    assert (found.kind, found.calibration, found.damping) == ("kernel", None, 0.02)
    assert (found.n_train, found.suprema_are_underestimates) == (24, False)


def test_a_cnn_in_float32_with_chosen_parameters():
    model, train, test = zoo.cnn(), zoo.labelled(12, 2, 8, 8), zoo.labelled(4, 2, 8, 8)
    found = gf.influence_scores(model, train, test, params="[01].*", **KERNEL)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name[0] in "01")
    assert found.dtype == torch.float32
    assert_close(found, newton_scores(model, train, test, 0.02), 1e-4)


def test_a_sample_of_each_class_keeps_the_whole_fit():
    """Each class's examples are copies, so any sample has the means of all."""
    train, test = ([part[:3].repeat_interleave(4, 0) for part in blobs(3, k)] for k in (1, 2))
    model = trained(mlp(), train, 10)
    found = gf.class_sensitivity(model, tuple(train), tuple(test), per_class=2, **KERNEL)
    assert found.suprema_are_underestimates
    assert_close(found.signed, newton_scores(model, train, test, 0.02)[::4, ::4], 1e-9)


class _Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x).mean(1)


def test_examples_of_several_shapes_keep_their_places():
    model, sides = _Pooled(), []
    for count in (9, 5):
        rows = [torch.randn(1 + k % 3, 6).double() for k in range(count)]
        sides.append([(x, torch.tensor(k // 2 % 3)) for k, x in enumerate(rows)])
    found = gf.influence_scores(model, *sides, **KERNEL)
    # Repeating the rows to one length leaves their mean.
    even = [
        (torch.stack([x.repeat(6 // len(x), 1) for x, _ in own]), torch.stack([y for _, y in own]))
        for own in sides
    ]
    assert_close(found, newton_scores(model, *even, 0.02), 1e-10)


@pytest.mark.parametrize(
    ("last", "loss", "weights"),
    [
        (nn.Identity(), nn.CrossEntropyLoss(weight=WEIGHTS), WEIGHTS),
        (nn.Identity(), lambda o, y: (o.logsumexp(1) - o.gather(1, y[:, None])[:, 0]).mean(), 1),
        (nn.LogSoftmax(1), F.nll_loss, 1),
        (nn.Softmax(1), lambda p, y: F.nll_loss(p.log(), y), 1),
        (nn.Identity(), nn.CrossEntropyLoss(ignore_index=1), [1, 0, 1]),
    ],
)
def test_cross_entropy_however_it_is_written(problem, last, loss, weights):
    (model, train, test), weights = problem, torch.as_tensor(weights).expand(3)
    found = gf.influence_scores(nn.Sequential(model, last), train, test, loss=loss, **KERNEL)
    expected = newton_scores(*problem, 0.02, curve=lambda m, y: weights[y] * softplus(m, y))
    assert_close(found, expected, 1e-10)


def test_ignored_labels_have_no_class(problem):
    model, (x, y), test = problem
    train = x, y.masked_fill(dropped := torch.arange(24) % 5 == 0, -100)
    found = gf.class_sensitivity(model, train, test, **KERNEL)
    scores = newton_scores(
        model, (x, y), test, 0.02, curve=lambda m, y: softplus(m, y) * (len(y) < 24 or ~dropped)
    )
    assert_close(found.signed, class_means(scores[~dropped], y[~dropped], test[1]), 1e-10)


def _binary(f, y, positive=1):
    return -positive * y * F.logsigmoid(f) - (1 - y) * F.logsigmoid(-f)


@pytest.mark.parametrize(
    ("last", "loss", "curve"),
    [
        (nn.Identity(), None, _binary),
        (nn.Identity(), nn.BCEWithLogitsLoss(), _binary),
        (nn.Sigmoid(), nn.BCELoss(), _binary),
        (nn.Sigmoid(), lambda p, y: -(y * p.log() + (1 - y) * (1 - p).log()).mean(), _binary),
        (
            nn.Identity(),
            nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[2:]),
            lambda f, y: _binary(f, y, 3),
        ),
        (
            nn.Identity(),
            lambda f, y: F.binary_cross_entropy_with_logits(f, 0.1 + 0.8 * y),
            lambda f, y: _binary(f, 0.1 + 0.8 * y),
        ),
        (nn.Identity(), nn.MSELoss(), lambda f, y: (f - y) ** 2),
        (nn.Identity(), nn.PoissonNLLLoss(), lambda f, y: f.exp() - y * f),
        (
            nn.Identity(),
            nn.HuberLoss(delta=0.5),
            lambda f, y: torch.where((f - y).abs() < 0.5, (f - y) ** 2, (f - y).abs() - 0.25) / 2,
        ),
    ],
)
def test_one_output_under_a_convex_loss(last, loss, curve):
    train, test = ((x, y.double()) for x, y in (blobs(16, 1, 2), blobs(5, 2, 2)))
    model = mlp(1)
    given = [(x, y.long() if loss is None else y[:, None]) for x, y in (train, test)]
    whole = nn.Sequential(model, last)
    curvature = gf.fit_curvature(whole, given[0], kind="kernel", loss=loss)
    expected = newton_scores(model, train, test, curvature.damping, output, curve)
    found = gf.influence_scores(whole, *given, curvature=curvature, loss=loss)
    assert_close(found, expected, 1e-9)
    if isinstance(last, nn.Identity):
        found = gf.influence_scores(whole, *given, of="output", loss=loss, **KERNEL)
        assert_close(found, newton_changes(model, train, test, 0.02, output, curve), 1e-9)


def test_a_sigmoids_output_is_linearized_only_if_the_loss_takes_any_value():
    (x, _), y = blobs(12, 1), torch.rand(12).double()
    model, train = nn.Sequential(mlp(1), nn.Sigmoid()), (x, y[:, None])
    found = gf.influence_scores(model, train, train, loss=nn.MSELoss(), **KERNEL)
    expected = newton_scores(model, (x, y), (x, y), 0.02, output, lambda f, y: (f - y) ** 2)
    assert_close(found, expected, 1e-9)
    with pytest.raises(ValueError, match="Pass forward= to give the logit"):
        gf.influence_scores(model, train, train, loss=nn.BCELoss(), **KERNEL)
    options = {"loss": nn.BCEWithLogitsLoss(), "forward": lambda model, x: model[0](x)}
    found = gf.influence_scores(model, train, train, **options, **KERNEL)
    assert_close(found, newton_scores(model[0], (x, y), (x, y), 0.02, output, _binary), 1e-9)


class _WithOwnLoss(nn.Module):
    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, x, labels=None):
        logits = self.body(x)
        loss = None if labels is None else self.loss(logits, labels)
        return SimpleNamespace(loss=loss, logits=logits)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (3, lambda o, y: F.cross_entropy(o.view(-1, 3), y.view(-1))),
        (3, nn.CrossEntropyLoss(weight=WEIGHTS)),
        (1, lambda o, y: F.mse_loss(o.view(-1), y.view(-1))),
    ],
)
def test_a_models_own_loss(outputs, loss, batch_size):
    body = mlp(outputs)
    pairs = [(x, y if outputs > 1 else y.double()) for x, y in (blobs(9, 1), blobs(4, 2))]
    mappings = [{"x": x, "labels": y} for x, y in pairs]
    model = _WithOwnLoss(body, loss)
    found = gf.influence_scores(model, *mappings, batch_size=batch_size, **KERNEL)
    assert_close(found, gf.influence_scores(body, *pairs, loss=loss, **KERNEL), 1e-10)


@pytest.mark.parametrize("task", ["logistic", "linear"])
def test_real_leave_one_out_refits_of_a_ridge_model(task):
    (x, y), (z, labels), ridge = blobs(80, 1, 2, 20), blobs(30, 2, 2, 20), 0.05
    y, labels = y.double(), labels.double()
    curve, loss = (_binary, nn.BCEWithLogitsLoss())
    if task == "linear":
        curve, loss = (lambda f, y: (f - y) ** 2), nn.MSELoss()

    def refit(kept, start=None):
        return ridge_fit(x[kept], lambda f: curve(f, y[kept]).sum() / 80, ridge, start)

    model = nn.Linear(20, 1, bias=False).double()
    model.weight.data[0] = whole = refit(torch.arange(80))
    refits = torch.stack([refit(torch.arange(80) != i, whole) for i in range(80)])
    train, options = (x, y[:, None]), {"curvature": "kernel", "damping": ridge, "loss": loss}
    scores = gf.influence_scores(model, train, (z, labels[:, None]), **options)
    own = gf.self_influence(model, train, **options)
    for found, real in [
        (scores, curve(refits @ z.T, labels) - curve(z @ whole, labels)),
        (own, curve((refits * x).sum(1), y) - curve(x @ whole, y)),
    ]:
        spreads = torch.stack([found.flatten(), real.flatten()]).cov()
        assert spreads[0, 1] / spreads.diagonal().prod().sqrt() > 0.99
        assert spreads[0, 1] / spreads[0, 0] == pytest.approx(1, abs=0.05)
        if task == "linear":
            assert_close(found, real, 1e-7)


def _confident():
    """Its training loss is 1e-6."""
    model = trained(mlp(hidden=32), train := blobs(24, 1), 200)
    while F.cross_entropy(model(train[0]), train[1]) > 1e-6:
        for parameter in model[2].parameters():
            parameter.data *= 1.05
    return model, train


def _duplicated():
    """Some copies have another label."""
    x, y = (torch.cat([part, part, part[:4]]) for part in blobs(12, 1))
    y[-2:] = (y[-2:] + 1) % 3
    return trained(mlp(), (x, y), 100), (x, y)


def _saturated():
    """Untrained, and so sure of its answers that w underflows in float32."""
    model = mlp()
    model[2].weight.data *= 500
    return model, blobs(24, 1)


HARD = {
    "confident": _confident,
    "duplicated": _duplicated,
    "untrained": lambda: (mlp(), blobs(24, 1)),
    "saturated": _saturated,
    "one example": lambda: (mlp(), blobs(1, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("has_held_out", [False, True])
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_stay_finite_and_right(name, has_held_out, dtype):
    (model, train), test = HARD[name](), blobs(60, 2)
    model, train, test = model.to(dtype), *((x.to(dtype), y) for x, y in (train, test))
    curvature = gf.fit_curvature(
        model, train, kind="kernel", held_out=test if has_held_out else None
    )
    assert 0 < curvature.damping < torch.inf
    tolerance = 1e-7 if dtype == torch.float64 else 2e-3
    found = gf.influence_scores(model, train, test, curvature=curvature)
    assert_close(found, newton_scores(model, train, test, curvature.damping), tolerance)
    own = newton_scores(model, train, train, curvature.damping).diagonal()
    assert_close(gf.self_influence(model, train, curvature=curvature), own, tolerance)


def test_the_least_damping_that_is_taken_gives_right_scores():
    """With fewer parameters than examples, K's rounding is all that most of its directions hold."""
    model, (train, test) = nn.Linear(6, 3), ((x.float(), y) for x, y in (blobs(60, 1), blobs(9, 2)))
    curvature = gf.fit_curvature(model, train, kind="kernel")
    with pytest.raises(ValueError, match=r"singular to rounding.*model.double") as refusal:
        gf.influence_scores(model, train, test, curvature=curvature, damping=1e-9)
    least = float(re.search(r"Raise damping to (\S+),", str(refusal.value))[1])
    found = gf.influence_scores(model, train, test, curvature=curvature, damping=least)
    assert least < 1e-3
    assert_close(found, newton_scores(model, train, test, least), 5e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": True}, 'no cosine.*"ekfac"'),
        ({"of": lambda output, target: output[:, 0]}, 'another scalar.*"ekfac"'),
        ({"of": "logit"}, "another scalar"),
        ({"of": 0}, "another scalar"),
        ({"n_train": 25}, "whole training set"),
        ({"damping": 0}, "above 0"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.01)}, 'one number.*"ekfac"'),
        ({"loss": F.nll_loss}, "one number"),
        ({"loss": F.multi_margin_loss}, "one number"),
        ({"loss": lambda o, y: F.cross_entropy(o / 2, y)}, "one number"),
        ({"loss": lambda o, y: F.cross_entropy(o, y) + 1e-3 * o.square().mean()}, "one number"),
    ],
)
def test_what_it_cannot_serve_is_refused(problem, options, message):
    with pytest.raises(ValueError, match=message):
        gf.influence_scores(*problem, **KERNEL | options)


@pytest.mark.parametrize(
    ("outputs", "targets", "loss", "message"),
    [
        (nn.Unflatten(1, (3, 2)), torch.ones(8, 2).long(), None, "several labels"),
        (nn.Identity(), torch.ones(8, 6), nn.MSELoss(), "several labels or outputs"),
        (nn.Linear(6, 1), torch.ones(8, 1), nn.L1Loss(), "no curvature"),
        (nn.Linear(6, 1), torch.full((8, 1), 9.0), lambda f, y: ((f - y) ** 2).log1p(), "convex"),
    ],
)
def test_other_losses_are_refused_with_a_way_out(outputs, targets, loss, message):
    model, train = nn.Sequential(nn.Linear(6, 6), outputs), (torch.randn(8, 6), targets)
    with pytest.raises(ValueError, match=message):
        gf.fit_curvature(model, train, kind="kernel", loss=loss)
    curvature = gf.fit_curvature(model, train, loss=loss, fisher="empirical", held_out=train)
    assert (gf.self_influence(model, train, curvature=curvature, loss=loss) > 0).all()


@pytest.mark.parametrize("is_fitted", [False, True])
def test_calls_that_need_an_inverse_refuse_it(problem, is_fitted, tmp_path):
    model, train, _ = problem
    curvature = gf.fit_curvature(model, train, kind="kernel") if is_fitted else "kernel"
    for call, message in [
        (lambda **k: gf.token_influence(*problem, **k), "does not split by label"),
        (lambda **k: gf.build_index(model, train, tmp_path / "index", **k), "Use one of.*ekfac"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(curvature=curvature)


def test_a_fitted_kernel_serves_only_its_own_data_loss_and_parameters(problem):
    model, train, test = problem
    curvature = gf.fit_curvature(model, train, kind="kernel")
    for other in (test, tuple(part.flip(0) for part in train), tuple(part[:5] for part in train)):
        with pytest.raises(ValueError, match="only the data that it was fitted on"):
            gf.self_influence(model, other, curvature=curvature)
    with pytest.raises(ValueError, match="another loss"):
        gf.self_influence(model, train, curvature=curvature, loss=nn.CrossEntropyLoss(WEIGHTS))
    with pytest.raises(ValueError, match="A kernel is one block"):
        gf.self_influence(model, train, curvature=curvature, params="2.*")
    found = gf.influence_scores(*problem, curvature=curvature, n_train=24, damping=0.3)
    assert_close(found, newton_scores(*problem, 0.3), 1e-10)


def test_half_precision_is_refused(problem):
    with pytest.raises(ValueError, match=r"model.float\(\)"):
        gf.self_influence(problem[0].bfloat16(), problem[1], curvature="kernel")


def test_a_folder_resumes_within_the_gram_matrix_and_within_the_scores(tmp_path):
    (model, train, test), seen = overfitted(), []
    model.register_forward_hook(
        lambda module, inputs, out: out.register_hook(lambda g: seen.append(len(g))) and None
    )

    def run(**options):
        seen.clear()
        options = {"curvature": "kernel", "max_memory": 120_000} | options
        found = gf.class_sensitivity(model, train, test, **options)
        assert found.calibration == "held out"
        return found.matrix, sum(seen)

    expected, _ = run()
    assert torch.equal((whole := run(resume_dir=tmp_path))[0], expected)
    gram, scores = (sorted(tmp_path.glob(name)) for name in ("tile-gram-*", "tile-[0-9]*"))
    assert min(len(gram), len(scores)) > 2
    # A kill leaves the first tiles of the scores, whose sums then keep their order.
    for lost in ([*scores, *gram[1::2], tmp_path / "stage-kernel.safetensors"], scores[1:]):
        for file in lost:
            file.unlink()
        found, count = run(resume_dir=tmp_path)
        assert torch.equal(found, expected)
        assert count < whole[1]
    for file in scores[::3]:
        file.unlink()
    assert_close(run(resume_dir=tmp_path, max_memory=None)[0], expected, 1e-10)
