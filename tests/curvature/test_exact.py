"""The Gauss-Newton matrix and the Hessian, dense and iterative."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import fit_curvature, influence_scores, mean_influence, self_influence
from gengap_fast.curvature.exact import iterative
from tests import zoo
from tests.oracles import assert_close, dense_ggn, dense_hessian, dense_scores, flat_gradients

ORACLES = {"ggn": dense_ggn, "hessian": dense_hessian}
SOLVERS = ["dense", "iterative"]


def expected_scores(kind, model, train, test, damping, loss=F.cross_entropy):
    sides = (flat_gradients(model, data, loss) for data in (train, test))
    return dense_scores(ORACLES[kind](model, train, loss), *sides, damping)


def scores(model, train, test, kind, solver, damping, **options):
    curvature = fit_curvature(model, train, kind=kind, solver=solver, **options)
    assert curvature.solver == solver
    return influence_scores(model, train, test, curvature=curvature, damping=damping, **options)


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def around(function, **parts):
    """`function` between two linear layers."""
    return zoo.Net(
        lambda n, x: n.b(function(n, n.a(x))), a=nn.Linear(2, 4), b=nn.Linear(4, 3), **parts
    )


@pytest.mark.slow
@pytest.mark.parametrize("damping", [None, 0.01])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ORACLES)
def test_scores_equal_the_dense_matrix(kind, solver, damping):
    model, train, test = small(), zoo.labelled(9, 3), zoo.labelled(4, 3)
    if kind == "hessian":
        assert torch.linalg.eigvalsh(dense_hessian(model, train))[0] < -0.05
    expected = expected_scores(kind, model, train, test, damping)
    assert_close(scores(model, train, test, kind, solver, damping), expected, 1e-6)
    limits = {"batch_size": 4, "max_memory": 40_000}
    assert_close(scores(model, train, test, kind, solver, damping, **limits), expected, 1e-6)
    assert_close(scores(model.float(), train, test, kind, solver, damping), expected, 1e-3)


@pytest.mark.parametrize("kind", ORACLES)
def test_on_each_back_end(device, kind):
    model, train, test = small(), zoo.labelled(5, 3), zoo.labelled(7, 3)
    expected = expected_scores(kind, model, train, test, 0.5)
    result = influence_scores(model.to(device), train, test, curvature=kind, damping=0.5)
    assert_close(result, expected, 1e-7)


def _bag(call, **options):
    bag = nn.EmbeddingBag(3, 4, **options)
    return zoo.Net(lambda n, x: n.b(call(n.bag, x).tanh()), bag=bag, b=nn.Linear(4, 3))


def _in_rows(bag, x):
    return bag((x > 0).long() + (x > -0.5))


def _by_offsets(bag, x):
    return bag((x > 0).long().flatten(), torch.arange(len(x) + 1) * 3, x.flatten())


def _sampled_grid(net, h):
    image = torch.arange(9).to(h).sin().view(1, 1, 3, 3).expand(len(h), 2, 3, 3)
    return F.grid_sample(image, h.view(-1, 1, 2, 2).tanh(), align_corners=True).flatten(1)


MODELS = {name: (build, shape) for name, (build, shape, _) in zoo.AWKWARD.items()} | {
    "convolution and batch norm": (
        lambda: zoo.with_statistics(
            nn.Sequential(
                *(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.GELU(), nn.MaxPool2d(2), nn.Dropout()),
                *(nn.Flatten(), nn.Linear(2, 3)),
            )
        ),
        (1, 3, 3),
    ),
    "hard activations": (lambda: around(lambda n, h: F.hardsigmoid(4 * h) + F.hardswish(h)), (2,)),
    "hard sigmoid in place": (lambda: around(lambda n, h: n.c(h), c=nn.Hardsigmoid(True)), (2,)),
    "RMS norm": (lambda: around(lambda n, h: n.c(h), c=nn.RMSNorm(4)), (2,)),
    "group norm": (lambda: around(lambda n, h: n.c(h), c=nn.GroupNorm(1, 4)), (2,)),
    "instance norm": (
        lambda: around(lambda n, h: n.c(h[:, None])[:, 0], c=nn.InstanceNorm1d(1, affine=True)),
        (2,),
    ),
    "GRU": (
        lambda: around(lambda n, h: n.c(h)[0][:, -1], c=nn.GRU(4, 4, bias=False, batch_first=True)),
        (2, 2),
    ),
    "fused attention": (
        lambda: around(lambda n, h: F.scaled_dot_product_attention(*[h[:, None]] * 3).mean((1, 2))),
        (3, 2),
    ),
    "sparse embedding": (
        lambda: zoo.Net(
            lambda n, x: n.b(n.a((x > 0).long()).mean(1).tanh()),
            a=nn.Embedding(5, 4, sparse=True),
            b=nn.Linear(4, 3),
        ),
        (3,),
    ),
    "embedding bag": (lambda: _bag(_in_rows), (3,)),
    "embedding bag of maxima": (lambda: _bag(_in_rows, mode="max", padding_idx=0), (3,)),
    "embedding bag by offsets": (
        lambda: _bag(_by_offsets, mode="sum", include_last_offset=True),
        (3,),
    ),
    # Its gate takes no gradient, which finite differences would not respect.
    "a discarded call and a missed use": (
        lambda: around(
            lambda n, h: torch.einsum("bi,ij->bj", h.tanh(), n.c), c=nn.Parameter(torch.randn(4, 4))
        ),
        (2,),
    ),
    "sampled grid": (lambda: around(_sampled_grid), (2,)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ORACLES)
@pytest.mark.parametrize("name", MODELS)
def test_awkward_models(name, kind):
    build, shape = MODELS[name]
    model, train, test = build().double(), zoo.labelled(3, *shape), zoo.labelled(2, *shape)
    loss = F.cross_entropy if name != "ends in squeeze" else lambda o, t: F.cross_entropy(o, t[0])
    expected = expected_scores(kind, model, train, test, 3.0, loss)
    for solver in SOLVERS:
        assert_close(scores(model, train, test, kind, solver, 3.0), expected, 1e-7)


class _Tanh(torch.autograd.Function):
    """Its slope is kept as a constant, so a second derivative would lose a term in silence."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(1 - x.tanh() ** 2)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class _OnceTanh(_Tanh):
    backward = staticmethod(torch.autograd.function.once_differentiable(_Tanh.backward))


