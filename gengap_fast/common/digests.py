"""Short digests that tell whether values are the same as before, on any device."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.lazy import Lazy, whole

_BLOCK, _THREADED = 1 << 20, 1 << 17


def digest(values: Iterable[Any]) -> str:
    """A hash of tensors and JSON values. Files store it, so the recipe is part of the formats."""
    state = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            TensorDigest(value.dtype, value.shape, state).extend(whole(value))
        else:
            state.update(json.dumps(value, sort_keys=True).encode())
    return state.hexdigest()[:32]


def digests(groups: Sequence[Sequence[Tensor]]) -> list[str]:
    """The `digest` of each group. Large ones are shared among torch's number of threads."""
    # Only this thread may fetch.
    is_large = [
        sum(x.numel() for x in own if not isinstance(x, Lazy)) >= _THREADED for own in groups
    ]
    for device in {tensor.device for group in groups for tensor in group if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # Other threads read on another stream.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        large = pool.map(digest, itertools.compress(groups, is_large))
        return [next(large) if own else digest(x) for x, own in zip(groups, is_large, strict=True)]


class TensorDigest:
    """`digest([tensor])` for a tensor that comes some rows at a time."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], state: Any = None) -> None:
        self._state = state or hashlib.sha256()
        self._state.update(json.dumps([str(dtype), list(shape)]).encode())

    def extend(self, rows: Tensor) -> None:
        rows = rows.detach().to_dense()
        is_large = rows.numel() > _BLOCK
        for block in torch.split(rows, max(1, _BLOCK // rows[0].numel())) if is_large else [rows]:
            self._state.update(raw_bytes(block).data)

    def result(self) -> str:
        return str(self._state.hexdigest()[:32])


def raw_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """The tensor's bytes, copied, as sharing them with NumPy makes its storage unresizable."""
    raw = np.empty(tensor.nbytes, np.uint8)
    if len(raw):
        torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return raw
