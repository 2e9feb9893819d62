"""What class sensitivity and the report take by default."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gengap_fast as gf
from gengap_fast.curvature.kernel.costs import Counts, affordable_rank
from gengap_fast.curvature.kernel.likeness import is_same_kind
from gengap_fast.gradients.algebra.terms import FactoredGradient, Gradients
from gengap_fast.gradients.engine.context import Options, run_call
from gengap_fast.gradients.losses.objectives import Scalar
from tests.curvature.problems import blobs, mlp, newton_scores, overfitted, trained
from tests.oracles import assert_close, class_means


@pytest.mark.parametrize("max_memory", [None, 100_000])
def test_the_default_is_a_newton_step_calibrated_on_test(max_memory):
    """The smaller max_memory suits EK-FAC, and not a kernel by name."""
    model, train, test = problem = overfitted()
    found = gf.class_sensitivity(*problem, max_memory=max_memory)
    assert (found.kind, found.rank, found.calibration) == ("kernel", None, "held out")
    scores = newton_scores(*problem, found.damping).abs()
    assert_close(found.matrix, class_means(scores, train[1], test[1]), 1e-9)
    assert_close(found.sup_beta, scores.max(), 1e-9)
    losses = [F.cross_entropy(model(x), y).detach() for x, y in (train, test)]
    rise = newton_scores(model, train, train, found.damping).diagonal().mean()
    assert_close(losses[0] + rise, losses[1], 1e-5)


def test_the_default_has_the_size_of_real_retraining():
    start, train, test = mlp(hidden=32), blobs(90, 1), blobs(600, 2)
    model = trained(copy.deepcopy(start), train, 60)
    keep = torch.cat([torch.ones(1, 90), 1 - torch.eye(90)])
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.3), "epochs": 60, "batch_size": 90}
    losses = gf.retrain(start, train, test, keep, **recipe, control=False).values
    real, found = (losses[1:] - losses[0]).abs(), gf.class_sensitivity(model, train, test)
    assert 1 / 2.5 < found.sup_beta / real.max() < 2.5
    assert 1 / 1.5 < found.matrix.mean() / real.mean() < 1.5


@pytest.mark.parametrize(
    "options",
    [
        {"n_train": 45},
        {"of": lambda output, labels: output[:, 0].tanh()},
        {"of": "logit"},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.02)},
    ],
)
def test_where_no_kernel_applies_it_is_scaled_ekfac(options, tmp_path):
    model, train, test = problem = overfitted()
    scaled = gf.fit_curvature(model, train, held_out=test, loss=options.get("loss"))
    expected = gf.class_sensitivity(*problem, curvature=scaled, **options)
    for folder in (None, tmp_path, tmp_path):
        found = gf.class_sensitivity(*problem, resume_dir=folder, **options)
        assert (found.kind, found.calibration) == ("ekfac", "held out")
        assert_close(found.matrix, expected.matrix, 1e-9)
    assert "only as rough" in repr(found)


@pytest.mark.parametrize(("wanted", "taken"), [(1.9, 1.9), (2.1, 2), (50, 2)])
def test_the_default_scales_ekfac_up_by_at_most_2(wanted, taken):
    model, loss = nn.Linear(6, 2).double(), nn.MSELoss()
    train = blobs(20, 1)[0], torch.randn(20, 2).double()
    rise = wanted * gf.self_influence(model, train, loss=loss).mean()
    error = (loss(model(train[0]), train[1]) + rise).sqrt()
    problem = model, train, (train[0], (model(train[0]) + error).detach())
    options = {"loss": loss, "train_groups": [0] * 20, "test_groups": [0] * 20}
    plain, found = (
        gf.class_sensitivity(*problem, curvature=k, **options) for k in ("ekfac", "auto")
    )
    assert_close(found.sup_beta, taken * plain.sup_beta, 1e-9)


def test_a_model_that_gives_only_its_loss_takes_ekfac():
    class OnlyLoss(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}

    train, test = (dict(zip(("x", "labels"), blobs(9, k), strict=True)) for k in (1, 2))
    assert gf.class_sensitivity(OnlyLoss(6, 3).double(), train, test).kind == "ekfac"


def test_an_output_of_test_examples_without_a_label_is_not_calibrated():
    model, train, (x, y) = overfitted()
    found = gf.class_sensitivity(model, train, (x, y.index_fill(0, torch.tensor(99), -1)), of=0)
    assert (found.kind, found.calibration) == ("ekfac", None)


def test_one_long_example_does_not_cost_the_others_their_kernel():
    counts = Counts(3000, 200, 200)
    assert affordable_rank(_layer(256, 256, 512), counts, 12 / 512) == 3000
    assert affordable_rank(_layer(256, 256, 512), counts) != 3000


@pytest.mark.parametrize("far", [10, 11])
def test_a_loss_that_is_straight_at_most_examples_has_no_calibrated_kernel(far):
    model, x = nn.Linear(6, 1).double(), blobs(20, 1)[0]
    errors = torch.where(torch.arange(20) < far, 50, 0.5)[:, None] * torch.randn(20, 1).sign()
    train, options = (x, (model(x) + errors).detach()), {"kind": "kernel", "loss": nn.HuberLoss()}
    found = gf.fit_curvature(model, train, **options)
    assert found.damping > 0
    assert found.calibration == ("training loss" if far == 10 else None)


@pytest.mark.parametrize(("margin", "kind"), [(-6.4, "kernel"), (-6.6, "ekfac")])
def test_a_diverged_model_has_no_kernel(margin, kind):
    model, data = nn.Linear(2, 2, bias=False).double(), (torch.eye(2), torch.arange(2))
    model.weight.data = margin * torch.eye(2).double()
    assert gf.class_sensitivity(model, data, data).kind == kind


def test_a_model_that_is_worse_than_a_constant_has_learned_nothing():
    model, x = nn.Linear(6, 1, bias=False).double(), blobs(40, 1)[0]
    train = x, 100 + torch.randn(40, 1).double()
    found = gf.fit_curvature(
        model, train, kind="kernel", held_out=(x, train[1] + 1), loss=F.mse_loss
    )
    assert found.calibration == "training loss"
    assert found.damping == pytest.approx(float(torch.linalg.eigvalsh(2 * x.T @ x / 40)[-1]))


def test_half_precision_takes_ekfac():
    model, train, test = overfitted()
    assert gf.class_sensitivity(model.bfloat16(), train, test).kind == "ekfac"


def test_a_damping_turns_calibration_off():
    problem = overfitted()
    found = gf.class_sensitivity(*problem, damping=0.1)
    assert (found.kind, found.calibration, found.damping) == ("kernel", None, 0.1)
    assert_close(found.sup_beta, newton_scores(*problem, 0.1).abs().max(), 1e-9)
    found = gf.class_sensitivity(*problem, damping=0.1, n_train=45)
    assert (found.kind, found.calibration) == ("ekfac", None)
    assert_close(found.sup_beta, gf.influence_scores(*problem, damping=0.1).abs().max(), 1e-9)


def test_test_inputs_need_no_targets():
    x, y = blobs(30, 1)
    model, loss = mlp(1), nn.MSELoss()
    trained(model, train := (x, y.double()[:, None]), 100, loss, 0.1)
    groups = {"train_groups": y, "test_groups": y}
    found = gf.class_sensitivity(model, train, blobs(30, 2)[0], of="output", loss=loss, **groups)
    assert (found.kind, found.calibration) == ("kernel", "training loss")


@pytest.mark.parametrize("name", ["auto", "kernel", "fitted", "smoothed"])
def test_the_report_fits_on_all_of_train_and_ranks_by_ekfac(name, tmp_path, monkeypatch):
    (model, train, test), seen, made = overfitted(), [], gf.ClassSensitivity.plot
    options = {
        "auto": {},
        "kernel": {"curvature": "kernel"},
        "fitted": {"curvature": gf.fit_curvature(model, train, kind="kernel", held_out=test)},
        "smoothed": {"loss": nn.CrossEntropyLoss(label_smoothing=0.02)},
    }[name]
    monkeypatch.setattr(gf.ClassSensitivity, "plot", lambda s, ax: seen.append(s) or made(s, ax))
    sections = ["Class sensitivity", "Most influential examples"]
    for most in (150, 30):
        page = gf.report(
            model, train, test, path=tmp_path / "a", sections=sections, max_examples=most, **options
        )
    assert not page.left_out
    assert "The scores come from EK-FAC" in page.path.read_text("utf-8")
    expected, (whole, sampled) = gf.class_sensitivity(model, train, test, **options), seen
    assert_close(whole.matrix, expected.matrix, 1e-9)
    assert (sampled.calibration, sampled.damping) == ("held out", pytest.approx(expected.damping))
    assert (whole.suprema_are_underestimates, sampled.suprema_are_underestimates) == (False, True)


@pytest.mark.parametrize(("is_mixed", "expected"), [(True, "held out"), (False, "training loss")])
def test_digits_by_other_writers_do_not_calibrate(is_mixed, expected, tmp_path):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x)) if is_mixed else torch.arange(len(x))
    train, test = ((x[rows] / 8 - 1, y[rows]) for rows in (order[:600], order[1200:]))
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)).double()
    trained(model, train, 50)
    assert gf.class_sensitivity(model, train, test, resume_dir=tmp_path).calibration == expected
    # By that keyword, the user has said that the data is of one kind.
    assert gf.fit_curvature(model, train, kind="kernel", held_out=test).calibration == "held out"


@pytest.mark.parametrize(("count", "most"), [(100, 67), (512, 295)])
def test_how_many_test_examples_may_be_nearest_to_each_other(count, most):
    def is_same(paired):
        """A gradient is the input. `paired` test examples are alike, and the rest are train's."""
        train = torch.randn(count, 40)
        test = torch.cat([torch.randn(1, 40).expand(paired, -1), train[paired:]])

        def work(context):
            sides = context.read(train, "train"), context.read(test, "test")
            return is_same_kind(context, *sides, Scalar("output", None))

        return run_call(nn.Linear(40, 1, bias=False), Options(), work)

    assert (is_same(most), is_same(most + 1)) == (True, False)


