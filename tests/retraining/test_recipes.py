"""The built-in loop against a plain one on the same batches."""

import copy
import random

import numpy as np
import pytest
import timm.scheduler
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import WeightedRandomSampler

import gengap_fast as gf
from gengap_fast.common.randomness import seed_all
from gengap_fast.data.draws import Draws
from tests import zoo
from tests.data.test_forms import Items
from tests.oracles import assert_close
from tests.retraining.loops import OPTIMIZERS

pytestmark = pytest.mark.host_only("the plain loop draws its dropout masks on the CPU")
CLASS_WEIGHTS = torch.tensor([0.2, 1, 5], dtype=torch.float64)
RUN = {"optimizer": OPTIMIZERS["sgd"], "epochs": 3, "batch_size": 4}


def focal(logits, labels):
    own = F.cross_entropy(logits, labels, reduction="none")
    return (1 - own.detach().neg().exp()) ** 2 * own


def unreduced(**options):
    return lambda logits, labels: F.cross_entropy(logits, labels, reduction="none", **options)


# A loss, and each example's share of it.
LOSSES = {
    "default": (None, lambda o, y: unreduced()(o, y) / len(y)),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), unreduced()),
    "weighted": (
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        lambda o, y: unreduced(weight=CLASS_WEIGHTS)(o, y) / CLASS_WEIGHTS[y].sum(),
    ),
    "smoothed": (
        unreduced(label_smoothing=0.2),
        lambda o, y: unreduced(label_smoothing=0.2)(o, y) / len(y),
    ),
    "focal": (lambda o, y: focal(o, y).mean(), lambda o, y: focal(o, y) / len(y)),
}
# A scheduler, and what it counts if that needs no saying.
SCHEDULES = {
    "none": (None, None),
    "warm-up": (lambda o: schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 4)), None),
    "cosine over the epochs": (lambda o: schedulers.CosineAnnealingLR(o, 3), "epoch"),
    "cosine over more": (lambda o: schedulers.CosineAnnealingLR(o, 4), None),
    "milestones": (lambda o: schedulers.MultiStepLR(o, [1, 3]), "epoch"),
    "late milestones": (lambda o: schedulers.MultiStepLR(o, [1, 7]), None),
    "exponential": (lambda o: schedulers.ExponentialLR(o, 0.7), "epoch"),
    "cyclic": (lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False), "batch"),
    "plateau": (lambda o: schedulers.ReduceLROnPlateau(o, patience=0, threshold=0.1), "epoch"),
}


def plain_loop(
    start, data, weights, shares, optimizer, scheduler=None, unit=None, clip=None, frozen=()
):
    model = copy.deepcopy(start).train()
    for name in frozen:
        model.get_submodule(name).eval()
    optimizer = optimizer(list(model.parameters()))
    scheduler = scheduler and scheduler(optimizer)

    def schedule(now, loss):
        if scheduler and now == unit:
            scheduler.step(*[loss] * isinstance(scheduler, schedulers.ReduceLROnPlateau))

    for epoch in range(3):
        generator, losses = np.random.default_rng([0, 3, epoch]), []
        batches = torch.from_numpy(generator.permutation(len(data))).split(4)
        seeds, draw = generator.integers(1 << 32, size=len(batches)), generator.integers(1, 1 << 24)
        for rows, seed in zip(batches, seeds, strict=True):
            items = [seed_all(Draws().seed_for(k, int(draw))) or data[k] for k in rows.tolist()]
            x, y = torch.utils.data.default_collate(items)
            torch.manual_seed(int(seed))
            optimizer.zero_grad()
            (loss := weights[rows].double() @ shares(model(x), y)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            losses.append(loss.item())
            schedule("batch", losses[-1])
        schedule("epoch", np.mean(losses))
    return model.eval()


def first_logit(runs, x):
    return torch.stack([run(x)[:, 0].detach() for run in runs])


@pytest.mark.parametrize("seed", range(30))
def test_any_recipe_is_that_of_a_plain_loop(seed):
    choose, (x, y) = random.Random(seed).choice, zoo.labelled(11, 3)
    norm, dropout = choose([nn.BatchNorm1d(5), nn.Identity()]), nn.Dropout(choose([0, 0.3]))
    start = nn.Sequential(
        nn.Linear(3, 5, False), norm, nn.GELU(), dropout, nn.Linear(5, 3)
    ).double()
    x, noise = x.double(), choose([0, 0.3])
    data = Items(11, lambda k: (x[k] + noise * (torch.randn(3) + random.random()), y[k]))
    (loss, shares), (scheduler, unit) = (choose(list(own.values())) for own in (LOSSES, SCHEDULES))
    optimizer, clip = choose(list(OPTIMIZERS.values())), choose([None, 0.3])
    frozen, said = choose([(), (), ("1",), ("1", "3")]), choose([None, "batch", "epoch"])
    recipe = RUN | {"optimizer": optimizer, "scheduler": scheduler, "clip": clip, "loss": loss}
    recipe |= {"stay_in_eval": frozen or None, "of": 0}
    keep = torch.cat([torch.ones(1, 11), torch.rand(1, 11), torch.rand(1, 11) > 0.3])
    if scheduler and not unit:
        with pytest.raises(ValueError, match="scheduler_step="):
            gf.retrain(start, data, x[:2], keep, **recipe)
        said = said or "batch"
    recipe["scheduler_step"] = said

    def plain(rows):
        options = optimizer, scheduler, said or unit, clip, frozen
        return first_logit([plain_loop(start, data, w, shares, *options) for w in rows], x[:2])

    found = gf.retrain(start, data, x[:2], keep, control=False, **recipe)
    assert_close(found.values, plain(keep), 1e-9)
    if seed % 2:
        nudge, derivative = (
            1e-6 * torch.randn(11).double(),
            gf.training_influence(start, data, x[:2], **recipe),
        )
        less, more = plain([1 - nudge, 1 + nudge])
        assert_close(nudge @ derivative.scores, (less - more) / 2, 1e-5)
        assert_close(first_logit([derivative.model], x[:2]), found.values[:1], 1e-9)


class Tagger(nn.Module):
    """Its own loss may have a penalty on the logits, or on a hidden layer."""

    def __init__(self, penalized=None, norm=None):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)
        self.norm, self.penalized = norm or nn.Identity(), penalized

    def forward(self, input_ids, labels=None):
        hidden = self.norm(self.table(input_ids).mT).mT.tanh()
        result = {"logits": (logits := self.head(hidden))}
        if labels is not None:
            result["loss"] = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
            if self.penalized and (self.training or self.penalized != "hidden, in training"):
                penalized = logits if self.penalized == "logits" else hidden
                result["loss"] = result["loss"] + penalized.square().mean()
        return result


