"""Which training labels look wrong, by the labels of each example's nearest neighbours.

They vote in the inputs of the last layers. Those nearest the output may have memorized the labels,
which hides wrong ones. So the count comes from the two adjacent layers that doubt most.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import random_directions
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss

_NEIGHBOURS, _LAYERS = 20, 4
# Voters are a sample of this many, or more if that gives a class too few.
_VOTERS, _VOTERS_A_CLASS = 4096, 40
_WIDTH, _POSITIONS, _PAIRS_AT_ONCE = 256, 16, 1 << 21
# The votes that each class has before any are cast.
_PRIOR = 0.1
# A label is doubtful if another class has this many times its votes.
_OUTVOTED = 8


class Doubts(NamedTuple):
    rows: Tensor  # of the training examples that are flagged, the most doubtful first
    scores: Tensor  # of all the examples: higher is more doubtful
    votes: Tensor  # the share of each example's neighbours that have its label
    rivals: Tensor  # the class that most of them have


def doubts(
    context: CallContext, train: Examples, loss: Loss | None, labels: Tensor, losses: Tensor | None
) -> Doubts:
    """The votes say how many labels are doubtful, and with a run's mean `losses` which."""
    classes, codes = labels.unique(return_inverse=True)
    is_voter = _voters(codes)
    features = _Features(context, loss)
    rows, views = zip(*features.of(train.select(is_voter)), strict=True)
    voters, held = torch.cat(rows), [torch.cat(parts) for parts in zip(*views, strict=True)]
    means = [view.mean(0) for view in held]
    sizes = codes[voters].bincount(minlength=len(classes))
    units = [F.normalize(view - mean) for view, mean in zip(held, means, strict=True)]

    outvoted = torch.zeros(max(1, len(held) - 1), dtype=torch.int64, device="cpu")
    odds, shares = torch.zeros(2, len(labels), dtype=torch.float64, device="cpu")
    rivals, step = torch.zeros_like(codes), max(1, _PAIRS_AT_ONCE // len(voters))
    others = features.of(train.select(~is_voter)) if not is_voter.all() else ()
    for part, own_views in itertools.chain([(voters, held)], others):
        for own, *blocks in zip(*(x.split(step) for x in (part, *own_views)), strict=True):
            # A small class could never fill the places of a large one.
            counts = (sizes[codes[own]] - is_voter[own].long()).clamp_max(_NEIGHBOURS)
            tallies = torch.stack(
                [
                    _tally((block - mean) @ unit.T, own, counts, voters, codes)
                    for block, mean, unit in zip(blocks, means, units, strict=True)
                ]
            )
            logs, places = (tallies + _PRIOR).log(), codes[own, None]
            pairs = (logs[1:] + logs[:-1]) / 2 if len(logs) > 1 else logs
            outvoted += torch.stack([_odds(x, places) > np.log(_OUTVOTED) for x in pairs]).sum(1)
            odds[own], rivals[own] = _odds(logs.mean(0), places), logs.mean(0).argmax(1)
            shares[own] = tallies.mean(0).gather(1, places)[:, 0] / counts

    scores = F.softplus(odds)
    if losses is not None:
        scores *= losses.nan_to_num(float(losses.nanmedian()))
    order = scores.argsort(descending=True, stable=True)
    return Doubts(order[: int(outvoted.max())], scores, shares, classes[rivals])


def _odds(logs: Tensor, places: Tensor) -> Tensor:
    """The log of the strongest other class's votes over those of the class at `places`."""
    return logs.scatter(1, places, -torch.inf).amax(1) - logs.gather(1, places)[:, 0]


def _voters(codes: Tensor) -> Tensor:
    draws = torch.from_numpy(np.random.default_rng(0).permutation(len(codes)))
    order = (codes * len(codes) + draws).argsort()
    sizes = codes.bincount()
    ranks = order.argsort() - (sizes.cumsum(0) - sizes)[codes]
    return ranks < (sizes * _VOTERS // len(codes)).clamp_min(_VOTERS_A_CLASS)[codes]


def _tally(likeness: Tensor, rows: Tensor, counts: Tensor, voters: Tensor, codes: Tensor) -> Tensor:
    """`[rows, classes]`: the labels of each row's `counts` nearest voters, other than itself."""
    nearest = voters[likeness.topk(min(_NEIGHBOURS + 1, len(voters))).indices.cpu()]
    is_other = nearest != rows[:, None]
    is_counted = is_other & (is_other.cumsum(1) <= counts[:, None])
    tally = torch.zeros(len(rows), int(codes.max()) + 1, dtype=torch.float64, device="cpu")
    return tally.scatter_add_(1, codes[nearest], is_counted.double())


class _Features:
    """The inputs of the model's last layers, or else its output."""

    def __init__(self, context: CallContext, loss: Loss | None) -> None:
        self._context, self._loss = context, loss
        self._layers = [
            module
            for name, module in context.runner.model.named_modules()
            if not isinstance(module, torch.jit.ScriptModule | nn.Embedding | nn.EmbeddingBag)
            and "lora_" not in name
            and any(
                p.ndim > 1 for k, p in module._parameters.items() if "weight" in k and p is not None
            )
        ]
        self._chosen: list[nn.Module] | None = None

    def of(self, examples: Examples) -> Iterator[tuple[Tensor, list[Tensor]]]:
        size = live_gradients(self._context, examples, Scalar("loss", self._loss)).batch_size
        for batch in examples.by_shape().batches(size):
            inputs: dict[nn.Module, Tensor] = {}
            with contextlib.ExitStack() as stack, torch.no_grad():
                keep = functools.partial(self._keep, inputs, len(batch))
                for layer in self._layers if self._chosen is None else self._chosen:
                    stack.enter_context(layer.register_forward_pre_hook(keep))
                logits = self._context.runner.predict(batch).logits
            self._chosen = list(inputs) if self._chosen is None else self._chosen
            if len(inputs) < len(self._chosen):
                raise Refusal("The model's last layers do not get one row for each example.")
            views = [_pooled(inputs[layer], layer) for layer in self._chosen]
            yield batch.rows, [_narrow(view) for view in views or [logits.reshape(len(batch), -1)]]

    @staticmethod
    def _keep(inputs: dict[nn.Module, Tensor], count: int, layer: nn.Module, args: Any) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and len(x) == count:
            inputs.pop(layer, None)
            inputs[layer] = x
            for old in list(inputs)[:-_LAYERS]:
                del inputs[old]


def _pooled(x: Tensor, layer: nn.Module) -> Tensor:
    """One row for each example, of a width that no length changes."""
    x = x.float()
    if isinstance(layer, nn.modules.conv._ConvNd):
        return F.adaptive_avg_pool1d(x.flatten(2), _POSITIONS).flatten(1)
    return x.reshape(len(x), -1, x.shape[-1]).mean(1)


def _narrow(rows: Tensor) -> Tensor:
    rows = rows.float().nan_to_num(0, 0, 0)
    return (
        rows if rows.shape[1] <= _WIDTH else rows @ random_directions(rows.shape[1], _WIDTH, rows)
    )
