"""What is known of torch's functions, by name. One that is not known may mix examples."""

import functools
import re
from typing import Any, NamedTuple

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Those that torch's own tags do not call pointwise.
_POINTWISE = _names(
    """
    absolute alpha_dropout and arccos arccosh arcsin arcsinh arctan arctan2 arctanh as_tensor
    bfloat16 bool broadcast_tensors bucketize byte celu char complex conj contiguous copy cpu cuda
    detach divide double dropout dropout1d dropout2d dropout3d elu empty_like feature_alpha_dropout
    fill float floor_divide floordiv full_like gelu get greater greater_equal half hardshrink
    hardsigmoid hardswish hardtanh iadd iand idiv ifloordiv imod imul int invert ior ipow isclose
    isub itruediv ixor leaky_relu less less_equal log_sigmoid long mish mod multiply negative
    not_equal ones_like or polar prelu radd rand rdiv relu6 requires_grad rfloordiv rmul ror rpow
    rrelu rtruediv rxor selu short silu softplus softshrink softsign special_erf special_expit
    subtract tanhshrink threshold to truediv type type_as xor zero zeros_like
    """
)
# These work on the last so many axes, and keep those before them.
_TRAILING = {
    **dict.fromkeys(["embedding", "one_hot"], 0),
    **dict.fromkeys(_names("bilinear layer_norm linear pad pairwise_distance rms_norm stft"), 1),
    **dict.fromkeys(_names("diag_embed gumbel_softmax view_as_complex view_as_real"), 1),
    **dict.fromkeys(_names("cdist scaled_dot_product_attention tril triu"), 2),
}
# These take a batch on the first axis.
_BATCHED = re.compile(
    r".*(conv.*d|pool.*|_cell)|(batch|group|instance|local_response)_norm|pixel_(un)?shuffle"
    r"|channel_shuffle|affine_grid|grid_sample|interpolate|u?n?fold|embedding_bag|grouped_mm"
)
RESHAPES = _names("flatten ravel reshape reshape_as unflatten")
PRODUCTS = _names("addmm baddbmm bmm matmul mm mv")
RECURRENT = _names("gru lstm rnn_relu rnn_tanh")
# Their results have a row for each entry that is chosen.
SELECTIONS = _names("argwhere masked_select nonzero pack_padded_sequence")
# Along the examples' axis, these move rows and do not combine them.
BY_INDEX = _names("gather index_add index_copy index_fill scatter scatter_add take_along_dim")
MOVES = BY_INDEX | _names("cat concat concatenate repeat_interleave")
# These give an order or a count whatever they read, and the others do so for integers.
ORDERS = _names("argsort bincount histc")
COUNTS = _names(
    "all amax amin any count_nonzero cumsum getitem max min select sort sum unbind unique"
)
# These take only a size from a tensor.
FACTORIES = _names("arange empty eye linspace ones zeros")
# These hand values to Python or NumPy.
EXITS = _names("allclose array bool contains dlpack equal float index int item numpy tolist")


class Known(NamedTuple):
    name: str
    is_pointwise: bool
    is_batched: bool
    trailing: int | None
    dim: tuple[int, Any] | None  # the position and the default of an argument that names axes


@functools.cache
def known(function_name: str) -> Known:
    name = function_name.strip("_")
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, k) for k in getattr(packet, "overloads", tuple)()]
    dims = [
        (argument.kwarg_only, position, argument.default_value)
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if argument.name in ("dim", "dims")
    ]
    dim = min(dims, key=lambda found: (found[0], found[2] is None))[1:] if dims else None
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    is_pointwise = name in _POINTWISE or (is_tagged and not dims)
    return Known(name, is_pointwise, bool(_BATCHED.fullmatch(name)), _TRAILING.get(name), dim)
