"""Rows of a table that are looked up by index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gengap_fast.gradients.algebra.terms import Lookup
from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


@dataclass
class EmbeddingCall(LayerCall):
    input: Tensor
    weight: Tensor
    padding_index: int | None = None

    @property
    def row_shape(self) -> Sequence[int]:
        return self.input.shape

    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[Lookup, None]:
        rows = len(self.weight)
        indices, gradients = inputs.long() % rows, gradients.reshape(*inputs.shape, -1)
        if self.padding_index is not None:
            gradients = gradients.masked_fill((indices == self.padding_index % rows)[..., None], 0)
        return Lookup(indices, gradients, rows), None


def embedding(
    is_weight: IsWeight,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> LayerCall | None:
    # `scale_grad_by_freq` counts indices over the whole batch, so it takes the fallback.
    return None if scale_grad_by_freq else EmbeddingCall(input, weight, None, padding_idx)


def indexing(is_weight: IsWeight, table: Tensor, index: Any) -> LayerCall | None:
    return EmbeddingCall(index, table, None) if _is_numbers(index) and index.ndim else None


def is_one_number(index: Any) -> bool:
    return _is_numbers(index) and not index.ndim


def _is_numbers(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
