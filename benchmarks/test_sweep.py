"""Every call on every kind of model and form of data, once, with the worst ratios first.

A training pass is the unit. Some calls need many, so each is also set against its own median.
"""

import statistics

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks import calls, kinds
from benchmarks.report import Passes, Ratio, Seconds
from benchmarks.timing import timed
from gengap_fast.common.messages import Refusal

QUESTIONS = 8
# With the number of training examples.
KINDS = {
    "MLP": (kinds.table, 4096),
    "ResNet": (kinds.resnet, 256),
    "ConvNeXt": (kinds.convnext, 256),
    "ViT": (kinds.vit, 128),
    "U-Net": (kinds.unet, 256),
    "LSTM": (kinds.lstm, 512),
    "BERT": (kinds.bert, 256),
    "LoRA Llama": (kinds.lora, 64),
    "T5": (kinds.t5, 128),
    "Mixtral": (kinds.mixtral, 128),
    "GCN": (kinds.graphs, 1024),
}


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.pairs = TensorDataset(x, y)

    def __iter__(self):
        return iter(self.pairs)


def _frame(x, y):
    import pandas as pd

    return pd.DataFrame(x.numpy()), pd.Series(y.numpy())


def _hugging_face(x, y):
    import datasets

    return datasets.Dataset.from_dict({"x": x, "labels": y}).with_format("torch")


FORMS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "a DataFrame": _frame,
    "a mapping": lambda x, y: {"x": x, "labels": y},
    "a list of pairs": lambda x, y: list(zip(x, y, strict=True)),
    "a list of batches": lambda x, y: list(zip(x.split(256), y.split(256), strict=True)),
    "a Dataset": TensorDataset,
    "a DataLoader": lambda x, y: DataLoader(TensorDataset(x, y), 256, shuffle=True),
    "a stream": Stream,
    "a Hugging Face data set": _hugging_face,
}


def problems(device):
    for name, (build, count) in KINDS.items():
        problem = kinds.on(device, build, count, QUESTIONS)
        own = calls.OF_CLASSIFIERS if problem.has_classes else {}
        own = calls.OF_TEXTS if name in ("LoRA Llama", "T5", "Mixtral") else own
        yield name, problem, calls.CALLS | own | (calls.OF_CHAINS if name == "MLP" else {})
    problem = kinds.on(device, kinds.table, KINDS["MLP"][1], QUESTIONS)
    some = {name: calls.CALLS[name] for name in ("fit_curvature", "top_influences", "report")}
    for name, form in FORMS.items():
        sides = {"train": form(*problem.train), "test": form(*problem.test)}
        yield f"MLP, {name}", problem._replace(**sides), some


@pytest.mark.filterwarnings("ignore")
def test_sweep(board, slow):
    found, refused = {}, []
    for name, problem, chosen in problems(board.device):
        unit = min(timed(problem.training_pass, board.device)[0] for _ in range(3))
        for label, set_up in chosen.items():
            torch.manual_seed(0)
            try:
                seconds, _ = timed(set_up(problem), board.device)
            except Refusal as error:
                refused.append((f"{label}, {name}", str(error).partition(". ")[0]))
            else:
                found[label, name] = seconds, seconds / unit
    assert len(refused) < len(found) / 10

    def over_median(key):
        return found[key][1] / statistics.median(
            x for (k, _), (_, x) in found.items() if k == key[0]
        )

    for key in sorted(found, key=lambda key: -found[key][1]):
        cells = {"time": Seconds(found[key][0]), "passes": Passes(found[key][1])}
        board.add("Sweep", ", ".join(key), cells | {"over its median": Ratio(over_median(key))})
    for name, reason in refused:
        board.add("Refused in the sweep", name, {"why": reason})
