"""Networks with their data and training, on which scores are checked against retraining."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import datasets
from examples.trust import network


def sgd(lr=0.03, **options):
    return functools.partial(torch.optim.SGD, lr=lr, momentum=0.9, **options)


def adamw(lr, **options):
    return functools.partial(torch.optim.AdamW, lr=lr, fused=True, **options)


SGD = sgd()


@dataclass(frozen=True)
class Training:
    """The data is (inputs, targets), or the columns of a transformers model."""

    start: nn.Module
    train: tuple | dict
    test: tuple | dict
    optimizer: Callable = SGD
    epochs: int = 15
    batch_size: int = 100
    warm_up: float = 0  # as a share of the steps. A cosine follows it.
    clip: float | None = None
    augment: Callable[[Tensor], Tensor] | None = None
    loss: Callable | None = None  # with a `reduction`, as torch's have
    of: str = "margin"  # what is measured on a test example
    share: float = 0.02  # of the examples that a run leaves out
    runs: int = 50

    def __len__(self) -> int:
        return count(self.train)

    @torch.enable_grad()
    def run(self, weights: Tensor | None = None) -> nn.Module:
        """Trains a copy. All runs have the same batches, augmentation and dropout masks."""
        model = copy.deepcopy(self.start).train()
        weights = torch.ones(len(self)) if weights is None else weights
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = self.optimizer(parameters)
        steps = self.epochs * math.ceil(len(self) / self.batch_size)

        def rate(step):
            rising = min(1, (step + 1) / (self.warm_up * steps + 1))
            return rising * (1 + math.cos(math.pi * step / steps)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            for _ in range(self.epochs):
                for rows in torch.randperm(len(self)).split(self.batch_size):
                    batch = take(self.train, rows)
                    if self.augment:
                        batch = self.augment(batch[0]), batch[1]
                    optimizer.zero_grad()
                    (self.values(model, batch, "loss") * weights[rows]).mean().backward()
                    if self.clip:
                        nn.utils.clip_grad_norm_(parameters, self.clip)
                    optimizer.step()
                    schedule.step()
        return model.eval()

    def values(self, model: nn.Module, data: tuple | dict, of: str) -> Tensor:
        """Each example's loss, margin or output, in plain PyTorch."""
        if isinstance(data, dict):
            output = model(data["input_ids"], attention_mask=data["attention_mask"]).logits
            targets = data["labels"]
        else:
            output, targets = model(data[0]), data[1]
        if of == "output":
            return output.flatten()
        if of == "margin":
            others = output.scatter(1, targets[:, None], -torch.inf).logsumexp(1)
            return output.gather(1, targets[:, None])[:, 0] - others
        if output.ndim == 3:
            output, targets = output[:, :-1], targets[:, 1:]
            losses = F.cross_entropy(output.flatten(0, 1), targets.flatten(), reduction="none")
            return losses.view(targets.shape).sum(1) / (targets >= 0).sum(1)
        losses = (self.loss or F.cross_entropy)(output, targets, reduction="none")
        return losses.view(len(losses), -1).mean(1)


def count(data: tuple | dict) -> int:
    return len(data["labels"] if isinstance(data, dict) else data[1])


def take(data: tuple | dict, rows) -> tuple | dict:
    if isinstance(data, dict):
        return {name: column[rows] for name, column in data.items()}
    return tuple(column[rows] for column in data)


def clothes(size=2000, pool=2):
    """Fashion-MNIST, standardized, with 5,000 test images."""
    (x, y), (z, t) = datasets.fashion_mnist()
    rows = torch.randperm(len(x))[:size]
    x, z = (F.avg_pool2d(side, pool) for side in (x[rows], z[:5000]))
    spread, mean = torch.std_mean(x)
    return ((x - mean) / spread, y[rows]), ((z - mean) / spread, t[:5000])


def plain(name="mlp-gelu", size=2000, **settings):
    train, test = clothes(size)
    return Training(network(name, train[0]), train, test, **settings)


def with_wrong_labels(**settings):
    """15% of the training labels are another class's, and the test labels are clean."""
    found = plain(size=1000, share=0.05, runs=40, **settings)
    x, y = found.train
    wrong = (y + torch.randint(1, 10, y.shape)) % 10
    return replace(found, train=(x, torch.where(torch.rand(len(y)) < 0.15, wrong, y)))


def flipped_and_shifted(images: Tensor) -> Tensor:
    images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
    return images.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))


def augmented_cnn():
    train, test = clothes(1000, pool=1)
    blocks = (
        nn.Sequential(nn.Conv2d(p, q, 3, 2, 1, bias=False), nn.BatchNorm2d(q), nn.ReLU())
        for p, q in ((1, 16), (16, 32))
    )
    start = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 49, 10))
    settings = {"warm_up": 0.1, "clip": 1.0, "augment": flipped_and_shifted, "batch_size": 50}
    return Training(start, train, test, adamw(3e-3), 20, **settings, share=0.1, runs=30)


