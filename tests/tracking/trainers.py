"""Trainers that note their examples by hand. Run as a module, it is one of two ranks."""

import sys
import warnings
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import gengap_fast as gf
from gengap_fast.gradients.engine import ranks
from gengap_fast.integrations import lightning as for_lightning
from gengap_fast.integrations import transformers as for_transformers
from tests.integrations.trainers import lightning_trainer
from tests.tracking.runs import ByHand, examples, network, numbers, train


class Noting(lightning.LightningModule):
    """It has no forward pass of its own."""

    def __init__(self):
        super().__init__()
        self.net, self.hand = network(), ByHand()

    def training_step(self, batch, index):
        self.hand.note(self.global_step, numbers(batch[0]), output := self.net(batch[0]), batch[1])
        return F.cross_entropy(output, batch[1])

    def validation_step(self, batch, index):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.03)


class NotingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        rows, labels = inputs["input_ids"][:, 0].tolist(), inputs["labels"][:, self.shift :]
        loss, found = super().compute_loss(model, inputs, True, **options)
        self.hand.note(self.state.global_step, rows, found.logits[:, : labels.shape[1]], labels)
        return loss


def padded(items):
    def column(key, value):
        return nn.utils.rnn.pad_sequence([torch.tensor(x[key]) for x in items], True, value)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


def language_trainer(folder, *callbacks, model=None, shift=1, **options):
    """On texts of many lengths, whose first token is their number."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=30)
    texts = [[k, *((k + n) % 3 + 20 for n in range(3 + k % 5))] for k in range(20)]
    defaults = {"use_cpu": True, "max_steps": 9, "save_steps": 4, "disable_tqdm": True}
    defaults |= {"per_device_train_batch_size": 4, "learning_rate": 0.05}
    trainer = NotingTrainer(
        model or transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=[{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in texts],
        data_collator=padded,
        callbacks=[*callbacks],
    )
    trainer.hand, trainer.shift = ByHand(20), shift
    return trainer


def kept(monitor, hand):
    return {"examples": vars(monitor.examples), "notes": hand.notes, "findings": monitor.findings}


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def plain(wrap, is_tracked=True):
    """With a restart before each epoch, from a state that only the first rank has read."""
    model, hand, step, stored, monitor = wrap(network()), ByHand(), 0, [None], None
    optimizer, data = torch.optim.AdamW(model.parameters(), 0.03), examples()
    loader = DataLoader(data, 8, sampler=DistributedSampler(data))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        if is_tracked:
            monitor = gf.Monitor(model, optimizer)
            monitor.track(loader)
            if epoch:
                monitor.load_state_dict(stored[0])
        step = train(model, optimizer, loader, hand, 1, first_step=step)
        if is_tracked:
            dist.broadcast_object_list(
                stored := [None if dist.get_rank() else monitor.state_dict()]
            )
            monitor.close()
    return model, monitor and kept(monitor, hand)


def on_the_first_rank_alone():
    ranks._SILENT_SECONDS = 1
    model, data = nn.parallel.DistributedDataParallel(network()), examples()
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
    optimizer, monitor = torch.optim.AdamW(model.parameters()), None
    if not dist.get_rank():
        (monitor := gf.Monitor(model, optimizer)).track(loader)
    with warnings.catch_warnings(record=True) as caught:
        train(model, optimizer, loader, epochs=1)
    assert any("Not every rank" in str(one.message) for one in caught) == bool(monitor)
    return monitor and monitor.examples.seen.tolist()


def main(folder):
    callback, module = for_lightning.MonitorCallback(track=True), Noting()
    trainer = lightning_trainer(folder, callback, strategy="ddp", devices=2, max_epochs=3)
    trainer.fit(module, DataLoader(examples(), 8, True))
    results = {"lightning": kept(callback.monitor, module.hand), "fsdp2": plain(sharded)[1]}

    wrap = nn.parallel.DistributedDataParallel
    (model, results["plain"]), (other, _) = plain(wrap), plain(wrap, False)
    results["plain"]["same bits"] = all(map(torch.equal, model.parameters(), other.parameters()))

    callback = for_transformers.MonitorCallback(track=True)
    (trainer := language_trainer(folder / "text", callback)).train()
    results["transformers"] = kept(callback.monitor, trainer.hand)
    results["alone"] = on_the_first_rank_alone()
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
