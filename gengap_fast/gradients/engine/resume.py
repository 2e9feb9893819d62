"""Keeps the finished stages and tiles of a call in a folder. Only rank 0 touches it."""

import itertools
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.ranks import Ranks
from gengap_fast.storage.files import PARTIAL_PREFIX
from gengap_fast.storage.fingerprints import are_same_loss_samples, weights_difference
from gengap_fast.storage.records import Format, Record, Tensors

FORMAT = Format("gengap_fast resume", 2, "Delete that file, and its work is done again.")

# For messages about version 1 files: how they sampled the Fisher, and why their loss may differ.
DRAWN_LABELS = "drawn labels"
WEIGHTS_CANCELLED = (
    "Version 0.1 let class weights cancel under a mean, so what it fitted with them serves the "
    "unweighted loss."
)

CALL_FILE = "call.safetensors"
_TILE = re.compile(r"tile-(\d+)-(\d+)-(\d+)-(\d+)\.safetensors")


class CallIdentity(NamedTuple):
    """Everything that decides a call's result, to match the call with a resume folder."""

    weights: Mapping[str, str]
    data: Mapping[str, Examples]  # by argument
    fingerprints: Mapping[str, str]
    settings: Mapping[str, Any]
    losses: Tensors  # the `loss_sample` of each data set


class ResumeStore:
    """The interface for saving finished work. This base, for no `resume_dir`, saves nothing."""

    version = FORMAT.version  # of the call that started the folder

    def stage(self, name: str, compute: Callable[[], Record]) -> Record:
        return compute()

    def kept(self, name: str) -> Record | None:
        """The stored result of the stage `name`, or None if it is not finished."""
        return None

    def groups(self, examples: Examples) -> bool:
        """Whether tiles take the examples shape by shape, and not in the data set's order."""
        return examples.takes_any_order

    def discard(self) -> None:
        """Deletes all stored stages and tiles."""

    def finished(self) -> list[Cell]:
        return []

    def read(self, cell: Cell) -> Tensors:
        raise KeyError(cell)

    def write(self, cell: Cell, tensors: Tensors) -> None:
        pass


class ResumeFolder(ResumeStore):
    argument = "resume_dir"  # that gave its path

    def __init__(
        self,
        path: Path,
        call: CallIdentity,
        ranks: Ranks,
        device: torch.device,
        model_dtype: torch.dtype,
    ) -> None:
        self._path, self._ranks, self._device = path, ranks, device
        self._owner, self.version, self._grouped = ranks.from_first(
            lambda: _claim(self.argument, path, call, model_dtype)
        )

    def stage(self, name: str, compute: Callable[[], Record]) -> Record:
        if kept := self.kept(name):
            return kept
        self._write(self._stage(name), record := compute())
        return record

    def kept(self, name: str) -> Record | None:
        file = self._stage(name)
        kept = self._ranks.from_first(lambda: self._read(file) if file.exists() else None)
        return kept and kept.to(self._device)

    def groups(self, examples: Examples) -> bool:
        return examples.source in self._grouped

    def discard(self) -> None:
        # Tiles first, so that none outlives the stages that it was made from.
        self._delete("tile-*.safetensors")
        self._delete("stage-*.safetensors")

    def finished(self) -> list[Cell]:
        names = self._ranks.from_first(lambda: [file.name for file in self._path.iterdir()])
        bounds = (tuple(map(int, match.groups())) for match in map(_TILE.fullmatch, names) if match)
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
        return self._path / f"tile-{bounds}.safetensors"

    def _read(self, file: Path) -> Record:
        fields, tensors, version = FORMAT.read(file)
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


def _claim(
    argument: str, folder: Path, call: CallIdentity, model_dtype: torch.dtype
) -> tuple[str, int, list[str]]:
    """Marks a new folder as this call's, or checks that an old one is.

    Gives the mark's digest, its version, and the data sets that it groups by shape.
    """
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{argument} must be a folder, and {folder} is a file.")
    file = folder / CALL_FILE
    if file.exists():
        mark = FORMAT._replace(remedy="Delete the folder to start again.").read(file)
        if difference := _difference(mark, call, model_dtype):
            raise Refusal(
                f"{argument} {folder} was left by a call with {difference}. "
                "Use another folder, or delete this one to start again."
            )
    elif any(folder.glob("tile-*.safetensors")) or any(folder.glob("stage-*.safetensors")):
        raise Refusal(
            f"{argument} {folder} holds results, but not the {CALL_FILE} that says whose they are. "
            "Use another folder, or delete this one to start again."
        )
    else:
        fields: dict[str, Any] = {
            "weights": call.weights,
            "data": call.fingerprints,
            "settings": call.settings,
        }
        fields["grouped"] = [
            name for name, examples in call.data.items() if examples.takes_any_order
        ]
        FORMAT.write(file, mark := Record(fields, call.losses))
    for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
        shutil.rmtree(partial, ignore_errors=True)
    owner = digest([mark.fields, *(mark.tensors[name] for name in sorted(mark.tensors))])
    return owner, mark.version or FORMAT.version, mark.fields.get("grouped", [])


def _difference(mark: Record, call: CallIdentity, model_dtype: torch.dtype) -> str | None:
    if difference := weights_difference(mark.fields["weights"], call.weights):
        return f"other weights: {difference}"
    for name, data in call.fingerprints.items():
        before = mark.fields["data"].get(name, data)
        if before != data and not call.data[name].as_stored(before):
            return (
                f"other data: {name} was ({before}), and is now ({data}). Order and padding count"
            )
    settings = mark.fields["settings"]
    if mark.version == 1 and settings.get("curvature fisher") == "sampled":
        settings = {**settings, "curvature estimator": DRAWN_LABELS}
    for name in (*call.settings, *settings):
        if (before := settings.get(name)) != (now := call.settings.get(name)):
            return f"other settings: {name} was {before!r:.200}, and is now {now!r:.200}"
    for name, losses in call.losses.items():
        if not are_same_loss_samples(mark.tensors[name], losses, model_dtype):
            note = f". {WEIGHTS_CANCELLED[:-1]}" if mark.version == 1 else ""
            return f"another loss or forward pass: the losses or gradients of {name} differ{note}"
    return None
