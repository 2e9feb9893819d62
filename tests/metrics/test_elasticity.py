import copy
import warnings

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import (
    class_stiffness,
    elasticity_clustering,
    kernelized_similarity,
    relative_similarity,
    stiffness,
)
from gengap_fast.metrics import class_pairs
from tests import zoo
from tests.compiling import CountingBackend
from tests.limits.problems import watching
from tests.oracles import (
    as_float64,
    assert_close,
    class_means,
    gram_of,
    loop_gradients,
    loop_gram,
    margin,
)


def output(values, _):
    return values.sum()


def regressor():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1))


def values(model, x, y, scalar):
    return torch.stack(
        [scalar(model(x[j, None].double()), y[j, None]) for j in range(len(y))]
    ).detach()


def real_steps(model, data, other, lr, scalar, loss, slope):
    """S_ker and S_rel, with torch's own SGD on a fresh copy for each example."""
    model, kernelized, relative = as_float64(model), [], []
    for x, y in zip(*(part[:, None] for part in data), strict=True):
        stepped = copy.deepcopy(model)
        loss(stepped(x.double()), y).backward()
        torch.optim.SGD(stepped.parameters(), lr).step()
        own, changes = (
            values(model, *d, scalar) - values(stepped, *d, scalar) for d in ((x, y), other)
        )
        kernelized.append(changes / (lr * slope(values(model, x, y, scalar), y)))
        relative.append((changes / own).abs())
    return torch.stack(kernelized), torch.stack(relative)


def binary(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y.double())


def squared(out, y):
    return (out[:, 0] - y).square().sum()


# The model, its input's shape, the targets, f, the loss, ∂L/∂f, and whether the loss is passed.
CASES = {
    "classifier": (
        zoo.cnn,
        (2, 8, 8),
        3,
        margin,
        F.cross_entropy,
        lambda f, y: -(-f).sigmoid(),
        False,
    ),
    "its loss passed": (
        zoo.mlp,
        (6,),
        3,
        margin,
        F.cross_entropy,
        lambda f, y: -(-f).sigmoid(),
        True,
    ),
    "one logit": (regressor, (6,), 2, output, binary, lambda f, y: f.sigmoid() - y, False),
    "regression": (regressor, (6,), 5, output, squared, lambda f, y: 2 * (f - y), True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CASES)
def test_real_steps_match_sgd_on_a_copy(name, dtype):
    build, shape, targets, scalar, loss, slope, is_passed = CASES[name]
    model = build().to(dtype)
    data, other = ((torch.randn(n, *shape), torch.arange(n) % targets) for n in (5, 4))
    before, options = (
        copy.deepcopy(model.state_dict()),
        {"lr": 0.3, "loss": loss if is_passed else None},
    )
    for right in (data, other):
        expected = real_steps(model, data, right, 0.3, scalar, loss, slope)
        for function, matrix in zip(
            (kernelized_similarity, relative_similarity), expected, strict=True
        ):
            result = function(model, data, right, batch_size=2, **options)
            assert result.dtype == dtype
            assert_close(result, matrix, 1e-10 if dtype == torch.float64 else 1e-6)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.training, torch.get_default_dtype()) == (True, torch.float32)


@pytest.mark.parametrize("lr", [None, 1e-6, 1e-14])
def test_small_steps_tend_to_the_limit(lr):
    model, data, other = zoo.mlp(), zoo.labelled(6, 6), zoo.labelled(4, 6)
    left, right = (loop_gradients(model, *side, margin) for side in (data, other))
    for side, rows in ((None, left), (other, right)):
        gram = gram_of(left, rows)
        assert_close(kernelized_similarity(model, data, side, lr=lr), gram, 1e-5)
        expected = gram.abs() / gram_of(left).diagonal()[:, None]
        assert_close(relative_similarity(model, data, side, lr=lr), expected, 1e-5)


