"""Which tensors are weights, and whether their values are plain numbers."""

import re
from collections.abc import Collection

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import FLOATS, is_plain_on_cpu, require_own_values
from gengap_fast.weights.deferred import Deferred
from gengap_fast.weights.shards import local_part

# Where the libraries that quantize put a weight's integers.
_INTEGER_WEIGHT = re.compile(r"(weight(_packed|_qdata|\._data)?|_blocks|\bW_q|\bcodes)$")
# Names that show a weight to be packed even if it is stored as floats: its own, or those of the
# statistics that bitsandbytes and HQQ keep beside it.
_PACKED = re.compile(
    r"(?P<own>.*(?:\bqweight|weight_packed|weight_qdata))"
    r"|(?P<beside>.*)\.(?:absmax|quant_map|quant_state(?:\..*)?)"
    r"|(?P<hqq>(?:.*\.)?)nbits"
)
_PACKED_HINTS = ("qweight", "weight_packed", "qdata", ".absmax", ".quant_", "nbits")


def is_weight(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a weight, and not a counter, index or mask, which no pattern chooses."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized:
        return True
    return bool(_INTEGER_WEIGHT.search(name))


def is_layer_by_default(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a layer when none are chosen.

    Quantized weights count, so that they are refused and not passed over.
    """
    if tensor.ndim >= 2:
        return is_weight(name, tensor) or is_packed_parameter(tensor)
    if tensor.itemsize == 1 and name.endswith("weight"):
        return True
    return type(tensor) is not nn.Parameter and is_lazy(tensor)


def packed_names(names: Collection[str]) -> set[str]:
    text = " ".join(names)
    if not any(hint in text for hint in _PACKED_HINTS):
        return set()
    matches = filter(None, map(_PACKED.fullmatch, names))
    return {m["own"] or m["beside"] or f"{m['hqq']}W_q" for m in matches}.intersection(names)


def is_packed_parameter(tensor: Tensor) -> bool:
    """Whether this is a 4-bit weight of bitsandbytes, which may be stored in any dtype."""
    return tensor.__dict__.get("quant_state") is not None


def fault_of(name: str, tensor: Tensor, label: str) -> str | None:
    """The error that `require_readable` would raise, as text, or None."""
    try:
        require_readable(name, tensor, label)
    except Refusal as error:
        return str(error)
    return None


def require_readable(name: str, tensor: Tensor, label: str) -> None:
    if isinstance(tensor, Deferred):
        if tensor.refusal:
            raise Refusal(tensor.refusal)
    elif is_packed_parameter(tensor):
        raise Refusal(quantized_message(name, label))
    elif is_plain_on_cpu(tensor) and tensor.dtype in FLOATS and tensor.untyped_storage().nbytes():
        return
    else:
        require_own_values(name, local_part(tensor))
    if tensor.is_complex():
        raise Refusal(f"{name!r} of {label} is complex. Pass torch.view_as_real of it.")
    if tensor.dtype not in FLOATS:
        raise Refusal(quantized_message(name, label, f" ({tensor.dtype})"))


def quantized_message(name: str, label: str, detail: str = "") -> str:
    return (
        f"{name!r} of {label} is quantized or not floating-point{detail}. "
        "Dequantize it to float64, float32, bfloat16 or float16 first."
    )
