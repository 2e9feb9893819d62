"""The layer functions that have a fast rule. Any other use of a parameter takes the fallback."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.capture.rules import elementwise, embedding, linear, normalization
from gengap_fast.gradients.capture.rules.base import LayerCall
from gengap_fast.gradients.capture.rules.batch_norm import batch_norm
from gengap_fast.gradients.capture.rules.convolution import convolution
from gengap_fast.gradients.capture.rules.grouped import grouped_mm
from gengap_fast.gradients.capture.rules.prelu import prelu
from gengap_fast.gradients.capture.rules.transposed_convolution import transposed_convolution

Rule = Callable[..., LayerCall | None]

# Operators arrive as these methods too.
_FUNCTIONS: dict[Rule, list[Any]] = {
    linear.linear: [F.linear, linear.linear_of_zeros],
    linear.matmul: [torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm],
    linear.addmm: [torch.addmm, Tensor.addmm],
    grouped_mm: [torch._grouped_mm],
    convolution: [F.conv1d, F.conv2d, F.conv3d],
    transposed_convolution: [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
    embedding.embedding: [F.embedding],
    embedding.indexing: [Tensor.__getitem__],
    batch_norm: [F.batch_norm],
    normalization.layer_norm: [F.layer_norm, torch.layer_norm],
    normalization.rms_norm: [F.rms_norm, torch.rms_norm],
    normalization.group_norm: [F.group_norm, torch.group_norm],
    normalization.instance_norm: [F.instance_norm],
    prelu: [F.prelu],
    elementwise.add: [torch.add, Tensor.add, Tensor.add_],
    elementwise.subtract: [torch.sub, Tensor.sub, Tensor.sub_],
    elementwise.multiply: [torch.mul, Tensor.mul, Tensor.mul_],
    elementwise.divide: [torch.div, Tensor.div, Tensor.div_],
    elementwise.where: [torch.where],
    elementwise.masked_fill: [torch.masked_fill, Tensor.masked_fill],
    elementwise.expand: [Tensor.expand, Tensor.broadcast_to, torch.broadcast_to],
    elementwise.expand_as: [Tensor.expand_as],
    elementwise.repeat: [Tensor.repeat],
}
RULES = {function: rule for rule, functions in _FUNCTIONS.items() for function in functions}
