"""The models and data of the workloads. Weights are random: speed does not depend on them."""

import numpy as np
import torch
from torch import nn


class Chain(nn.Module):
    """A class of its own, as users write them."""

    def __init__(self, *layers):
        super().__init__()
        for number, layer in enumerate(layers):
            self.add_module(str(number), layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def mlp(width=512):
    layers = [nn.Linear(784, width), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Linear(width, width), nn.ReLU()]
    return Chain(*layers, nn.Linear(width, 10)), (784,)


def cnn():
    features = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(4096, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return Chain(*features, *head), (3, 32, 32)


def small_image_resnet18():
    from torchvision.models import resnet18

    model = resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model, (3, 32, 32)


def resnet50():
    from torchvision import models

    return models.resnet50()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config())


def distilgpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=6))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 128), nn.Linear(256, 10)
        self.lstm = nn.LSTM(128, 256, batch_first=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


def resnet18():
    from torchvision import models

    return models.resnet18(num_classes=10), (3, 96, 96)


def small_gpt2(width, vocabulary):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": width, "n_head": width // 64, "vocab_size": vocabulary}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def with_lora(model):
    """Of rank 8, on every linear layer but the head. B is not zero, as after training."""
    from peft import LoraConfig, get_peft_model

    layers = ["c_attn", "c_proj", "c_fc"]
    config = LoraConfig(r=8, target_modules=layers, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return model


def texts(model, count, length):
    ids = torch.randint(model.config.vocab_size, (count, length)).to(model.device)
    return {"input_ids": ids, "labels": ids}


@torch.no_grad()
def sampled_targets(model, x):
    """Soft targets at which the cross-entropy's gradient is our sampled Fisher's, with seed 0.

    So all contenders fit the same curvature.
    """
    p = model(x).double().softmax(1)
    bits = np.random.PCG64(0)
    words = [int(bits.jumped(row).random_raw()) for row in range(len(x))]
    signs = p.new_tensor([[2 * (word >> c & 1) - 1 for c in range(p.shape[1])] for word in words])
    signed = p.sqrt() * signs
    return (p - signed + p * signed.sum(1, keepdim=True)).to(x.dtype)


def classifier_with_data(build, counts, device):
    """The model, then an (inputs, labels) pair for each count."""
    torch.manual_seed(0)
    model, shape = build()
    pairs = [
        (torch.randn(n, *shape).to(device), torch.randint(10, (n,)).to(device)) for n in counts
    ]
    return model.to(device).eval(), *pairs
