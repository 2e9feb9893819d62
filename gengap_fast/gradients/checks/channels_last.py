"""Whether to run images with their channels last, in which a CPU pools them several times faster.

That changes which of torch's kernels run, and some are wrong for rare shapes: with AVX-512, a
convolution of one channel at stride (1, 2) onto one column (torch 2.14). So it is kept to the
commonest convolutions, and every check runs in the user's own layout.
"""

import torch
from torch import Tensor

from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.model.graph import nodes_under, operation


def may_gain_from_channels_last(trace: Trace) -> bool:
    images, runner = trace.batch.inputs, trace.runner
    if type(images) is not Tensor or images.ndim != 4 or not images.is_floating_point():
        return False
    if runner.device.type != "cpu" or runner.model_dtype != torch.float32:
        return False
    nodes = nodes_under([trace.prediction.output])
    settings = {
        (*node._saved_stride, *node._saved_dilation, node._saved_groups)
        for node in nodes
        if operation(node) == "Convolution"
    }
    return settings == {(1, 1, 1, 1, 1)} and "MaxPool2DWithIndices" in map(operation, nodes)
