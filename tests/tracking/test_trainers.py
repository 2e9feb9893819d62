"""Tracking in Lightning and in the Trainer of transformers."""

import types

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from gengap_fast.integrations import lightning as for_lightning
from gengap_fast.integrations import transformers as for_transformers
from tests.integrations.trainers import LIGHTNING_CHATTER, lightning_trainer
from tests.tracking.runs import COUNT, ByHand, examples
from tests.tracking.trainers import Noting, language_trainer
from tests.training.runs import assert_same_bits, run_on_two_ranks, weights_of

pytestmark = [LIGHTNING_CHATTER, pytest.mark.filterwarnings("error:The (monitor|probe)")]


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({}, 1),
        ({"accumulate_grad_batches": 4, "precision": "bf16-mixed"}, 0),
        ({"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 4}, 0),
    ],
)
def test_lightning(tmp_path, options, workers):
    callback, finals = for_lightning.MonitorCallback(track={"validation": examples(9)}), []
    for callbacks in [], [callback]:
        model, loader = Noting(), DataLoader(examples(), 8, True, num_workers=workers)
        trainer = lightning_trainer(tmp_path, *callbacks, enable_checkpointing=False, **options)
        trainer.fit(model, loader, DataLoader(examples(9), 8))
        finals.append(weights_of(model))
    assert_same_bits(*finals)
    model.hand.check(callback.monitor.examples)
    assert [*map(len, callback.monitor.probe_history.values())] == [1, 1]


def test_lightning_resumes_and_fits_again(tmp_path):
    model, loader = Noting(), DataLoader(examples(), 8, True)
    (trainer := lightning_trainer(tmp_path, for_lightning.MonitorCallback(track=True))).fit(
        model, loader
    )
    trainer.save_checkpoint(path := tmp_path / "2.ckpt")
    callback = for_lightning.MonitorCallback(track=True)
    (trainer := lightning_trainer(tmp_path, callback, max_epochs=3)).fit(
        model, loader, ckpt_path=path
    )
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, loader)
    assert callback.monitor.examples.seen.tolist() == [4] * COUNT
    model.hand.check(callback.monitor.examples)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "bf16": True}, {"label_smoothing_factor": 0.1}],
)
def test_a_language_model_in_the_trainer_and_its_restart(tmp_path, options):
    callback, finals = for_transformers.MonitorCallback(track=True, probe_every=3), []
    for callbacks in [], [callback]:
        trainer = language_trainer(tmp_path, *callbacks, **options)
        trainer.train()
        finals.append(weights_of(trainer.model))
    assert_same_bits(*finals)
    trainer.hand.check(callback.monitor.examples)
    assert len(callback.monitor.probe_history["gradient_noise"]) == 3

    resumed = for_transformers.MonitorCallback(track=True)
    again = language_trainer(tmp_path, resumed, **options)
    again.hand.notes = [note for note in trainer.hand.notes if note[0] < 4]
    again.train(str(tmp_path / "checkpoint-4"))
    again.hand.check(resumed.monitor.examples)


@pytest.mark.usefixtures("fresh_accelerate")
def test_masked_tokens(tmp_path):
    def collate(items):
        ids = torch.stack([item["input_ids"] for item in items])
        is_masked = (torch.rand(ids.shape) < 0.4) & (torch.arange(6) > 0) | (torch.arange(6) == 3)
        return {"input_ids": ids.masked_fill(is_masked, 0), "labels": ids.where(is_masked, -100)}

    sizes = {"vocab_size": 30, "dim": 8, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    model = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes))
    ids = torch.cat([torch.arange(20)[:, None], torch.randint(1, 30, (20, 5))], 1)
    callback = for_transformers.MonitorCallback(track=True)
    trainer = language_trainer(tmp_path, callback, model=model, shift=0)
    trainer.train_dataset, trainer.data_collator = [{"input_ids": row} for row in ids], collate
    trainer.train()
    trainer.hand.check(callback.monitor.examples)


def test_track_is_a_flag_or_keywords():
    for track, message in ({"valid": 1}, "Monitor.track's keywords"), ("yes", "track"):
        with pytest.raises(ValueError, match=message):
            for_lightning.MonitorCallback(track=track)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_two_ranks_share_one_history(tmp_path):
    results = run_on_two_ranks("tests.tracking.trainers", tmp_path)
    for name in "plain", "fsdp2", "lightning", "transformers":
        hand = ByHand(len(results[0][name]["examples"]["seen"]))
        hand.notes = [tuple(note) for result in results for note in result[name]["notes"]]
        for result in results:
            hand.check(types.SimpleNamespace(**result[name]["examples"]))
    assert results[0]["plain"]["same bits"]
    assert "16" in results[0]["plain"]["findings"][-1]
    assert [result["alone"] for result in results] == [[1, 0] * 22, None]
