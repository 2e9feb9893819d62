"""Tensors with a few plain fields, in a versioned safetensors file that is written atomically."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.storage.files import replacing, require_disk

Tensors = dict[str, Tensor]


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
        tensors = {name: tensor.cpu().contiguous() for name, tensor in record.tensors.items()}
        fields = json.dumps(record.fields)
        size = len(fields) + sum(tensor.nbytes for tensor in tensors.values())
        advice = "What was stored before is intact. Make room, and repeat the call."
        require_disk(path.name, size, path.resolve().parent, advice, has_part=False)
        header = {"format": self.name, "version": str(self.version), "fields": fields}
        header["checksum"] = _checksum(fields, tensors)
        with replacing(path, SafetensorError) as partial:
            save_file(tensors, partial, header)

    def read(self, path: Path) -> Record:
        """Reads and checks a record. Its tensors are copies, which outlive changes to the file."""
        stored = self.mapped(path)
        tensors = {name: tensor.clone() for name, tensor in stored.tensors.items()}
        return self.checked(stored._replace(tensors=tensors))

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
    return digest([fields, *(part for name in sorted(tensors) for part in (name, tensors[name]))])
