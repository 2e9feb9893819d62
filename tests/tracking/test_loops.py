"""Tracking in plain loops, against a history that is kept by hand."""

import copy
import io
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import gengap_fast as gf
from tests.oracles import assert_close
from tests.tracking.runs import COUNT, ByHand, examples, network, numbers, train
from tests.training.runs import assert_same_bits, weights_of

pytestmark = pytest.mark.filterwarnings("error:The (monitor|probe)")


class Noisy(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        x, y = examples()[index]
        return x + 0.1 * torch.randn(6) * (torch.arange(6) > 0), int(y)


def stacked(items):
    return torch.stack([x for x, _ in items]), torch.tensor([y for _, y in items])


def by_batches():
    sampler = data.BatchSampler(data.RandomSampler(range(COUNT)), 8, False)
    return DataLoader(examples(), None, sampler=sampler)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 8, shuffle=True),
    "a last batch of one": lambda: DataLoader(examples(), 43),
    "own generator": lambda: DataLoader(
        examples(), 8, True, drop_last=True, generator=torch.Generator().manual_seed(1)
    ),
    "with repeats": lambda: DataLoader(
        examples(), 8, sampler=data.WeightedRandomSampler(torch.arange(COUNT) % 5, 60)
    ),
    "a part": lambda: DataLoader(examples(), 8, sampler=data.SubsetRandomSampler(range(5, 30))),
    "fetched by batch": by_batches,
    "own collate": lambda: DataLoader(Noisy(), 8, True, collate_fn=stacked),
    "workers": lambda: DataLoader(Noisy(), 8, True, num_workers=2, collate_fn=stacked),
    "persistent": lambda: DataLoader(Noisy(), 8, True, num_workers=1, persistent_workers=True),
}


def started(loader=None, model=None, **options):
    model = model or network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    monitor = gf.Monitor(model, optimizer, probe_every=4)
    loader = DataLoader(examples(), 8, shuffle=True) if loader is None else loader
    return model, optimizer, monitor, monitor.track(loader, **options)


def untracked(make, wrap=lambda model: model, **options):
    model = wrap(network())
    train(model, torch.optim.AdamW(model.parameters(), 0.03), make(), **options)
    return weights_of(model), torch.rand(3)


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in LOADERS), ("shuffled", {"together": 4}), ("a part", {"cast": True})],
)
def test_the_history_is_that_by_hand_and_training_keeps_its_bits(name, options):
    expected, hand = untracked(LOADERS[name], **options), ByHand()
    model, optimizer, monitor, loader = started(LOADERS[name](), validation=examples(9))
    train(model, optimizer, loader, hand, **options)
    assert_same_bits((weights_of(model), torch.rand(3)), expected)
    assert len(loader) == len(LOADERS[name]())
    hand.check(monitor.examples)


@pytest.mark.parametrize("watched", ["outer", "inner", "in place"])
@pytest.mark.parametrize("together", [1, 3])
def test_a_compiled_model(watched, together):
    def wrap(model):
        torch.compiler.reset()
        options = {"backend": "aot_eager", "fullgraph": True}
        return (
            model.compile(**options) or model
            if watched == "in place"
            else torch.compile(model, **options)
        )

    expected, hand = untracked(LOADERS["own generator"], wrap, together=together), ByHand()
    model = wrap(inner := network())
    _, optimizer, monitor, loader = started(
        LOADERS["own generator"](), model if watched == "outer" else inner
    )
    train(model, optimizer, loader, hand, together=together)
    assert_same_bits((weights_of(model), torch.rand(3)), expected)
    hand.check(monitor.examples)
    assert len(monitor.probe_history["gradient_noise"]) >= 2


def run(step_on, hand=None, epochs=2, **options):
    """`step_on(model, x, y)` gives an output and a loss."""
    model, optimizer, monitor, loader = started(**options)
    for step, (x, y) in enumerate(batch for _ in range(epochs) for batch in loader):
        rows, labels = numbers(x), y.clone() if hand else None
        output, loss = step_on(model, x, y)
        if hand:
            hand.note(step, rows, output, labels, options.get("loss", F.cross_entropy))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return monitor


def changing(change, loss=F.cross_entropy):
    return lambda model, x, y: (output := model(change(x)), loss(output, y))


