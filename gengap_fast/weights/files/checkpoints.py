"""Opens checkpoint files and folders. A tensor's values are read only when they are used."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.weights.files.archives import Archive, NotInPlace
from gengap_fast.weights.files.disk import File, unreadable
from gengap_fast.weights.files.folders import adapter_config_of, is_index, weights_file
from gengap_fast.weights.files.nesting import find_weights
from gengap_fast.weights.files.pickles import load_pickled
from gengap_fast.weights.files.safetensors_files import safetensors_in


class Unordered(dict[str, Any]):
    """Tensors from a format that does not keep the model's order."""


class Checkpoint(NamedTuple):
    weights: Any
    adapter_config: Mapping[str, Any] | None  # what peft saved beside them


def read_checkpoint(path: Path, label: str) -> Checkpoint:
    """The weights in a file, in the weights file of a folder, or in all the shards of an index."""
    if path.is_dir():
        path = weights_file(path)
    weights = _weights_in_shards(path) if is_index(path) else _weights_in(path, label)
    if not (config := adapter_config_of(path)):
        return Checkpoint(weights, None)
    return Checkpoint(weights, _json_object(config, "peft_type", "adapter's configuration"))


def checkpoint_files(weights: object) -> list[Path]:
    """The files that `read_checkpoint` would read. Empty unless `weights` is an existing path."""
    if (
        not isinstance(weights, str | os.PathLike)
        or not (path := Path(weights).expanduser()).exists()
    ):
        return []
    path = weights_file(path) if path.is_dir() else path
    shards = _shards_of(path).values() if is_index(path) else ()
    return [path, *filter(None, [adapter_config_of(path)]), *map(path.parent.joinpath, shards)]


def load_whole(path: Path) -> Any:
    """All that `torch.save` wrote, in memory."""
    file = File(path)
    is_archive = _format(file) == "archive"
    with _explaining(file):
        if is_archive:
            Archive(file)
        return load_pickled(file, is_archive, "cpu")


def _shards_of(index: Path) -> dict[str, str]:
    """The file name of the shard that holds each tensor, by tensor name."""
    homes = _json_object(index, "weight_map", "index of shards")["weight_map"]
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise unreadable(index, "it is no index of shards, as its weight_map names no files.")
    return homes


def _weights_in_shards(index: Path) -> Unordered:
    homes = _shards_of(index)
    paths = {home: index.parent / home for home in homes.values()}
    shards = {home: _weights_in(path, repr(str(path))) for home, path in paths.items()}
    tensors = {}
    for name, home in homes.items():
        if not isinstance(shards[home], Mapping) or name not in shards[home]:
            raise unreadable(paths[home], f"it lacks {name!r}, which {index.name} lists for it.")
        tensors[name] = shards[home][name]
    unlisted = {name: value for shard in shards.values() for name, value in shard.items()}
    return _in_order_of_names(unlisted | tensors)


def _weights_in(path: Path, label: str) -> Any:
    file = File(path)
    kind = _format(file)
    with _explaining(file):
        if kind == "safetensors":
            return _in_order_of_names(safetensors_in(file))
        archive = Archive(file) if kind == "archive" else None
    if archive and (layouts := _layouts(file, archive)) is not None:
        weights = find_weights(layouts, label)
        with contextlib.suppress(NotInPlace):
            return _located(weights, archive)
    with _explaining(file):
        content = load_pickled(file, archive is not None, "cpu")
    return find_weights(content, label)


def _layouts(file: File, archive: Archive) -> Any:
    """What an archive holds, with meta tensors. None if it must be loaded whole."""
    if archive.is_in_place:
        # torch cannot load all kinds of tensor to the meta device, such as quantized ones.
        with _explaining(file), contextlib.suppress(RuntimeError, AssertionError):
            return load_pickled(file, True, "meta")
    return None


def _located(weights: Any, archive: Archive) -> Any:
    def locate(value: Any) -> Any:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
            return value[0], locate(value[1])
        return archive.located(value) if isinstance(value, Tensor) else value

    if isinstance(weights, Mapping):
        return {name: locate(value) for name, value in weights.items()}
    return list(map(locate, weights)) if isinstance(weights, list | tuple) else locate(weights)


def _format(file: File) -> str:
    start = _start_of(file)
    # A safetensors file starts with the length of its JSON header, which may be any 8 bytes.
    if start[7:9] == b"\0{":
        return "safetensors"
    if not start.startswith((b"PK", b"\x80")):
        raise unreadable(file.path, "it is cut off, or is neither a torch nor a safetensors file.")
    return "archive" if start.startswith(b"PK") else "pickle"


def _start_of(file: File, count: int = 64) -> bytes:
    with file.opened() as stream:
        start = stream.read(count)
    if not start:
        raise unreadable(file.path, "it is empty.")
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer. Fetch the weights with `git lfs pull`."
        raise unreadable(file.path, cause)
    return start


def _json_object(path: Path, key: str, what: str) -> dict[str, Any]:
    text = _start_of(File(path), -1)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"it is cut off, or is not valid JSON ({error!s:.200}).") from None
    if not isinstance(content, dict) or key not in content:
        raise unreadable(path, f"it is no {what}, as it lacks {key!r}.")
    return content


@contextlib.contextmanager
def _explaining(file: File) -> Iterator[None]:
    """Turns the many kinds of error that readers raise on a damaged file into one ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        file.require_unchanged()
        if str(error).startswith("Cannot read"):
            raise
        cause = f"it is cut off or damaged ({str(error).partition('. ')[0] or repr(error)})."
        raise unreadable(file.path, str(error) if isinstance(error, Refusal) else cause) from error


def _in_order_of_names(tensors: Mapping[str, Any]) -> Unordered:
    """The tensors sorted by name, with "2" before "10"."""
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return Unordered({name: tensors[name] for name in names})
