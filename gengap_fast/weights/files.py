"""Opens checkpoint files and folders. Tensors are mapped, so they are read only when used."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from gengap_fast.common.messages import MissingFileError, listed
from gengap_fast.weights.pickles import load_pickled
from gengap_fast.weights.shards import DEEPSPEED_FILE

# In the order in which transformers looks for them.
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"-\d+-of-\d+\.")


class Unordered(dict[str, Any]):
    """Tensors from a format that does not keep the model's order."""


def load_checkpoint(path: Path) -> Any:
    """What a file holds, or the weights file of a folder, or all the shards of an index."""
    if path.is_dir():
        path = _weights_file(path)
    return _load_shards(path) if path.suffix == ".json" else _load_file(path)


def _weights_file(folder: Path) -> Path:
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("._"))
    if usual := [name for name in _USUAL_FILES if name in names]:
        return folder / usual[0]
    if any(name.endswith(".distcp") for name in names):
        raise _unreadable(
            folder,
            "it is a distributed checkpoint. Join it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save first.",
        )
    if "zero_to_fp32.py" in names:
        raise _unreadable(folder, DEEPSPEED_FILE)
    indexes = [name for name in names if name.endswith(".index.json")]
    files = [name for name in names if name.endswith(_SUFFIXES)]
    if not indexes and any(map(_SHARD.search, files)):
        raise _unreadable(folder, "it holds shards, but their index (*.index.json) is missing.")
    found = indexes + [name for name in files if not _SHARD.search(name)]
    if not found:
        raise _unreadable(folder, f"it holds no file that ends in {listed(_SUFFIXES)}.")
    if len(found) > 1:
        raise _unreadable(folder, f"it holds several checkpoints: {listed(found)}. Pass one.")
    return folder / found[0]


def _load_shards(index: Path) -> Mapping[str, Any]:
    _read_start(index)
    try:
        homes = json.loads(index.read_bytes())["weight_map"]
        paths = {home: index.parent / home for home in homes.values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it is cut off, or is no index of shards with a weight_map ({error!r})."
        raise _unreadable(index, cause) from error
    shards = {home: _load_file(path) for home, path in paths.items()}
    tensors = {}
    for name, home in homes.items():
        if not isinstance(shards[home], Mapping) or name not in shards[home]:
            raise _unreadable(paths[home], f"it lacks {name!r}, which {index.name} lists for it.")
        tensors[name] = shards[home][name]
    unlisted = {name: value for shard in shards.values() for name, value in shard.items()}
    return _in_order_of_names(unlisted | tensors)


def _load_file(path: Path) -> Any:
    start = _read_start(path)
    # A safetensors file starts with the length of its JSON header, which may be any 8 bytes.
    is_safetensors, is_archive = start[7:9] == b"\0{", start.startswith(b"PK")
    if not (is_safetensors or is_archive or start.startswith(b"\x80")):
        raise _unreadable(path, "it is cut off, or is neither a torch nor a safetensors file.")
    try:
        return _load_safetensors(path) if is_safetensors else load_pickled(path, is_archive)
    except Exception as error:
        # The loaders raise many kinds of error on a damaged file.
        cause = f"it is cut off or damaged ({str(error).partition('. ')[0] or repr(error)})."
        raise _unreadable(path, str(error) if type(error) is ValueError else cause) from error


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except FileNotFoundError:
        raise MissingFileError(f"Cannot read {str(path)!r}: there is no such file.") from None
    except OSError as error:
        raise _unreadable(path, f"{error.strerror}.") from error
    if not start:
        raise _unreadable(path, "it is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise _unreadable(path, "it is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    return start


def _load_safetensors(path: Path) -> Unordered:
    with safe_open(path, framework="pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        # safetensors' save_model notes each tied name that it drops, with the one that it keeps.
        notes = (file.metadata() or {}).items()
    tied = {name: tensors[kept] for name, kept in notes if kept in tensors}
    return _in_order_of_names(tied | tensors)


def _in_order_of_names(tensors: Mapping[str, Any]) -> Unordered:
    """With "2" before "10"."""
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return Unordered({name: tensors[name] for name in names})


def _unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot read {str(path)!r}: {cause}")
