"""Runs the moments kernel on layers wherever they are: on several devices, sharded, or deferred."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.tensors import is_plain_on_cpu
from gengap_fast.weights.deferred import Deferred, slabs
from gengap_fast.weights.shards import Spread, is_sharded, local_parts, sum_over_shards

Floats = NDArray[np.float64]


class Moments(NamedTuple):
    """Sums that may still be on their way on a GPU. Only `read` waits for them."""

    parts: list[tuple[list[int], Tensor]]  # some layers, and a row of sums for each
    events: Sequence[Any] = ()  # after which the parts have reached the host

    def sent_to_host(self) -> "Moments":
        """Starts copying the sums to the CPU, so that `is_ready` can tell when they are there."""
        devices = {sums.device for _, sums in self.parts if not sums.is_cpu}
        if not devices:
            return self
        parts = [(layers, sums.to("cpu", non_blocking=True)) for layers, sums in self.parts]
        streams = (torch.get_device_module(one).current_stream(one) for one in devices)
        return Moments(parts, [stream.record_event() for stream in streams])

    @property
    def is_ready(self) -> bool:
        return all(event.query() for event in self.events)

    def read(self) -> Floats:
        for event in self.events:
            event.synchronize()
        if len(self.parts) == 1:
            return self.parts[0][1].cpu().numpy()
        count = sum(len(layers) for layers, _ in self.parts)
        sums = np.empty((count, self.parts[0][1].shape[1]))
        for layers, part in self.parts:
            sums[layers] = part.cpu().numpy()
        return sums


def start_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Moments:
    """Starts the sums of squares of `a`, `b` and a − b, with one kernel call for each device.

    A layer that must be moved goes alone, to save memory.
    """
    if all(map(is_plain_on_cpu, (*a, *(b or ())))) and a:
        return Moments([(list(range(len(a))), kernels.layer_moments(a, b, scales))])
    pairs = [[tensor] for tensor in a] if b is None else list(map(list, zip(a, b, strict=True)))
    calls: dict[Hashable, dict[Spread | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    deferred = []
    for layer, pair in enumerate(pairs):
        if any(isinstance(tensor, Deferred) for tensor in pair):
            deferred.append(layer)
            continue
        spread = None
        if any(map(is_sharded, pair)):
            pair[:], spread = local_parts(pair)
        device = pair[0].device
        calls[device if pair[-1].device == device else layer][spread].append(layer)

    parts = [_by_slabs(pairs, layers, scales) for layers in _sharing_tensors(pairs, deferred)]
    for by_spread in calls.values():
        layers = [layer for group in by_spread.values() for layer in group]
        device = pairs[layers[0]][0].device
        sums = kernels.layer_moments(
            [dense(pairs[layer][0]) for layer in layers],
            None if b is None else [dense(pairs[layer][1]).to(device) for layer in layers],
            None if scales is None else [scales[layer] for layer in layers],
        )
        if by_spread.keys() == {None}:
            parts.append((layers, sums))
            continue
        rows = sums.contiguous().split([len(group) for group in by_spread.values()])
        for (spread, group), part in zip(by_spread.items(), rows, strict=True):
            parts.append((group, part if spread is None else sum_over_shards(part, spread)))
    return Moments(parts)


def _sharing_tensors(pairs: list[list[Tensor]], layers: list[int]) -> list[list[int]]:
    """Groups consecutive layers that share a tensor, so that it is read or formed once."""
    groups: list[list[int]] = []
    held: set[int] = set()
    for layer in layers:
        if held.isdisjoint(map(id, pairs[layer])):
            groups.append([])
            held = set()
        groups[-1].append(layer)
        held.update(map(id, pairs[layer]))
    return groups


def _by_slabs(
    pairs: list[list[Tensor]], layers: list[int], scales: Sequence[tuple[float, float]] | None
) -> tuple[list[int], Tensor]:
    tensors = {id(tensor): tensor for layer in layers for tensor in pairs[layer]}
    device = next((t.device for t in tensors.values() if not t.is_cpu), torch.device("cpu"))
    sides = list(zip(*([id(tensor) for tensor in pairs[layer]] for layer in layers), strict=True))
    own_scales = None if scales is None else [scales[layer] for layer in layers]
    total = torch.zeros((), dtype=torch.float64, device=device)
    for rows in slabs(*tensors.values()):
        slab = {key: part.to(device) for key, part in zip(tensors, rows, strict=True)}
        a, *b = ([slab[key] for key in side] for side in sides)
        total = total + kernels.layer_moments(a, b[0] if b else None, own_scales)
    return layers, total


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.detach().to_dense()
