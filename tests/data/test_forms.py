import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as td

from gengap_fast import gradient_gram
from tests import zoo
from tests.oracles import assert_close, loop_gram


class Items(td.Dataset):
    def __init__(self, count, item):
        self.count, self.item = count, item

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


class Stream(td.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def loader(x, y, **options):
    return td.DataLoader(td.TensorDataset(x, y), **options)


def reusing_memory(x, y):
    buffer = torch.empty(1, 6)
    return ((buffer.copy_(x[i]), y[i, None]) for i in range(len(x)))


def squeezing(items):
    return [part.squeeze() for part in td.default_collate(items)]


def shuffling(items):
    return td.default_collate(random.sample(items, len(items)))


FORMS = {
    "list": lambda x, y: [x, y],
    "arrays": lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)),
    "labels in a list": lambda x, y: (x, y.tolist()),
    "labels in a column": lambda x, y: (x, y[:, None]),
    "mapping": lambda x, y: {"input": x, "labels": y},
    "keyword inputs": lambda x, y: ({"input": x}, y),
    "positional inputs": lambda x, y: ((x,), y),
    "TensorDataset": td.TensorDataset,
    "Dataset": lambda x, y: Items(7, lambda i: (x[i].numpy(), int(y[i]))),
    "Dataset of mappings": lambda x, y: Items(
        7, lambda i: {"input": x[i].tolist(), "labels": y[i]}
    ),
    "Subset": lambda x, y: td.Subset(td.TensorDataset(x.flip(0), y.flip(0)), range(6, -1, -1)),
    "a list of pairs": lambda x, y: list(zip(x, y, strict=True)),
    "a list of mappings": lambda x, y: [
        {"input": a, "label": int(b)} for a, b in zip(x, y, strict=True)
    ],
    "a loader over a subset": lambda x, y: td.DataLoader(
        td.Subset(td.TensorDataset(x, y), range(7)), 3
    ),
    "label_ids": lambda x, y: {"input": x, "label_ids": y},
    "a column of tensors": lambda x, y: {"input": list(x), "labels": list(y)},
    "a pair of lists": lambda x, y: (list(x), y),
    "a collate_fn that squeezes": lambda x, y: loader(x, y, batch_size=7, collate_fn=squeezing),
    "a collate_fn that shuffles": lambda x, y: loader(x, y, batch_size=7, collate_fn=shuffling),
    "IterableDataset": Stream,
    "two batches": lambda x, y: [(x[:3], y[:3]), (x[3:], y[3:])],
    "an empty batch": lambda x, y: [(x[:0], y[:0]), (x, y)],
    "one-shot iterator": reusing_memory,
    "shuffled and dropping": lambda x, y: loader(x, y, batch_size=3, shuffle=True, drop_last=True),
    "workers": lambda x, y: loader(x, y, batch_size=2, num_workers=1),
    "weighted": lambda x, y: loader(x, y, sampler=td.WeightedRandomSampler([1, 9] + [1] * 5, 3)),
    "distributed": lambda x, y: loader(x, y, sampler=td.DistributedSampler(x, 2, 1)),
    "batch sampler": lambda x, y: loader(x, y, batch_sampler=[[6, 0], [3, 2, 1], [5, 4]]),
    "batches by index": lambda x, y: loader(
        x, y, batch_size=None, sampler=td.BatchSampler(td.RandomSampler(x), 3, True)
    ),
    "a loader of batches": lambda x, y: td.DataLoader(
        [(x[:3], y[:3]), (x[3:], y[3:])], batch_size=None, shuffle=True
    ),
    "a stream that drops": lambda x, y: td.DataLoader(Stream(x, y), batch_size=3, drop_last=True),
}


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_held", [True, False], ids=["held", "read again"])
def test_rows_follow_the_data_set(form, is_held, monkeypatch):
    if not is_held and form != "one-shot iterator":
        monkeypatch.setattr("gengap_fast.data.reading.room_for_data", lambda *_: 0)
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    assert_close(gradient_gram(model, FORMS[form](x, y)), loop_gram(model, x, y), 1e-12)


