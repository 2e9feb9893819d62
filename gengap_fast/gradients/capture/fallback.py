"""The exact fallback: autograd on one example at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.classes import checked_labels
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.losses.objectives import Component
from gengap_fast.gradients.model.graph import prepare_backward


@checked_labels()
def looped_gradients(
    parameters: Mapping[str, Tensor], trace: Trace, component: Component
) -> dict[str, Tensor]:
    """Each parameter's gradients as `[n, elements]`, from one autograd pass per example."""
    count, runner = len(trace.batch), trace.runner
    gradients = {
        name: torch.zeros(count, p.numel(), dtype=runner.dtype, device=runner.device)
        for name, p in parameters.items()
    }
    wanted = list(parameters.values())
    for position in range(count):
        prediction = trace.again([position])
        if prediction.output.shape[1:] != trace.prediction.output.shape[1:]:
            raise Refusal(
                f"Examples interact: the output for {trace.batch.name(position)} has another shape "
                "alone than in its batch. Pass batch_size=1."
            )
        scalar = component(prediction, slice(position, position + 1)).sum()
        if not scalar.requires_grad:
            continue
        prepare_backward(scalar)
        # The graph is retained, as the model may keep a part of it between passes.
        parts = torch.autograd.grad(scalar, wanted, retain_graph=True, allow_unused=True)
        for out, part in zip(gradients.values(), parts, strict=True):
            if part is not None:
                out[position] = part.to_dense().flatten()
    return gradients
