"""PReLU: y = max(x, 0) + α · min(x, 0), with one α or one for each channel."""

from torch import Tensor

from gengap_fast.gradients.capture.rules.base import IsWeight, LayerCall


class PreluCall(LayerCall):
    weight: Tensor

    def terms(self, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, None]:
        products = inputs.clamp_max(0) * gradients
        return products.reshape(*inputs.shape[:2], self.weight.numel(), -1).sum((1, 3)), None


def prelu(is_weight: IsWeight, input: Tensor, weight: Tensor) -> LayerCall | None:
    return PreluCall(input, weight, None) if input.ndim else None
