"""Chooses the back end that runs a kernel."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch

from gengap_fast.common.messages import require_choice, warn
from gengap_fast.kernels import reference, selfcheck

BACKENDS = ("auto", "cpu", "triton", "reference")

_REMEDIES = {
    "cpu": "Reinstall gengap_fast with GCC or Clang on the PATH. In a checkout, use "
    "`pip install -e .`, as the source folder alone has no compiled module.",
    "triton": "Install a CUDA build of torch, which brings Triton.",
}

# Kernels that "auto" leaves to the reference, by compute capability. Only a measurement adds one.
_SLOWER_THAN_REFERENCE: dict[tuple[int, int], frozenset[str]] = {}

_chosen: ContextVar[str | None] = ContextVar("gengap_backend", default=None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the kernels inside a `with` block on "auto", "cpu", "triton" or "reference".

    A back end that is asked for by name raises ValueError if it cannot run.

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
    """The back end that tensors on `device` get now: "cpu", "triton" or "reference"."""
    device = torch.device(device)
    name = _requested()
    if name == "auto":
        return _automatic(device.type)
    _require_device(name, device)
    return name


def backend_for(kernel: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The module whose function `kernel` is to run on operands of this device and dtype."""
    name = active_backend(device)
    if name == "triton" and device.type == "cuda":
        if _requested() == "auto":
            if not _suits_gpu(kernel, device, dtype):
                return reference
        elif fault := _gpu_fault(kernel, device, dtype):
            raise ValueError(f'{fault} Use the back end "auto" or "reference".')
    return _require(name)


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
        raise ValueError(f'The "{name}" back end cannot be loaded ({module}). {_REMEDIES[name]}')
    return module


def _require_device(name: str, device: torch.device) -> None:
    module = _require(name)
    if name == "reference":
        return
    interpreted = name == "triton" and module.INTERPRETED
    needed = "cpu" if name == "cpu" or interpreted else "cuda"
    if device.type != needed:
        hint = " With TRITON_INTERPRET=1 it runs on the CPU." if needed == "cuda" else ""
        raise ValueError(
            f'The "{name}" back end needs tensors on {needed}, not on {device.type}.{hint} '
            'The back end "auto" serves every device.'
        )


@functools.cache
def _automatic(device_type: str) -> str:
    name = {"cpu": "cpu", "cuda": "triton"}.get(device_type, "reference")
    try:
        _require_device(name, torch.device(device_type))
    except ValueError as error:
        warn(f"Using the slower reference kernels. {error}")
        return "reference"
    return name


@functools.cache
def _gpu_fault(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    fault = selfcheck.find_fault(_require("triton"), kernel, device, dtype)
    return (
        fault and f"The Triton kernel {kernel} failed its check for {dtype} on {device}: {fault}."
    )


@functools.cache
def _suits_gpu(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    if kernel in _SLOWER_THAN_REFERENCE.get(torch.cuda.get_device_capability(device), ()):
        return False
    if fault := _gpu_fault(kernel, device, dtype):
        warn(f"{fault} Using the slower reference kernel in its place.")
    return not fault
