"""The float64 depthwise convolution against torch's."""

import pytest
import torch
import torch.nn.functional as F

from gengap_fast.gradients.model.depthwise import conv2d
from tests.oracles import assert_close


@pytest.mark.parametrize("size", [(1, 1), (7, 9), (4, 128), (4, 129)])
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((7, 7), {"padding": 3}),
        ((3, 2), {"padding": (2, 1), "stride": (2, 3)}),
        ((2, 3), {"padding": [2], "dilation": 2, "stride": 2}),
        ((3, 3), {"padding": "same"}),
    ],
)
def test_values_and_gradients(size, window, options):
    shapes = (2, 3, *size), (3, 1, *window), (3,)
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found, expected = (function(*operands, groups=3, **options) for function in (conv2d, F.conv2d))
    assert_close(found.detach(), expected.detach(), 1e-14)
    slopes = (torch.autograd.grad(output.sin().sum(), operands) for output in (found, expected))
    for own, true in zip(*slopes, strict=True):
        assert_close(own, true, 1e-12)
