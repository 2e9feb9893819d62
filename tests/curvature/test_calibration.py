"""The equations that give scores their size, each solved or checked in another way."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from tests.curvature.problems import (
    blobs,
    mlp,
    newton_scores,
    numbers,
    overfitted,
    ridge_fit,
    trained,
)
from tests.oracles import assert_close, flat_gradients, margin


def _losses(model, data):
    return F.cross_entropy(model(data[0]), data[1], reduction="none").detach()


def _gap(model, train, held_out):
    return _losses(model, held_out).mean() - _losses(model, train).mean()


def _kernel(model, train, held_out=None, **options):
    return gf.fit_curvature(model, train, kind="kernel", held_out=held_out, **options)


def test_the_mean_left_out_loss_is_the_held_out_loss():
    model, train, test = overfitted()
    curvature = _kernel(model, train, test)
    assert curvature.calibration == "held out"
    assert "sizes may be quoted" in repr(curvature)
    left_out = newton_scores(model, train, train, curvature.damping).diagonal()
    assert_close(left_out.mean(), _gap(model, train, test), 1e-5)
    assert_close(gf.self_influence(model, train, curvature=curvature), left_out, 1e-9)


def test_class_sensitivity_calibrates_a_kernel_on_all_of_test_and_scales_no_other():
    model, train, test = problem = overfitted()
    fitted = _kernel(*problem)
    for options in ({"curvature": "kernel"}, {"curvature": "kernel", "per_class": 2}):
        found = gf.class_sensitivity(*problem, **options)
        assert (found.calibration, found.damping) == ("held out", pytest.approx(fitted.damping))
        assert "sizes may be quoted" in repr(found)
    rough = gf.class_sensitivity(*problem, curvature=_kernel(model, train))
    assert rough.calibration == "training loss"
    assert "only as rough" in repr(rough)
    by_hand = gf.class_sensitivity(*problem, curvature=fitted, damping=0.5)
    assert (by_hand.kind, by_hand.calibration, by_hand.damping) == ("kernel", None, 0.5)
    named = gf.class_sensitivity(*problem, curvature="ekfac")
    assert (named.kind, named.calibration, named.damping) == ("ekfac", None, None)
    assert all("quote ranks, not sizes" in repr(found) for found in (by_hand, named))
    # The other calls' test examples are questions, and may be few or chosen.
    scores = gf.influence_scores(model, train, test, curvature="kernel")
    assert_close(scores.abs().max(), rough.sup_beta, 1e-9)


def test_at_the_damping_the_model_is_nearest_to_a_ridge_fit():
    model, train, _ = overfitted()
    curvature = _kernel(model, train)
    assert curvature.calibration == "training loss"
    features, margins = flat_gradients(model, train, margin), numbers(model, train, margin)
    pulls, learned = (-margins).sigmoid(), margins + math.log(2)
    bends = pulls * (1 - pulls)

    def distance(damping):
        """Of the minimum of the loss's quadratic about the model, plus the ridge."""
        hessian = features.T @ (bends[:, None] * features) + 45 * damping * torch.eye(123).double()
        weights = torch.linalg.solve(hessian, features.T @ (pulls + bends * learned))
        return bends @ (features @ weights - learned).square()

    others = (distance(times * curvature.damping) for times in (0.01, 0.3, 0.999, 1.001, 3, 100))
    assert distance(curvature.damping) < min(others)


@pytest.mark.parametrize("ridge", [1e-3, 0.1])
@pytest.mark.parametrize("task", ["logistic", "linear"])
def test_the_training_loss_finds_the_ridge_of_a_linear_model(task, ridge):
    x, y = blobs(40, 1, 2, 20)
    model, y = nn.Linear(20, 1).double(), y.double()[:, None]
    loss, bias = nn.BCEWithLogitsLoss(), 0.0
    if task == "linear":
        loss, bias = nn.MSELoss(), float((y := y + 7).mean())
    model.weight.data[0] = ridge_fit(x, lambda f: loss(f[:, None] + bias, y), ridge)
    model.bias.data[0] = bias
    found = _kernel(model, (x, y), loss=loss, params="weight")
    assert found.damping == pytest.approx(ridge, rel=1e-3)


def test_a_model_that_has_learned_nothing_takes_the_largest_eigenvalue():
    model, train = mlp(), blobs(30, 1)
    assert _losses(model, train).mean() > math.log(3)
    features, margins = flat_gradients(model, train, margin), numbers(model, train, margin)
    bends = margins.sigmoid() * (-margins).sigmoid()
    largest = torch.linalg.eigvalsh(features.T @ (bends[:, None] * features) / 30)[-1]
    assert _kernel(model, train).damping == pytest.approx(float(largest))


