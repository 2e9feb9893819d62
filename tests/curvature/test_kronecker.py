import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from gengap_fast import class_sensitivity, fit_curvature, influence_scores
from gengap_fast.curvature.kronecker import moments
from gengap_fast.gradients.algebra.terms import Lookup
from gengap_fast.kernels import Factor
from tests import zoo
from tests.oracles import (
    assert_close,
    dense_scores,
    empirical_roots,
    exact_roots,
    flat_gradients,
    kronecker_scores,
    loop_gradients,
)

ROOTS = {"exact": exact_roots, "empirical": empirical_roots}


KINDS = ["kfac", "ekfac"]


def scores(model, train, test, curvature, **options):
    return influence_scores(model, train, test, curvature=curvature, **options)


def assert_matches(model, train, test, fisher, loss=None, tolerance=1e-9, kind="ekfac", **limits):
    true_loss = loss or F.cross_entropy
    curvature = fit_curvature(model, train, kind=kind, fisher=fisher, loss=loss, **limits)
    expected = kronecker_scores(model, train, test, ROOTS[fisher](true_loss), true_loss, kind=kind)
    assert_close(scores(model, train, test, curvature, loss=loss, **limits), expected, tolerance)
    return curvature


def pooled(*layers):
    return zoo.Net(lambda net, x: net.layers(x).mean(1), layers=nn.Sequential(*layers))


MODELS = {
    "mlp": (zoo.mlp, (6,)),
    "cnn": (zoo.cnn, (2, 8, 8)),
    "fewer examples than features": (
        lambda: nn.Sequential(nn.Linear(70, 5), nn.Linear(5, 3)),
        (70,),
    ),
    "short sequences": (lambda: pooled(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 3)), (2, 9)),
    "thin, over positions": (
        lambda: pooled(nn.Linear(130, 6), nn.Tanh(), nn.Linear(6, 3)),
        (2, 130),
    ),
    "thin and formed": (lambda: pooled(nn.Linear(170, 3)), (4, 170)),
    "groups": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 6, 2, stride=2, groups=2),
            nn.Tanh(),
            nn.Conv2d(6, 3, 2, groups=3, bias=False),
            nn.Flatten(),
        ),
        (4, 4, 4),
    ),
    "layer norm": (lambda: nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3)), (4,)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fisher", ROOTS)
@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_the_dense_kronecker_product(name, fisher, kind):
    build, shape = MODELS[name]
    train, test = zoo.labelled(20, *shape), zoo.labelled(5, *shape)
    assert_matches(build().double(), train, test, fisher, kind=kind)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "groups", "thin, over positions"])
def test_on_each_back_end(device, name, dtype, tolerance):
    build, shape = MODELS[name]
    train, test = zoo.labelled(20, *shape), zoo.labelled(5, *shape)
    assert_matches(build().to(device, dtype), train, test, "empirical", tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{"batch_size": 1}, {"batch_size": 7}, {"max_memory": 50_000}])
@pytest.mark.parametrize("name", ["cnn", "short sequences", "thin, over positions"])
def test_batches_and_tiles_change_nothing(name, limits):
    build, shape = MODELS[name]
    model, train, test = build().double(), zoo.labelled(20, *shape), zoo.labelled(9, *shape)
    for kind in KINDS:
        assert_matches(model, train, test, "exact", kind=kind, **limits)
    sampled = scores(model, train, test, "ekfac", **limits)
    assert_close(sampled, scores(model, train, test, "ekfac"), 1e-9)


@pytest.mark.parametrize("gap", [1, 1e-2, 1e-5, 0])
def test_a_thin_float32_basis_stays_orthonormal_when_examples_nearly_repeat(gap):
    rows = torch.randn(12, 40, dtype=torch.float64)
    rows[1] = rows[0] + gap * rows[1]
    moment = moments.SecondMoment(1, 40, False, moments.Detail(rows.dtype, None), rows.device)
    moment.add(Factor(rows[:, None, None]))
    (values,), (vectors,) = moment.eigen(torch.float32)
    assert_close(vectors.T @ vectors, torch.eye(12 if gap else 11), 1e-9)
    assert_close(vectors * values @ vectors.T, rows.T @ rows, 1e-9)


