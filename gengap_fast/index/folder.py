"""The files of an index. While it is built, it is a resume folder whose tiles are its shards."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.curvature import fitted
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.resume import CALL_FILE, ResumeFolder, disjoint
from gengap_fast.gradients.engine.units import ONE_COLUMN
from gengap_fast.storage.records import Format, Mapped, Record, Tensors

FORMAT = Format(
    "gengap_fast index", 2, "Copy it again, or delete that file and call build_index as before."
)
MANIFEST, CURVATURE = "manifest.safetensors", "curvature.safetensors"

_SHARD = re.compile(r"shard-(\d+)-(\d+)\.safetensors")


def shard_file(folder: Path, span: range) -> Path:
    return folder / f"shard-{span.start}-{span.stop}.safetensors"


def mapped_file(file: Path, kind: Format = FORMAT) -> Mapped:
    if not file.parent.is_dir():
        raise MissingFileError(
            f"The index is no longer at {file.parent}. Load it from its new place."
        )
    if not file.is_file():
        raise Refusal(
            f"The index is damaged: {file} is missing. Copy it again, or call build_index as "
            "before."
        )
    return kind._replace(remedy=FORMAT.remedy).mapped(file)


def foreign(file: Path) -> Refusal:
    return Refusal(f"{file} belongs to another index, or was renamed. {FORMAT.remedy}")


def require_index_or_empty(folder: Path) -> None:
    """Refuses a folder that holds other files, before anything is written there."""
    names = [file.name for file in folder.iterdir()] if folder.is_dir() else []
    is_ours = CALL_FILE in names and not any(name.startswith("tile-") for name in names)
    if not is_ours and any(not name.startswith(".") for name in names):
        raise Refusal(
            f"{folder} holds other files, or an index without its {CALL_FILE}. Give build_index "
            "a new or empty folder, or delete the whole folder if it is such an index."
        )


class IndexFolder(ResumeFolder):
    argument = "path"

    def discard(self) -> None:
        self._discard_shards()
        self._delete(CURVATURE)
        super().discard()

    def has_curvature(self) -> bool:
        return self._ranks.from_first((self._path / CURVATURE).exists)

    def write_curvature(self, curvature: Curvature) -> None:
        """Stores the curvature, after deleting any shards: they depend on the old one's bits."""
        self._discard_shards()
        file = self._path / CURVATURE
        self._ranks.from_first(lambda: fitted.write_curvature(file, curvature, call=self._owner))

    def read_curvature(self) -> Curvature:
        if not (file := self._path / CURVATURE).exists():
            raise Refusal(f"With distributed=True, every rank must see the folder {self._path}.")
        curvature = fitted.read_curvature(file, self._placement, FORMAT.remedy)
        if json.loads(mapped_file(file, fitted.FORMAT).header["fields"]).get("call") != self._owner:
            raise foreign(file)
        return curvature

    def finished(self) -> list[Cell]:
        names = self._ranks.from_first(lambda: [file.name for file in self._path.iterdir()])
        bounds = (
            tuple(map(int, match.groups())) for match in map(_SHARD.fullmatch, names) if match
        )
        return disjoint([Cell(range(*own), ONE_COLUMN) for own in sorted(bounds)])

    def write(self, cell: Cell, tensors: Tensors) -> None:
        if self._ranks.rank == 0:
            self._delete(MANIFEST)
            file = shard_file(self._path, cell.rows)
            FORMAT.write(file, Record({"call": self._owner, "name": file.name}, tensors))

    def finish(self, fields: Callable[[], dict[str, Any]]) -> None:
        """Writes the manifest, which names each file by its checksum."""
        spans = [cell.rows for cell in self.finished()]
        own = {} if self._ranks.from_first((self._path / MANIFEST).exists) else fields()
        self._ranks.from_first(lambda: self._write_manifest(own, spans))

    def _discard_shards(self) -> None:
        self._delete(MANIFEST)
        self._delete("shard-*.safetensors")

    def _write_manifest(self, fields: dict[str, Any], spans: list[range]) -> None:
        if not (self._path / MANIFEST).exists():
            shards = [[span.start, span.stop, self._own_checksum(span)] for span in spans]
            curvature = mapped_file(self._path / CURVATURE, fitted.FORMAT).checksum
            fields = {**fields, "curvature": curvature, "shards": shards}
            FORMAT.write(self._path / MANIFEST, Record(fields, {}))
        for stage in ("bases", "curvature"):
            self._delete(self._stage(stage).name)

    def _own_checksum(self, span: range) -> str | None:
        stored = mapped_file(file := shard_file(self._path, span))
        if stored.header.get("fields") != json.dumps({"call": self._owner, "name": file.name}):
            raise foreign(file)
        return stored.checksum