@pytest.mark.parametrize("sampler", [td.SubsetRandomSampler([5, 1, 2]), [5, 1, 2]])
def test_a_subset_sampler_comes_in_ascending_order(sampler):
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    gram = gradient_gram(model, loader(x, y, batch_size=2, sampler=sampler))
    assert_close(gram, loop_gram(model, x[[1, 2, 5]], y[[1, 2, 5]]), 1e-12)


def test_each_example_is_one_fixed_draw():
    generator, drawn = np.random.default_rng(0), []

    def augmented(index):
        drawn.append(torch.tensor(generator.normal(size=6)) + random.random() + torch.rand(()))
        return drawn[-1], index % 3

    model = zoo.mlp().double()
    gram = gradient_gram(model, Items(9, augmented), max_memory=4000)
    assert_close(gram, loop_gram(model, torch.stack(drawn), torch.arange(9) % 3), 1e-12)


def test_ragged_examples_with_and_without_a_collate_function():
    def pooled(net, x):
        return net.b((net.a(x).tanh() * x.any(2, keepdim=True)).sum(1))

    def padded(items):
        inputs, labels = zip(*items, strict=True)
        return pad_sequence(inputs, batch_first=True), torch.tensor(labels)

    model = zoo.Net(pooled, a=nn.Linear(20, 20), b=nn.Linear(20, 3)).double()
    items = [(torch.randn(length, 20), length % 3) for length in (2, 5, 1, 1, 30, 3, 4)]
    expected = loop_gram(model, *padded(items))
    assert_close(gradient_gram(model, td.DataLoader(items, 2, collate_fn=padded)), expected, 1e-12)
    assert_close(gradient_gram(model, Items(7, items.__getitem__)), expected, 1e-12)