def _tokenized(name: str, size: int, held: int, length: int):
    """Definitions from the twelve largest topics, and those topics."""
    from transformers import AutoTokenizer

    texts, topics = datasets.definitions()
    largest = topics.bincount().argsort(descending=True)[:12].sort().values
    rows = torch.isin(topics, largest).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[: size + held]]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    columns = tokenizer([texts[row] for row in rows], return_token_type_ids=False, **options)
    return dict(columns), torch.searchsorted(largest, topics[rows])


def text_classifier(size=400):
    """MiniLM, fine-tuned in all but its embeddings, to name a definition's topic."""
    from transformers import AutoModelForSequenceClassification

    name = "sentence-transformers/all-MiniLM-L6-v2"
    columns, topics = _tokenized(name, size, 1000, 12)
    start = AutoModelForSequenceClassification.from_pretrained(name, num_labels=12)
    start.bert.embeddings.requires_grad_(False)
    sides = (take(columns | {"labels": topics}, r) for r in (slice(size), slice(size, None)))
    settings = {"warm_up": 0.1, "clip": 1.0, "share": 0.05, "runs": 12}
    return Training(start, *sides, adamw(3e-4), 4, 20, **settings)


def language_model(size=96):
    """distilgpt2 with LoRA, trained to write definitions."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    columns, _ = _tokenized(name := "distilbert/distilgpt2", size, 400, 10)
    columns["labels"] = columns["input_ids"].masked_fill(columns["attention_mask"] == 0, -100)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    start = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    columns = take(columns, columns["attention_mask"].sum(1) > 1)
    sides = take(columns, slice(size)), take(columns, slice(size, None))
    settings = {"warm_up": 0.1, "clip": 1.0, "of": "loss", "share": 0.05, "runs": 10}
    return Training(start, *sides, adamw(5e-3), 4, 12, **settings)


def several_labels():
    """Each of eight labels says whether the class is in a random half of the classes."""
    found = plain(loss=F.binary_cross_entropy_with_logits, of="loss", optimizer=adamw(3e-3))
    codes = (torch.rand(10, 8).argsort(0) < 5).float()
    found.start[-1] = nn.Linear(64, 8)
    (x, y), (z, t) = found.train, found.test
    return replace(found, train=(x, codes[y]), test=(z, codes[t]))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 32, 7, 7), nn.Parameter(torch.randn(16, 32) / 10)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.block = nn.TransformerEncoderLayer(32, 4, 64, 0.1, **options)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10))

    def forward(self, images):
        return self.head(self.block(self.patches(images).flatten(2).mT + self.places).mean(1))


def transformer():
    settings = {"warm_up": 0.1, "clip": 1.0, "batch_size": 50, "share": 0.05, "runs": 30}
    return Training(Transformer(), *clothes(1000, pool=1), adamw(3e-3), 20, **settings)


def shirts():
    """One logit tells shirts from T-shirts."""
    sides = [(x[y % 6 == 0], (y[y % 6 == 0, None] / 6)) for x, y in clothes(5000)]
    start = network("cnn-gelu", sides[0][0])
    start[-1] = nn.Linear(64, 1)
    settings = {"loss": F.binary_cross_entropy_with_logits, "of": "output", "runs": 30}
    return Training(start, *sides, adamw(3e-3), 30, 50, **settings)


def regression():
    """From an image's upper half, the brightness of its lower half."""
    sides = [(x[:, 0, :7].flatten(1), x[:, :, 7:].mean((2, 3))) for x, _ in clothes(1000)]
    start = nn.Sequential(nn.Linear(98, 256), nn.Tanh(), nn.Linear(256, 1))
    return Training(start, *sides, sgd(0.01), 60, 50, loss=F.mse_loss, of="output")


def digits():
    """In scikit-learn's order, in which the test digits are by other writers."""
    train, test = datasets.digits()
    return Training(network("mlp-gelu", train[0]), train, test, adamw(3e-3), share=0.05, runs=20)


TRAININGS: dict[str, Callable[[], Training]] = {
    "mlp-gelu": plain,
    "mlp-relu": functools.partial(plain, "mlp-relu"),
    "mlp-80-epochs": functools.partial(plain, epochs=80),
    "mlp-adamw": functools.partial(plain, optimizer=adamw(3e-3)),
    "cnn": functools.partial(plain, "cnn-relu", share=0.1, runs=30),
    "augmented-cnn": augmented_cnn,
    "text-classifier": text_classifier,
    # These three were chosen after the method was fixed.
    "transformer": transformer,
    "shirts": shirts,
    "regression": regression,
    # These are hard to calibrate.
    "digits-by-other-writers": digits,
    "wrong-labels": with_wrong_labels,
    "wrong-labels-memorized": functools.partial(
        with_wrong_labels, optimizer=adamw(3e-3), epochs=100
    ),
    # These have no kernel.
    "several-labels": several_labels,
    "language-model": language_model,
    # These take landmarks.
    "mlp-10000": functools.partial(plain, size=10_000, runs=30),
    "mlp-10000-adamw": functools.partial(
        plain, size=10_000, optimizer=adamw(3e-3), epochs=40, runs=16
    ),
    "cnn-10000": functools.partial(plain, "cnn-relu", 10_000, epochs=8, share=0.2, runs=20),
    "mlp-60000": functools.partial(plain, size=60_000, epochs=6, runs=20),
}
