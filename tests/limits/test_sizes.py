"""Each size at which a call changes its way or refuses, from both sides.

The numbers are written out, and none is patched, so these are the limits that users meet.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import gengap_fast as gf
from gengap_fast.common.tensors import row_peaks
from gengap_fast.curvature.exact.dense import suits_dense
from gengap_fast.curvature.likelihoods import Categorical
from gengap_fast.gradients.engine.context import Options, run_call
from tests import zoo
from tests.limits.problems import around, exact_scores, regression, rows
from tests.oracles import (
    assert_close,
    class_means,
    empirical_roots,
    kronecker_scores,
    layer_distance,
    loop_gram,
    margin,
)
from tests.retraining import loops
from tests.training import runs

EMPIRICAL = empirical_roots(F.cross_entropy)


@pytest.mark.parametrize("count", around(16, 32, 64, 128))
def test_the_examples_that_are_read_and_tried_together(count):
    model, data = regression(3, count)
    gram = gf.gradient_gram(model, TensorDataset(*data), loss=lambda o, y: (o - y).square().mean())
    assert_close(gram, rows(model, data) @ rows(model, data).T, 1e-12)


@pytest.mark.parametrize("count", around(2048, 4096))
def test_the_largest_batch_and_panel(count):
    model, many, few = regression(3, count, 2)
    options = {"curvature": "identity", "loss": F.mse_loss, "max_memory": "8GiB"}
    products = rows(model, many) @ rows(model, few).T
    assert_close(gf.influence_scores(model, many, few, **options), products / count, 1e-12)
    assert_close(gf.mean_influence(model, few, many, **options), products.mean(0) / 2, 1e-12)
    top = gf.top_influences(model, many, few, count, **options)
    assert torch.equal(top.indices, products.T.argsort(descending=True))
    own = rows(model, many).square().sum(1) / count
    assert_close(gf.self_influence(model, many, **options), own, 1e-12)


@pytest.mark.parametrize("classes", around(256))
def test_the_cross_entropy_of_many_classes(classes):
    model, x, y = nn.Linear(4, classes).double(), torch.randn(3, 4), torch.tensor([0, 9, 255])
    assert_close(gf.gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-12)


@pytest.mark.parametrize("classes", around(32, 1024))
def test_the_classes_on_which_a_loss_is_tried_and_stored(classes, tmp_path):
    def loss(output, labels):
        return F.mse_loss(output[:, 0], labels.to(output) / classes)

    model, (x, _) = regression(3, classes)
    train, targets = (x, torch.arange(classes)), torch.arange(classes).double()[:, None] / classes
    gf.fit_curvature(model, train, kind="ggn", loss=loss).save(tmp_path / "file")
    curvature = gf.load_curvature(tmp_path / "file", model)
    found = gf.self_influence(model, train, curvature=curvature, loss=loss)
    assert_close(found, exact_scores(model, (x, targets), (x, targets)).diagonal(), 1e-9)


@pytest.mark.parametrize("outputs", around(16))
def test_the_outputs_of_a_trace_that_are_held_together(outputs):
    x = torch.randn(4, 3).double()
    found = gf.gradient_gram(nn.Linear(3, outputs).double(), x, of="trace")
    assert_close(found, outputs * (x @ x.T + 1), 1e-12)


@pytest.mark.parametrize(("width", "count"), [(15, 16), (16, 17), (16, 128), (15, 129)])
def test_the_narrow_layers_and_the_tiles_of_gradients_with_positions(width, count):
    model = zoo.Net(lambda net, x: net.layer(x).mean(1), layer=nn.Linear(width, 40)).double()
    data = zoo.labelled(count, 6, width)
    gram = loop_gram(model, *data)
    assert_close(gf.gradient_gram(model, data), gram, 1e-12)
    assert_close(
        gf.self_influence(model, data, curvature="identity"), gram.diagonal() / count, 1e-12
    )


@pytest.mark.parametrize("count", around(512))
def test_the_logits_that_a_fisher_draws_from_together(count):
    """512 examples of 1,024 classes have 2¹⁹."""
    logits, weights = torch.randn(count, 1024).double(), torch.rand(count, 1).double()
    signs = (2 * torch.randint(2, (count, 1, 1024)) - 1).to(torch.int8)
    found = Categorical(weights, 1).draw(logits, lambda *_: signs)
    signed = logits.softmax(1).sqrt() * signs[:, 0]
    assert_close(found, weights.sqrt() * (signed - logits.softmax(1) * signed.sum(1, True)), 1e-12)


@pytest.mark.parametrize("size", around(1 << 17))
def test_the_peaks_of_a_tensor_that_is_too_large_to_copy(size):
    values = torch.randn(2, size)
    values[0, -1], values[1, -1] = -9, 8
    assert row_peaks(values).tolist() == [9, 8]


@pytest.mark.parametrize("size", around(1023))
def test_small_gradients_that_share_a_kernel_call(size):
    model = nn.Sequential(nn.LayerNorm(size), nn.Tanh(), nn.Linear(size, 3)).double()
    data = zoo.labelled(4, size)
    assert_close(gf.gradient_gram(model, data), loop_gram(model, *data), 1e-12)


@pytest.mark.parametrize(
    ("members", "is_computed", "is_fast"),
    [(512, False, True), (513, False, False), (16, True, True), (17, True, False)],
)
def test_the_matrices_of_a_stack_with_a_fast_rule(members, is_computed, is_fast):
    def forward(net, x):
        return (x[:, None, None] @ (net.w.sin() if is_computed else net.w)).tanh().mean((1, 2))

    model, data = zoo.Net(forward, w=nn.Parameter(torch.randn(members, 2, 3))), zoo.labelled(3, 2)
    assert list(gf.fallback_parameters(model.double(), data)) == ([] if is_fast else ["w"])
    assert_close(gf.gradient_gram(model, data), loop_gram(model, *data), 1e-12)


@pytest.mark.parametrize("count", around(63))
def test_classes_that_are_large_enough_to_sum(count):
    model, x, y = zoo.mlp().double(), torch.randn(count, 6), torch.arange(count) % 2
    gram, sizes = loop_gram(model, x, y, scalar=margin).fill_diagonal_(0), y.bincount().double()
    expected = class_means(gram, y, y) / (1 - torch.diag(1 / sizes))
    assert_close(gf.class_similarity(model, (x, y)).matrix, expected, 1e-10)


@pytest.mark.parametrize("classes", around(12))
def test_the_classes_that_are_printed(classes):
    data = torch.randn(2 * classes, 2), torch.arange(2 * classes) % classes
    lines = repr(gf.class_similarity(nn.Linear(2, classes), data)).splitlines()
    assert [line.split()[0] for line in lines[2:14]] == list(map(str, range(12)))
    assert lines[14:] == ["(the first of 13 × 13 classes)"] * (classes == 13)


@pytest.mark.parametrize(("questions", "k"), [(10, 5), (11, 6)])
def test_the_neighbours_that_are_printed(questions, k):
    top = gf.TopInfluences(torch.zeros(questions, k, dtype=torch.long), torch.ones(questions, k))
    title, *lines = repr(top).splitlines()
    assert f"[{questions}, {k}]" in title
    assert [line.count("(") for line in lines] == [5] * 10


def test_per_class_is_at_least_2_and_samples_only_larger_classes():
    model, data = zoo.mlp(), zoo.labelled(9, 6)

    def is_sampled(per_class):
        found = gf.class_sensitivity(model, data, data, curvature="identity", per_class=per_class)
        return found.suprema_are_underestimates

    assert (is_sampled(2), is_sampled(3)) == (True, False)
    with pytest.raises(ValueError, match="per_class"):
        is_sampled(1)


@pytest.mark.parametrize("count", around(12))
def test_a_basis_that_spans_only_its_examples(count):
    model = nn.Linear(15, 3).double()
    train, test = zoo.labelled(count, 15), zoo.labelled(3, 15)
    curvature = gf.fit_curvature(model, train, fisher="empirical")
    expected = kronecker_scores(model, train, test, EMPIRICAL)
    assert_close(gf.influence_scores(model, train, test, curvature=curvature), expected, 1e-9)


@pytest.mark.parametrize("sizes", [(65, 11), (65, 12), (64, 11), (11, 65)])
def test_few_examples_against_many(sizes):
    model = nn.Linear(40, 3).double()
    train, test = (zoo.labelled(count, 40) for count in sizes)
    curvature = gf.fit_curvature(model, train, fisher="empirical")
    expected = kronecker_scores(model, train, test, EMPIRICAL)
    assert_close(gf.influence_scores(model, train, test, curvature=curvature), expected, 1e-9)


@pytest.mark.parametrize(
    ("width", "rank", "count"), [(8192, None, 9), (4096, 4, 60), (4097, 4, 60), (8193, 4, 60)]
)
def test_a_wide_side_that_gets_a_basis(width, rank, count):
    """The inputs span four directions, so the scores are those of a layer of four inputs."""
    narrow, wide = (nn.Linear(size, 3, bias=False).double() for size in (4, width))
    directions = torch.linalg.qr(torch.randn(width, 4).double()).Q.T
    wide.weight.data = narrow.weight.data @ directions
    sets = zoo.labelled(count, 4), zoo.labelled(3, 4)
    train, test = ((x.double() @ directions, y) for x, y in sets)
    curvature = gf.fit_curvature(wide, train, fisher="empirical", rank=rank)
    assert curvature.diagonal == ()
    found = gf.influence_scores(wide, train, test, curvature=curvature, damping=0.01)
    assert_close(found, kronecker_scores(narrow, *sets, EMPIRICAL, damping=0.01), 1e-8)


def test_a_side_of_8193_gets_the_identity():
    model, train, test = regression(8193, 9, 3)
    curvature = gf.fit_curvature(model, train, fisher="empirical", loss=F.mse_loss)
    assert curvature.diagonal == ("weight",)
    found = gf.influence_scores(model, train, test, curvature=curvature, damping=1, loss=F.mse_loss)
    left, right = rows(model, train), rows(model, test)
    assert_close(found, left / (left.square().mean(0) + 1) @ right.T / 9, 1e-10)


@pytest.mark.parametrize(("size", "solver"), [(1024, "dense"), (1025, "iterative")])
def test_a_dense_curvature_that_max_memory_does_not_hold(size, solver):
    model, train, test = regression(size, 5, 2)
    options = {"loss": F.mse_loss, "max_memory": "16MiB"}
    curvature = gf.fit_curvature(model, train, kind="ggn", **options)
    assert curvature.solver == solver
    found = gf.influence_scores(model, train, test, curvature=curvature, **options)
    assert_close(found, exact_scores(model, train, test), 1e-5)


def test_auto_is_dense_up_to_8192_parameters():
    models = (nn.Linear(size, 1, bias=False) for size in around(8192))
    chosen = [run_call(model, Options(max_memory="4GiB"), suits_dense) for model in models]
    assert chosen == [True, False]


def eigh_of_a_block(matrix, eigh=torch.linalg.eigh):
    """For a matrix with few rows that are not zero. LAPACK takes minutes even on a diagonal one."""
    used = matrix.any(1).nonzero()[:, 0]
    values, vectors = matrix.new_zeros(len(matrix)), torch.zeros_like(matrix).fill_diagonal_(1)
    values[used], vectors[used[:, None], used] = eigh(matrix[used][:, used])
    values, order = values.sort()
    return values, vectors[:, order]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "solver"), [(8192, "dense"), (8193, "iterative")])
def test_the_scores_around_the_largest_dense_curvature(size, solver, monkeypatch):
    """Only four inputs are ever used, so the scores are those of a layer of four inputs."""
    monkeypatch.setattr(torch.linalg, "eigh", eigh_of_a_block)
    (narrow, *sets), (wide,) = regression(4, 6, 2), regression(size)
    spread = F.one_hot(torch.tensor([0, 255, 4096, size - 1])).double()
    wide.weight.data = narrow.weight.data @ spread
    train, test = ((x @ spread, y) for x, y in sets)
    options = {"loss": F.mse_loss, "max_memory": "4GiB"}
    curvature = gf.fit_curvature(wide, train, kind="ggn", **options)
    assert curvature.solver == solver
    damping = float(0.1 * 2 * train[0].square().mean())
    found = gf.influence_scores(wide, train, test, curvature=curvature, **options)
    assert_close(found, exact_scores(narrow, *sets, damping), 1e-9 if solver == "dense" else 1e-5)


@pytest.mark.parametrize("size", around(256))
def test_the_rows_of_a_hessian_that_share_a_pass(size):
    model, train, test = regression(size, 5, 2)
    found = gf.influence_scores(model, train, test, curvature="hessian", loss=F.mse_loss)
    assert_close(found, exact_scores(model, train, test), 1e-9)


@pytest.mark.parametrize("count", around(32))
def test_the_examples_that_are_solved_for_together(count):
    model, train = regression(3, count)
    curvature = gf.fit_curvature(model, train, kind="ggn", solver="iterative", loss=F.mse_loss)
    found = gf.self_influence(model, train, curvature=curvature, loss=F.mse_loss)
    assert_close(found, exact_scores(model, train, train).diagonal(), 1e-5)


@pytest.mark.parametrize("size", around(8192))
def test_the_passes_that_the_default_damping_may_take(size):
    model, train = regression(size, 1)
    curvature = gf.fit_curvature(model, train, kind="hessian", solver="iterative", loss=F.mse_loss)
    options, eigenvalue = {"curvature": curvature, "loss": F.mse_loss}, 2 * train[0].square().sum()
    damping = float(0.1 * eigenvalue / size)
    if size > 8192:
        with pytest.raises(ValueError, match=r"8,193 passes.*damping="):
            gf.self_influence(model, train, **options)
        options["damping"] = damping
    expected = rows(model, train).square().sum(1) / (eigenvalue + damping)
    assert_close(gf.self_influence(model, train, **options), expected, 1e-6)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_the_bytes_of_an_example_in_an_index(size, tmp_path):
    model, train, test = regression(1, 2, 1)
    options = {"curvature": "identity", "loss": F.mse_loss}
    index = gf.build_index(model, train, tmp_path / "index", example_bytes=size, **options)
    # One parameter's estimate is exact in its sign.
    assert torch.equal(index.scores(test).sign(), (rows(model, train) @ rows(model, test).T).sign())
    with pytest.raises(ValueError, match="example_bytes"):
        gf.build_index(model, train, tmp_path, example_bytes=size + 1 if size > 1 else 0, **options)


class Unread(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pytest.fail("an example was read")


def test_an_index_has_fewer_than_2_to_the_31_examples(tmp_path):
    """The most that it may have pass this check, and then find no disk of 2 PiB."""
    model = nn.Linear(1, 1)
    options = {"curvature": "identity", "loss": F.mse_loss, "example_bytes": 1 << 20}
    for count, message in ((2**31 - 1, "larger disk"), (2**31, "at most 2,147,483,647")):
        with pytest.raises(ValueError, match=message):
            gf.build_index(model, Unread(count), tmp_path, **options)


@pytest.mark.parametrize("count", around(10, 127, 4096))
def test_the_shortlist_shards_and_sample_of_an_index(count, tmp_path):
    model, train, test = regression(3, count, 2)
    options = {"curvature": "identity", "loss": F.mse_loss, "example_bytes": 64}
    index = gf.build_index(model, train, tmp_path, **options)
    exact = rows(model, test) @ rows(model, train).T / count
    assert_close(index.self_influence, rows(model, train).square().sum(1) / count, 1e-6)
    best = exact.gather(1, index.top(test, 10).indices).amax(1, keepdim=True)
    assert_close(index.top(test, 1, train=train).scores, best, 1e-12)
    assert index.fidelity(train, test).sample_size == min(count, 4096)


@pytest.mark.parametrize("count", around(32))
def test_the_models_of_a_block_of_distances(count):
    weights = list(torch.randn(count, 2, 2))
    expected = torch.tensor([[layer_distance(a, b) for b in weights] for a in weights], dtype=float)
    assert_close(gf.pairwise_angle_distance(weights), expected, 1e-12)


@pytest.mark.parametrize("count", around(512))
def test_a_layer_of_a_file_that_is_read_in_one_slab(count, tmp_path):
    a, b = torch.randn(count, 512), torch.randn(count, 512)
    torch.save({"w": a}, tmp_path / "a.pt")
    assert_close(gf.layer_angle_distance(tmp_path / "a.pt", {"w": b}), layer_distance(a, b), 1e-7)


def test_weights_lie_up_to_64_levels_deep():
    nested = weights = zoo.mlp().state_dict()
    for _ in range(63):
        nested = {"run": nested}
    assert gf.layer_angle_distance(nested, weights) == 0
    with pytest.raises(ValueError, match="more than 64 levels"):
        gf.layer_angle_distance({"run": nested}, weights)


@pytest.mark.parametrize("steps", around(17, 100))
def test_a_monitor_settles_its_records_and_probes_every_100_steps(steps):
    model = zoo.mlp()
    optimizer = runs.Witness(model.parameters())
    monitor = gf.Monitor(model, optimizer, probes={"zeta again": gf.zeta})
    runs.train(model, optimizer, range(steps))
    runs.assert_zetas(monitor, optimizer.zetas)
    assert [step for step, _ in monitor.probe_history["zeta again"]] == [0, 100][
        : 1 + (steps > 100)
    ]


@pytest.mark.parametrize("count", around(256))
def test_the_batch_of_a_pac_bayes_bound(count):
    model, (x, y) = zoo.mlp(), zoo.labelled(count, 6)
    found = gf.bounds.pac_bayes_bound(model, (x, y), sigma=1e-9, samples=1)
    assert found.terms["noisy_error"] == pytest.approx((model(x).argmax(1) != y).double().mean())


@pytest.mark.parametrize("length", around(256))
def test_a_convolution_whose_norm_comes_from_its_matrix(length):
    """[1, 1] sums neighbours, and its largest singular value has a closed form."""
    model = nn.Sequential(nn.Conv1d(1, 1, 2, bias=False), nn.Flatten(), nn.Linear(length - 1, 3))
    nn.init.ones_(model[0].weight)
    terms = gf.bounds.spectral_margin_bound(model, zoo.labelled(3, 1, length), margin=1).terms
    assert terms["operator_norm 0.weight"] == pytest.approx(2 * math.cos(math.pi / (2 * length)))


@pytest.mark.parametrize("epochs", around(100_000))
def test_the_epochs_to_which_a_curve_is_padded(epochs):
    data = torch.eye(4), torch.arange(4) % 2
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 5), "epochs": epochs, "batch_size": 4}
    found = gf.randomization_test(nn.Linear(4, 2), data, data, **recipe)
    longest = int(found.epochs_to_fit.max())
    assert found.curve.shape == (3, epochs if epochs == 100_000 else max(1, longest))


RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1, "batch_size": 3, "seed": 0}


@pytest.mark.parametrize("count", around(256))
def test_the_runs_that_train_together(count):
    model, (x, y), keep = nn.Linear(2, 3).double(), zoo.labelled(6, 2), torch.rand(count, 6)
    data = x.double(), y
    found = gf.retrain(model, data, data, keep, **RECIPE).values
    assert_close(found, loops.plain_values(model, data, data, keep, **RECIPE), 1e-10)


class Enough(BaseException):
    pass


def test_a_run_has_up_to_a_million_epochs():
    """It is stopped after five, each of which is one step of gradient descent."""
    (model, (x, y)), reached = regression(3, 4), []

    def note(optimizer, *_):
        reached.append(optimizer.param_groups[0]["params"][0].detach().clone())
        if len(reached) == 5:
            raise Enough

    def optimizer(parameters):
        (made := torch.optim.SGD(parameters, 0.1)).register_step_post_hook(note)
        return made

    recipe = {"optimizer": optimizer, "batch_size": 4, "loss": F.mse_loss, "control": False}
    with pytest.raises(ValueError, match="at most 1,000,000"):
        gf.retrain(model, (x, y), (x, y), torch.ones(1, 4), epochs=1_000_001, **recipe)
    assert not reached
    with pytest.raises(Enough):
        gf.retrain(model, (x, y), (x, y), torch.ones(1, 4), epochs=1_000_000, **recipe)
    for weight in reached:
        model.weight.data -= 0.1 * rows(model, (x, y)).mean(0)
        assert_close(weight, model.weight.data, 1e-12)


def test_a_run_has_up_to_10000_repeats():
    """It is stopped after five, as all would take a minute. They are those of `repeats=5`."""
    (model, data), draws = regression(1, 1), []

    def fit(*_):
        draws.append(torch.rand(()).item())
        if len(draws) % 5 == 0:
            raise Enough

    with pytest.raises(ValueError, match="at most 10,000"):
        gf.retrain(model, data, data, [[1]], fit=fit, loss=F.mse_loss, repeats=10_001)
    assert not draws
    for repeats in (10_000, 5):
        with pytest.raises(Enough):
            gf.retrain(
                model, data, data, [[1]], fit=fit, loss=F.mse_loss, repeats=repeats, control=False
            )
    assert draws[:5] == draws[5:]
    assert len(set(draws)) == 5


@pytest.mark.parametrize("count", around(32))
def test_the_questions_that_are_differentiated_together(count):
    model, step = nn.Linear(2, 3).double(), 1e-5 * torch.eye(6).double()
    train, test = ((x.double(), y) for x, y in (zoo.labelled(n, 2) for n in (6, count)))
    less, more = (loops.plain_values(model, train, test, 1 + s, **RECIPE) for s in (-step, step))
    found = gf.training_influence(model, train, test, **RECIPE).scores
    assert_close(found, (less - more) / 2e-5, 1e-7)


def test_a_rank_correlation_needs_three_runs():
    keep, scores = 1 - torch.eye(3), torch.tensor([[1.0], [3], [2]])
    assert gf.Retraining(keep, scores).lds(scores).value == pytest.approx(1)
    with pytest.raises(ValueError, match="needs 3 runs"):
        gf.Retraining(keep[:2], scores[:2]).lds(scores)


def test_a_kernel_beyond_max_memory_is_refused_before_the_model_runs():
    (model, train), calls, needed = regression(3, 24), [], 56 * 24**2
    model.register_forward_hook(lambda *_: calls.append(1))
    options = {"loss": F.mse_loss, "max_memory": needed - 1}
    with pytest.raises(ValueError, match='Pass max_memory="1MB"'):
        gf.fit_curvature(model, train, kind="kernel", **options)
    with pytest.raises(ValueError, match='Pass max_memory="1MB"'):
        gf.self_influence(model, train, curvature="kernel", **options)
    assert not calls
    options["max_memory"] = needed
    assert gf.fit_curvature(model, train, kind="kernel", **options).n_train == 24