def test_a_damping_that_rounding_cuts_short_is_reported():
    """The model fits its training set exactly, which no ridge fit does."""
    model, x = nn.Linear(20, 1).double(), torch.randn(8, 20).double()
    with pytest.warns(UserWarning, match="may be too small"):
        found = _kernel(model, (x, model(x).detach() + 1e-13), loss=nn.MSELoss())
    assert found.damping > 0


def test_least_squares_needs_no_damping_and_no_warning():
    x, y = torch.randn(40, 3).double(), torch.randn(40, 1).double()
    model = nn.Linear(3, 1, bias=False).double()
    x = x - x.mean(0)
    model.weight.data = torch.linalg.lstsq(x, y := y - y.mean()).solution.T
    leverages = (x @ torch.linalg.pinv(x)).diagonal()
    errors = (y - model(x)).detach()[:, 0]
    found = gf.self_influence(model, (x, y), curvature="kernel", loss=nn.MSELoss())
    assert_close(found, (errors / (1 - leverages)) ** 2 - errors**2, 1e-4)


def _with_gap(model, train, test, errors):
    """The first test examples whose gap is, just, more or less than two standard errors."""
    for count in range(3, len(test[1])):
        losses = _losses(model, part := (test[0][:count], test[1][:count]))
        if errors[0] < _gap(model, train, part) / (losses.std() / count**0.5) < errors[1]:
            return part
    raise AssertionError("No such part.")


@pytest.mark.parametrize(("kind", "otherwise"), [("kernel", "training loss"), ("ekfac", None)])
def test_a_gap_must_stand_two_standard_errors_clear(kind, otherwise):
    model, train, test = overfitted()

    def fitted(held_out):
        return gf.fit_curvature(model, train, kind=kind, held_out=held_out)

    assert fitted(_with_gap(model, train, test, (2, 2.2))).calibration == "held out"
    expected = gf.self_influence(model, train, curvature=kind)
    one = test[0][:1], (test[1][:1] + 1) % 3
    for useless in (_with_gap(model, train, test, (1.8, 2)), train, one):
        curvature = fitted(useless)
        assert curvature.calibration == otherwise
        assert_close(gf.self_influence(model, train, curvature=curvature), expected, 1e-9)


