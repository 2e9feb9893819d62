"""The calls that have a speed target, each beside the plain pass that it is measured in."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import gengap_fast as gf
from benchmarks import workloads

QUESTIONS = 8


class Job(NamedTuple):
    call: Callable  # what is timed
    unit: Callable  # one pass, in this many batches
    result: Callable = lambda found: found  # the numbers to check, from what the call gave


def training_pass(model, data):
    """Forward and backward over all the data, with the weights' gradients."""
    parameters = [p for p in model.parameters() if p.requires_grad]

    def run(batches=1):
        named = data if isinstance(data, dict) else dict(zip("xy", data, strict=True))
        for parts in zip(*(side.chunk(batches) for side in named.values()), strict=True):
            if isinstance(data, dict):
                loss = model(**dict(zip(named, parts, strict=True))).loss
            else:
                loss = F.cross_entropy(model(parts[0]), parts[1])
            torch.autograd.grad(loss, parameters)

    return run


def gram(build, count, device):
    model, data = workloads.classifier_with_data(build, [count], device)
    return Job(lambda: gf.gradient_gram(model, data, progress=False), training_pass(model, data))


def sensitivity(build, counts, device):
    model, train, test = workloads.classifier_with_data(build, counts, device)
    call = functools.partial(
        gf.class_sensitivity, model, train, test, curvature="ekfac", progress=False
    )
    return Job(call, training_pass(model, train), lambda found: found.matrix)


def recurrent_gram(device):
    torch.manual_seed(0)
    model = workloads.Recurrent().to(device)
    data = torch.randint(1000, (128, 32)).to(device), torch.randint(10, (128,)).to(device)
    # cuDNN has no backward pass in eval mode, and the model has no dropout.
    unit = training_pass(copy.deepcopy(model).train(), data)
    return Job(lambda: gf.gradient_gram(model, data, progress=False), unit)


def last_layer(device):
    model, train, test = workloads.classifier_with_data(workloads.resnet18, [128, 32], device)
    call = functools.partial(gf.influence_scores, model, train, test, params="fc.*", progress=False)
    images = torch.cat([train[0], test[0]])
    return Job(call, torch.no_grad()(lambda batches=1: [model(x) for x in images.chunk(batches)]))


def one_question(device):
    build = functools.partial(workloads.mlp, 2048)
    model, train, test = workloads.classifier_with_data(build, [2000, 1], device)
    options = {"curvature": gf.fit_curvature(model, train, progress=False), "progress": False}
    return Job(
        lambda: gf.mean_influence(model, train, test, **options), training_pass(model, train)
    )


def language(name, device):
    """The model, its training texts and the questions."""
    build, count, length = {
        "LoRA transformer": (lambda: workloads.with_lora(workloads.small_gpt2(384, 8000)), 128, 32),
        "full transformer": (lambda: workloads.small_gpt2(256, 50_257), 128, 32),
        "wide LoRA transformer": (
            lambda: workloads.with_lora(workloads.small_gpt2(768, 8000)),
            48,
            9,
        ),
    }[name]
    model = build().to(device)
    return model, *(workloads.texts(model, n, length) for n in (count, QUESTIONS))


def fit(model, train, test):
    def scores(curvature):
        return gf.mean_influence(
            model, test, test, curvature=curvature, n_train=curvature.n_train, progress=False
        )

    call = functools.partial(gf.fit_curvature, model, train, progress=False)
    return Job(call, training_pass(model, train), scores)


def top(model, train, test):
    options = {"curvature": gf.fit_curvature(model, train, progress=False), "progress": False}
    call = functools.partial(gf.top_influences, model, train, test, 5, **options)
    return Job(call, training_pass(model, train), lambda found: found.scores)


# By name: the most passes that it should take, and how to set it up on a device.
TARGETS = {
    "MLP Gram": (1.3, functools.partial(gram, workloads.mlp, 512)),
    "MLP Gram of 32": (5, functools.partial(gram, workloads.mlp, 32)),
    "CNN Gram": (0.8, functools.partial(gram, workloads.cnn, 256)),
    "CNN sensitivity": (4, functools.partial(sensitivity, workloads.cnn, [1024, 256])),
    "LSTM Gram": (4, recurrent_gram),
    "last layer scores": (1.5, last_layer),
    "LoRA transformer fit": (4, lambda device: fit(*language("LoRA transformer", device))),
    "LoRA transformer top": (1.4, lambda device: top(*language("LoRA transformer", device))),
    "full transformer fit": (4, lambda device: fit(*language("full transformer", device))),
    "full transformer top": (2, lambda device: top(*language("full transformer", device))),
    "wide LoRA transformer fit": (
        10,
        lambda device: fit(*language("wide LoRA transformer", device)),
    ),
    "wide MLP mean": (1.3, one_question),
}
