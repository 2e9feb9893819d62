"""Turns TF32 and its kin off for a while, in a way that both of torch's interfaces accept.

Its old getters raise if only the new settings have been changed, and `cudnn.flags` calls them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_REDUCED = ("tf32", "bf16")


@contextlib.contextmanager
def full_precision(device_type: str) -> Iterator[None]:
    backends: Any = torch.backends
    is_cuda = device_type == "cuda"
    matmuls = [backends.cuda.matmul, backends.mkldnn.matmul]
    library = backends.cudnn if is_cuda else backends.mkldnn
    if not any(
        x.fp32_precision in _REDUCED for x in (matmuls[not is_cuda], library.conv, library.rnn)
    ):
        yield
        return
    # A setting of "none" takes its parent's, and so parents come first.
    settings = [backends, *[library] * is_cuda, *matmuls, library.conv, library.rnn]
    with contextlib.ExitStack() as stack:
        stack.callback(_restore, [(setting, setting.fp32_precision) for setting in settings])
        with contextlib.suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        if is_cuda:
            stack.callback(setattr, library, "allow_tf32", library.conv.fp32_precision == "tf32")
            library.allow_tf32 = False
        for setting in settings:
            setting.fp32_precision = "none"
        yield


def _restore(settings: list[tuple[Any, str]]) -> None:
    for setting, value in settings:
        setting.fp32_precision = "none"
        if setting.fp32_precision != value:
            setting.fp32_precision = value
