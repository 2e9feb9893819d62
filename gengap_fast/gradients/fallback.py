"""The exact fallback: autograd on one example at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gengap_fast.gradients.forward import Predictor
from gengap_fast.gradients.graph import prepare_backward
from gengap_fast.gradients.independence import Run, require_same_alone
from gengap_fast.gradients.objectives import Column
from gengap_fast.gradients.trace import Trace


def looped_gradients(
    predictor: Predictor, parameters: Mapping[str, Tensor], trace: Trace, column: Column, run: Run
) -> dict[str, Tensor]:
    """`[n, elements]` for each of `parameters`."""
    batch = trace.batch
    gradients = {
        name: torch.zeros(len(batch), p.numel(), dtype=predictor.dtype, device=predictor.device)
        for name, p in parameters.items()
    }
    for position in range(len(batch)):
        rows = slice(position, position + 1)
        prediction = predictor.predict(batch.take(rows), trace.with_labels)
        require_same_alone(run, trace, position, prediction.output)
        scalar = column(prediction, rows).sum()
        if not scalar.requires_grad:
            continue
        prepare_backward(scalar)
        parts = torch.autograd.grad(scalar, list(parameters.values()), allow_unused=True)
        for out, part in zip(gradients.values(), parts, strict=True):
            if part is not None:
                out[position] = part.to_dense().flatten()
    return gradients
