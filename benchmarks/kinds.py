"""Models of many kinds, each with data of any size in the form that its users have."""

import functools
import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import workloads

CLASSES = 5


class Problem(NamedTuple):
    model: nn.Module
    train: Any
    test: Any
    batches: Any  # of train, as a user would train on them
    has_classes: bool = True

    def training_pass(self):
        device = next(self.model.parameters()).device
        for batch in self.batches:
            if isinstance(batch, dict):
                loss = self.model(**{k: x.to(device) for k, x in batch.items()}).loss
            else:
                x, y = batch if isinstance(batch, tuple) else (batch, batch.y)
                loss = F.cross_entropy(self.model(x.to(device)), y.to(device))
            loss.backward()
            self.model.zero_grad()


def _of_tensors(model, draw, counts, batch_size, labels=lambda n: torch.arange(n) % CLASSES):
    train, test = ((draw(n), labels(n)) for n in counts)
    with torch.no_grad():
        for _ in range(30 * any(True for _ in model.buffers())):  # batch norm's statistics
            model(train[0][:8])
    batches = list(zip(*(side.split(batch_size) for side in train), strict=True))
    return Problem(model.eval(), train, test, batches, train[1].ndim == 1)


def _images(side):
    return lambda count: torch.randn(count, 3, side, side)


def table(*counts, widths=(128, 128)):
    sizes = zip((32, *widths), widths, strict=False)
    layers = [layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())]
    model = workloads.Chain(*layers, nn.Linear(widths[-1], CLASSES))
    return _of_tensors(model, lambda n: torch.randn(n, 32), counts, 256)


def resnet(*counts):
    from torchvision.models.resnet import BasicBlock

    def normed(before, after, size, stride):
        conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(after))

    blocks = [BasicBlock(k, 2 * k, 2, normed(k, 2 * k, 1, 2)) for k in (16, 32)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    model = workloads.Chain(normed(3, 16, 3, 1), nn.ReLU(), BasicBlock(16, 16), *blocks, *head)
    return _of_tensors(model, _images(32), counts, 64)


def resnet18(*counts):
    return _of_tensors(workloads.small_image_resnet18()[0], _images(32), counts, 64)


def mobilenet(*counts):
    from torchvision.models import mobilenet_v2

    return _of_tensors(mobilenet_v2(num_classes=CLASSES, width_mult=0.5), _images(64), counts, 32)


def convnext(*counts):
    from timm.models.convnext import ConvNeXt

    sizes = {"depths": (1, 1, 2, 1), "dims": (24, 48, 96, 192), "ls_init_value": 0.1}
    return _of_tensors(ConvNeXt(num_classes=CLASSES, **sizes), _images(64), counts, 32)


def vit(*counts):
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(32, 4, num_classes=CLASSES, embed_dim=128, depth=4, num_heads=4)
    return _of_tensors(model, _images(32), counts, 32)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU()
            )

        self.down, self.middle, self.up = block(3, 16), block(16, 32), block(32, 16)
        self.wider, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(16, CLASSES, 1)

    def forward(self, x):
        x = self.down(x)
        return self.head(self.up(torch.cat([x, self.wider(self.middle(F.avg_pool2d(x, 2)))], 1)))


def unet(*counts):
    return _of_tensors(
        UNet(), _images(32), counts, 32, lambda n: torch.randint(CLASSES, (n, 32, 32))
    )


def lstm(*counts):
    problem = _of_tensors(workloads.Recurrent(), lambda n: torch.randint(1000, (n, 32)), counts, 64)
    # cuDNN has no backward pass in eval mode, and the model has no dropout.
    return problem._replace(model=problem.model.train())


def padded(rows):
    def column(key):
        values = [torch.tensor(row[key]) for row in rows]
        fill = -100 if key == "labels" else 0
        return (
            nn.utils.rnn.pad_sequence(values, True, fill) if values[0].ndim else torch.stack(values)
        )

    return {key: column(key) for key in rows[0]}


def _of_texts(model, counts, labels):
    """Of 8 to 120 tokens."""
    draw = random.Random(0)

    def text(shortest, longest):
        return draw.choices(range(3, model.config.vocab_size), k=draw.randint(shortest, longest))

    def rows(count):
        for number in range(count):
            ids = text(8, 120)
            own = {"text": ids, "answer": text(4, 24), "class": number % CLASSES}[labels]
            yield {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": own}

    train, test = (DataLoader([*rows(n)], batch_size=16, collate_fn=padded) for n in counts)
    return Problem(model.eval(), train, test, train, labels == "class")


def _sizes(width, layers, vocabulary):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": 4, "intermediate_size": width * 5 // 2}


def llama(*counts, adapter=None):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**_sizes(128, 4, 4000), tie_word_embeddings=True, use_cache=False)
    model = LlamaForCausalLM(config)
    if adapter:
        options = {"use_dora": adapter == "DoRA", "init_lora_weights": False}
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", **options))
    return _of_texts(model, counts, "text")


def bfloat16_llama(*counts):
    model = llama(1, 1).model.bfloat16()
    train, test = (workloads.texts(model, count, 64) for count in counts)
    batches = [{"input_ids": ids, "labels": ids} for ids in train["input_ids"].split(16)]
    return Problem(model, train, test, batches, False)


def mixtral(*counts):
    from transformers import MixtralConfig, MixtralForCausalLM

    experts = {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 32}
    config = MixtralConfig(**_sizes(64, 2, 1000) | experts, num_key_value_heads=2, use_cache=False)
    return _of_texts(MixtralForCausalLM(config), counts, "text")


def t5(*counts):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 1000, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}
    config = T5Config(**sizes, num_heads=4, decoder_start_token_id=0, use_cache=False)
    return _of_texts(T5ForConditionalGeneration(config), counts, "answer")


def bert(*counts):
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(**_sizes(128, 2, 4000), num_labels=CLASSES))
    return _of_texts(model, counts, "class")


class GraphNetwork(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.layers = nn.ModuleList(GCNConv(before, 64) for before in (16, 64, 64))
        self.head = nn.Linear(64, CLASSES)

    def forward(self, graphs):
        from torch_geometric.nn import global_mean_pool

        x = graphs.x
        for layer in self.layers:
            x = layer(x, graphs.edge_index).relu()
        return self.head(global_mean_pool(x, graphs.batch))


def graphs(*counts):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    def graph(number):
        nodes, label = 10 + number * 7 % 31, torch.tensor([number % CLASSES])
        return Data(torch.randn(nodes, 16), torch.randint(nodes, (2, 2 * nodes)), y=label)

    train, test = (DataLoader([*map(graph, range(n))], batch_size=64) for n in counts)
    return Problem(GraphNetwork().eval(), train, test, train)


lora, dora = (functools.partial(llama, adapter=name) for name in ("LoRA", "DoRA"))


def on(device, build, *counts):
    torch.manual_seed(0)
    problem = build(*counts)
    problem.model.to(device)
    return problem
