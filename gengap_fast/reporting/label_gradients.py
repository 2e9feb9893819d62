"""The gradients that the report compares, to tell whether two labels agree.

Cross-entropy always pulls an example towards its label. Under label smoothing or a squared error,
a well-fitted example lies at its optimum, and is pulled any way. Under a hinge it is not pulled.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gengap_fast.data.classes import Classified
from gengap_fast.gradients.losses.per_example import cross_entropy
from gengap_fast.gradients.model.probabilities import SIGMOID, SOFTMAX, Probabilities
from gengap_fast.gradients.model.runner import Forward

# Outputs on a smaller scale, as under a squared error, would count all rival classes alike.
_LEAST_MEDIAN_GAP = 4


def is_cross_entropy_of(losses: Tensor, classes: Classified) -> bool:
    """Whether a loss gave cross-entropy's values. Its name would not tell, nor a model's own."""
    return torch.allclose(losses, cross_entropy(classes).to(losses), rtol=1e-3, atol=1e-6)


def cross_entropy_options(
    forward: Forward | None, are_probabilities: bool, is_binary: bool, gaps: Tensor
) -> dict[str, Any]:
    """The `forward` and `loss` that give a classifier cross-entropy's gradients.

    `gaps` has each example's output for its label, as a logit, less its largest other.
    """
    scale = max(1, _LEAST_MEDIAN_GAP / (float(gaps.abs().median()) or 1))

    def logits(model: nn.Module, inputs: Any) -> Tensor:
        output = _output(model, inputs, forward)
        if are_probabilities:
            output = Probabilities.from_values(SIGMOID if is_binary else SOFTMAX, output).logits
        return scale * output

    def loss(output: Tensor, labels: Tensor) -> Tensor:
        if is_binary:
            return F.binary_cross_entropy_with_logits(output.flatten(), labels.flatten().to(output))
        return F.cross_entropy(output.flatten(1), labels.flatten().long())

    return {"forward": logits, "loss": loss}


def _output(model: nn.Module, inputs: Any, forward: Forward | None) -> Tensor:
    if forward is not None:
        result = forward(model, inputs)
    elif isinstance(inputs, dict):
        result = model(**inputs)
    else:
        result = model(*inputs) if type(inputs) is tuple else model(inputs)
    if not isinstance(result, Tensor):
        result = result["logits"] if isinstance(result, Mapping) else result.logits
    output: Tensor = result
    return output.to(torch.promote_types(output.dtype, torch.float32))