@pytest.mark.parametrize("count", [512, 513])
def test_copies_on_both_sides_are_of_one_kind(count):
    def work(context):
        sides = (
            context.read(torch.eye(4)[torch.randint(4, (count,))], k) for k in ("train", "test")
        )
        return is_same_kind(context, *sides, Scalar("output", None))

    assert run_call(nn.Linear(4, 1), Options(), work)


def _layer(inputs, outputs, positions=1):
    sides = (torch.empty(1, 1, size, positions) for size in (inputs, outputs))
    return Gradients(1, {"weight": FactoredGradient(*sides)})


@pytest.mark.parametrize(
    ("layer", "counts", "expected"),
    [
        ((784, 128), (4000, 200, 200), 4000),
        ((784, 128), (5000, 200, 200), 3072),
        ((784, 128), (20_000, 200, 200), 2048),
        ((784, 128), (40_000, 200, 200), 1536),
        ((784, 128), (100_000, 200, 200), 1024),
        ((784, 128), (200_000, 200, 200), None),
        # Where EK-FAC's pairs cost more, only the 2 GiB hold a kernel back.
        ((784, 128), (6192, 6192, 10**6), 6192),
        ((784, 128), (6193, 6193, 10**6), 3072),
        ((784, 128), (254_976, 10**5, 10**5), 1024),
        ((784, 128), (254_977, 10**5, 10**5), None),
        # On short texts, pairs cost far more than passes.
        ((512, 512, 16), (50_000, 100, 100), None),
    ],
)
def test_the_rank_that_is_affordable(layer, counts, expected):
    assert affordable_rank(_layer(*layer), Counts(*counts)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "kind", "rank"), [(60_000, "kernel", 1536), (300_000, "ekfac", None)]
)
def test_a_large_training_set_agrees_with_the_whole_gauss_newton_matrix(count, kind, rank):
    """With two classes the margins' curvature is the Gauss-Newton matrix, and h is small."""
    model, train, test = nn.Linear(6, 2).double(), blobs(count, 1, 2), blobs(40, 2, 2)
    trained(model, train, 30)
    options = {"per_class": 20, "damping": 0.01}
    found = gf.class_sensitivity(model, train, test, **options)
    assert (found.kind, found.rank) == (kind, rank)
    reference = "ggn" if kind == "kernel" else "ekfac"
    expected = gf.class_sensitivity(model, train, test, curvature=reference, **options)
    assert_close(found.matrix, expected.matrix, 2e-3)
