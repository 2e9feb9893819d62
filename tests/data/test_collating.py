"""Examples that are no rows of a tensor, against a loop that collates each of them alone."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

import gengap_fast as gf
from tests import zoo
from tests.oracles import assert_close

LENGTHS = [1, 5, 2, 5, 1, 3, 2, 5]
RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 3}


def gram_of_losses(model, losses):
    parameters = list(model.eval().parameters())
    grads = (torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses)
    rows = torch.stack([torch.cat([g.flatten() for g in parts]) for parts in grads])
    return rows @ rows.T


def tokens():
    return [(torch.randint(1, 9, (length,)), k % 3) for k, length in enumerate(LENGTHS)]


def labels(items):
    return torch.tensor([y for _, y in items])


def longest_first(items):
    return sorted(items, key=lambda item: -len(item[0]))


def pad_sorted(items):
    items = longest_first(items)
    return rnn.pad_sequence([x for x, _ in items], True), labels(items)


def pack_sorted(items):
    items = longest_first(items)
    return rnn.pack_sequence([x for x, _ in items]), labels(items)


def with_offsets(items):
    offsets = torch.tensor([0, *(len(x) for x, _ in items[:-1])]).cumsum(0)
    return (torch.cat([x for x, _ in items]), offsets), labels(items)


def time_first(items):
    return rnn.pad_sequence([x for x, _ in items]), labels(items)


def tags_time_first(items):
    ids = rnn.pad_sequence([x for x, _ in items])
    return ids, ids % 3


@dataclasses.dataclass
class Padded:
    ids: torch.Tensor


def last_state(net, packed):
    return net.rnn(packed._replace(data=net.table(packed.data)))[1][0]


def flat_cross_entropy(output, targets):
    assert output.ndim == 3
    return F.cross_entropy(output.flatten(0, 1), targets.flatten())


# A mean over positions shows any padding.
KINDS = {
    "sorted and padded": (pad_sorted, lambda net, ids: net.table(ids).mean(1)),
    "sorted and packed": (pack_sorted, last_state),
    "bags": (with_offsets, lambda net, ids, at: F.embedding_bag(ids, net.table.weight, at)),
    "time first": (time_first, lambda net, ids: net.table(ids).mean(0)),
    "tags with time first": (tags_time_first, lambda net, ids: net.table(ids), flat_cross_entropy),
    "tuples of examples": (
        lambda items: tuple(zip(*items, strict=True)),
        lambda net, texts: torch.stack([net.table(ids).mean(0) for ids in texts]),
    ),
    "an object of its own": (
        lambda items: (Padded(pad_sorted(items)[0]), pad_sorted(items)[1]),
        lambda net, batch: net.table(batch.ids).mean(1),
    ),
}


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 1])
def test_any_collate_function(kind, workers, monkeypatch):
    (collate, run, *given), items = KINDS[kind], tokens()
    model, loss = (
        zoo.Net(run, table=nn.Embedding(9, 3), rnn=nn.GRU(3, 3)).double(),
        next(iter(given), None),
    )
    losses = (
        (loss or F.cross_entropy)(model(*x) if kind == "bags" else model(x), torch.as_tensor(y))
        for x, y in (collate([item]) for item in items)
    )
    expected = gram_of_losses(model, losses)
    if workers:
        monkeypatch.setattr("gengap_fast.data.reading.room_for_data", lambda *_: 0)
    loader = DataLoader(items, 3, True, collate_fn=collate, num_workers=workers)
    assert_close(gf.gradient_gram(model, loader, loss=loss), expected, 1e-12)
    options = {"collate_fn": collate, "loss": loss, "curvature": "identity"}
    assert_close(gf.influence_scores(model, items, items, **options) * 8, expected, 1e-12)


def test_a_collate_function_may_take_its_items_apart_and_draw_at_random():
    def collate(items):
        targets = torch.tensor([item.pop("class") for item in items])
        x = torch.stack([item["x"].mul_(2) for item in items])
        return x + torch.rand(x.shape), targets

    model, items = nn.Linear(4, 3), [{"x": torch.randn(4), "class": k % 3} for k in range(6)]
    before, sizes = copy.deepcopy(items), []
    model.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    first = gf.gradient_gram(model, items, collate_fn=collate)
    assert torch.equal(first, gf.gradient_gram(model, DataLoader(items, 4, collate_fn=collate)))
    torch.testing.assert_close(items, before)
    assert max(sizes) == 6


def test_detection_targets():
    def loss(output, targets):
        pairs = zip(output, targets, strict=True)
        return torch.stack([(row - own["boxes"]).square().sum() for row, own in pairs]).mean()

    def run(net, images):
        return torch.stack([net.conv(image).mean((1, 2)) for image in images])

    model = zoo.Net(run, conv=nn.Conv2d(3, 4, 2)).double()
    items = [(torch.randn(3, 3 + k % 2, 4).double(), {"boxes": torch.rand(k, 4)}) for k in range(5)]
    expected = gram_of_losses(model, (loss(model([x]), [y]) for x, y in items))
    loader = DataLoader(items, 2, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    assert_close(gf.gradient_gram(model, loader, loss=loss), expected, 1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("level", ["graph", "node"])
def test_graphs(level):
    from torch_geometric import data, loader
    from torch_geometric import nn as layers

    def run(net, graphs):
        nodes = net.head(net.conv(graphs.x, graphs.edge_index).tanh())
        assert graphs.x.dtype == torch.float64
        sizes.append(graphs.num_graphs)
        return layers.global_mean_pool(nodes, graphs.batch) if level == "graph" else nodes

    model, sizes = zoo.Net(run, conv=layers.GCNConv(4, 5), head=nn.Linear(5, 3)).double(), []
    graphs = [
        data.Data(
            torch.randn(n, 4).double(),
            torch.randint(n, (2, 6)),
            y=torch.randint(3, (1 if level == "graph" else n,)),
        )
        for n in range(2, 9)
    ]
    alone = (data.Batch.from_data_list([graph]) for graph in graphs)
    expected = gram_of_losses(model, (F.cross_entropy(model(one), one.y) for one in alone))
    forms = graphs, loader.DataLoader(graphs, 3, True), list(loader.DataLoader(graphs, 3))
    for form in (*forms, data.Batch.from_data_list(graphs)):
        assert_close(gf.gradient_gram(model, form), expected, 1e-12)
    assert max(sizes) == (7 if level == "graph" else 1)
    scores = gf.influence_scores(model, graphs, graphs, loss=F.cross_entropy)
    assert_close(scores, gf.influence_scores(model, graphs, graphs, batch_size=1), 1e-8)
    assert gf.twin_runs(model, graphs, graphs, swaps=[(1, 2)], **RECIPE).euclidean[0, -1] > 0


def small_bert():
    sizes = {"vocab_size": 9, "dim": 4, "hidden_dim": 8, "max_position_embeddings": 6}
    config = transformers.DistilBertConfig(n_layers=1, n_heads=2, num_labels=3, **sizes)
    return transformers.DistilBertForSequenceClassification(config).double().eval()


def test_text_as_hugging_face_holds_it():
    import datasets
    import pandas

    model, items = small_bert(), tokens()
    expected = gram_of_losses(
        model, (model(x[None], labels=torch.tensor([y])).loss for x, y in items)
    )
    columns = {"input_ids": [x.tolist() for x, _ in items], "label": [y for _, y in items]}
    table = datasets.Dataset.from_dict(columns)
    for form in (
        columns,
        transformers.BatchEncoding(columns),
        {name: pandas.Series(column) for name, column in columns.items()},
        {name: table[name] for name in columns},
        (columns["input_ids"], columns["label"]),
        table,
        table.with_format("torch"),
        table.to_iterable_dataset(),
        table.to_list(),
        DataLoader(table, 3, collate_fn=transformers.default_data_collator),
    ):
        assert_close(gf.gradient_gram(model, form), expected, 1e-9)
    with pytest.raises(TypeError, match="splits 'train', 'test'"):
        gf.gradient_gram(model, table.train_test_split())


def test_rows_of_a_language_model():
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_positions=6)
    model, texts = (
        transformers.GPT2LMHeadModel(config).eval(),
        [x for x, _ in tokens() if len(x) > 1],
    )
    expected = gram_of_losses(model, (model(x[None], labels=x[None]).loss for x in texts))
    for rows in (texts, [x.tolist() for x in texts]):
        data = [{"input_ids": ids, "labels": ids} for ids in rows]
        assert_close(gf.gradient_gram(model, data), expected, 1e-4)


def test_a_model_whose_own_loss_takes_label():
    class Own(nn.Linear):
        def forward(self, x, label):
            return {"loss": F.cross_entropy(2 * super().forward(x), label)}

    model, (x, y) = Own(4, 3), zoo.labelled(5, 4)
    expected = gram_of_losses(model, (model(x[k, None], y[k, None])["loss"] for k in range(5)))
    assert_close(gf.gradient_gram(model, {"x": x, "label": y}), expected, 1e-5)


def test_an_image_folder_with_augmentation_and_a_memory_map(tmp_path):
    from PIL import Image
    from torchvision import datasets, transforms

    for k, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(6, 5, 5, 3), dtype="u1")
    ):
        (tmp_path / f"class {k % 2}").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"class {k % 2}" / f"{k}.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(27, 2))
    crop = transforms.Compose([transforms.RandomCrop(3), transforms.ToTensor()])
    folder = datasets.ImageFolder(tmp_path, crop)
    first = gf.gradient_gram(model, folder)
    torch.rand(1)
    assert torch.equal(first, gf.gradient_gram(model, DataLoader(folder, 4, shuffle=True)))
    with pytest.raises(AttributeError, match=r"list of 2 like a Image.*collate_fn="):
        gf.gradient_gram(model, datasets.ImageFolder(tmp_path))

    x, y = torch.randn(6, 27), torch.arange(6) % 2
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert torch.equal(gf.gradient_gram(model, (mapped, y)), gf.gradient_gram(model, (x, y)))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(reduction="sum")])
def test_experiments_train_on_ragged_examples_as_on_padded_ones(loss):
    def run(net, ids):
        return net.table(ids).sum(1) / (ids > 0).sum(1, keepdim=True)

    model, items = zoo.Net(run, table=nn.Embedding(9, 3, padding_idx=0)).double(), tokens()
    padded = rnn.pad_sequence([x for x, _ in items], True), labels(items)
    for call, name in ((gf.twin_runs, "euclidean"), (gf.randomization_test, "curve")):
        ragged, plain = (
            getattr(call(model, d, d, loss=loss, **RECIPE), name) for d in (items, padded)
        )
        torch.testing.assert_close(ragged, plain, equal_nan=True)
        assert plain.nan_to_num().any()
    with pytest.raises(ValueError, match="batch norm"):
        gf.twin_runs(nn.Sequential(model, nn.BatchNorm1d(3).double()), items, items, **RECIPE)


class Dotted(dict):
    def __getattr__(self, key):
        return self[key] if key in self else object.__getattribute__(self, key)


class Table(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.item(index)


class ByChunks(Table):
    __getitem__ = None

    def __getitems__(self, indices):
        return self.item(indices)


def popping(items):
    y = torch.tensor([item.pop("label") for item in items])
    return torch.stack([item["x"] for item in items]), y


def halving(items):
    for x, _ in items:
        x /= 2
    rows = items[0][0][None] if len(items) == 1 else np.stack([x for x, _ in items])
    return torch.from_numpy(rows), labels(items)


def only_one(items):
    (item,) = items
    return item


def stretch(_):
    torch.utils.data.get_worker_info().dataset.item = lambda k: (X[k], Y[k])


X, Y = torch.linspace(-1, 1, 32, dtype=torch.float64).view(8, 4).sin(), torch.arange(8) % 3
LOADERS = {
    "pop": lambda: DataLoader(
        [transformers.BatchEncoding({"x": x, "label": int(y)}) for x, y in zip(X, Y, strict=True)],
        4,
        collate_fn=popping,
    ),
    "attributes": lambda: DataLoader(
        Table(lambda k: Dotted(x=X[k], y=Y[k])),
        4,
        collate_fn=lambda items: torch.utils.data.default_collate([(e.x, e.y) for e in items]),
    ),
    "writes": lambda: DataLoader(Table(lambda k: (2 * X[k].numpy(), Y[k])), 4, collate_fn=halving),
    "one": lambda: DataLoader(Table(lambda k: (X[k, None], Y[k, None])), 1, collate_fn=only_one),
    "chunks": lambda: DataLoader(ByChunks(lambda ks: [(X[k], Y[k]) for k in ks]), 4),
    "joined": lambda: DataLoader(ByChunks(lambda ks: (X[ks], Y[ks])), 4, collate_fn=lambda b: b),
    "worker": lambda: DataLoader(
        Table(lambda k: (0 * X[k], Y[k])), 4, num_workers=1, worker_init_fn=stretch
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_loaders_as_people_write_them(kind):
    model = nn.Linear(4, 3).double()
    expected = gram_of_losses(
        model, (F.cross_entropy(model(x), y) for x, y in zip(X, Y, strict=True))
    )
    assert_close(gf.gradient_gram(model, LOADERS[kind]()), expected, 1e-12)


@pytest.mark.parametrize(
    "collate", [only_one, lambda items: tuple(map(torch.cat, zip(*items, strict=True)))]
)
def test_an_item_with_several_rows_is_not_taken_for_one_example(collate):
    model = nn.Linear(4, 3).double()
    loader = DataLoader([(X[:4], Y[:4]), (X[4:], Y[4:])], collate_fn=collate)
    with pytest.raises(ValueError, match=r"4 rows.*pass list\(loader\)"):
        gf.gradient_gram(model, loader)
    assert_close(gf.gradient_gram(model, list(loader)), gf.gradient_gram(model, (X, Y)), 1e-12)


def test_a_list_of_batches_with_a_misfit_is_not_taken_for_examples():
    batches = [((X[:4], torch.eye(3)), Y[:4]), ((X[4:], torch.eye(3)), Y[4:])]
    with pytest.raises(ValueError, match="could be examples, or batches with a tensor"):
        gf.gradient_gram(nn.Bilinear(4, 3, 3), batches)


def test_random_draws_do_not_hide_offsets():
    def collate(items):
        torch.rand(())
        return with_offsets(items)

    model, items = nn.EmbeddingBag(9, 3).double(), tokens()
    losses = (F.cross_entropy(model(*x), y) for x, y in (collate([item]) for item in items))
    assert_close(
        gf.gradient_gram(model, items, collate_fn=collate), gram_of_losses(model, losses), 1e-12
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_graphs_with_plain_attributes_and_as_many_nodes_as_classes():
    from torch_geometric.data import Data

    model, extras = nn.Linear(4, 3).double(), {"smiles": "CCO", "idx": 7, "w": np.ones(2)}
    graphs = [Data(x=X[:n], y=Y[:n], num_nodes=n, **extras) for n in (3, 5, 4)]
    expected = gram_of_losses(model, (F.cross_entropy(model(g.x), g.y) for g in graphs))
    assert_close(gf.gradient_gram(model, graphs, forward=lambda m, g: m(g.x)), expected, 1e-12)


@dataclasses.dataclass
class Note:
    value: object


@pytest.mark.parametrize(
    "held",
    [lambda y: {"c": [y]}, lambda y: Note(Note(y)), lambda y: Note(np.array([y])), lambda y: {y}],
)
def test_a_resume_folder_notices_a_change_inside_an_object(tmp_path, held):
    def scores(last):
        items = [(x, held(y)) for x, y in zip(X, [*[0] * 7, last], strict=True)]
        return gf.self_influence(
            model,
            items,
            collate_fn=lambda b: (torch.stack([x for x, _ in b]), [y for _, y in b]),
            loss=lambda output, _: output.square().sum(),
            curvature="identity",
            resume_dir=tmp_path,
        )

    model = nn.Linear(4, 3).double()
    assert torch.equal(scores(1), scores(1))
    with pytest.raises(ValueError, match="other data"):
        scores(2)


def test_a_data_frame_of_token_lists():
    import pandas as pd

    model, items = nn.EmbeddingBag(9, 3).double(), tokens()
    frame = pd.DataFrame({"input": [x.tolist() for x, _ in items], "label": labels(items).tolist()})
    losses = (F.cross_entropy(model(x[None])[0], torch.tensor(y)) for x, y in items)
    assert_close(gf.gradient_gram(model, frame), gram_of_losses(model, losses), 1e-12)
