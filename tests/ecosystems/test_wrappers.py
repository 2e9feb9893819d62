"""Any form of the same examples, in any wrapper, gives the same scores in order, or is refused."""

import random

import datasets
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from scipy import sparse
from torch import nn
from torch.utils import data as td
from tqdm import tqdm

from gengap_fast import gradient_gram, influence_scores, layer_angle_distance, retrain
from tests import zoo
from tests.data.test_forms import FORMS, Items, loader
from tests.oracles import assert_close, loop_gram


class Own:
    """A user's own wrapper, such as one that moves batches to a device."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


def in_a_file(x, folder):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", x.numpy())
    return np.load(path, mmap_mode="r")


MORE_FORMS = {
    "pair": lambda x, y: (x, y),
    "pandas": lambda x, y: (
        pd.DataFrame(x.double().numpy()).convert_dtypes(),
        pd.Series(y.numpy()),
    ),
    "sparse": lambda x, y: (sparse.csr_array(x.numpy()), y),
    "a table": lambda x, y: datasets.Dataset.from_dict({"input": x, "label": y}),
    "a loader": lambda x, y: loader(x, y, batch_size=3),
    "its own generator": lambda x, y: loader(
        x, y, batch_size=3, shuffle=True, generator=torch.Generator()
    ),
    "a loader's batches": lambda x, y: list(loader(x, y, batch_size=2)),
}
LOADER_WRAPPERS = {
    "Fabric": lambda data: Fabric(accelerator="cpu").setup_dataloaders(
        data, use_distributed_sampler=False
    ),
    "accelerate": lambda data: Accelerator(cpu=True).prepare(data),
}
MODEL_WRAPPERS = {
    "none": lambda model: model,
    "Fabric": lambda model: Fabric(accelerator="cpu", precision="bf16-mixed").setup(model),
    "accelerate": lambda model: Accelerator(cpu=True).prepare(model),
    "DataParallel": lambda model: nn.DataParallel(model),
}


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("form", [*FORMS, *MORE_FORMS, "a memory map"])
@pytest.mark.parametrize("seed", range(2))
def test_the_same_examples_give_the_same_scores(form, seed, tmp_path):
    choose = random.Random(f"{form} {seed}").choice
    library, outer = choose([None, *LOADER_WRAPPERS]), choose([None, tqdm, Own])
    wrap = choose(list(MODEL_WRAPPERS))
    torch.manual_seed(seed)
    model, (x, y), test = zoo.mlp(), zoo.labelled(7, 6), zoo.labelled(2, 6)
    expected = influence_scores(model, (x, y), test, damping=0.1)
    forms = FORMS | MORE_FORMS | {"a memory map": lambda x, y: (in_a_file(x, tmp_path), y)}
    data = forms[form](x, y)
    is_loader = isinstance(data, td.DataLoader)
    if library and is_loader and data.batch_size and not data.num_workers:
        data = LOADER_WRAPPERS[library](data)
    if outer is tqdm:
        data = tqdm(data, disable=True)
    elif (
        outer and is_loader and not any(word in form for word in ("drop", "distributed", "sampler"))
    ):
        data = Own(data)
    try:
        found = influence_scores(MODEL_WRAPPERS[wrap](model), data, test, damping=0.1)
    except ValueError as error:
        assert isinstance(data, Own), error  # noqa: PT017
        assert "another order" in str(error) or "squeezes" in form, error  # noqa: PT017
    else:
        assert_close(found, expected, 1e-4)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("library", LOADER_WRAPPERS)
def test_a_wrapped_loader_that_shuffles_is_put_in_order(library):
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    data = LOADER_WRAPPERS[library](loader(x, y, batch_size=3, shuffle=True, drop_last=True))
    assert_close(gradient_gram(model, tqdm(data, disable=True)), loop_gram(model, x, y), 1e-12)


def test_a_fabric_model_is_the_model_inside():
    model, (x, y) = zoo.mlp().eval(), zoo.labelled(7, 6)
    wrapped = MODEL_WRAPPERS["Fabric"](model)
    first = next(name for name, _ in model.named_parameters())
    assert_close(
        gradient_gram(wrapped, (x, y), params=first), gradient_gram(model, (x, y), params=first), 0
    )
    assert not any(module.training for module in model.modules())
    assert layer_angle_distance(wrapped, model.state_dict()) == 0
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 4}
    runs = [retrain(one, (x, y), (x, y), torch.ones(1, 7), **recipe) for one in (model, wrapped)]
    assert torch.equal(runs[0].values, runs[1].values)


def test_a_module_with_no_forward_is_told_the_way_out():
    model, (x, y) = lightning.LightningModule(), zoo.labelled(7, 6)
    model.net = zoo.mlp().double()
    with pytest.raises(ValueError, match=r"forward=lambda model, inputs: model\.net"):
        gradient_gram(model, (x, y))
    found = gradient_gram(model, (x, y), forward=lambda model, inputs: model.net(inputs))
    assert_close(found, loop_gram(model.net, x, y), 1e-12)


class Stream(td.IterableDataset):
    def __init__(self, items, shuffle):
        self.items, self.shuffle = items, shuffle

    def __iter__(self):
        order = list(range(len(self.items)))
        self.shuffle(order)
        return (self.items[k] for k in order)


@pytest.mark.parametrize("count", [2, 5, 200])
@pytest.mark.parametrize("noise", [0, 0.1, 5])
@pytest.mark.parametrize("labels", ["mixed", "sorted", "random", "equal"])
def test_augmentation_is_told_from_shuffling(count, noise, labels):
    model, x = zoo.mlp(), torch.randn(count, 6)
    y = torch.arange(count) % 3 if labels == "mixed" else torch.arange(count) * 3 // count
    y *= labels != "equal"

    def item(k):
        return x[k] + noise * torch.randn(6), random.randrange(3) if labels == "random" else y[k]

    items = Items(count, item)
    if labels == "mixed" or noise < 5:
        for data in (Own(td.DataLoader(items, 8)), Stream(items, len)):
            assert len(gradient_gram(model, data)) == count
    for data in (
        Own(td.DataLoader(items, 8, shuffle=True)),
        Stream(items, random.shuffle),
        td.DataLoader(Stream(items, np.random.default_rng(0).shuffle), 8),
    ):
        with pytest.raises(ValueError, match=r"another order.*list\(data\)"):
            gradient_gram(model, data)
        assert len(gradient_gram(model, list(data))) == count


def test_an_iterable_that_one_pass_uses_up():
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    found = gradient_gram(model, Own(iter(loader(x, y, batch_size=2))))
    assert_close(found, loop_gram(model, x, y), 1e-12)
