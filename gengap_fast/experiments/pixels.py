"""Takes the structure out of images, with draws that each example gets again when it is read."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples

PIXELS = ("shuffled", "random", "gaussian")

_READ_TOGETHER = 64


def with_pixels(kind: str, train: Examples, test: Examples, seed: int) -> tuple[Examples, Examples]:
    generator = np.random.default_rng([seed, 0, PIXELS.index(kind) + 1])
    order = generator.permutation(train.first(1).inputs.numel())
    mean, spread = _mean_and_spread(train) if kind == "gaussian" else (0, 1)

    def draw(state: Any = None) -> Tensor:
        if state is not None:
            generator.bit_generator.state = state
        if kind == "gaussian":
            return torch.from_numpy(generator.standard_normal(len(order), dtype=np.float32))
        return torch.from_numpy(generator.permutation(order) if kind == "random" else order)

    def state_before_a_draw() -> Any:
        state = generator.bit_generator.state
        draw()
        return state

    def spoilt(examples: Examples, states: list[Any]) -> Examples:
        def spoil(batch: Batch) -> Batch:
            flat = batch.inputs.reshape(len(batch), -1)
            rows = [
                drawn.to(row) * spread + mean if kind == "gaussian" else row[drawn]
                for row, drawn in zip(
                    flat, (draw(states[k]) for k in batch.rows.tolist()), strict=True
                )
            ]
            return replace(batch, inputs=torch.stack(rows).view(batch.inputs.shape))

        return examples.changed(spoil, keep=True)

    states = [[state_before_a_draw() for _ in range(len(side))] for side in (train, test)]
    return spoilt(train, states[0]), spoilt(test, states[1])


def _mean_and_spread(examples: Examples) -> tuple[float, float]:
    parts = (batch.inputs.double() for batch in examples.batches(_READ_TOGETHER))
    counts, means, variances = np.array(
        [(x.numel(), x.mean().item(), x.var(correction=0).item()) for x in parts]
    ).T
    mean = counts @ means / counts.sum()
    return float(mean), float(
        np.sqrt(counts @ (variances + (means - mean) ** 2) / max(counts.sum() - 1, 1))
    )
