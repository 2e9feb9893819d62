"""The files of an index. While it is built, it is a resume folder whose tiles are its shards."""

import json
import re
from pathlib import Path
from typing import Any

from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.resume import CALL_FILE, ResumeFolder, disjoint
from gengap_fast.gradients.engine.tiling import ONE_COLUMN
from gengap_fast.storage.records import Format, Record, Tensors

FORMAT = Format(
    "gengap_fast index", 1, "Copy it again, or delete it and call build_index as before."
)
MANIFEST, CURVATURE = "manifest.safetensors", "curvature.safetensors"

_SHARD = re.compile(r"shard-(\d+)-(\d+)\.safetensors")


def shard_file(folder: Path, span: range) -> Path:
    return folder / f"shard-{span.start}-{span.stop}.safetensors"


def require_index_or_empty(folder: Path) -> None:
    """Before anything is written there."""
    names = [file.name for file in folder.iterdir()] if folder.is_dir() else []
    is_ours = CALL_FILE in names and not any(name.startswith("tile-") for name in names)
    if not is_ours and any(not name.startswith(".") for name in names):
        raise ValueError(
            f"{folder} holds other files, or an index without its {CALL_FILE}. Give build_index "
            "a new or empty folder."
        )


class IndexFolder(ResumeFolder):
    argument = "path"

    def discard(self) -> None:
        self.discard_shards()
        self._delete(CURVATURE)
        super().discard()

    def discard_shards(self) -> None:
        """They belong to one curvature, with its rounding."""
        for pattern in (MANIFEST, "shard-*.safetensors"):
            self._delete(pattern)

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

    def finish(self, fields: dict[str, Any]) -> None:
        """Writes the manifest, which names each file by its checksum."""
        spans = [cell.rows for cell in self.finished()]
        self._ranks.from_first(lambda: self._write_manifest(fields, spans))

    def _write_manifest(self, fields: dict[str, Any], spans: list[range]) -> None:
        if not (self._path / MANIFEST).exists():
            shards = [[span.start, span.stop, self._own_checksum(span)] for span in spans]
            FORMAT.write(self._path / MANIFEST, Record({**fields, "shards": shards}, {}))
        for stage in ("bases", "curvature"):
            self._delete(self._stage(stage).name)

    def _own_checksum(self, span: range) -> str | None:
        stored = FORMAT.mapped(file := shard_file(self._path, span))
        if stored.header.get("fields") != json.dumps({"call": self._owner, "name": file.name}):
            raise ValueError(f"{file} belongs to another index, or was renamed. {FORMAT.remedy}")
        return stored.checksum