def test_a_confident_example_takes_its_limit_and_the_others_a_real_step():
    model, (x, _) = zoo.mlp().double(), zoo.labelled(4, 6)
    model[4].weight.data *= 3000
    y = model(x.double()).argmax(1)
    y[0] = (y[0] + 1) % 3
    assert values(model, x, y, margin)[1:].min() > 40
    expected = loop_gram(model, x, y, scalar=margin)
    expected[0] = real_steps(model, (x[:1], y[:1]), (x, y), 1e-4, *CASES["classifier"][3:6])[0]
    assert_close(kernelized_similarity(model, (x, y), lr=1e-4), expected, 1e-10)


def test_without_targets_each_example_keeps_the_class_that_it_had():
    model, x = zoo.mlp().double(), 3 * torch.randn(6, 6).double()
    data = x, model(x).argmax(1)
    expected = real_steps(model, data, data, 5.0, *CASES["classifier"][3:6])[0]
    assert_close(kernelized_similarity(model, x, lr=5.0), expected, 1e-10)


def test_real_steps_stay_in_float64_where_the_model_asks_for_float32():
    def forward(net, x):
        h = (
            torch.zeros(len(x), 3, device=x.device)
            + net.inner(x.to(torch.float32)).float() @ net.mix
        )
        return h.softmax(1, dtype=torch.float32).log()

    inner, data = zoo.mlp(), zoo.labelled(5, 6)
    model = zoo.Net(forward, inner=inner, mix=torch.eye(3))
    model = torch.compile(model, backend=(backend := CountingBackend()))
    with torch.inference_mode():
        model(data[0])
        result = kernelized_similarity(model, data, lr=1e-7)
    assert (backend.graphs, backend.runs) == (1, 1)
    assert_close(result, loop_gram(inner, *data, scalar=margin), 1e-5)


def test_a_real_step_moves_only_the_chosen_parameters():
    model, data = zoo.mlp().double(), zoo.labelled(4, 6)
    result = kernelized_similarity(model, data, lr=0.5, params="2.*")
    for layer in (model[0], model[4]):
        layer.requires_grad_(False)
    assert_close(result, real_steps(model, data, data, 0.5, *CASES["classifier"][3:6])[0], 1e-10)


def test_a_real_step_on_a_transformers_classifier():
    from tests.integrations.trainers import small_bert, texts

    model, data = small_bert(), {name: rows[:4] for name, rows in texts().items()}
    logits = zoo.Net(lambda net, x: net.bert(x).logits, bert=model)
    expected = loop_gram(logits, data["input_ids"], data["labels"], scalar=margin)
    assert_close(kernelized_similarity(model, data, lr=1e-6), expected, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0}, "lr must be a finite number above 0"),
        ({"lr": "small"}, "lr must be"),
        ({"lr": 0.1, "of": "loss"}, "needs the default f"),
        (
            {"lr": 0.1, "loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
            "not a function of its margin",
        ),
        ({"lr": 1e308}, "example 0 of data.*not finite.*smaller lr"),
        ({"lr": 0.1, "forward": lambda m, x: m(x - x.mean(0))}, "Examples interact"),
        ({"of": "all"}, "of is 'all'"),
        ({"forward": lambda m, x: 0 * m(x)}, "example 0 of data does not move the model"),
    ],
)
def test_bad_steps(options, message):
    model = nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 3))
    with pytest.raises(ValueError, match=message):
        relative_similarity(model, zoo.labelled(4, 6), **options)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.real_device("copies a scripted model")