def focal(output, y):
    losses = F.cross_entropy(output, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def looking_first(model, x, y):
    with torch.no_grad():
        model(x)
    model(x)
    gf.gradient_gram(model, (x, y))
    return changing(torch.clone)(model, x, y)


def twice(model, x, y):
    (first := F.cross_entropy(output := model(x), y)).backward()
    return output, F.cross_entropy(model(x), y) + first.detach()


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


@pytest.mark.parametrize(
    ("step_on", "options"),
    [
        (changing(noisy), {}),
        (changing(lambda x: x.mul_(2)), {}),
        (changing(noisy, nn.CrossEntropyLoss(label_smoothing=0.1)), {}),
        (changing(noisy, focal), {"loss": focal}),
        (changing(torch.tanh, focal), {"forward": lambda model, x: model(x.tanh())}),
        (changing(lambda x: x.double().float(), focal), {}),
        (changing(torch.clone, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]))), {}),
        (changing(torch.clone, nn.CrossEntropyLoss(label_smoothing=0.2)), {}),
        (looking_first, {}),
        (twice, {}),
    ],
    ids=[
        "augmented",
        "in place",
        "smoothed",
        "loss",
        "forward",
        "copied",
        "weighted",
        "only smoothed",
        "looks first",
        "twice",
    ],
)
def test_loops_that_keep_each_row_to_its_example(step_on, options):
    hand = ByHand()
    hand.check(run(step_on, hand, **options).examples)


def mixup(model, x, y, in_place=False):
    other = torch.arange(len(x)).roll(1)
    mixed = 0.8 * x + 0.2 * x[other]
    output = model(x.copy_(mixed) if in_place else mixed)
    return output, 0.8 * F.cross_entropy(output, y) + 0.2 * F.cross_entropy(output, y[other])


def reversed_in_place(model, x, y):
    return changing(torch.clone)(model, x.copy_(x.flip(0)), y.copy_(y.flip(0)))


def two_views(model, x, y):
    return None, sum(F.cross_entropy(model(noisy(x)), y) for _ in range(2))


def soft(items):
    x, y = stacked(items)
    hot = F.one_hot(y, 3).float()
    return 0.7 * x + 0.3 * x.flip(0), 0.7 * hot + 0.3 * hot.flip(0)


def collated(collate):
    return {"loader": DataLoader(Noisy(), 11, collate_fn=collate), "loss": F.cross_entropy}


@pytest.mark.parametrize(
    ("step_on", "options", "why"),
    [
        (mixup, dict, "mixup"),
        (lambda *args: mixup(*args, in_place=True), dict, "mixup"),
        (reversed_in_place, dict, "mixup"),
        (lambda m, x, y: changing(torch.clone)(m, x.repeat(2, 1), y.repeat(2)), dict, "views"),
        (two_views, dict, "views"),
        (lambda m, x, y: changing(torch.clone)(m, x, (y + 1) % 3), dict, "Pass its loss="),
        (changing(torch.clone, lambda o, y: F.cross_entropy(9 * o, y)), dict, "Pass its loss="),
        (changing(noisy, focal), dict, "pass the loss="),
        (changing(torch.clone), lambda: collated(soft), "collate_fn"),
        (changing(torch.clone), lambda: collated(lambda x: stacked(x[::-1])), "collate_fn"),
        (changing(torch.clone), lambda: collated(lambda x: stacked(x[1:])), "collate_fn"),
        (lambda m, x, y: changing(torch.clone)(m.forward, x, y), dict, "forward method"),
    ],
    ids=[
        *(
            "mixup",
            "mixup in place",
            "moved",
            "joined views",
            "two passes",
            "relabelled",
            "scaled",
            "unknown loss",
        ),
        *("mixed in collate", "sorted in collate", "dropped in collate", "no call"),
    ],
)
def test_what_cannot_be_told_is_said_and_not_recorded(step_on, options, why):
    with pytest.warns(UserWarning, match=f"records no examples.*{why}") as caught:
        monitor = run(step_on, **options())
    assert len(caught) == 1
    assert not monitor.examples.seen.any()
    assert monitor.examples.mean_loss.isnan().all()
    assert len(monitor.history["step"]) >= 8