def test_reuse_with_other_dampings_and_other_data():
    build, shape = MODELS["fewer examples than features"]
    model, (fit, train, test) = build().double(), (zoo.labelled(n, *shape) for n in (20, 7, 5))
    curvature = fit_curvature(model, fit, fisher="exact")
    for damping in (0.5, None, 1e-3, 0.5):
        expected = kronecker_scores(
            model, train, test, exact_roots(F.cross_entropy), damping=damping, fit=fit
        )
        assert_close(
            scores(model, train, test, curvature, damping=damping, n_train=7), expected, 1e-9
        )


def test_a_layer_that_takes_the_fallback_only_when_scored():
    def function(net, x):
        return net.a(x).mean(1) if x.shape[1] == 1 else (x @ net.a.weight.T + net.a.bias).mean(1)

    model, plain = zoo.Net(function, a=nn.Linear(50, 3)).double(), pooled(nn.Linear(50, 3)).double()
    plain.layers[0] = model.a
    train, test = zoo.labelled(20, 1, 50), zoo.labelled(5, 2, 50)
    expected = kronecker_scores(plain, train, test, exact_roots(F.cross_entropy))
    curvature = fit_curvature(model, train, fisher="exact")
    assert_close(scores(model, train, test, curvature), expected, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_left_out_of_the_factors(kind):
    def function(net, x, attention_mask):
        return net.b((net.a(x).tanh() * attention_mask[..., None]).sum(1))

    def padded(count):
        x, y = zoo.labelled(count, 4, 5)
        return {"x": x, "attention_mask": torch.arange(4) <= torch.randint(1, 4, (count, 1))}, y

    model = zoo.Net(function, a=nn.Linear(5, 4), b=nn.Linear(4, 3)).double()
    train, test, roots = padded(20), padded(5), exact_roots(F.cross_entropy)
    expected = kronecker_scores(
        model, train, test, roots, keep=lambda x, y: x["attention_mask"][0], kind=kind
    )
    curvature = fit_curvature(model, train, kind=kind, fisher="exact")
    assert_close(scores(model, train, test, curvature), expected, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_positional_mask_marks_padding_too(kind):
    class Pooled(nn.Linear):
        def forward(self, x, attention_mask):
            return (super().forward(x).tanh() * attention_mask[..., None]).sum(1)

    model, (x, y) = Pooled(5, 3).double(), zoo.labelled(20, 9, 5)
    mask = torch.arange(9) <= torch.randint(1, 4, (20, 1))
    long, short = (((x[:, :length], mask[:, :length]), y) for length in (9, 4))
    assert_close(scores(model, long, short, kind), scores(model, short, short, kind), 1e-9)


def test_the_hessian_of_a_custom_loss_is_held_to_max_memory():
    model, data = nn.Linear(3, 300), zoo.labelled(16, 3)
    options = {"fisher": "exact", "loss": lambda output, _: (output**4).sum()}
    with pytest.raises(ValueError, match=r"One example needs about 4\.\d MiB"):
        fit_curvature(model, data, max_memory="2MiB", **options)


def test_a_curvature_with_no_block_warns():
    with pytest.warns(UserWarning, match="this curvature is a diagonal"):
        fit_curvature(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), zoo.labelled(9, 4))


def diagonal_scores(model, train, test, names, damping):
    left, right = loop_gradients(model, *train), loop_gradients(model, *test)
    terms = (left[k] / (left[k].square().mean(0) + damping) @ right[k].T for k in names)
    return sum(terms) / len(train[1])


def test_a_shared_weight_gets_the_diagonal_fisher():
    model = zoo.AWKWARD["called twice"][0]().double()
    train, test = zoo.labelled(20, 4), zoo.labelled(5, 4)
    assert fit_curvature(model, train).diagonal == ("a.weight", "a.bias")
    with pytest.warns(UserWarning, match="No layer has Kronecker factors"):
        curvature = fit_curvature(model, train, fisher="empirical", params="a.*")
    expected = diagonal_scores(model, train, test, curvature.params, 0.01)
    assert_close(scores(model, train, test, curvature, damping=0.01), expected, 1e-11)


def test_a_side_too_wide_to_factor_takes_the_identity():
    width = moments.WIDEST_FACTOR + 1
    model = nn.Linear(1, width, bias=False).double()
    train, test = zoo.labelled(6, 1), zoo.labelled(3, 1)
    curvature = fit_curvature(model, train, fisher="empirical")
    assert curvature.diagonal == ("weight",)
    expected = diagonal_scores(model, train, test, ["weight"], 0.01)
    assert_close(scores(model, train, test, curvature, damping=0.01), expected, 1e-11)


def _tokens(count):
    labels = torch.randint(3, (count, 4))
    labels[::2, 2:] = -100
    return labels


def _token_loss(output, target):
    return F.cross_entropy(output.mT, target)


def _binary(output, target):
    return F.binary_cross_entropy_with_logits(output, target.double())


# The loss as it is passed, its definition, the shape of an input, and the targets.
LOSSES = {
    "default": (None, F.cross_entropy, (3,), lambda n: torch.arange(n) % 3),
    "default over tokens": (None, _token_loss, (4, 3), _tokens),
    "default on one logit": (None, _binary, (3,), lambda n: torch.randint(2, (n, 1))),
    "tokens": (_token_loss, _token_loss, (4, 3), _tokens),
    "smoothed": (
        *[nn.CrossEntropyLoss(label_smoothing=0.2)] * 2,
        (3,),
        lambda n: torch.arange(n) % 3,
    ),
    "soft labels": (*[F.cross_entropy] * 2, (3,), lambda n: torch.rand(n, 3).softmax(1)),
    "binary": (*[nn.BCEWithLogitsLoss()] * 2, (3,), lambda n: torch.rand(n, 3).round()),
    "mean square": (*[nn.MSELoss()] * 2, (2, 3), lambda n: torch.randn(n, 2, 3)),
    "half square": (
        *[lambda o, t: (o - t).square().sum(1) / 2] * 2,
        (3,),
        lambda n: torch.randn(n, 3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_the_exact_fisher_of_each_loss_and_the_sampled_one_tends_to_it(name):
    loss, definition, shape, targets = LOSSES[name]
    model = nn.Sequential(
        nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1 if "one logit" in name else 3)
    ).double()
    train, test = ((torch.randn(n, *shape), targets(n)) for n in (12, 4))
    keep = (lambda x, y: y[0] != -100) if targets is _tokens else None
    roots = exact_roots(definition)
    expected = kronecker_scores(model, train, test, roots, definition, keep=keep)
    exact = fit_curvature(model, train, fisher="exact", loss=loss)
    assert_close(scores(model, train, test, exact, loss=loss), expected, 1e-9)
    many = [torch.cat([part] * 3000) for part in train]
    sampled = fit_curvature(model, many, fisher="sampled", loss=loss)
    assert_close(scores(model, train, test, sampled, loss=loss, n_train=12), expected, 0.03)


def test_the_seed_decides_the_signs():
    model, data = zoo.mlp(), zoo.labelled(20, 6)
    first, again, other = (
        class_sensitivity(model, data, data, curvature="ekfac", seed=s).matrix for s in (1, 1, 2)
    )
    assert torch.equal(first, again)
    fitted = fit_curvature(model, data, seed=1)
    assert torch.equal(first, class_sensitivity(model, data, data, curvature=fitted).matrix)
    assert not torch.allclose(first, other)


def test_the_signs_do_not_depend_on_how_a_loader_pads():
    def function(net, x, attention_mask):
        return net.b(net.a(x).tanh())

    def padded(examples, side):
        x, y = zip(*examples, strict=True)
        x, y = (pad_sequence(part, True, fill, side) for part, fill in ((x, 0), (y, -100)))
        return {"x": x, "attention_mask": y != -100}, y

    model = zoo.Net(function, a=nn.Linear(3, 4), b=nn.Linear(4, 3)).double()
    examples = [zoo.labelled(length, 3) for length in (2, 5, 1, 3, 7, 4)]
    loaders = (
        DataLoader(examples, size, collate_fn=functools.partial(padded, side=side))
        for size, side in [(1, "right"), (4, "right"), (6, "left")]
    )
    first, *others = (scores(model, loader, loader, "ekfac") for loader in loaders)
    for other in others:
        assert_close(other, first, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", zoo.AWKWARD)
@pytest.mark.filterwarnings("ignore:No layer has Kronecker factors")
def test_awkward_models_at_any_batch_size(name, kind):
    build, shape, _ = zoo.AWKWARD[name]
    model, train, test = build().double(), zoo.labelled(7, *shape), zoo.labelled(3, *shape)
    curvature = fit_curvature(model, train, kind=kind)
    expected = scores(model, train, test, curvature)
    assert_close(scores(model, train, test, kind, batch_size=1), expected, 1e-9)
    # Far above every eigenvalue, the damping leaves the plain product, with no parameter missing.
    loss = F.cross_entropy if name != "ends in squeeze" else lambda o, t: F.cross_entropy(o, t[0])
    plain = flat_gradients(model, train, loss) @ flat_gradients(model, test, loss).T / 7
    assert_close(1e13 * scores(model, train, test, curvature, damping=1e13), plain, 1e-9)


def test_an_embedding_gets_the_diagonal_fisher_and_is_never_formed(monkeypatch):
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 3)).double()
    train, test = ((torch.randint(9, (n, 4)), torch.arange(n) % 3) for n in (20, 5))
    expected = kronecker_scores(model, train, test, exact_roots(F.cross_entropy))
    monkeypatch.delattr(Lookup, "formed")
    assert_close(
        scores(model, train, test, fit_curvature(model, train, fisher="exact")), expected, 1e-9
    )


@pytest.mark.parametrize("widest", [3, 4])
def test_the_spectrum_of_a_wide_side_is_its_diagonal(widest, monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_FACTOR", widest)
    model, (x, y) = nn.Linear(4, 4).double(), zoo.labelled(12, 4)
    a = F.pad(x.double(), (0, 1), value=1)
    s = (model(x.double()).softmax(1) - F.one_hot(y, 4)).detach()
    of_a, of_s = (m.T @ m / 12 for m in (a, s))
    dense = torch.kron(of_s if widest == 4 else of_s.diag().diag(), of_a.diag().diag())
    rows = (s[:, :, None] * a[:, None]).flatten(1)
    curvature = fit_curvature(model, (x, y), kind="kfac", fisher="empirical")
    assert curvature.diagonal == ("weight",)
    assert_close(scores(model, (x, y), (x, y), curvature), dense_scores(dense, rows, rows), 1e-9)


@pytest.mark.parametrize("fisher", ["sampled", "exact"])
def test_log_probabilities_with_nll_equal_logits_with_cross_entropy(fisher):
    model, data = zoo.mlp().double(), zoo.labelled(20, 6)
    expected = scores(model, data, data, fit_curvature(model, data, fisher=fisher))
    model.append(nn.LogSoftmax(1))
    curvature = fit_curvature(model, data, fisher=fisher, loss=F.nll_loss)
    assert_close(scores(model, data, data, curvature, loss=F.nll_loss), expected, 1e-9)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_log_probabilities_that_are_normalized_only_roughly(batch_size):
    model, data = zoo.mlp(), zoo.labelled(30, 6)
    expected = scores(model, data, data, "ekfac")

    def forward(model, x):
        logits = model(x) + 1000
        return logits - logits.logsumexp(1, keepdim=True)

    options = {"loss": F.nll_loss, "forward": forward, "batch_size": batch_size}
    assert_close(scores(model, data, data, "ekfac", **options), expected, 1e-2)


@pytest.mark.parametrize("fisher", ["sampled", "exact"])
def test_probabilities_with_bce_equal_logits_with_bce(fisher):
    model, data = zoo.mlp().double(), (torch.randn(20, 6), torch.rand(20, 3).round())
    results = []
    for net, loss in [
        (model, nn.BCEWithLogitsLoss()),
        (model + nn.Sequential(nn.Sigmoid()), nn.BCELoss()),
    ]:
        curvature = fit_curvature(net, data, fisher=fisher, loss=loss)
        results.append(scores(net, data, data, curvature, loss=loss))
    assert_close(*results, 1e-9)


def test_routed_experts_get_the_same_blocks_at_any_batch_size():
    model, (x, y) = zoo.AWKWARD["experts"][0]().double(), zoo.labelled(9, 4)
    # The examples that are tried first all go to one expert.
    x[:, 0] = torch.tensor([1, -1, 1, -1, 1, -1, 1, -1, 1])
    expected = class_sensitivity(model, (x, y), (x, y))
    assert expected.diagonal == ()
    assert_close(
        class_sensitivity(model, (x, y), (x, y), batch_size=1).matrix, expected.matrix, 1e-9
    )


def test_a_mask_spares_another_sequence_of_the_same_length():
    class Unmasked(nn.Linear):
        def forward(self, x, attention_mask=None):
            return super().forward(x).tanh().mean(1)

    model = Unmasked(5, 3).double()
    x, y = zoo.labelled(12, 4, 5)
    masked = {"x": x, "attention_mask": torch.tensor([[1, 1, 0, 0]] * 12)}, y
    assert_close(
        scores(model, masked, masked, "ekfac"), scores(model, (x, y), (x, y), "ekfac"), 1e-9
    )


def test_another_convex_loss_has_an_exact_fisher_and_no_sampled_one():
    def poisson(output, target):
        return (output.exp() - target * output).sum() + output.sum(1).square().sum()

    model = zoo.mlp().double()
    train, test = ((torch.randn(n, 6), torch.rand(n, 3)) for n in (20, 5))
    assert_matches(model, train, test, "exact", poisson)
    with pytest.raises(ValueError, match='fisher="exact" or fisher="empirical"'):
        fit_curvature(model, train, loss=poisson)


@pytest.mark.parametrize(
    ("loss", "message"), [(nn.L1Loss(), "is linear"), (lambda o, t: o.cos().sum(), "convex")]
)
def test_a_loss_with_no_fisher(loss, message):
    with pytest.raises(ValueError, match=f'{message}.*fisher="empirical"'):
        fit_curvature(zoo.mlp(), (torch.randn(5, 6), torch.randn(5, 3)), fisher="exact", loss=loss)


def test_a_models_own_loss_is_sampled_only_if_it_is_cross_entropy():
    def function(net, x, labels=None):
        logits = net.a(x)
        return {"logits": logits, "loss": net.scale * F.cross_entropy(logits, labels)}

    model, (x, y) = zoo.Net(function, a=zoo.mlp(), scale=1).double(), zoo.labelled(9, 6)
    data = {"x": x, "labels": y}
    expected = class_sensitivity(model.a, (x, y), (x, y)).matrix
    assert_close(class_sensitivity(model, data, data).matrix, expected, 1e-9)
    model.scale = 2
    with pytest.raises(ValueError, match="own loss"):
        fit_curvature(model, data)


@pytest.mark.parametrize(
    ("kind", "fisher"),
    [
        *itertools.product(KINDS, ["sampled", "exact", "empirical"]),
        ("ggn", "exact"),
        ("hessian", "exact"),
    ],
)
def test_dead_units_and_gradients_that_underflow_give_finite_scores(kind, fisher):
    model, (x, _) = zoo.mlp(), zoo.labelled(20, 6)
    model[2].bias.data[:3] = -100
    model[4].weight.data *= 1e6
    data = x, model(x).argmax(1)
    result = class_sensitivity(
        model, data, data, curvature=fit_curvature(model, data, kind=kind, fisher=fisher)
    )
    assert all(field.isfinite().all() for field in (result.matrix, result.sup_beta, result.ratio))


def test_no_damping_needs_a_curvature_of_full_rank():
    model = nn.Linear(3, 1).double()
    x, y = torch.randn(20, 3).double(), torch.randn(20, 1).double()
    curvature = fit_curvature(model, (x, y), fisher="exact", loss=nn.MSELoss())
    # For least squares, EK-FAC is the Hessian itself.
    rows = F.pad(x, (0, 1), value=1)
    gradients = 2 * (model(x) - y).detach() * rows
    expected = gradients @ torch.linalg.inv(2 * rows.T @ rows) @ gradients.T
    assert_close(
        scores(model, (x, y), (x, y), curvature, damping=0, loss=nn.MSELoss()), expected, 1e-10
    )
    data = zoo.labelled(20, 6)
    with pytest.raises(ValueError, match="singular"):
        class_sensitivity(zoo.mlp(), data, data, damping=0)


def test_a_fitted_curvature_refuses_other_weights_and_other_parameters():
    model, data = zoo.cnn(), zoo.labelled(6, 2, 8, 8)
    curvature = fit_curvature(model, data, params="[18].*")
    assert curvature.to_dict()["diagonal"] == ["1.weight", "1.bias"]
    assert "n_train=6" in repr(curvature)
    with pytest.raises(ValueError, match="params= chooses others"):
        class_sensitivity(model, data, data, curvature=curvature, params="[08].*")
    for tensor in (model[0].weight, model[1].running_var):
        before = tensor.detach().clone()
        tensor.data.view(-1)[0] += 1e-3
        with pytest.raises(ValueError, match="have changed"):
            class_sensitivity(model, data, data, curvature=curvature)
        tensor.data.copy_(before)
    expected = class_sensitivity(model, data, data, curvature="ekfac", params="[18].*").matrix
    assert torch.equal(class_sensitivity(model, data, data, curvature=curvature).matrix, expected)
