"""Random homogeneous networks, and their normalization written out for a Sequential."""

import copy

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from tests import zoo

LAYERS = (nn.Linear, nn.Conv2d)
SHAPE = (2, 6, 6)


class Square(nn.Module):
    def forward(self, x):
        return x * x


ACTIVATIONS = [nn.ReLU, nn.Identity, Square, lambda: nn.LeakyReLU(0.2, inplace=True)]
POOLS = [
    nn.Identity,
    lambda: nn.MaxPool2d(2, ceil_mode=True),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    lambda: nn.AdaptiveAvgPool2d(3),
]


@st.composite
def networks(draw, biases):
    """Without `biases`, batch norm has no shift either."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    parts, channels = [], SHAPE[0]
    for _ in range(draw(st.integers(0, 2))):
        mode = draw(st.sampled_from(["zeros", "reflect", "circular"]))
        parts += [nn.Conv2d(channels, 3, 3, padding=1, bias=biases, padding_mode=mode)]
        parts += [nn.BatchNorm2d(3)] * draw(st.booleans())
        parts += [draw(st.sampled_from(ACTIVATIONS))(), draw(st.sampled_from(POOLS))()]
        channels = 3
    parts.append(nn.Flatten())
    width = nn.Sequential(*parts)(torch.ones(2, *SHAPE)).shape[1]
    if draw(st.booleans()):
        parts += [
            nn.Linear(width, width := 5, bias=biases),
            *[nn.BatchNorm1d(5)] * draw(st.booleans()),
        ]
        parts += [draw(st.sampled_from(ACTIVATIONS))(), nn.Dropout()]
    model = zoo.with_statistics(nn.Sequential(*parts, nn.Linear(width, 3, bias=biases)))
    for part in model:
        if hasattr(part, "running_mean") and not biases:
            part.running_mean.zero_()
            part.bias.data.zero_()
    return model.double().eval()


def folded(model):
    parts = []
    for part in copy.deepcopy(model):
        if hasattr(part, "running_mean"):
            fuse = fuse_conv_bn_eval if isinstance(part, nn.BatchNorm2d) else fuse_linear_bn_eval
            part = fuse(parts.pop(), part)
        parts.append(part)
    return nn.Sequential(*parts).requires_grad_(False)


def normalized(model, alphas):
    model, scale = folded(model), 1.0
    alphas = iter(alphas if isinstance(alphas, list) else [alphas] * len(model))
    for part in model:
        if isinstance(part, LAYERS):
            ratio = next(alphas) / part.weight.norm()
            scale = scale * ratio
            part.weight *= ratio
            if part.bias is not None:
                part.bias *= scale
        elif isinstance(part, Square):
            scale = scale**2
    return model


def weights(model):
    return [part.weight for part in folded(model) if isinstance(part, LAYERS)]


def layer_distances(f, g):
    pairs = zip(weights(f), weights(g), strict=True)
    return torch.stack([(a / a.norm() - b / b.norm()).norm() for a, b in pairs])