def test_real_steps_refuse_a_closure_on_the_original_and_a_model_that_has_no_copy():
    model, data = zoo.mlp(), zoo.labelled(4, 6)
    with pytest.raises(ValueError, match=r"'4.weight' of the original is still used"):
        kernelized_similarity(model, data, lr=0.1, forward=lambda m, x: model[4](m[:4](x)))
    harmless = kernelized_similarity(
        model, data, lr=0.1, forward=lambda m, x: m(x.to(model[0].weight.device))
    )
    assert torch.equal(harmless, kernelized_similarity(model, data, lr=0.1))
    with warnings.catch_warnings(action="ignore"):
        scripted = kernelized_similarity(torch.jit.script(model), data, lr=0.1)
    torch.testing.assert_close(scripted, harmless)
    with pytest.raises(ValueError, match="float64 copy"):
        kernelized_similarity(model, data, lr=0.1, forward=lambda m, x: m(x.half()))


def test_real_steps_on_a_model_that_keeps_activations_and_takes_gradients():
    def forces(net, x):
        net.kept = [net.energy(x.requires_grad_())]
        return torch.autograd.grad(net.kept[0].sum(), x, create_graph=True)[0][:, :3]

    model, (x, y) = zoo.Net(forces, energy=regressor()).double(), zoo.labelled(4, 6)
    expected = loop_gram(model, x, y, scalar=margin)
    model(x.double())
    assert_close(kernelized_similarity(model, (x, y), lr=1e-5), expected, 1e-4)


def test_clustering_under_binary_cross_entropy_is_logistic():
    model, x = regressor(), torch.randn(6, 6)
    first, second = (
        elasticity_clustering(model, x, -x, n_clusters=2, lr=0.5, seed=2**40, loss=loss).similarity
        for loss in (nn.BCEWithLogitsLoss(), lambda out, sign: F.softplus(-out * sign))
    )
    assert_close(first, second, 1e-6)


def cosines(left, right):
    return gram_of(left, right) / gram_of(left).diagonal().outer(gram_of(right).diagonal()).sqrt()


@pytest.mark.parametrize("loss", [None, nn.MultiMarginLoss(margin=5)])
@pytest.mark.parametrize("limits", [{}, {"max_memory": "60kB"}])
def test_stiffness_and_its_class_means(limits, loss):
    model, data, other = zoo.cnn().double(), zoo.labelled(40, 2, 8, 8), zoo.labelled(5, 2, 8, 8)
    left, right = (loop_gradients(model, *side, loss or F.cross_entropy) for side in (data, other))
    options, y = {"loss": loss, **limits}, data[1]
    for kind, finish in (("cosine", torch.clone), ("sign", torch.sign)):
        own = finish(cosines(left, left))
        assert_close(stiffness(model, data, kind=kind, **options), own, 1e-12)
        assert_close(
            stiffness(model, data, other, kind=kind, **options), finish(cosines(left, right)), 1e-12
        )
        distinct = 1 - torch.eye(40, dtype=torch.float64)
        result = class_stiffness(model, data, kind=kind, **options)
        assert_close(
            result.matrix, class_means(own * distinct, y, y) / class_means(distinct, y, y), 1e-12
        )
        assert result.classes.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("scale", "loss"),
    [
        (30, None),
        (500, None),
        (60, nn.CrossEntropyLoss()),
        (20, nn.CrossEntropyLoss(torch.ones(3))),
    ],
)
def test_cosines_of_confident_examples_in_float32(scale, loss):
    model, x = nn.Linear(3, 3), torch.eye(3).repeat(2, 1) + 0.002 * torch.randn(6, 3)
    model.weight.data, y = scale * torch.eye(3), torch.arange(6) % 3
    rows = loop_gradients(model, x, y, lambda out, target: -margin(out, target))
    assert_close(stiffness(model, (x, y), loss=loss), cosines(rows, rows), 1e-4)


@pytest.mark.parametrize(("count", "has_pairs"), [(95, True), (96, False)])
def test_the_stiffness_of_large_classes_comes_from_their_sums(count, has_pairs):
    model, (x, y) = zoo.mlp().double(), zoo.labelled(count, 6)
    rows, distinct = loop_gradients(model, x, y), 1 - torch.eye(count, dtype=torch.float64)
    with watching(class_pairs, "pair_totals", lambda *_: 1) as passes:
        found = class_stiffness(model, (x, y)).matrix
    expected = class_means(cosines(rows, rows) * distinct, y, y) / class_means(distinct, y, y)
    assert_close(found, expected, 1e-12)
    assert bool(passes) == has_pairs


