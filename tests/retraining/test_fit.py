"""retrain with the user's own training."""

import copy
import datetime
import functools
import os
import random
import tempfile
import time

import datasets
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import gengap_fast as gf
from gengap_fast.common.randomness import seed_all
from tests import zoo
from tests.oracles import assert_close

pytestmark = [
    pytest.mark.host_only("these loops train on the CPU"),
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|pin_memory|fork)"),
]


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, 6), nn.SyncBatchNorm(6), nn.Dropout(), nn.Linear(6, 3)
        )

    def forward(self, x, labels=None):
        logits = self.net(x)
        return {"logits": logits} | (
            {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        )

    def training_step(self, batch, _):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


def plain(model, data, seed, clip=1.0):
    optimizer = model.configure_optimizers()
    for batch in DataLoader(data, 4, shuffle=True):
        optimizer.zero_grad()
        model(batch["x"] + random.random(), batch["labels"])["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def with_lightning(model, data, seed):
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(model, DataLoader(data, 4, shuffle=True))


def with_trainer(model, data, seed):
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "use_cpu": True,
            "report_to": "none",
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        options |= {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 0.05}
        arguments = transformers.TrainingArguments(folder, seed=seed, **options)
        return transformers.Trainer(model, arguments, train_dataset=data).train()


def problem():
    torch.manual_seed(0)
    x, y = zoo.labelled(16, 3)
    rows = [{"x": a, "labels": b} for a, b in zip(x, y, strict=True)]
    return Classifier(), rows, rows[:3], torch.stack([torch.arange(16) % 4 != k for k in range(3)])


def by_hand(fit, model, rows, test, kept, seed):
    model = copy.deepcopy(model)
    seed_all(seed)
    fit(model, [rows[k] for k in kept.nonzero()], seed)
    return torch.stack([model.eval()(one["x"][None], one["labels"][None])["loss"] for one in test])


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("fit", [plain, with_lightning, with_trainer])
def test_it_is_the_users_own_run_also_when_killed_and_resumed(fit, tmp_path):
    (*arguments, keep), calls = problem(), []
    expected = torch.stack([by_hand(fit, *arguments, kept, 7) for kept in keep]).detach()

    def killed(*own):
        calls.append(own)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit(*own)

    options = {"fit": killed, "seed": 7, "control": False, "resume_dir": tmp_path}
    state, weights = torch.get_rng_state(), copy.deepcopy(arguments[0].state_dict())
    with pytest.raises(KeyboardInterrupt):
        gf.retrain(*arguments, keep, **options)
    assert_close(gf.retrain(*arguments, keep, **options).values, expected.double(), 1e-6)
    # One stored run was taken again, and then the last.
    assert len(calls) == 5
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(arguments[0].state_dict(), weights, rtol=0, atol=0)


def test_a_folder_of_another_fit_or_other_data_is_refused(tmp_path):
    model, rows, test, keep = problem()
    options = {"resume_dir": tmp_path, "control": False, "of": lambda out, y: out.argmax(1) == y}
    gf.retrain(model, rows, test, keep, fit=plain, **options)
    with pytest.raises(ValueError, match="taken again"):
        gf.retrain(model, rows, test, keep, fit=functools.partial(plain, clip=0.9), **options)
    with pytest.raises(ValueError, match="train was"):
        gf.retrain(model, rows[::-1], test, keep, fit=plain, **options)


def test_a_change_that_spares_the_full_runs_is_refused(tmp_path):
    def dropping(model, data, seed):
        plain(model, Subset(data, range(len(data) // 8 * 8)), seed)

    gf.retrain(*problem(), fit=plain, resume_dir=tmp_path)
    with pytest.raises(ValueError, match="taken again"):
        gf.retrain(*problem(), fit=dropping, resume_dir=tmp_path)


def test_a_fit_that_does_not_repeat_still_resumes(tmp_path):
    own = torch.Generator().manual_seed(0)

    def shaky(model, data, seed):
        plain(model, data, seed)
        model.net[3].weight.data += 1e-3 * torch.randn(3, 6, generator=own)

    options = {"fit": shaky, "resume_dir": tmp_path, "control": False}
    first, *others = (gf.retrain(*problem(), **options).values for _ in range(12))
    assert all(torch.equal(first, other) for other in others)


def test_a_fit_that_seeds_itself_gets_no_verdict():
    text = repr(gf.retrain(*problem(), fit=lambda *own: seed_all(42) or plain(*own)))
    assert "ignores its seed" in text
    assert "stand clear" not in text


def test_the_noise_is_that_of_other_seeds():
    (*arguments, keep), everyone = problem(), torch.ones(16)
    result = gf.retrain(*arguments, keep[:1], fit=plain, repeats=2)
    seeds = torch.arange(4)[:, None] * 1_000_003 + torch.arange(2)
    runs = [[by_hand(plain, *arguments, everyone, int(seed)) for seed in own] for own in seeds]
    full, *others = (sum(own).detach().double() / 2 for own in runs)
    assert_close(result.noise, (torch.stack(others) - full).square().mean(0).sqrt(), 1e-5)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        TensorDataset,
        lambda x, y: [(a, b, "an item of any kind") for a, b in zip(x, y, strict=True)],
        lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), range(4, -1, -1)),
        lambda x, y: DataLoader(
            TensorDataset(x.repeat(2, 1), y.repeat(2)), sampler=SubsetRandomSampler(range(5, 10))
        ),
        lambda x, y: {0: x, "y": y},
        lambda x, y: datasets.Dataset.from_dict({"x": x, "y": y}),
    ],
)
def test_fit_gets_the_kept_items_in_order_and_may_return_another_model(form, tmp_path):
    (x, y), other, seen = zoo.labelled(5, 3), nn.Linear(3, 3).requires_grad_(False), []

    def fit(model, data, seed):
        assert torch.is_grad_enabled()
        assert isinstance(data, datasets.Dataset) == isinstance(train, datasets.Dataset)
        items = (data[k] for k in range(len(data)))
        seen.extend(next(iter(one.values() if isinstance(one, dict) else one)) for one in items)
        return other

    train, options = form(x, y), {"fit": fit, "control": False, "resume_dir": tmp_path}
    with torch.no_grad():
        result = gf.retrain(nn.Linear(3, 3), train, (x, y), [[0, 1, 0, 1, 1]], **options)
    assert torch.equal(torch.stack(list(map(torch.as_tensor, seen))), x[[1, 3, 4]])
    assert_close(result.values[0], F.cross_entropy(other(x), y, reduction="none").double(), 1e-6)


def test_mistakes():
    model, rows, test, keep = problem()
    before = copy.deepcopy(model.state_dict())

    def with_history(own, data, seed):
        plain(other := copy.deepcopy(own), data, seed)
        return other, []

    for train, own, options, message in (
        (rows, keep / 2, {}, "0 or 1"),
        (rows, keep, {"epochs": 2, "clip": 1.0}, "leave out 'epochs', 'clip'"),
        (rows, keep, {"fit": "train.py"}, "must be a function"),
        (rows, keep, {"fit": with_history}, "return the model that was trained"),
        (iter(rows), keep, {}, "stream or holds batches"),
        (list(DataLoader(rows, 4)), keep, {}, "stream or holds batches"),
        (rows, keep, {"fit": lambda _, data, seed: plain(model, data, seed)}, "the original model"),
    ):
        with pytest.raises(ValueError, match=message):
            gf.retrain(model, train, test, own, **{"fit": plain} | options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


BUILT_IN = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 4}


def on_a_rank(rank, folder, expected):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank
    )
    for options, values in expected:
        assert_close(gf.retrain(*problem(), distributed=True, **options).values, values, 1e-5)
    with pytest.raises(ValueError, match="same optimizer"):
        gf.retrain(
            *problem(),
            distributed=True,
            **BUILT_IN | {"optimizer": lambda p: torch.optim.SGD(p, 1 + rank)},
        )
    # One rank has no run, and waits for longer than the group allows.
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    *arguments, keep = problem()
    gf.retrain(*arguments, keep[:1], fit=lambda *_: time.sleep(4), control=False, distributed=True)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
def test_two_ranks_give_the_same_values(tmp_path):
    every = [
        BUILT_IN,
        *({"fit": fit, "control": False} for fit in (plain, with_lightning, with_trainer)),
    ]
    expected = [(options, gf.retrain(*problem(), **options).values) for options in every]
    mp.start_processes(on_a_rank, (tmp_path, expected), 2, start_method="fork")
