"""Keeps the finished stages and tiles of a call in a folder. Only rank 0 touches it."""

import copy
import itertools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Positions
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.placement import Placement
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.storage.files import PARTIAL_PREFIX
from gengap_fast.storage.records import Format, Record, Tensors
from gengap_fast.storage.versions import current_call

Folder = str | os.PathLike[str]

FORMAT = Format("gengap_fast resume", 3, "Delete that file, and its work is done again.")

CALL_FILE = "call.safetensors"
MACHINE_STAGE = "machine"  # which says where the work was done, and holds none
START_AGAIN = "Use another folder, or delete this one to start again."
_TILE = re.compile(r"(\d+)-(\d+)-(\d+)-(\d+)\.safetensors")


class ResumeStore:
    """The interface for saving finished work. This base, for no `resume_dir`, saves nothing."""

    version = FORMAT.version  # of the call that started the folder

    def stage(self, name: str, compute: Callable[[], Record]) -> Record:
        return compute()

    def kept(self, name: str) -> Record | None:
        """The stored result of the stage `name`, or None if it is not finished."""
        return None

    def within(self, name: str) -> "ResumeStore":
        """The store for another table of tiles than the call's result."""
        return self

    def order(self, examples: Examples) -> Positions | None:
        """The order in which tiles take the examples, or None for the data set's own."""
        return examples.order_by_shape() if examples.takes_any_order else None

    def discard(self) -> None:
        """Deletes all stored stages and tiles."""

    def release(self) -> None:
        """Frees the store for another call, if this one has stored nothing."""

    def finished(self) -> list[Cell]:
        return []

    def read(self, cell: Cell) -> Tensors:
        raise KeyError(cell)

    def write(self, cell: Cell, tensors: Tensors) -> None:
        pass


class ResumeFolder(ResumeStore):
    argument = "resume_dir"  # that gave its path

    def __init__(self, path: Path, mark: Record, ranks: Ranks, placement: Placement) -> None:
        """`mark` is the folder's `CALL_FILE`, which must be this call's."""
        self._path, self._ranks, self._placement, self._prefix = path, ranks, placement, "tile-"
        self._owner = digest([mark.fields, *(mark.tensors[name] for name in sorted(mark.tensors))])
        self.version, self._call = mark.version or FORMAT.version, current_call(mark)
        for partial in path.glob(f"{PARTIAL_PREFIX}*") if ranks.rank == 0 else ():
            shutil.rmtree(partial, ignore_errors=True)

    def stage(self, name: str, compute: Callable[[], Record]) -> Record:
        if kept := self.kept(name):
            return kept
        self._write(self._stage(name), record := compute())
        return record

    def kept(self, name: str) -> Record | None:
        file = self._stage(name)
        return self._placement.read(
            lambda lazily: self._read(file, lazily) if file.exists() else None, on_first=True
        )

    def within(self, name: str) -> ResumeStore:
        (store := copy.copy(self))._prefix = f"tile-{name}-"
        return store

    def order(self, examples: Examples) -> Positions | None:
        is_grouped = examples.source in self._call["grouped"]
        return examples.order_by_shape(self._call["by_size"]) if is_grouped else None

    def discard(self) -> None:
        # Tiles first, so that none outlives the stages that it was made from.
        self._delete("tile-*.safetensors")
        self._delete("stage-*.safetensors")

    def release(self) -> None:
        notes = self._stage(MACHINE_STAGE).name, CALL_FILE
        if {file.name for file in self._path.glob("*.safetensors")} <= set(notes):
            for name in notes:
                self._delete(name)

    def finished(self) -> list[Cell]:
        names = self._ranks.from_first(lambda: [file.name for file in self._path.iterdir()])
        own = (name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix))
        bounds = (tuple(map(int, match.groups())) for match in map(_TILE.fullmatch, own) if match)
        return disjoint([Cell(range(a, b), range(c, d)) for a, b, c, d in sorted(bounds)])

    def read(self, cell: Cell) -> Tensors:
        return self._ranks.from_first(lambda: self._read(self._tile(cell))).tensors

    def write(self, cell: Cell, tensors: Tensors) -> None:
        self._write(self._tile(cell), Record({}, tensors))

    def _delete(self, pattern: str) -> None:
        for file in self._path.glob(pattern) if self._ranks.rank == 0 else ():
            file.unlink()

    def _stage(self, name: str) -> Path:
        return self._path / f"stage-{name}.safetensors"

    def _tile(self, cell: Cell) -> Path:
        bounds = "-".join(f"{span.start}-{span.stop}" for span in cell)
        return self._path / f"{self._prefix}{bounds}.safetensors"

    def _read(self, file: Path, lazily: bool = False) -> Record:
        fields, tensors, version = FORMAT.read(file, lazily)
        if (fields["call"], fields["name"]) != (self._owner, file.name):
            raise Refusal(f"{file} was written by another call, or renamed. {FORMAT.remedy}")
        return Record(fields["contents"], tensors, version)

    def _write(self, file: Path, record: Record) -> None:
        if self._ranks.rank == 0:
            fields = {"call": self._owner, "name": file.name, "contents": record.fields}
            FORMAT.write(file, Record(fields, record.tensors))


def disjoint(cells: list[Cell]) -> list[Cell]:
    """Drops overlaps from sorted `cells`, as processes sharing a folder may tile differently."""
    kept: list[Cell] = []
    in_reach: list[Cell] = []
    for rows, row in itertools.groupby(cells, lambda cell: cell.rows):
        in_reach = [cell for cell in in_reach if cell.rows.stop > rows.start]
        for cell in row:
            start, stop = cell.columns.start, cell.columns.stop
            if all(c.columns.stop <= start or stop <= c.columns.start for c in in_reach):
                in_reach.append(cell)
                kept.append(cell)
    return kept


def read_mark(argument: str, folder: Path) -> Record | None:
    """The file that says whose the folder is, or None if it is still free."""
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{argument} must be a folder, and {folder} is a file.")
    if (file := folder / CALL_FILE).exists():
        # Without that file, nothing else in the folder can be trusted.
        return FORMAT._replace(remedy="Delete the whole folder to start again.").read(file)
    if any(folder.glob("tile-*.safetensors")) or any(folder.glob("stage-*.safetensors")):
        raise Refusal(
            f"{argument} {folder} holds results, but not the {CALL_FILE} that says whose they are. "
            + START_AGAIN
        )
    return None