def full_batch_steps(start, loss_of):
    model = copy.deepcopy(start)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("kind", ["own", "default", "weighted", "sum"])
def test_a_mean_over_tokens_is_that_of_the_padded_batch(kind, is_ragged):
    start, ids, lengths = Tagger().double(), torch.randint(9, (4, 5)), [5, 2, 2, 4]
    labels = (ids % 3).masked_fill(torch.arange(5) >= torch.tensor(lengths)[:, None], -100)
    options = {"weighted": {"weight": CLASS_WEIGHTS}, "sum": {"reduction": "sum"}}.get(kind, {})
    rows = [(ids[k, :n], labels[k, :n]) for k, n in enumerate(lengths if is_ragged else [5] * 4)]
    if kind == "own":
        rows = [{"input_ids": x, "labels": y} for x, y in rows]
    loss = (lambda logits, y: F.cross_entropy(logits.mT, y, **options)) if options else None
    keep = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0.5]]).double()

    def loss_of(model, weights):
        each = F.cross_entropy(
            model(ids)["logits"].mT, labels, options.get("weight"), reduction="none"
        )
        sizes = options.get("weight", torch.ones(3))[labels[labels >= 0]]
        return weights @ each.sum(1) / (1 if kind == "sum" else sizes.sum())

    found = gf.retrain(start, Items(4, rows.__getitem__), ids, keep, loss=loss, of=0, **RUN).values
    runs = [full_batch_steps(start, lambda model, w=w: loss_of(model, w)) for w in keep]
    assert_close(found, torch.stack([run(ids)["logits"][:, 0, 0].detach() for run in runs]), 1e-9)


@pytest.mark.parametrize(
    ("penalized", "has_norm"),
    [("logits", False), ("logits", True), ("hidden", False), ("hidden, in training", False)],
)
def test_an_own_loss_with_a_penalty(penalized, has_norm):
    start = Tagger(penalized, nn.BatchNorm1d(4) if has_norm else None).double()
    data = {"input_ids": (ids := torch.randint(9, (4, 5))), "labels": ids % 3}
    # With batch norm, an example that is left out still counts in the statistics.
    count = 4 if has_norm else 2
    kept = {name: column[:count] for name, column in data.items()}
    plain = full_batch_steps(start, lambda model: model(**kept)["loss"] * count / 4)
    found = gf.retrain(start, data, ids, [torch.arange(4) < count], of=0, **RUN).values
    assert_close(found[0], plain(ids)["logits"][:, 0, 0].detach(), 1e-9)


def test_losses_that_have_no_shares_are_refused():
    data = {"input_ids": (ids := torch.randint(9, (4, 5))), "labels": ids % 3}
    with pytest.raises(ValueError, match=r"own loss .* batch norm .* fit="):
        gf.retrain(Tagger("hidden", nn.BatchNorm1d(4)), data, data, torch.ones(1, 4), **RUN)
    rows = Items(4, lambda k: (ids[k, k:], ids[k, k:] % 3))
    with pytest.raises(ValueError, match=r"differ in shape.*fit="):
        gf.retrain(
            Tagger(), rows, rows, torch.ones(1, 4), loss=lambda o, y: focal(o.mT, y).mean(), **RUN
        )