def test_zero_and_tiny_gradients():
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 0], [1, 1], [3, 4]])
    nn.init.zeros_(model.weight)
    result = stiffness(model, (x, torch.tensor([[1e-28], [0], [-1]])), loss=nn.MSELoss())
    assert_close(result, [[1, 0, -0.6], [0, 0, 0], [-0.6, 0, 1]], 1e-6)


def test_class_stiffness_by_named_groups_with_one_that_has_no_pair():
    result = class_stiffness(zoo.mlp(), zoo.labelled(3, 6), groups=["$b", "a", "$b"])
    assert (result.classes, result.to_dict()["matrix"][1][1]) == (("$b", "a"), None)
    assert [label.get_text() for label in result.plot().get_xticklabels()] == ["$b", "a"]
    plt.close("all")
    with pytest.raises(ValueError, match="kind is 'dot'"):
        stiffness(zoo.mlp(), zoo.labelled(3, 6), kind="dot")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("similarity", ["kernelized", "relative"])
def test_clustering_follows_algorithm_1(similarity, restart):
    model, primary, auxiliary = regressor().double(), torch.randn(7, 6).double(), torch.randn(4, 6)
    options = {"n_clusters": 2, "lr": 0.05, "similarity": similarity, "restart": restart, "seed": 3}
    result = elasticity_clustering(model, primary, auxiliary, **options)
    assert sorted(result.order.tolist()) == list(range(11)) != result.order.tolist()

    x, rows, net = torch.cat([primary, auxiliary]), torch.zeros(7, 7).double(), copy.deepcopy(model)
    for i in result.order.tolist():
        net = copy.deepcopy(model) if restart else net
        before, error = net(primary)[:, 0].detach(), net(x[i]) - (1 if i < 7 else -1)
        net.zero_grad()
        error.square().backward()
        torch.optim.SGD(net.parameters(), 0.05).step()
        if i < 7:
            change = (net(primary)[:, 0] - before).detach()
            rows[i] = (
                (change / change[i]).abs()
                if similarity == "relative"
                else change / (-0.1 * error.item())
            )
    assert_close(result.similarity, (rows + rows.T) / 2, 1e-10)
    assert result.to_dict() == elasticity_clustering(model, primary, auxiliary, **options).to_dict()


@pytest.mark.parametrize("lr", [1e-3, 1e-15])
@pytest.mark.parametrize("similarity", ["kernelized", "relative"])
def test_clustering_finds_planted_subclasses(similarity, lr):
    truth = torch.arange(18) % 3
    primary = 3 * F.one_hot(truth, 6) + 0.1 * torch.randn(18, 6)
    model = nn.Sequential(nn.Linear(6, 200), nn.ReLU(), nn.Linear(200, 1))
    result = elasticity_clustering(
        model, primary, -primary, n_clusters=3, lr=lr, similarity=similarity
    )
    assert result.labels.tolist() == truth.tolist()
    assert repr(result) == "Clustering of 18 examples, sizes [6, 6, 6]"
    assert result.plot().images[0].get_array().shape == (18, 18)
    plt.close("all")


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (zoo.mlp, {}, "3 outputs, and clustering needs one"),
        (regressor, {"n_clusters": 9}, "primary has 4 examples"),
        (regressor, {"similarity": "cosine"}, "similarity is 'cosine'"),
        (regressor, {"lr": 1e200}, "not finite.*smaller lr"),
    ],
)
def test_bad_clustering(build, options, message):
    x = torch.randn(4, 6)
    with pytest.raises(ValueError, match=message):
        elasticity_clustering(build(), x, -x, **{"n_clusters": 2, "lr": 0.1, **options})
