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
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.influence_peers import run_kronfluence

BATCH = 32
DATTRI_DAMPING = 1e-6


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


def _summed_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")


def kronfluence(model, train, test, folder):
    from kronfluence.task import Task

    class LanguageModelling(Task):
        def compute_train_loss(self, batch, model, sample=False):
            return _summed_loss(model(input_ids=batch[0]).logits, batch[0])

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return covered_layers(model)

        def get_attention_mask(self, batch):
            # The last position predicts nothing.
            return F.pad(torch.ones_like(batch[0][:, 1:]), (0, 1))

    sides = (TensorDataset(side["input_ids"].cpu()) for side in (train, test))
    arguments = _with_linear_layers(model), LanguageModelling(), *sides
    return functools.partial(
        run_kronfluence, *arguments, empirical=True, batch_sizes=(BATCH, BATCH)
    )


def bergson(model, train, test, folder):
    """Its pipeline reads the model and the texts from folders, and that is timed."""
    from bergson.config import config
    from bergson.data import load_scores
    from bergson.hessians.pipeline import hessian_pipeline
    from datasets import Dataset

    saved = _saved_for_bergson(model, folder)
    for name, side in (("train", train), ("test", test)):
        Dataset.from_dict({"input_ids": side["input_ids"].tolist()}).save_to_disk(folder / name)

    def run():
        with tempfile.TemporaryDirectory() as work:
            index = config.IndexConfig(
                f"{work}/run",
                model=str(saved),
                data=config.DataConfig(str(folder / "train")),
                include_bias=True,
                token_batch_size=BATCH * train["input_ids"].shape[1],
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


def dattri(model, train, test, folder):
    from dattri.algorithm.influence_function import IFAttributorEKFAC
    from dattri.task import AttributionTask

    own = _with_linear_layers(model)
    rows, columns = (DataLoader(TensorDataset(side["input_ids"]), BATCH) for side in (train, test))

    def loss(parameters, batch):
        logits = torch.func.functional_call(own, parameters, (batch[0],), strict=False).logits
        return _summed_loss(logits, batch[0]) / batch[0][:, 1:].numel()

    def run():
        task = AttributionTask(loss, own, own.state_dict())
        attributor = IFAttributorEKFAC(task, covered_layers(own), str(own.device), DATTRI_DAMPING)
        attributor.cache(rows)
        return attributor.attribute(rows, columns) / len(rows.dataset)

    return run