CALLS = {
    "retrain": lambda model, data, **own: gf.retrain(model, data, data, torch.ones(1, 12), **own),
    "training_influence": lambda model, data, **own: gf.training_influence(
        model, data, data, **own
    ),
    "twin_runs": lambda model, data, **own: gf.twin_runs(model, data, data, **own),
    "randomization_test": lambda model, data, **own: gf.randomization_test(
        model, data, data, **own
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_part_in_eval_mode_is_asked_about_where_it_matters(call):
    seen, data = set(), zoo.labelled(12, 3)

    def noting(net, x):
        if net.training:
            seen.add((net.trunk[1].training, torch.get_float32_matmul_precision()))
        return net.head(net.trunk(x))

    def built(layer):
        trunk = nn.Sequential(nn.Linear(3, 3), layer).eval()
        return zoo.Net(noting, trunk=trunk, head=nn.Linear(3, 3))

    for layer in (nn.BatchNorm1d(3), nn.Dropout()):
        with pytest.raises(ValueError, match=r"\('trunk'\).*model.train\(\).*stay_in_eval="):
            call(built(layer), data, **RUN)
    torch.set_float32_matmul_precision("high")
    try:
        for model, options, is_training in (
            (built(nn.Tanh()), {}, True),
            (built(nn.Dropout()).eval(), {}, True),
            (built(nn.Dropout()).train(), {"stay_in_eval": "tr*k"}, False),
        ):
            seen.clear()
            call(model, data, **RUN, **options)
            assert (is_training, "highest") in seen
            assert seen <= {(is_training, "highest"), (False, "highest")}
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("call", ["twin_runs", "randomization_test"])
@pytest.mark.parametrize("form", ["Dataset", "stream", "workers"])
@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_each_epoch_has_a_new_draw(call, form):
    seen = []

    def noting(net, x):
        seen.extend(x[:, 0].tolist() * net.training)
        return net.a(x)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (items[k] for k in range(12))

    items = Items(12, lambda k: (torch.rand(3), k % 3))
    forms = {"stream": Stream(), "workers": torch.utils.data.DataLoader(items, num_workers=1)}
    options = {"rates": [0], "rademacher_draws": 0} if call != "twin_runs" else {"swaps": [(3, 3)]}
    result = CALLS[call](
        zoo.Net(noting, a=nn.Linear(3, 3)), forms.get(form, items), **RUN, **options
    )
    if call == "twin_runs":
        assert len(set(seen)) > 12
        assert not result.distance.any()
    else:
        assert len(set(seen)) == 36


def test_augmentation_that_cannot_be_seeded_is_refused():
    own = random.Random(0)
    data = Items(12, lambda k: (torch.full((3,), own.random()), k % 3))
    with pytest.raises(ValueError, match=r"generator .* of its own.*fit="):
        CALLS["retrain"](nn.Linear(3, 3), data, **RUN)


def test_a_weighted_sampler_is_refused():
    data, sampler = (
        Items(12, lambda k: (torch.ones(3), k % 3)),
        WeightedRandomSampler(range(12), 12),
    )
    with pytest.raises(ValueError, match=r"weighted sampler.*fit="):
        CALLS["retrain"](nn.Linear(3, 3), torch.utils.data.DataLoader(data, sampler=sampler), **RUN)


def test_twins_are_clipped():
    model, data = nn.Linear(3, 3), zoo.labelled(12, 3)
    twins = gf.twin_runs(model, data, data, swaps=[(0, 1)], clip=1e-3, **RUN)
    # Each of the nine steps moves a run by at most the rate times the norm.
    assert 0 < twins.euclidean[0, -1] <= 2 * 9 * 0.1 * 1e-3


@pytest.mark.parametrize(("by_epoch", "horizon"), [(True, 3), (False, 9)])
def test_a_scheduler_of_timm(by_epoch, horizon):
    model, data = nn.Linear(3, 3).double(), zoo.labelled(12, 3)
    found = CALLS["retrain"](
        model,
        data,
        scheduler=lambda o: timm.scheduler.CosineLRScheduler(o, horizon, t_in_epochs=by_epoch),
        **RUN,
    )
    own = {"scheduler": lambda o: schedulers.CosineAnnealingLR(o, horizon)}
    expected = CALLS["retrain"](
        model, data, scheduler_step="epoch" if by_epoch else "batch", **own, **RUN
    )
    assert_close(found.values, expected.values, 1e-10)


@pytest.mark.parametrize("options", [{}, {"cache_enabled": True}])
def test_a_models_own_autocast_sees_the_weights_move(options):
    def mixed(model, x):
        with torch.autocast("cpu", **options):
            return model(x).float()

    start, (x, y) = nn.Linear(3, 3), zoo.labelled(4, 3)
    plain = full_batch_steps(start, lambda model: F.cross_entropy(mixed(model, x), y))
    found = gf.retrain(start, (x, y), x, [[1] * 4], of=0, forward=mixed, **RUN).values[0]
    assert_close(found, mixed(plain, x)[:, 0].detach().double(), 0.02)
