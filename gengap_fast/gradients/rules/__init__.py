"""The layer functions that have a fast rule. Any other use of a parameter takes the fallback."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from gengap_fast.gradients.rules.base import LayerCall
from gengap_fast.gradients.rules.batch_norm import batch_norm
from gengap_fast.gradients.rules.convolution import convolution
from gengap_fast.gradients.rules.linear import linear

RULES: dict[Any, Callable[..., LayerCall | None]] = {
    F.linear: linear,
    F.conv1d: convolution,
    F.conv2d: convolution,
    F.conv3d: convolution,
    F.batch_norm: batch_norm,
}
