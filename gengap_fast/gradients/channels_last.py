"""Whether to run images with their channels last, in which a CPU pools them several times faster.

That changes which of torch's kernels run, and some are wrong for rare shapes: with AVX-512, a
convolution of one channel at stride (1, 2) onto one column (torch 2.14). So it is kept to the
commonest convolutions, and tried against the user's own layout first.
"""

import torch
from torch import Tensor, nn

from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.forward import Predictor


def suits_channels_last(predictor: Predictor, sample: Batch) -> bool:
    """For a stock chain, as other code may depend on the layout."""
    modules = list(predictor.model.modules())
    convolutions = [module for module in modules if isinstance(module, nn.Conv2d)]
    if not (
        predictor.device.type == "cpu"
        and predictor.model_dtype == torch.float32
        and any(isinstance(module, nn.MaxPool2d) for module in modules)
        and {(*one.stride, *one.dilation, one.groups) for one in convolutions} == {(1, 1, 1, 1, 1)}
    ):
        return False
    own, _ = predictor.call(predictor.inputs(sample, False), False)
    other, _ = predictor.call(with_channels_last(predictor.inputs(sample, False)), False)
    return isinstance(own, Tensor) and bool((other - own).abs().max() < 1e-4 * own.abs().max())


def with_channels_last(images: Tensor) -> Tensor:
    return images.to(memory_format=torch.channels_last)