@pytest.mark.parametrize(("held", "limit"), [(72, 30), (60, 30), (48, 24), (12, 6)])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("share", "expected"), [(0.97, "held out"), (1.03, "training loss")])
def test_a_damping_far_from_the_training_losss_is_not_trusted(
    held, limit, direction, share, expected
):
    times = (share * limit) ** direction
    x, y = torch.randn(12, 30).double(), torch.randn(12, 1).double()
    model, loss = nn.Linear(30, 1).double(), nn.MSELoss()
    trained(model, (x, y), 10, loss, 0.05)
    plain = _kernel(model, (x, y), loss=loss)
    wanted = times * plain.damping
    rises = gf.self_influence(model, (x, y), curvature=plain, damping=wanted, loss=loss)
    # Held-out examples that all have just the loss that this damping predicts.
    error = (loss(model(x), y) + rises.mean()).sqrt()
    many = x.repeat(held // 12, 1)
    found = _kernel(model, (x, y), (many, (model(many) + error).detach()), loss=loss)
    assert found.calibration == expected
    assert found.damping == pytest.approx(wanted if expected == "held out" else plain.damping, 1e-4)


@pytest.mark.parametrize("kind", ["kernel", "ekfac"])
def test_ignored_labels_count_in_neither_mean(kind):
    model, train, test = overfitted()
    padded = [
        (torch.cat([x, x[:count]]), torch.cat([y, torch.full((count,), -100)]))
        for (x, y), count in ((train, 10), (test, 100))
    ]
    curvature = gf.fit_curvature(model, padded[0], kind=kind, held_out=padded[1])
    own = gf.self_influence(model, padded[0], curvature=curvature)
    assert_close(own[:45].mean(), _gap(model, train, test), 1e-5)


# With 20 examples and 40 inputs a basis spans the examples only, and so there is a remainder.
@pytest.mark.parametrize(
    "options", [{"kind": "ekfac"}, {"kind": "kfac", "fisher": "empirical"}, {"rank": 2}]
)
def test_one_scale_makes_the_mean_self_influence_the_gap(options, tmp_path):
    train, test = blobs(21, 1, width=40), blobs(60, 2, width=40)
    model = nn.Sequential(nn.Linear(40, 5), nn.LayerNorm(5), nn.Linear(5, 3)).double()
    problem = trained(model, train, 30), train, test
    plain = gf.fit_curvature(model, train, **options)
    gf.fit_curvature(model, train, held_out=test, **options).save(tmp_path / "scaled")
    scaled = gf.load_curvature(tmp_path / "scaled", model)
    assert (scaled.calibration, scaled.damping, plain.calibration) == ("held out", None, None)
    assert "scaled on held-out data" in repr(scaled)
    scale = _gap(*problem) / gf.self_influence(model, train, curvature=plain).mean()
    folders = iter(tmp_path / name for name in "ab")
    for call, factor in [
        (lambda **k: gf.self_influence(model, train, **k), scale),
        (lambda **k: gf.influence_scores(*problem, **k), scale),
        (lambda **k: gf.influence_scores(*problem, params="0.*", **k), scale),
        (lambda **k: gf.mean_influence(*problem, **k), scale),
        (lambda **k: gf.token_influence(*problem, **k), scale),
        (lambda **k: gf.class_sensitivity(*problem, **k).matrix, scale),
        (lambda **k: gf.build_index(model, train, next(folders), **k).scores(test), scale),
        (lambda **k: gf.influence_scores(*problem, normalize=True, **k), 1),
        (lambda **k: gf.influence_scores(*problem, damping=0.1, **k), 1),
    ]:
        assert_close(call(curvature=scaled), factor * call(curvature=plain), 1e-6)
    assert gf.class_sensitivity(*problem, curvature=scaled).calibration == "held out"
    assert gf.class_sensitivity(*problem, curvature=scaled, damping=1).calibration is None


def test_several_labels_an_example_are_scaled():
    model = nn.Sequential(mlp(6), nn.Unflatten(1, (3, 2)))
    train, test = ((x, torch.stack([y, 2 - y], 1)) for x, y in (blobs(30, 1), blobs(90, 2)))
    trained(model, train, 200)
    curvature = gf.fit_curvature(model, train, held_out=test)
    found = gf.self_influence(model, train, curvature=curvature)
    assert_close(found.mean(), _gap(model, train, test), 1e-9)


def test_a_scale_holds_for_one_size_of_training_set(tmp_path):
    model, train, test = overfitted()
    sample = tuple(part[:30] for part in train)
    of_a_sample = gf.fit_curvature(model, sample, held_out=test)
    with pytest.raises(ValueError, match="training set of 30 examples, and this one has 45"):
        gf.self_influence(model, train, curvature=of_a_sample)
    with pytest.raises(ValueError, match="training set of 30 examples"):
        gf.build_index(model, train, tmp_path, curvature=of_a_sample)
    whole = gf.fit_curvature(model, train, held_out=test)
    found = gf.self_influence(model, sample, curvature=whole, n_train=45)
    assert_close(found, gf.self_influence(model, train, curvature=whole)[:30], 1e-9)


@pytest.mark.parametrize("kind", ["ggn", "hessian", "identity"])
def test_other_kinds_take_no_held_out(kind):
    with pytest.raises(ValueError, match="take held_out"):
        gf.fit_curvature(mlp(), blobs(6, 1), kind=kind, held_out=blobs(6, 2))


@pytest.mark.parametrize("kind", ["kernel", "ekfac"])
def test_a_folder_belongs_to_one_held_out_set(kind, tmp_path):
    model, train, test = overfitted()
    other = blobs(150, 3)

    def fit(held_out, folder="fit"):
        return gf.fit_curvature(
            model, train, kind=kind, held_out=held_out, resume_dir=tmp_path / folder
        )

    def scores(curvature, **options):
        return gf.influence_scores(model, train, test, curvature=curvature, **options)

    expected = scores(fit(test), resume_dir=tmp_path / "scores")
    assert torch.equal(scores(fit(test)), expected)
    for stage in (tmp_path / "fit").glob("stage-[cs]*"):
        stage.unlink()
    assert torch.equal(scores(fit(test)), expected)
    fit(None, "without")
    for held_out, folder in [(other, "fit"), (None, "fit"), (test, "without")]:
        with pytest.raises(ValueError, match="held_out was"):
            fit(held_out, folder)
    for curvature in (fit(other, "other"), fit(None, "without")):
        with pytest.raises(ValueError, match="curvature held out was"):
            scores(curvature, resume_dir=tmp_path / "scores")
