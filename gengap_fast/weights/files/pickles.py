"""Loads what `torch.save` wrote, without running any of it."""

import contextlib
import re
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pickle import UnpicklingError
from typing import Any

import torch

from gengap_fast.common.messages import Refusal
from gengap_fast.weights.files.disk import File
from gengap_fast.weights.shards import SHARDS_FILE


class Unread:
    """Stands in for an object that is no weight, so that the real class is never called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class UnreadArray(Unread):
    """Stands in for a NumPy array, which has its own class because it could be a weight."""


class _AsMapping:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _AsList:
    def __new__(cls, *arguments: object) -> Any:
        return []


_PATHS = "Path PosixPath WindowsPath PurePosixPath PureWindowsPath"
# What training scripts keep beside their weights, by module.
_STAND_INS: list[tuple[type, str, str]] = [
    (Unread, "argparse jsonargparse._namespace", "Namespace"),
    (Unread, "types", "SimpleNamespace"),
    (Unread, "pathlib pathlib._local", _PATHS),
    (Unread, "datetime", "date datetime time timedelta timezone"),
    (Unread, "builtins", "bool bytes dict float frozenset int list range slice str tuple"),
    (Unread, "typing", "Any"),
    (Unread, "torch.torch_version", "TorchVersion"),
    (Unread, "numpy", "dtype ndarray"),
    (Unread, "numpy.core.multiarray numpy._core.multiarray", "scalar"),
    (UnreadArray, "numpy.core.multiarray numpy._core.multiarray", "_reconstruct"),
    (Unread, "omegaconf.base", "ContainerMetadata Metadata"),
    (Unread, "omegaconf.dictconfig", "DictConfig"),
    (Unread, "omegaconf.listconfig", "ListConfig"),
    (Unread, "omegaconf.nodes", "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode"),
    (_AsMapping, "collections", "defaultdict"),
    (
        _AsMapping,
        "lightning.fabric.utilities.data lightning_fabric.utilities.data",
        "AttributeDict",
    ),
    (_AsList, "collections", "deque"),
]
_ALLOWED: list[Any] = [
    (stand_in, f"{module}.{name}")
    for stand_in, modules, names in _STAND_INS
    for module in modules.split()
    for name in names.split()
]
# torch has one list of allowed classes for all threads.
_LOCK = threading.Lock()


def load_pickled(file: File, is_archive: bool, device: str) -> Any:
    """A `weights_only` load. A ValueError gives the cause alone, and the caller names the file."""
    try:
        with _LOCK, _allowing_stand_ins(), warnings.catch_warnings(), file.opened() as stream:
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(stream, device, weights_only=True, mmap=False)
    except UnpicklingError as error:
        raise Refusal(_why_refused(str(error), is_archive)) from None


@contextlib.contextmanager
def _allowing_stand_ins() -> Iterator[None]:
    """Lets `torch.load` use the stand-ins for a while.

    Classes that the user has allowed stay allowed, unless they have a stand-in: the two would not
    mix.
    """
    serialization = torch.serialization
    before: list[Any] = serialization.get_safe_globals()
    names = {name for _, name in _ALLOWED}
    kept = [
        entry
        for entry in before
        if (entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}")
        not in names
    ]
    try:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(kept + _ALLOWED)
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(before)


def _why_refused(message: str, is_archive: bool) -> str:
    way_out = "If you trust it, load it yourself and pass or save only its state dict."
    if "torch.distributed.tensor" in message:
        return SHARDS_FILE
    # 149 is pickle's FRAME opcode, which came with protocol 4.
    if "Unsupported operand 149" in message:
        return (
            "it uses pickle protocol 4 or later, which torch's weights_only loader cannot read, "
            f"so nothing was run. {way_out}"
        )
    if named := re.search(r"GLOBAL (\S+)", message):
        # The older format may end in the middle of a name.
        doubt = "" if is_archive else "it is cut off, or "
        return f"{doubt}loading it would run code ({named[1]}), so nothing was run. {way_out}"
    return (
        "it is damaged, or needs more of pickle than torch's weights_only loader allows, "
        f"so nothing was run. {way_out}"
    )
