"""Chooses the back end that runs a kernel."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.lazy import all_whole
from gengap_fast.common.messages import Refusal, require_choice, warn
from gengap_fast.kernels import reference, selfcheck
from gengap_fast.kernels.gpu_choice import suits_triton
from gengap_fast.kernels.operands import LaunchError

__all__ = ["active_backend", "use_backend"]

BACKENDS = ("auto", "cpu", "triton", "reference")

_REMEDIES = {
    "cpu": "Reinstall gengap_fast with GCC or Clang on the PATH. In a checkout, use "
    "`pip install -e .`, as the source folder alone has no compiled module.",
    "triton": "Install a CUDA build of torch, which brings Triton.",
}

_Use = tuple[str, torch.device, torch.dtype]  # with a kernel's name
# Why a kernel cannot be used on a GPU for a dtype, or None once it has passed its check.
_gpu_faults: dict[_Use, str | None] = {}

_chosen: ContextVar[str | None] = ContextVar("gengap_backend", default=None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Chooses which kernels run inside a `with` block.

    Args:
        name: `"cpu"` for C++, `"triton"`, `"reference"` for plain torch, or `"auto"`. One that is
            asked for by name raises ValueError if it cannot run.

    Example:
        >>> with use_backend("reference"):
        ...     active_backend("cpu")
        'reference'
    """
    require_choice("The back end", name, BACKENDS)
    if name != "auto":
        _require(name)
    if name == "triton" and not torch.cuda.is_available():
        _require_device(name, torch.device("cpu"))
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def active_backend(device: torch.device | str | int) -> str:
    """Says which kernels would run now.

    Args:
        device: Where the tensors are, such as `"cpu"` or `"cuda"`.

    Returns:
        `"cpu"`, `"triton"` or `"reference"`.

    Example:
        >>> with use_backend("reference"):
        ...     active_backend("cpu")
        'reference'
    """
    device = torch.device(device)
    name = _requested()
    if name == "auto":
        return _automatic(device.type)
    _require_device(name, device)
    return name


def run(kernel: str, samples: Collection[Tensor], *operands: Any, **options: Any) -> Any:
    """Calls a kernel on the active back end. `samples` have the operands' device and dtypes."""
    like, operands = next(iter(samples)), all_whole(operands)
    name = active_backend(like.device)
    if name != "triton" or like.device.type != "cuda":
        return getattr(_require(name), kernel)(*operands, **options)
    is_asked_for = _requested() != "auto"
    if is_asked_for or suits_triton(kernel, like, operands):
        keys = [(kernel, like.device, sample.dtype) for sample in samples]
        fault = next(filter(None, map(_gpu_fault, keys)), None)
        if not fault:
            try:
                return getattr(_require(name), kernel)(*operands, **options)
            except LaunchError as error:
                fault = _note_fault(keys[0], str(error))
        if is_asked_for:
            raise Refusal(f'{fault} Use the back end "auto" or "reference".')
    return getattr(reference, kernel)(*operands, **options)


@functools.cache
def load_backend(name: str) -> ModuleType | ImportError:
    """A back end's module, or why it cannot be imported."""
    try:
        return importlib.import_module(f"gengap_fast.kernels.{name}")
    except ImportError as error:
        return error


def _requested() -> str:
    if name := _chosen.get():
        return name
    return require_choice("GENGAP_BACKEND", os.environ.get("GENGAP_BACKEND") or "auto", BACKENDS)


def _require(name: str) -> ModuleType:
    module = load_backend(name)
    if isinstance(module, ImportError):
        raise Refusal(f'The "{name}" back end cannot be loaded ({module}). {_REMEDIES[name]}')
    return module


def _require_device(name: str, device: torch.device) -> None:
    module = _require(name)
    if name == "reference":
        return
    interpreted = name == "triton" and module.INTERPRETED
    needed = "cpu" if name == "cpu" or interpreted else "cuda"
    if device.type != needed:
        hint = " With TRITON_INTERPRET=1 it runs on the CPU." if needed == "cuda" else ""
        raise Refusal(
            f'The "{name}" back end needs tensors on {needed}, not on {device.type}.{hint} '
            'The back end "auto" serves every device.'
        )


@functools.cache
def _automatic(device_type: str) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device_type, "reference")
    try:
        _require_device(name, torch.device(device_type))
    except Refusal as error:
        warn(f"Using the slower reference kernels. {error}")
        return "reference"
    return name


def _gpu_fault(key: _Use) -> str | None:
    if key not in _gpu_faults:
        _note_fault(key, selfcheck.find_fault(_require("triton"), *key))
    return _gpu_faults[key]


def _note_fault(key: _Use, cause: str | None) -> str | None:
    fault = cause and "The Triton kernel {} fails on {} for {}: {}.".format(*key, cause)
    _gpu_faults[key] = fault
    if fault and _requested() == "auto":
        warn(f"{fault} Using the reference kernel in its place.")
    return fault
