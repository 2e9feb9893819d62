"""Tensors with a few plain fields, in a versioned safetensors file that is written atomically."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gengap_fast.common.digests import digest, raw_bytes
from gengap_fast.common.lazy import Lazy, Source, whole
from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.storage.files import replacing, require_disk

Tensors = dict[str, Tensor]

_DTYPES = {torch.float32: "F32", torch.float64: "F64"}


class Record(NamedTuple):
    fields: dict[str, Any]  # plain JSON types
    tensors: Tensors
    version: int | None = None  # of the file that it was read from

    def to(self, device: torch.device) -> "Record":
        return self._replace(tensors={name: t.to(device) for name, t in self.tensors.items()})


class Mapped(NamedTuple):
    """A memory-mapped file: its tensors are views of the file."""

    path: Path
    header: dict[str, str]
    tensors: Tensors

    @property
    def checksum(self) -> str | None:
        """The checksum that the header states, which is not verified here."""
        return self.header.get("checksum")


class Format(NamedTuple):
    name: str
    version: int
    remedy: str  # for a damaged file

    def write(self, path: Path, record: Record) -> None:
        """Writes atomically: `path` holds either what it held before, or the whole record."""
        tensors, fields = record.tensors, json.dumps(record.fields)
        size = len(fields) + sum(tensor.nbytes for tensor in tensors.values())
        advice = "What was stored before is intact. Make room, and repeat the call."
        require_disk(path.name, size, path.resolve().parent, advice, has_part=False)
        header = {"format": self.name, "version": str(self.version), "fields": fields}
        with replacing(path, SafetensorError) as partial:
            if any(isinstance(tensor, Lazy) for tensor in tensors.values()):
                return _write_in_turn(partial, header, tensors)
            tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(tensors, partial, header | {"checksum": _checksum(fields, tensors)})

    def read(self, path: Path, lazily: bool = False) -> Record:
        """Reads and checks a record. Its tensors are copies, which outlive changes to the file.

        If it reads `lazily`, each is read again when it is used.
        """
        stored, tensors = self.mapped(path), {}
        for name, x in stored.tensors.items():
            again = functools.partial(self._again, path, stored.checksum, name)
            tensors[name] = Lazy(Source(x.shape, x.dtype, x.device, again)) if lazily else x.clone()
        return self.checked(stored._replace(tensors=tensors))

    def _again(self, path: Path, checksum: str | None, name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("checksum") != checksum:
                raise Refusal(f"{path} was replaced while it was being read.")
            copy: Tensor = file.get_tensor(name).clone()
        return copy

    def mapped(self, path: Path) -> Mapped:
        """Maps a file into memory. Only the header is read and checked."""
        if not path.is_file():
            raise MissingFileError(f"There is no file at {path}.")
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                self._require_known(path, header)
                return Mapped(path, header, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except SafetensorError as error:
            raise Refusal(
                f"{path} is cut off, or is not a {self.name} file ({error}). {self.remedy}"
            ) from error

    def checked(self, stored: Mapped) -> Record:
        path, header, tensors = stored
        if stored.checksum != _checksum(header.get("fields", ""), tensors):
            raise Refusal(f"{path} is damaged: its checksum does not match. {self.remedy}")
        return Record(json.loads(header["fields"]), tensors, int(header["version"]))

    def _require_known(self, path: Path, header: dict[str, str]) -> None:
        if header.get("format") != self.name:
            raise Refusal(f"{path} holds tensors, but is not a {self.name} file. {self.remedy}")
        if header.get("version", "") not in map(str, range(1, self.version + 1)):
            raise Refusal(
                f"{path} has format version {header.get('version')}, which is newer than the "
                f"version {self.version} that this release reads. Upgrade gengap_fast."
            )


def _checksum(fields: str, tensors: Tensors) -> str:
    return _checksum_of(fields, ((name, tensors[name]) for name in sorted(tensors)))


def _checksum_of(fields: str, named: Iterable[tuple[str, Tensor]]) -> str:
    return digest(itertools.chain([fields], itertools.chain.from_iterable(named)))


def _write_in_turn(path: Path, header: dict[str, str], tensors: Tensors) -> None:
    """Writes floats that do not fit in memory together, as `save_file` needs them to."""
    table: dict[str, Any] = {}
    end = 0
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        table[name] = {"dtype": _DTYPES[x.dtype], "shape": list(x.shape)}
        table[name]["data_offsets"] = end, (end := end + x.nbytes)

    def opening(checksum: str) -> bytes:
        text = json.dumps({"__metadata__": header | {"checksum": checksum}, **table}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def written() -> Iterator[tuple[str, Tensor]]:
        for name in sorted(tensors):
            file.seek(start + table[name]["data_offsets"][0])
            file.write(raw_bytes(values := whole(tensors[name])).data)
            yield name, values

    start = len(opening(digest([])))
    with path.open("wb") as file:
        checksum = _checksum_of(header["fields"], written())
        file.seek(0)
        file.write(opening(checksum))
