"""Finds the tensors of a safetensors file from its header.

The safetensors library would map the file, which fails if it is larger than memory.
"""

import json
from typing import Any

import torch
from torch import Tensor

from gengap_fast.weights.deferred import refused
from gengap_fast.weights.files.disk import File, on_disk

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The format's own limit.
_LONGEST_HEADER = 100_000_000


def safetensors_in(file: File) -> dict[str, Tensor]:
    with file.opened() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(file.size - 8, _LONGEST_HEADER):
            raise EOFError("its header is longer than it can be")
        header = json.loads(stream.read(length))
    notes = header.pop("__metadata__", None) or {}
    start, end = 8 + length, 0
    for first, last in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end or last < first:
            raise EOFError("its tensors overlap or leave a gap")
        end = last
    if start + end != file.size:
        raise EOFError(f"it has {file.size} bytes, and its header lists {start + end}")
    tensors = {name: _tensor(file, start, name, entry) for name, entry in header.items()}
    # safetensors' save_model notes each tied name that it drops, with the one that it keeps.
    return {name: tensors[kept] for name, kept in notes.items() if kept in tensors} | tensors


def _tensor(file: File, start: int, name: str, entry: dict[str, Any]) -> Tensor:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        refusal = f"{name!r} of {str(file.path)!r} is quantized ({entry['dtype']!r})."
        return refused(f"{refusal} Dequantize it first.", entry["shape"])
    layout = torch.empty(entry["shape"], dtype=dtype, device="meta")
    first, last = entry["data_offsets"]
    if last - first != layout.nbytes:
        raise EOFError(f"{name!r} has not the bytes that its shape needs")
    return on_disk(file, start + first, layout)
