"""Computes each training gradient once, and stores its signs."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.messages import Refusal, require_choice, require_integer
from gengap_fast.common.naming import Selector
from gengap_fast.curvature import fitted, kinds
from gengap_fast.curvature.driver.request import Request, run_request
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.rounding import require_above_rounding
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.fingerprints import checksums
from gengap_fast.data.items import data_set_mark
from gengap_fast.data.reading import Data
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import CallContext, Options
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.panels import LivePanels
from gengap_fast.gradients.engine.placement import is_spread
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.engine.signing import signed
from gengap_fast.gradients.engine.units import ONE_COLUMN, computed, unfinished
from gengap_fast.gradients.losses.objectives import LossDirection, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.index.contents import IndexContents, IndexSettings
from gengap_fast.index.folder import IndexFolder, require_index_or_empty
from gengap_fast.index.questions import GradientIndex
from gengap_fast.index.shards import Stored
from gengap_fast.index.sketch import Sketcher
from gengap_fast.storage.files import checked_path, require_disk
from gengap_fast.storage.records import Tensors
from gengap_fast.storage.signatures import OF_THE_SAMPLE

__all__ = ["build_index"]

_KINDS = (*kinds.FACTORED, "identity")
_MOST_BYTES, _MOST_EXAMPLES = 1 << 20, (1 << 31) - 1
# What a shard holds for an example beside its signs.
_OTHER_BYTES = 20
# Small shards lose less work to a kill, but each has a header to store and a file to open for a
# question.
_WANTED_SHARDS, _LEAST_IN_A_SHARD, _LARGEST_SHARD_BYTES = 32, 64, 32 << 20


@documented(INFLUENCE)
def build_index(
    model: nn.Module,
    train: Data,
    path: Folder,
    *,
    example_bytes: int = 4096,
    curvature: str | Curvature = "ekfac",
    damping: float | None = None,
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    collate_fn: Collate | None = None,
) -> GradientIndex:
    """Stores every training gradient in compressed form, so that later questions are fast.

    A question to the index takes one pass over itself and one scan of the files. It never reads
    `train`, unless you ask for exact scores.

    Args:
        path: A new folder. The same call goes on there after a kill, or opens what it has finished.
            Treat it as you treat the training data.
        example_bytes: The size of each gradient on disk. The error of a normalized score is about
            0.44 / sqrt(example_bytes).
        curvature: `"ekfac"`, `"kfac"`, `"identity"`, or a fitted one of those, which may come from
            a sample of `train`.
        seed: Sets the compression, and the fit.

    Returns:
        A `GradientIndex`, to ask questions of.

    Example:
        >>> import tempfile
        >>> x, y = torch.eye(4), torch.tensor([0, 1, 0, 1])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     index = build_index(nn.Linear(4, 2, bias=False), (x, y), folder)
        ...     index.top((x[2:], y[2:]), 1).indices
        tensor([[2],
                [3]])
    """
    options = Options(forward, params, batch_size, max_memory, progress, distributed, collate_fn)

    def work(request: Request) -> IndexContents:
        folder, size = checked_path("path", path).absolute(), _checked_size(example_bytes)
        require_choice("curvature", request.kind, _KINDS)
        request.context.ranks.from_first(lambda: require_index_or_empty(folder))
        # Its length may be known without reading it.
        if (count := len(request.context.opened(train, "train"))) > _MOST_EXAMPLES:
            raise Refusal(f"An index holds at most {_MOST_EXAMPLES:,} examples.")
        _require_disk(request, folder, count, size, request.curvature)
        examples = request.context.read(train, "train")
        own = IndexSettings(
            size, request.seed, request.damping, loss is not None, forward is not None
        )
        return _built(request, examples, folder, own)

    # The path takes the place of resume_dir.
    contents = run_request(work, model, options, curvature, damping, loss, path, seed)
    return GradientIndex(contents, model, loss, options)


def _checked_size(example_bytes: int) -> int:
    if (size := require_integer("example_bytes", example_bytes, 1)) > _MOST_BYTES:
        raise Refusal(f"example_bytes is {size:,}, and can be at most {_MOST_BYTES:,}.")
    return size


def _require_disk(
    request: Request, folder: Path, count: int, example_bytes: int, curvature: str | Curvature
) -> None:
    size = count * (example_bytes + _OTHER_BYTES)
    if isinstance(curvature, Curvature):
        record = fitted.record_of(fitted.part_of(curvature, request.part))
        size += sum(tensor.nbytes for tensor in record.tensors.values())
    what = f"An index of {count:,} examples"
    advice = "Make room, or give path a new folder: on a larger disk, or with fewer example_bytes."
    request.context.ranks.from_first(lambda: require_disk(what, size, folder, advice))


def _built(request: Request, examples: Examples, folder: Path, own: IndexSettings) -> IndexContents:
    context, given, loss = request.context, request.curvature, request.loss
    settings = {"call": "build_index", "curvature": given, **own._asdict()}
    call = Call(request.weights, {"train": examples}, settings, loss)
    if isinstance(given, Curvature):
        fitted.require_scale_holds(given, len(examples), request.damping)
        fitted.fitted_examples(given, context, examples, Scalar("loss", loss), loss)
        call = fitted.with_curvature(call, given)
    context = resumable(context.narrowed(request.part), folder, call, folder_type=IndexFolder)
    store = context.store
    assert isinstance(store, IndexFolder)
    curvature = _stored_curvature(request, context, store, examples)
    if spans := unfinished(_shards(len(examples), own, context.budget), store.finished()):
        # Only now is the size of the call's own fit known.
        _require_disk(request, folder, len(examples), own.example_bytes, curvature)
        sketcher = own.sketcher(context, curvature)
        _write_shards(context, examples, request.loss, sketcher, spans)

    def fields() -> dict[str, Any]:
        signature = signed(context, examples, Scalar("loss", loss), is_verified=True)
        mark = {"data set": data_set_mark(examples.origin.underlying)}
        kept = signature.without(OF_THE_SAMPLE)._replace(example=(signature.example or {}) | mark)
        return {**own._asdict(), "signature": kept._asdict()}

    store.finish(fields)
    return IndexContents.of(folder, curvature)


def _stored_curvature(
    request: Request, context: CallContext, store: IndexFolder, examples: Examples
) -> Curvature:
    """The folder's curvature, which is fitted and stored first if it has none.

    All shards must come from the same bits, whichever rank or attempt makes them.
    """
    if store.has_curvature():
        return store.read_curvature()
    if isinstance(request.curvature, Curvature):
        curvature = fitted.part_of(request.curvature, request.part)
    else:
        recipe = kinds.FitSettings.of(request.curvature, seed=request.seed)
        curvature = fitted.fitted(
            context, examples, recipe, request.loss, request.weights, request.damping
        )
    store.write_curvature(curvature)
    # The ranks of a sharded model have one curvature between them.
    is_one = context.ranks.size == 1 or is_spread(fitted.record_of(curvature))
    return curvature if is_one else store.read_curvature()


def _shards(count: int, own: IndexSettings, budget: int) -> list[range]:
    """The examples of each shard. The cuts ignore the number of ranks, so batches never change."""
    fitting = min(_LARGEST_SHARD_BYTES, budget // 16) // own.example_bytes
    size = max(_LEAST_IN_A_SHARD, min(count // _WANTED_SHARDS, fitting))
    parts = max(1, count // size)
    return [range(count * k // parts, count * (k + 1) // parts) for k in range(parts)]


def _write_shards(
    context: CallContext,
    examples: Examples,
    loss: Loss | None,
    sketcher: Sketcher,
    spans: list[range],
) -> None:
    # A confident example keeps its direction, where its gradient would underflow.
    objective, inverse = LossDirection(loss), sketcher.inverse
    require_above_rounding(context, inverse, *[(examples, objective)] * 2)
    live = LivePanels.of(live_gradients(context, examples, objective, inverse.prepare)).live

    def stored(batch: Batch, prepared: Gradients) -> Stored:
        signs, totals = sketcher.signs(context, prepared)
        lengths = inverse.own_products(context, prepared).to(totals).clamp_min(0).sqrt()
        require_finite([("length", lengths + totals)], "{} of the gradient", batch)
        # With this scale, an example's estimate on itself is its exact score.
        scales = (lengths / totals).masked_fill(totals == 0, 0).float()
        checks = torch.from_numpy(
            np.concatenate([*map(checksums, batch.unpadded or [batch])]).view(np.int32)
        )
        own = signs, scales, lengths * objective.factors.to(lengths), batch.rows.int(), checks
        return Stored(*(tensor.cpu() for tensor in own))

    with context.progress_bar("Index", sum(map(len, spans))) as advance:

        def shard(cell: Cell) -> Tensors:
            parts = []
            for batch, (prepared,) in live.of(live.examples.batches(live.batch_size, cell.rows)):
                parts.append(stored(batch, prepared))
                advance(len(batch))
            return Stored(*map(torch.cat, zip(*parts, strict=True)))._asdict()

        deque(computed(context, (Cell(span, ONE_COLUMN) for span in spans), shard), maxlen=0)
