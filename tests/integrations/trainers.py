"""Small real trainers. Run as a module, it is one rank's part in test_ranks.py."""

import functools
import os
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from gengap_fast.integrations import lightning as for_lightning
from gengap_fast.integrations import transformers as for_transformers
from tests import zoo
from tests.training.runs import Witness, batch, seed_everything

IMAGE = (2, 8, 8)
LIGHTNING_CHATTER = pytest.mark.filterwarnings(r"ignore:::lightning.*")


class Classifier(lightning.LightningModule):
    def __init__(self, build=zoo.cnn, optimizer=Witness):
        super().__init__()
        seed_everything()
        self.net = build()
        self.make_optimizer = optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, data, index):
        loss = F.cross_entropy(self(data[0]), data[1])
        self.log("loss", loss)
        return loss

    def test_step(self, data, index):
        pass

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Sharded(Classifier):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def loader(shape=IMAGE, batch_size=4):
    return DataLoader(TensorDataset(*batch(0, shape, size=16)), batch_size)


def lightning_trainer(folder, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    defaults = {"accelerator": "cpu", "max_epochs": 2, "log_every_n_steps": 1, **quiet}
    return lightning.Trainer(default_root_dir=folder, callbacks=[*callbacks], **defaults | options)


def small_bert():
    seed_everything()
    sizes = {"vocab_size": 20, "dim": 8, "hidden_dim": 16, "max_position_embeddings": 6}
    config = transformers.DistilBertConfig(n_layers=1, n_heads=2, num_labels=3, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def texts():
    ids = torch.randint(1, 20, (16, 6), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": torch.arange(16) % 3}


def transformers_trainer(folder, *callbacks, witness=False, **options):
    defaults = {"use_cpu": True, "max_steps": 6, "logging_steps": 1, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 4, "disable_tqdm": True, "learning_rate": 0.01}
    model, data = small_bert(), torch.utils.data.StackDataset(**texts())
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=data,
        eval_dataset=data,
        callbacks=[*callbacks],
        optimizers=(Witness(model.parameters()) if witness else None, None),
    )


def fit_mlp(folder, kind=Classifier, epochs=2, resume=None, **options):
    """Each step takes 8 examples, on any number of ranks."""
    callback = for_lightning.MonitorCallback(reference="start")
    logger = lightning.pytorch.loggers.CSVLogger(folder, version=f"{epochs} epochs")
    trainer = lightning_trainer(folder, callback, max_epochs=epochs, logger=logger, **options)
    data = loader((6,), 8 // trainer.world_size)
    if trainer.world_size > 1:
        sampler = torch.utils.data.DistributedSampler(
            data.dataset, 2, trainer.global_rank, shuffle=False
        )
        data = DataLoader(data.dataset, 4, sampler=sampler)
    # Lightning cannot resume a sharded run whose optimizer has no state.
    model = kind(zoo.mlp, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9))
    trainer.fit(model, data, ckpt_path=resume)
    trainer.save_checkpoint(folder / f"{epochs}.ckpt")
    return callback.monitor.history


def main(folder):
    results = {"ddp": fit_mlp(folder / "ddp", strategy="ddp", devices=2)}
    for epochs, resume in [(1, None), (2, folder / "fsdp2" / "1.ckpt")]:
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        options = {"strategy": strategy, "devices": 2, "enable_checkpointing": False}
        results["fsdp2"] = fit_mlp(folder / "fsdp2", Sharded, epochs, resume, **options)

    for resume in (None, str(folder / "bert" / "checkpoint-3")):
        callback = for_transformers.MonitorCallback(reference="start")
        options = {"save_strategy": "steps", "save_steps": 3, "report_to": "tensorboard"}
        trainer = transformers_trainer(folder / "bert", callback, witness=True, **options)
        trainer.train(resume)
        results[f"bert, resumed: {bool(resume)}"] = callback.monitor.history
        results.setdefault("bert's zetas", trainer.optimizer.optimizer.zetas)

    # Each rank is a node, with a disk of its own.
    os.environ["LOCAL_RANK"] = "0"
    PartialState._shared_state["local_process_index"] = 0
    AcceleratorState._shared_state["local_process_index"] = 0
    own = folder / f"node{torch.distributed.get_rank()}"
    options = {"save_strategy": "steps", "save_steps": 3, "save_on_each_node": True}
    callback = for_transformers.MonitorCallback(reference="start")
    transformers_trainer(own, callback, witness=True, **options).train()
    (records,) = torch.load(own / "checkpoint-6" / "gengap_monitor.pt")["records"]
    results["bert on each node"] = records["history"]
    torch.save(results, folder / f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