@pytest.mark.parametrize("steps", [15, 16, 17, 31, 32, 33])
@pytest.mark.parametrize("classes", [3, 1 << 16, (1 << 16) + 1])
def test_steps_that_are_read_singly_and_together(steps, classes):
    model, optimizer, monitor, loader = started(DataLoader(examples(), 4), nn.Linear(6, classes))
    hand = ByHand()
    for step, (x, y) in zip(range(steps), itertools.chain(loader, loader, loader), strict=False):
        hand.note(step, numbers(x), output := model(x), y)
        F.cross_entropy(output, y).backward()
        output.detach().zero_()
        optimizer.step()
    hand.check(monitor.examples)
    monitor.close()
    hand.check(monitor.examples)


def test_labels_that_the_loop_renumbers_are_not_recorded():
    x, y = examples().tensors
    loader = DataLoader(data.TensorDataset(x, y + 1), 2)
    with pytest.warns(UserWarning, match="records no examples"):
        monitor = run(lambda m, x, y: changing(torch.clone)(m, x, y - 1), loader=loader)
    assert not monitor.examples.seen.any()


def test_an_order_that_the_first_batches_could_not_show_is_taken_back():
    x = examples().tensors[0]
    rows = data.TensorDataset(x, (torch.arange(COUNT) == 41).long())
    with pytest.warns(UserWarning, match="collate_fn"):
        monitor = run(changing(torch.clone), loader=DataLoader(rows, 2, collate_fn=reversing))
    assert not monitor.examples.seen.any()


def reversing(items):
    return stacked(items[::-1])


def test_validation_is_not_guessed_for_a_loop_that_cannot_be_read():
    with pytest.warns(UserWarning, match="records no|Pass forward=") as caught:
        monitor = run(changing(noisy, focal), validation=examples(9))
    assert len(caught) == 2
    assert not monitor.probe_history["loss"]


def test_a_run_that_diverges_says_so():
    model, optimizer, monitor, loader = started(validation=examples(9))
    train(model, optimizer, loader, epochs=1)
    model[0].weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="gradient_noise"):
        train(model, optimizer, loader, epochs=1)
    assert monitor.findings[0] == "The run diverged: by step 8 the validation loss was not finite."


def test_an_index_in_the_batch_and_a_squeezed_logit():
    x, y = examples().tensors
    loader = DataLoader(data.TensorDataset(x, (y > 0).float(), torch.arange(COUNT)), COUNT, True)

    def loss(output, y):
        return F.binary_cross_entropy_with_logits(output.squeeze(1), y)

    model, optimizer, monitor, loader = started(loader, nn.Linear(6, 1), loss=loss)
    ((inputs, targets, rows),) = loader
    loss(output := model(inputs), targets).backward()
    optimizer.step()
    assert_close(monitor.examples.mean_margin[rows], output[:, 0] * (2 * targets - 1), 1e-6)


def test_workers_that_have_started():
    next(iter(loader := LOADERS["persistent"]()))
    with pytest.raises(ValueError, match="before the loader gives"):
        started(loader)
    model, optimizer, first, loader = started(LOADERS["persistent"]())
    train(model, optimizer, loader, epochs=1)
    model, optimizer, second, loader = started(loader)
    train(model, optimizer, loader, epochs=1)
    assert first.examples.seen.tolist() == second.examples.seen.tolist() == [1] * COUNT


def test_tokens_beside_a_mask_that_the_loop_makes():
    ids = torch.randint(1, 9, (12, 5)) * (torch.arange(5) < torch.randint(2, 6, (12, 1)))
    labels = torch.randint(7, (12, 5)).masked_fill(ids == 0, -100)

    class Tagger(nn.Embedding):
        def forward(self, ids, mask):
            return super().forward(ids) * mask[..., None]

    loader, hand = DataLoader(data.TensorDataset(ids, labels), 4), ByHand(12)
    model, optimizer, monitor, loader = started(loader, Tagger(9, 7))
    for step, (x, y) in enumerate(loader):
        hand.note(step, range(4 * step, 4 * step + 4), output := model(x, x != 0), y)
        F.cross_entropy(output.mT, y).backward()
        optimizer.step()
    hand.check(monitor.examples)


def test_skipped_batches_evaluation_and_fetching_ahead():
    (model, optimizer, monitor, loader), hand, step = started(), ByHand(), 0
    for _ in range(2):
        for number, (x, y) in enumerate([*loader]):
            if number != 1:
                hand.note(step, numbers(x), output := model(x), y)
                F.cross_entropy(output, y).backward()
                optimizer.step()
                step += 1
        model.eval()
        for x, _ in loader:
            model(x)
        model.train()
    hand.check(monitor.examples)