class _NumPyTanh(_Tanh):
    @staticmethod
    def backward(ctx, gradient):
        slopes = ctx.saved_tensors[0].numpy(force=True)
        return torch.from_numpy(gradient.numpy(force=True) * slopes).to(gradient)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("function", [_Tanh, _OnceTanh, _NumPyTanh])
def test_a_backward_pass_with_no_derivative_has_a_ggn_and_no_hessian(function, dtype):
    model, data = around(lambda n, h: function.apply(h)).to(dtype), zoo.labelled(6, 2)
    expected = expected_scores("ggn", model, data, data, 0.1)
    for solver in SOLVERS:
        assert_close(scores(model, data, data, "ggn", solver, 0.1), expected, 1e-5)
        with pytest.raises(ValueError, match=f'{function.__name__}.*Use "ggn"'):
            fit_curvature(model, data, kind="hessian", solver=solver)


LOSSES = {
    "squared error": (nn.MSELoss(), lambda n: torch.randn(n, 3)),
    "binary": (nn.BCEWithLogitsLoss(), lambda n: torch.rand(n, 3).round()),
    "Poisson": (lambda o, t: (o.exp() - t * o).sum(), lambda n: torch.rand(n, 3)),
}


@pytest.mark.parametrize("kind", ORACLES)
@pytest.mark.parametrize("name", LOSSES)
def test_other_losses(name, kind):
    (loss, targets), model = LOSSES[name], small()
    train, test = ((torch.randn(n, 3), targets(n)) for n in (6, 3))
    expected = expected_scores(kind, model, train, test, 1.0, loss)
    for solver in SOLVERS:
        assert_close(scores(model, train, test, kind, solver, 1.0, loss=loss), expected, 1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_ggn_of_probabilities_is_that_of_their_logits(solver):
    model, data = small(), (torch.randn(6, 3), torch.rand(6, 3).round())
    expected = scores(model, data, data, "ggn", solver, 0.1, loss=nn.BCEWithLogitsLoss())
    model.append(nn.Sigmoid())
    assert_close(scores(model, data, data, "ggn", solver, 0.1, loss=nn.BCELoss()), expected, 1e-8)


@pytest.mark.parametrize("kind", ORACLES)
def test_more_classes_than_parameters(kind):
    head = torch.randn(4, 300).double()
    model = zoo.Net(lambda n, x: n.a(x).tanh() @ head.to(x.device), a=nn.Linear(2, 4)).double()
    data = torch.randn(3, 2), torch.tensor([0, 299, 7])
    expected = expected_scores(kind, model, data, data, None)
    for solver in SOLVERS:
        assert_close(scores(model, data, data, kind, solver, None), expected, 1e-6)


def test_the_hessian_predicts_leave_one_out_retraining():
    from sklearn.datasets import load_digits

    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    x = F.avg_pool2d(x.view(-1, 1, 8, 8) / 16, 2).flatten(1)
    train, test, ridge, n = (x[:1200], y[:1200]), (x[1200:1260], y[1200:1260]), 0.01, 1200
    inputs, one_hot = F.pad(train[0], (0, 1), value=1), F.one_hot(train[1]).double()

    def retrained(kept, weights, steps):
        """Gradient descent with momentum, until the gradient is rounding."""
        velocity = torch.zeros_like(weights)
        for _ in range(steps):
            residuals = (inputs @ weights.mT).softmax(-1) - one_hot
            gradient = (residuals * kept[..., None]).mT @ inputs / n + ridge * weights
            velocity = 0.8 * velocity - gradient
            weights = weights + 1.5 * velocity
        assert gradient.norm() < 1e-9
        return weights

    def test_losses(weights):
        logits = F.pad(test[0], (0, 1), value=1) @ weights.mT
        return -logits.log_softmax(-1)[..., torch.arange(60), test[1]]

    optimum = retrained(torch.ones(n), torch.zeros(10, 17).double(), 300)
    left_out = torch.arange(0, n, 40)
    rises = test_losses(retrained(1 - torch.eye(n)[left_out], optimum, 160)) - test_losses(optimum)

    model = nn.Linear(16, 10).double()
    model.load_state_dict({"weight": optimum[:, :16], "bias": optimum[:, 16]})
    predicted = influence_scores(model, train, test, curvature="hessian", damping=ridge)[left_out]
    correlation = torch.corrcoef(torch.stack([predicted.flatten(), rises.flatten()]))[0, 1]
    slope = (predicted * rises).sum() / predicted.square().sum()
    assert correlation > 0.999
    assert 0.98 < slope < 1.02


def test_a_large_model_is_solved_iteratively_and_its_dense_form_is_refused_at_once():
    model, (x, y) = nn.Linear(1_000_000, 1, bias=False), (torch.randn(3, 10**6), torch.randn(3, 1))
    options = {"loss": nn.MSELoss(), "damping": 1e5}
    assert fit_curvature(model, (x, y), kind="hessian", loss=nn.MSELoss()).solver == "iterative"
    # For least squares, H = 2XᵀX / n, and X(H + λ)⁻¹Xᵀ = K(2K / n + λ)⁻¹ with K = XXᵀ.
    kernel, slopes = x.double() @ x.double().T, 2 * (model(x) - y).detach().double()
    expected = slopes * (kernel @ (2 * kernel / 3 + 1e5 * torch.eye(3)).inverse()) * slopes.T / 3
    result = mean_influence(model, (x, y), (x, y), curvature="hessian", **options)
    assert_close(result, expected.mean(1), 1e-4)
    with pytest.raises(ValueError, match=r"1,000,000 passes.*damping="):
        self_influence(model, (x, y), curvature="hessian", loss=nn.MSELoss())

    model.register_forward_hook(lambda *_: pytest.fail("it ran the model"))
    with pytest.raises(ValueError, match=r'29.1 TiB.*solver="iterative"'):
        fit_curvature(model, (x, y), kind="ggn", solver="dense")


def test_max_memory_decides_the_solver():
    model, data = nn.Linear(500, 3), zoo.labelled(4, 500)
    assert fit_curvature(model, data, kind="ggn", max_memory="8MiB").solver == "iterative"
    with pytest.raises(ValueError, match=r"max_memory allows 8\.0 MiB"):
        fit_curvature(model, data, kind="ggn", solver="dense", max_memory="8MiB")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("kind", ORACLES)
def test_a_singular_curvature_raises(kind, dtype, monkeypatch):
    monkeypatch.setattr(iterative, "MOST_STEPS", 200)
    model, train, test = nn.Linear(9, 3).to(dtype), zoo.labelled(3, 9), zoo.labelled(2, 9)
    with pytest.raises(ValueError, match=r"singular to rounding.*Raise damping"):
        scores(model, train, test, kind, "dense", 0)
    with pytest.raises(ValueError, match=r"did not converge.*Raise damping"):
        scores(model, train, test, kind, "iterative", 0)


def test_a_solve_that_runs_out_of_steps_raises(monkeypatch):
    monkeypatch.setattr(iterative, "MOST_STEPS", 5)
    with pytest.raises(ValueError, match="did not converge: after 5 steps"):
        scores(small(), zoo.labelled(9, 3), zoo.labelled(2, 3), "hessian", "iterative", 0.01)


def test_a_test_gradient_of_zero_needs_no_solve():
    model, data = nn.Linear(2, 1).double(), (torch.randn(5, 2).double(), torch.randn(5, 1).double())
    test = data[0][:2], torch.cat([model(data[0][:2])[:1].detach(), data[1][1:2]])
    result = scores(model, data, test, "ggn", "iterative", 0.1, loss=nn.MSELoss())
    assert_close(result, expected_scores("ggn", model, data, test, 0.1, nn.MSELoss()), 1e-9)


def test_bad_examples_are_named_and_half_precision_is_refused():
    model, (x, y) = small(), zoo.labelled(12, 3)
    x[7] = torch.nan
    for kind, solver in [("hessian", "dense"), ("ggn", "dense"), ("ggn", "iterative")]:
        with pytest.raises(ValueError, match="example 7 of train"):
            scores(model, (x, y), zoo.labelled(2, 3), kind, solver, 1.0)
    for kind in ORACLES:
        with pytest.raises(ValueError, match=r"bfloat16.*model\.float"):
            fit_curvature(model.bfloat16(), zoo.labelled(4, 3), kind=kind)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_loss_that_is_not_convex_keeps_its_negative_curvature(solver):
    def loss(output, target):
        return -(-((output - target) ** 2) / 2).exp().sum()

    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 12).requires_grad_(False)).double()
    data = torch.randn(20, 2).double(), torch.full((20, 12), 2.0).double()
    assert dense_ggn(model, data, loss).trace() < 0
    result = scores(model, data, data, "ggn", solver, 0.01, loss=loss)
    assert_close(result, expected_scores("ggn", model, data, data, 0.01, loss), 1e-9)
    with pytest.raises(ValueError, match="mean eigenvalue is negative"):
        scores(model, data, data, "ggn", solver, None, loss=loss)


def test_arguments_that_do_not_apply():
    model, data = small(), zoo.labelled(4, 3)
    with pytest.warns(UserWarning, match="no effect"):
        assert fit_curvature(model, data, kind="ggn", fisher="empirical").fisher is None
    with pytest.raises(ValueError, match="take a solver"):
        fit_curvature(model, data, solver="dense")
