"""Opens a finished index, and refuses any other folder with the cause."""

from pathlib import Path
from typing import NamedTuple

from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.curvature import fitted
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.identity import Identity
from gengap_fast.curvature.kronecker.inverse import Kronecker
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.placement import Placement
from gengap_fast.gradients.engine.resume import CALL_FILE, read_mark
from gengap_fast.index.folder import CURVATURE, FORMAT, MANIFEST, foreign, mapped_file
from gengap_fast.index.shards import Shards
from gengap_fast.index.sketch import Sketcher
from gengap_fast.storage.signatures import Signature
from gengap_fast.storage.versions import current_manifest


class IndexSettings(NamedTuple):
    """What a question must share with the stored gradients, beside the curvature."""

    example_bytes: int
    seed: int
    damping: float | None
    has_loss: bool  # whether the build was given one
    has_forward: bool

    def sketcher(self, context: CallContext, curvature: Curvature) -> Sketcher:
        operator: Identity | Kronecker = Identity()
        sizes = {name: parameter.numel() for name, parameter in context.parameters.items()}
        if curvature.kind != "identity":
            sizes = (operator := Kronecker(fitted.record_of(curvature), context)).prepared_sizes
        return Sketcher(
            context, operator.inverse(self.damping), sizes, self.example_bytes, self.seed
        )


class IndexContents(NamedTuple):
    folder: Path
    settings: IndexSettings
    curvature: Curvature
    shards: Shards
    signature: Signature

    @staticmethod
    def of(folder: Path, curvature: Curvature | Placement) -> "IndexContents":
        """Opens an index and checks every file, a shard at a time.

        `curvature` is the folder's if that is loaded already, or else where to put it.
        """
        if not (folder / MANIFEST).exists():
            raise _without_manifest(folder)
        fields, file = FORMAT.read(folder / MANIFEST).fields, folder / CURVATURE
        if "shards" not in fields:
            raise Refusal(f"{folder / MANIFEST} is not a manifest. {FORMAT.remedy}")
        if mapped_file(file, fitted.FORMAT).checksum != fields["curvature"]:
            raise foreign(file)
        if isinstance(curvature, Placement):
            curvature = fitted.read_curvature(file, curvature, FORMAT.remedy)
        return IndexContents(
            folder,
            IndexSettings(*(fields[name] for name in IndexSettings._fields)),
            fitted.unsigned(curvature),
            Shards(folder, fields["shards"]),
            Signature(**current_manifest(fields)["signature"]),
        )


def _without_manifest(folder: Path) -> Refusal:
    if not folder.exists():
        return MissingFileError(f"There is no index at {folder}.")
    mark = read_mark("path", folder) if (folder / CALL_FILE).exists() else None
    if mark and mark.fields["settings"].get("call") == "build_index":
        return Refusal(
            f"The index in {folder} is unfinished: it has no {MANIFEST}. Call build_index as "
            "before, and it goes on."
        )
    return Refusal(
        f"{folder} is not an index: it is no folder with a {MANIFEST}. Pass the path that "
        "build_index was given."
    )