def test_a_regression_and_one_logit():
    x, labels = examples().tensors
    for targets, loss in (
        (x[:, 1:2], F.mse_loss),
        ((labels == 1).float()[:, None], nn.BCEWithLogitsLoss()),
    ):
        loader = DataLoader(data.TensorDataset(x, targets), COUNT)
        model, _, monitor, loader = started(loader, nn.Linear(6, 1), loss=loss)
        for inputs, y in loader:
            loss(output := model(inputs), y).backward()
        found, output = monitor.examples, output.detach()
        assert_close(found.mean_loss, torch.stack([*map(loss, output, targets)]), 1e-6)
        if loss is F.mse_loss:
            assert found.mean_margin.isnan().all()
            assert (found.learned_at == -1).all()
        else:
            assert_close(found.mean_margin, (output * (2 * targets - 1))[:, 0], 1e-6)


def test_the_probes_are_those_of_the_steps_batches():
    model, optimizer, monitor, loader = started(validation=(held := examples(9)))
    batches = [*loader][:2]
    for x, y in batches:
        F.cross_entropy(model(x), y).backward()
    expected = gf.gradient_noise(model, batches)
    loss = F.cross_entropy(copy.deepcopy(model).eval()(held.tensors[0]), held.tensors[1])
    optimizer.step()
    ((step, noise),) = monitor.probe_history["gradient_noise"]
    assert_close(noise.layer_noise, expected.layer_noise, 1e-5)
    assert monitor.probe_history["loss"] == [(step, pytest.approx(loss.item()))]
    assert "a batch of 16" in monitor.findings[-1] or "step's 16" in monitor.findings[-1]
    assert list(monitor.probe()) == ["loss"]


def test_validation_is_not_guessed_where_the_loop_changes_its_inputs():
    with pytest.warns(UserWarning, match="Pass forward= to track"):
        monitor = run(changing(torch.tanh), validation=examples(9))
    assert monitor.probe_history["loss"] == []


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_restart(loads_first):
    (model, optimizer, monitor, loader), hand, file = started(), ByHand(), io.BytesIO()
    step = train(model, optimizer, loader, hand)
    torch.save(monitor.state_dict(), file)
    monitor.close()
    state, resumed = torch.load(io.BytesIO(file.getvalue())), gf.Monitor(model, optimizer)
    if loads_first:
        resumed.load_state_dict(state)
        with pytest.raises(ValueError, match="has 44 examples, and the loader's data set has 9"):
            resumed.track(DataLoader(examples(9)))
    loader = resumed.track(loader)
    if not loads_first:
        resumed.load_state_dict(state)
    train(model, optimizer, loader, hand, first_step=step)
    hand.check(resumed.examples)
    assert monitor.examples.seen.tolist() == [3] * COUNT
    assert isinstance(resumed.probe_history["gradient_noise"][0][1], gf.GradientNoise)


def test_copies_of_the_model_and_the_loader_are_not_tracked():
    model, optimizer, monitor, loader = started()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        train(other, torch.optim.SGD(other.parameters()), loader, epochs=1)
    assert len([*pickle.loads(pickle.dumps(loader))]) == len(loader)
    assert not monitor.examples.seen.any()
    monitor.close()
    train(model, optimizer, loader, epochs=1)
    assert not monitor.examples.seen.any()
    assert not model._forward_hooks


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(examples())


def test_refusals():
    model, optimizer, monitor, loader = started()
    subset = DataLoader(data.Subset(examples(), range(COUNT)[::-1]))
    for call, message in (
        (lambda: monitor.track([1]), "is a list"),
        (lambda: monitor.track(DataLoader(Stream())), "reads a stream"),
        (lambda: monitor.track(subset), "another data set"),
        (lambda: monitor.track(DataLoader(examples(), num_workers=1, in_order=False)), "in_order"),
        (lambda: monitor.track(loader, validation=iter([])), "iterator"),
        (lambda: monitor.track(loader, validation="a path"), "validation is a str"),
        (lambda: monitor.track(loader, loss=nn.MSELoss), "loss must be"),
        (lambda: gf.Monitor(model, optimizer).examples, "tracks no examples"),
        (
            lambda: gf.Monitor(model, optimizer, probes={"gradient_noise": id}).track(loader),
            "Rename",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