def test_images_of_different_sizes():
    pool = [nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(nn.Conv2d(8, 30, 3, 2, 1), *pool, nn.Linear(30, 3)).double()
    batches = [zoo.labelled(2, 8, *size) for size in ((3, 6), (5, 2))]
    expected = torch.cat(
        [torch.cat([gradient_gram(model, a, b) for b in batches], 1) for a in batches]
    )
    assert_close(expected[2:, 2:], loop_gram(model, *batches[1]), 1e-12)
    assert_close(gradient_gram(model, batches), expected, 1e-12)


def test_text_and_flags_reach_the_model():
    def forward(model, inputs):
        lengths = torch.tensor([[len(text)] for text in inputs["text"]]).double()
        return model(torch.as_tensor(inputs["scale"]).view(-1, 1) * lengths)

    model = nn.Linear(1, 1).double()
    gram = gradient_gram(model, {"text": ["a", "bcd"], "scale": 2}, of="output", forward=forward)
    assert gram.tolist() == [[5, 13], [13, 37]]
    rows = [{"text": text, "scale": 2} for text in ("a", "a", "a", "bcd")]
    for data in (rows, td.DataLoader(rows, 3)):
        assert torch.equal(gradient_gram(model, data, of="output", forward=forward)[2:, 2:], gram)


class Rescaling(td.DataLoader):
    def __iter__(self):
        return ((x / 3, y) for x, y in super().__iter__())


class EveryOther(td.SequentialSampler):
    def __iter__(self):
        return iter(range(0, len(self.data_source), 2))


def test_subclasses_that_iterate_in_their_own_way():
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    rescaled = Rescaling(td.TensorDataset(x, y), 2)
    assert_close(gradient_gram(model, rescaled), loop_gram(model, x / 3, y), 1e-12)
    halved = loader(x, y, sampler=EveryOther(x))
    assert_close(gradient_gram(model, halved), loop_gram(model, x[::2], y[::2]), 1e-12)


def test_position_ids_with_one_row_for_all():
    model = zoo.Net(lambda net, x, position_ids=2: net.a(x * position_ids), a=zoo.mlp()).double()
    x, y = zoo.labelled(7, 6)
    data = {"x": x, "position_ids": torch.full((1, 6), 2), "labels": y}
    assert_close(gradient_gram(model, data), loop_gram(model, x, y), 1e-12)


class Shifting(td.Sampler):
    start = 0

    def __iter__(self):
        self.start += 1
        return iter([0, self.start])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, y: (x[:0], y[:0]), "data is empty"),
        (lambda x, y: [], "data is empty"),
        (lambda x, y: loader(x[:0], y[:0]), "data is empty"),
        (lambda x, y: (x, y[:5]), "inputs of length 7 and targets of length 5"),
        (lambda x, y: {"a": x, "b": x[:2]}, "inputs of length 2 and 7"),
        (lambda x, y: (x, x, y), "3 parts"),
        (lambda x, y: td.TensorDataset(x, x, y), "3 parts"),
        (lambda x, y: [(y, y), (y, y), (y, y)], "collate_fn=.*batch_size=None"),
        (lambda x, y: [([row, row], 0) for row in x], r"spread as its arguments.*forward="),
        (lambda x, y: {"input": x, "text": ["a"] * 7, "label": y}, r"'text'.*forward="),
        (lambda x, y: iter([((x.flatten(), y), y)]), "pass the DataLoader itself"),
        (lambda x, y: {"input": [[1.0], [1.0, 2.0]], "labels": [0]}, "one row for each"),
        (lambda x, y: Rescaling(td.TensorDataset(x, y), shuffle=True), r"list\(loader\)"),
        (lambda x, y: (x.to_sparse(), y), "sparse"),
        (lambda x, y: 3, "data is a int"),
        (lambda x, y: "train.pt", "data is a str"),
        (lambda x, y: loader(x, y, sampler=Shifting()), "other examples each time"),
        (lambda x, y: td.DataLoader(x, 2, collate_fn=lambda b: torch.stack(b, 1)), "first axis"),
    ],
)
def test_bad_data(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradient_gram(zoo.mlp(), build(*zoo.labelled(7, 6)))


@pytest.mark.parametrize("lengths", [(4, 9, 7), (2, 3, 3, 3)])
def test_a_list_that_could_be_sequences_or_batches(lengths):
    model, entries = zoo.mlp().double(), [zoo.labelled(length, 6) for length in lengths]
    with pytest.raises(ValueError, match=r"collate_fn=.*DataLoader\(data, batch_size=None\)"):
        gradient_gram(model, entries)
    by_row = loop_gram(model, *map(torch.cat, zip(*entries, strict=True)))
    for batches in (td.DataLoader(entries, batch_size=None), iter(entries)):
        assert_close(gradient_gram(model, batches), by_row, 1e-12)
    means = torch.block_diag(*(torch.full((1, n), 1 / n, dtype=torch.float64) for n in lengths))
    found = gradient_gram(model, entries, collate_fn=td.default_collate)
    assert_close(found, means @ by_row @ means.T, 1e-12)


def test_uneven_batches_that_cannot_be_examples():
    model = nn.Sequential(nn.Flatten(), zoo.mlp()).double()
    entries = [zoo.labelled(length, 2, 3) for length in (4, 9, 7)]
    expected = loop_gram(model, *map(torch.cat, zip(*entries, strict=True)))
    assert_close(gradient_gram(model, entries), expected, 1e-12)


def test_the_advice_for_an_index_in_each_example():
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    data = Items(7, lambda k: (x[k], y[k], k))
    with pytest.raises(ValueError, match=r"item\[:2\]"):
        gradient_gram(model, data)
    found = gradient_gram(
        model, data, collate_fn=lambda items: td.default_collate([item[:2] for item in items])
    )
    assert_close(found, loop_gram(model, x, y), 1e-12)
