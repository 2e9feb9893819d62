"""How many examples, values or steps are tried before a call goes on, from both sides."""

import contextlib
import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import gengap_fast as gf
from gengap_fast.curvature.exact.derivatives import SecondDerivatives
from gengap_fast.data.examples import Examples
from gengap_fast.data.items import data_set_mark
from gengap_fast.gradients.checks.loss_trials import ModelsOwnLoss
from gengap_fast.retraining import influence
from gengap_fast.retraining.course import Course
from tests import zoo
from tests.limits.problems import Drifting, around, exact_scores, regression, rows, watching
from tests.oracles import assert_close, layer_distance
from tests.retraining import loops

SQUARED = {"curvature": "identity", "loss": F.mse_loss}
RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1, "seed": 0}


@pytest.mark.parametrize("place", around(15))
def test_one_of_the_first_16_entries_shows_a_list_to_hold_examples(place):
    """Three inputs and three targets could be a batch of numbers. With two targets, they cannot."""
    model, (x, y) = regression(3, 17)
    data = [(x[k], y[k].repeat(2 if k == place else 3)) for k in range(17)]
    options = {"loss": lambda output, target: (output - target).square().mean()}
    if place == 16:
        with pytest.raises(ValueError, match=r"could be examples, or batches.*default_collate"):
            gf.gradient_gram(model, data, **options)
        options["collate_fn"] = default_collate
    found = gf.gradient_gram(model, data, **options)
    assert_close(found, rows(model, (x, y)) @ rows(model, (x, y)).T, 1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("place", around(63))
def test_one_of_the_first_64_graphs_shows_the_axis_of_the_classes(place):
    """Each of the others has as many nodes as there are classes."""
    from torch_geometric.data import Data

    model = zoo.Net(lambda net, graph: net.head(graph.x), head=nn.Linear(2, 3, False)).double()
    nodes = [(torch.randn(n, 2).double(), torch.randint(3, (n,))) for n in [3] * place + [4]]
    slopes = [(model.head(x).softmax(1) - F.one_hot(y, 3)).T @ x / len(x) for x, y in nodes]
    graphs, options = [Data(x, y=y) for x, y in nodes], {"curvature": "identity"}
    if place == 64:
        with pytest.raises(ValueError, match=r"in two ways.*loss=F\.cross_entropy"):
            gf.self_influence(model, graphs, **options)
        options["loss"] = F.cross_entropy
    expected = torch.stack(slopes).detach().square().sum((1, 2)) / len(graphs)
    assert_close(gf.self_influence(model, graphs, **options), expected, 1e-12)


class OwnLoss(nn.Module):
    """Its loss is `function(layer, x, labels)`, which does not go through its logits."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x, labels=None):
        loss = None if labels is None else self.function(self.layer, x, labels)
        return SimpleNamespace(logits=self.layer(x), loss=loss)


@pytest.mark.parametrize(("count", "tried"), [(3, 6), (4, 8), (5, 8)])
def test_a_models_own_loss_is_tried_on_8_examples(count, tried):
    """The trial has each example twice."""
    layer, (x, y) = regression(3, count)
    model = OwnLoss(layer, lambda layer, x, y: (layer(x) - y).square().mean())
    with watching(ModelsOwnLoss, "__init__", lambda *args: len(args[2])) as sizes:
        found = gf.gradient_gram(model, {"x": x, "labels": y})
    assert_close(found, rows(layer, (x, y)) @ rows(layer, (x, y)).T, 1e-12)
    assert sizes == [tried]
    model.function = lambda layer, x, y: (layer(x) - y).square().mean().sqrt()
    with pytest.raises(ValueError, match="own loss couples the examples"):
        gf.gradient_gram(model, {"x": x, "labels": y})


@pytest.mark.parametrize("place", [7, 8, 39])
def test_an_example_with_fewer_labels_shows_how_a_loss_averages_also_past_the_first_8(place):
    """Examples that run alone count by their labels, which is not a mean over examples."""

    def sums(logits, labels):
        picked = logits.log_softmax(2).gather(2, labels.clamp_min(0)[..., None])[..., 0]
        return -(picked * (labels >= 0)).sum(1)

    def by_label(layer, x, labels):
        return sums(layer(x), labels).sum() / (labels >= 0).sum()

    def by_example(layer, x, labels):
        return (sums(layer(x), labels) / (labels >= 0).sum(1)).mean()

    layer, count = nn.Linear(2, 3).double(), max(9, place + 1)
    x, y, keep = torch.randn(count, 4, 2).double(), torch.randint(3, (count, 4)), torch.rand(count)
    y[place, 1:] = -100
    sets = {"x": x, "labels": y}, {"x": x[:1], "labels": y[:1]}, keep[None]
    recipe = RECIPE | {"batch_size": count, "control": False}
    found = gf.retrain(OwnLoss(layer, by_label), *sets, **recipe).values
    with pytest.raises(ValueError, match="mean of their losses alone"):
        gf.retrain(OwnLoss(layer, by_example), *sets, **recipe)
    (keep.double() @ sums(layer(x), y) / (y >= 0).sum()).backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert_close(found, by_label(layer, x[:1], y[:1]).detach().view(1, 1), 1e-10)


@pytest.mark.parametrize("place", [None, 15, 16])
def test_a_fit_resumes_on_items_that_differ_at_each_read_also_past_the_first_16(place, tmp_path):
    model, test, seeds = nn.Linear(2, 2), (torch.ones(1, 2), torch.tensor([0])), []

    def fit(model, data, seed):
        seeds.append(seed)
        model.bias.data[0] -= len(data)

    def values(data):
        options = {"fit": fit, "control": False, "resume_dir": tmp_path}
        return gf.retrain(model, data, test, torch.ones(3, 17), **options).values

    expected = F.cross_entropy(model(test[0]) - torch.tensor([17, 0]), test[1]).detach()
    data = Drifting(17, 2, place)
    for _ in range(2):
        assert_close(values(data), expected.expand(3, 1), 1e-5)
    assert len(seeds) == 3 + 1  # One run is taken again, to check the recipe.
    if place is None:
        with pytest.raises(ValueError, match="resume_dir"):
            values([*map(data.__getitem__, range(16)), (torch.zeros(2), 0)])


@pytest.mark.parametrize("place", around(15))
def test_training_looks_for_a_generator_of_its_own_16_examples_at_a_time(place):
    data, test = Drifting(place + 1, 2, place), (torch.ones(1, 2), torch.tensor([0]))
    with pytest.raises(ValueError, match="of its own"):
        gf.retrain(nn.Linear(2, 2), data, test, torch.ones(1, place + 1), batch_size=4, **RECIPE)


@pytest.mark.parametrize("place", around(1))
def test_an_index_knows_its_data_set_by_the_first_2_items(place):
    items = [(torch.randn(2), 0) for _ in range(3)]
    others = copy.deepcopy(items)
    others[place][0].neg_()
    assert (data_set_mark(others) == data_set_mark(items)) == (place == 2)
    assert data_set_mark(items[:2]) != data_set_mark(items)


@pytest.mark.parametrize("last", around(5))
def test_the_5_longest_gradients_of_a_shortlist_are_compared_with_the_index(last, tmp_path):
    """Three gradients change, and the median of the five decides. The scores use the new ones."""
    (model, (x, y), test), factor = regression(3, 8, 1), [1]
    places = rows(model, (x, y)).norm(dim=1).argsort(descending=True)[last - 3 : last]
    marks = x[places, 0]

    def forward(model, x):
        return model(x.where((x[:, :1] != marks.to(x)).all(1, True), factor[0] * x))

    index = gf.build_index(model, (x, y), tmp_path, forward=forward, **SQUARED)
    factor[0], changed = 3, x.index_copy(0, places, 3 * x[places])
    if last == 5:
        with pytest.raises(ValueError, match="gradients of its examples differ"):
            index.top(test, 8, train=(x, y))
    else:
        exact = rows(model, test) @ rows(model, (changed, y)).T / 8
        assert_close(index.top(test, 8, train=(x, y)).scores, exact.sort(1, True).values, 1e-12)


@pytest.mark.parametrize("count", around(16))
def test_a_shortlist_is_checked_16_examples_at_a_time(count, tmp_path):
    model, (x, y), test = regression(3, count, 1)
    index = gf.build_index(model, (x, y), tmp_path, example_bytes=64, **SQUARED)
    exact = rows(model, test) @ rows(model, (x, y)).T / count
    assert_close(index.top(test, count, train=(x, y)).scores, exact.sort(1, True).values, 1e-12)
    x[-1] += 1
    with pytest.raises(ValueError, match=rf"other data: .*\b{count - 1}\b"):
        index.top(test, count, train=(x, y))


@pytest.mark.parametrize(
    ("size", "changed", "is_seen"),
    [(511, 1, True), (512, 1, False), (512, 3, True), (512, slice(1, 4), True), (512, [], False)],
)
def test_a_monitor_watches_every_value_of_a_frozen_weight_up_to_511(size, changed, is_seen):
    """From twice 256 values on, it watches every third."""
    import peft

    layer, x = nn.Linear(size, 1, bias=False), torch.randn(4, size).double()
    config = peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, nn.Sequential(layer)).double()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-3)
    monitor = gf.Monitor(model, optimizer, reference="start")
    first = model[0].get_delta_weight("default").detach()

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        return monitor.history["distance"][-1].item()

    assert step() == pytest.approx(0)
    layer.weight.data[0, changed] += 1
    # A change that is not seen counts as part of the start.
    ends = (layer.weight + delta for delta in (first, model[0].get_delta_weight("default")))
    expected = math.nan if is_seen else layer_distance(*ends)
    with pytest.warns(UserWarning, match="frozen weight") if is_seen else contextlib.nullcontext():
        assert step() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("count", [3, 4, 5])
def test_second_derivatives_are_tried_on_4_examples(count):
    model, train, test = regression(3, count, 2)
    with watching(SecondDerivatives, "_hessian_fault", lambda *a: len(a[1])) as sizes:
        found = gf.influence_scores(model, train, test, curvature="hessian", loss=F.mse_loss)
    assert_close(found, exact_scores(model, train, test), 1e-9)
    assert set(sizes) == {min(count, 4)}


@pytest.mark.parametrize("count", around(16))
def test_the_rounding_of_the_scores_is_tried_on_16_examples(count):
    """With more inputs than examples, the curvature is singular. An unused input does no harm."""

    def scores(model, data):
        curvature = gf.fit_curvature(model, data, fisher="empirical", loss=F.mse_loss)
        options = {"curvature": curvature, "damping": 1e-40, "loss": F.mse_loss}
        return gf.influence_scores(model, data, data, **options)

    model, (x, y) = regression(2, count)
    x[:, 1] = 0
    slopes = rows(model, (x, y))[:, :1]
    with watching(Examples, "sample", lambda examples, most: min(len(examples), most)) as sizes:
        found = scores(model, (x, y))
    assert_close(found, slopes @ slopes.T / slopes.square().sum(), 1e-12)
    assert sizes == [16, 16]
    model, (x, y) = regression(40, count)
    with pytest.raises(ValueError, match="singular to rounding"):
        scores(model, (x, y))


@pytest.mark.parametrize("steps", [1, 2, 3, 12, 13])
def test_a_run_is_replayed_for_2_steps_and_one_of_over_12_is_differentiated_for_3_first(steps):
    model, step = nn.Linear(2, 3).double(), 1e-5 * torch.eye(steps).double()
    train, test = ((x.double(), y) for x, y in (zoo.labelled(n, 2) for n in (steps, 1)))
    recipe = RECIPE | {"batch_size": 1}
    with (
        watching(influence, "_derivative", lambda course, *_, **__: course.step_count) as lengths,
        watching(Course, "steps", lambda _, span=None: span) as spans,
    ):
        found = gf.training_influence(model, train, test, **recipe).scores
    less, more = (loops.plain_values(model, train, test, 1 + s, **recipe) for s in (-step, step))
    assert_close(found, (less - more) / 2e-5, 1e-7)
    assert (spans[:2], lengths[0]) == ([range(min(steps, 2))] * 2, 3 if steps > 12 else steps)
