"""EK-FAC scores of a language model from other libraries, fit included, as `[n_train, n_test]`.

They draw labels where we draw signs, so each fits the empirical Fisher, which can be compared.
Setting one up is not timed.
"""

import copy
import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.influence_peers import run_kronfluence

BATCH = 32


def covered_layers(model):
    """What the peers take: trained linear layers, but no embedding, tied head or norm."""
    return [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and module.weight.requires_grad
        and module is not model.get_output_embeddings()
    ]


def _with_linear_layers(model):
    """GPT-2's Conv1D is a linear layer with its weight transposed, which these do not know."""
    model, layers = copy.deepcopy(model), covered_layers(model)
    for name in layers:
        if not isinstance(old := model.get_submodule(name), nn.Linear):
            new = nn.Linear(*old.weight.shape, device=old.weight.device)
            new.weight.data, new.bias.data = old.weight.data.T.contiguous(), old.bias.data
            model.set_submodule(name, new)
    return model


def summed_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def kronfluence(model, train, test, folder):
    from kronfluence.task import Task

    class LanguageModelling(Task):
        def compute_train_loss(self, batch, model, sample=False):
            return summed_loss(model(input_ids=batch[0].clamp_min(0)).logits, batch[0])

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return covered_layers(model)

        def get_attention_mask(self, batch):
            # The last position predicts nothing.
            return F.pad((batch[0][:, 1:] >= 0).long(), (0, 1))

    def collate(rows):
        return [nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)]

    arguments = _with_linear_layers(model), LanguageModelling(), train, test
    return functools.partial(
        run_kronfluence, *arguments, empirical=True, batch_sizes=(BATCH, BATCH), collate=collate
    )


def bergson(model, train, test, folder):
    """Its pipeline reads the model and the texts from folders, and that is timed."""
    from bergson.config import config
    from bergson.data import load_scores
    from bergson.hessians.pipeline import hessian_pipeline
    from datasets import Dataset

    saved = _saved_for_bergson(model, folder)
    for name, side in (("train", train), ("test", test)):
        Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in side]}).save_to_disk(
            folder / name
        )

    def run():
        with tempfile.TemporaryDirectory() as work:
            index = config.IndexConfig(
                f"{work}/run",
                model=str(saved),
                data=config.DataConfig(str(folder / "train")),
                include_bias=True,
                token_batch_size=model.config.n_positions,
            )
            hessian_pipeline(
                index,
                config.HessianConfig("kfac", ev_correction=True, use_dataset_labels=True),
                config.ScoreConfig(),
                config.PreprocessConfig(),
                config.HessianPipelineConfig(config.QuerySetConfig(str(folder / "test"))),
            )
            scores = torch.tensor(load_scores(Path(work, "run", "scores"))[:])
        return scores.to(model.device) / len(scores)

    return run


def _saved_for_bergson(model, folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model = copy.deepcopy(model)
    if hasattr(model, "peft_config"):
        model.peft_config["default"].base_model_name_or_path = str(folder / "base")
        model.save_pretrained(folder / "model", save_embedding_layers=False)
        model.unload().save_pretrained(folder / "base")
    else:
        model.save_pretrained(folder / "model")
    # The texts are tokens already, but it wants one.
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    return folder / "model"
