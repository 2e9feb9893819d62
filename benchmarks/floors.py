"""The least time that a workload can take on this machine."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import timed
from gengap_fast.kernels import _native, cpu, layer_moments


def _best_seconds(function, device):
    return min(timed(function, device)[0] for _ in range(10))


def peak_flops(device):
    """Float32 operations a second. On a GPU, a third of TF32's rate, as three products make one."""
    if device.type == "cpu" and not hasattr(_native, "fma_probe"):
        # A wheel has no probe. torch's best product comes near it.
        x = torch.randn(2048, 2048)
        return 2 * len(x) ** 3 / _best_seconds(lambda: x @ x, device)
    if device.type == "cpu":
        arguments = cpu.instruction_set(), cpu.thread_count(), 10_000_000
        return _native.fma_probe(*arguments) / _best_seconds(
            lambda: _native.fma_probe(*arguments), device
        )
    x = torch.randn(8192, 8192, device=device)
    ieee = _best_seconds(lambda: x @ x, device)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    tf32 = _best_seconds(lambda: x @ x, device)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    return 2 * len(x) ** 3 / min(ieee, 3 * tf32)


def read_bandwidth(device):
    """Bytes a second, of the fastest reader that we have."""
    x = torch.randn(2, 1 << 26, device=device)
    readers = [x.sum, lambda: x[0].dot(x[1]), lambda: layer_moments([x[0]], [x[1]])]
    return x.nbytes / min(_best_seconds(reader, device) for reader in readers)


def passes(model, x, y):
    """Functions that run the model forward, and backward to its first layer's output.

    For images there is one for each layout in memory, as either may be the faster.
    """
    frozen = copy.deepcopy(model).requires_grad_(False)
    first = next(m for m in frozen.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    outputs = []
    first.register_forward_hook(lambda module, args, out: outputs.append(out.requires_grad_()))

    def run(inputs):
        return torch.autograd.grad(F.cross_entropy(frozen(inputs), y), outputs.pop())

    layouts = [x, x.to(memory_format=torch.channels_last)] if x.ndim == 4 else [x]
    return [functools.partial(run, inputs) for inputs in layouts]


def layer_sizes(model, x):
    """(positions, p, q) for each linear or convolutional layer."""
    sizes = []

    def record(module, args, output):
        sizes.append((output[0, 0].numel(), module.weight[0].numel(), len(module.weight)))

    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_hook(record)
    model(x[:1])
    return sizes


def gram_operations(sizes, n):
    """For half the pairs, each layer in the cheaper of its two forms."""
    pairs = n * (n + 1) / 2
    return 2 * sum(min(pairs * t * t * (p + q), (pairs + n * t) * p * q) for t, p, q in sizes)


def score_operations(sizes, n, m):
    """Two for each pair and each eigenvalue that can differ from zero. The fit is left out."""
    return 2 * n * m * sum(min(p + 1, n * t) * q for t, p, q in sizes)


def language_model_passes(model, ids):
    frozen = copy.deepcopy(model).requires_grad_(False)

    def run():
        embedded = frozen.get_input_embeddings()(ids).requires_grad_()
        return torch.autograd.grad(frozen(inputs_embeds=embedded, labels=ids).loss, embedded)

    return [run]
