"""An index as users hold it, and the questions that it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal, require_flag, require_integer
from gengap_fast.common.results import Result
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.curvature.driver.request import Request, run_request
from gengap_fast.curvature.driver.scorer import Scorer
from gengap_fast.curvature.fitted import model_difference
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.items import data_set_mark
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext, Options, opening
from gengap_fast.gradients.engine.reductions import TopOfColumns, WholeMatrix
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.engine.signing import difference
from gengap_fast.gradients.engine.tiling import Reduction
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.parameters import require_module
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.index import candidates
from gengap_fast.index.contents import IndexContents
from gengap_fast.index.scan import scan
from gengap_fast.index.sketch import Sketcher
from gengap_fast.metrics.neighbours import TopInfluences, checked_count
from gengap_fast.storage.files import checked_path
from gengap_fast.storage.signatures import Signature

__all__ = ["Fidelity", "GradientIndex", "load_index"]

Answer = TypeVar("Answer")

_SHORTLIST_FACTOR = 10
_FIDELITY_SAMPLE = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Fidelity(Result):
    """How near an index's scores are to the exact ones, from `GradientIndex.fidelity`.

    Attributes:
        correlation: Pearson's, over the training examples, as a mean over the questions.
        recall: The share of the exact top k that is on the shortlist, as a mean over the questions.
        sample_size: How many training examples were compared.
    """

    correlation: Tensor
    recall: Tensor
    sample_size: int

    def __repr__(self) -> str:
        return (
            f"Fidelity(correlation={self.correlation:.3f}, recall={self.recall:.3f}, "
            f"on {self.sample_size} training examples)"
        )


class GradientIndex:
    """Stored training gradients, which answer a question with no pass over the training set.

    It comes from `build_index` or `load_index`. A question uses the `loss`, `forward`,
    `batch_size`, `max_memory` and `collate_fn` that those were given, unless it has its own.
    `len(index)` is the number of training examples.
    """

    def __init__(
        self, contents: IndexContents, model: nn.Module, loss: Loss | None, options: Options
    ) -> None:
        self._contents, self._model, self._loss, self._options = contents, model, loss, options
        self._sketchers: dict[torch.device, Sketcher] = {}

    def __len__(self) -> int:
        return len(self._contents.shards)

    def __repr__(self) -> str:
        folder, settings, curvature, *_ = self._contents
        return (
            f"GradientIndex({str(folder)!r}, {len(self)} examples of {settings.example_bytes} "
            f"bytes, curvature={curvature.kind!r})"
        )

    @property
    def self_influence(self) -> Tensor:
        """Each training example's exact score on itself, `[n_train]`."""
        like = next(p for p in self._model.parameters() if p.is_floating_point())
        dtype = torch.promote_types(like.dtype, torch.float32)
        values = torch.empty(len(self), dtype=dtype, device="cpu")
        for shard in self._contents.shards:
            values[shard.rows.long()] = (shard.lengths.square() / len(self)).to(dtype)
        return values.to(like.device)

    @documented(INFLUENCE)
    def scores(
        self,
        test: Data,
        *,
        of: Of | None = "loss",
        normalize: bool = False,
        loss: Loss | None = None,
        forward: Forward | None = None,
        batch_size: int | None = None,
        max_memory: float | str | None = None,
        progress: bool | None = None,
        distributed: bool = False,
        collate_fn: Collate | None = None,
    ) -> Tensor:
        """Estimates every score of `influence_scores`, on the same scale.

        Returns:
            `[n_train, n_test]`.
        """
        options = Options(forward, None, batch_size, max_memory, progress, distributed, collate_fn)

        def work(request: Request) -> Tensor:
            questions = self._questions(request.context, test)
            scores = _zeros(request.context, len(self), len(questions))
            self._scan(request, questions, Asked(of, normalize), WholeMatrix(scores))
            return scores

        return self._run(work, loss, options, Asked(of).is_loss)

    @documented(INFLUENCE)
    def top(
        self,
        test: Data,
        k: int,
        *,
        largest: bool = True,
        of: Of | None = "loss",
        normalize: bool = False,
        train: Data | None = None,
        shortlist: int | None = None,
        loss: Loss | None = None,
        forward: Forward | None = None,
        batch_size: int | None = None,
        max_memory: float | str | None = None,
        progress: bool | None = None,
        distributed: bool = False,
        collate_fn: Collate | None = None,
    ) -> TopInfluences:
        """Finds the training examples that sway each test example most, as `top_influences` does.

        Args:
            train: The whole training set, in the order of the build. With it, the best candidates
                are read and scored exactly. Without it, the scores are estimates.
            shortlist: How many candidates of each question to score exactly. By default, 10·k.

        Returns:
            A `TopInfluences`, with `[n_test, k]` indices and scores.
        """
        options = Options(forward, None, batch_size, max_memory, progress, distributed, collate_fn)

        def work(request: Request) -> TopInfluences:
            context, asked = request.context, Asked(of, normalize, len(self))
            whole = None if train is None else self._opened(context, train)
            questions, most = self._questions(context, test), require_flag("largest", largest)
            count = checked_count(k, len(self), "the index", len(questions), context.device)
            length = _listed_count(count, shortlist, train is not None, len(self))
            checked_count(length, len(self), "the index", len(questions), context.device)
            context.ranks.require_same("k and shortlist", (count, length, most, train is None))
            top = TopOfColumns(len(questions), length, most, context.device)
            self._scan(request, questions, asked, top, whole is not None)
            if whole is None:
                return TopInfluences(top.rows, top.values.to(context.dtype))
            rows, listed = top.rows.sort(1).values.unique(return_inverse=True)
            part, scorer = self._exact(request, whole, rows.cpu(), questions, asked)
            top = TopOfColumns(len(questions), count, most, context.device)
            into = candidates.OnShortlists(top, listed, -torch.inf if most else torch.inf)
            scorer.reduce_pairs("Exact scores", part, questions, into)
            return TopInfluences(rows[top.rows], scorer.finished(top.values))

        return self._run(work, loss, options, Asked(of).is_loss or train is not None)

    @documented(INFLUENCE)
    def fidelity(
        self,
        train: Data,
        test: Data,
        *,
        k: int = 10,
        shortlist: int | None = None,
        of: Of | None = "loss",
        normalize: bool = False,
        loss: Loss | None = None,
        forward: Forward | None = None,
        batch_size: int | None = None,
        max_memory: float | str | None = None,
        progress: bool | None = None,
        distributed: bool = False,
        collate_fn: Collate | None = None,
    ) -> Fidelity:
        """Checks how good the estimates are on your questions, against exact scores.

        It takes at most 4,096 random training examples. The recall is within that sample, so it is
        lower among many more.

        Args:
            train: The whole training set, in the order of the build.
            shortlist: How many candidates `top` would score exactly. By default, 10·k.

        Returns:
            A `Fidelity`.
        """
        options = Options(forward, None, batch_size, max_memory, progress, distributed, collate_fn)

        def work(request: Request) -> Fidelity:
            context, asked = request.context, Asked(of, normalize, len(self))
            whole, questions = self._opened(context, train), self._questions(context, test)
            size = min(len(self), _FIDELITY_SAMPLE)
            count = checked_count(k, size, "the sample", len(questions), context.device)
            length = _listed_count(count, shortlist, True, size)
            rows = torch.from_numpy(
                np.sort(np.random.default_rng(0).choice(len(self), size, False))
            )
            exact, estimates = (_zeros(context, size, len(questions)) for _ in range(2))
            part, scorer = self._exact(request, whole, rows, questions, asked)
            on_rows = candidates.OnRows(WholeMatrix(estimates), rows)
            self._scan(request, questions, asked, on_rows, has_train=True)
            scorer.reduce_pairs("Exact scores", part, questions, WholeMatrix(exact, scorer.divisor))
            return _compared(exact, estimates, count, length)

        return self._run(work, loss, options, True)

    def _run(
        self, work: Callable[[Request], Answer], loss: Loss | None, own: Options, needs_loss: bool
    ) -> Answer:
        inherited = ("forward", "batch_size", "max_memory", "collate_fn")
        options = own._replace(
            **{k: getattr(self._options, k) for k in inherited if getattr(own, k) is None}
        )
        loss, (_, settings, curvature, *_) = self._loss if loss is None else loss, self._contents
        for name, was_given, value in (
            ("loss", settings.has_loss and needs_loss, loss),
            ("forward", settings.has_forward, options.forward),
        ):
            if was_given and value is None:
                raise Refusal(
                    f"The index was built with {name}=, and a function cannot be stored. Pass it "
                    "to load_index, or to this call."
                )
        return run_request(work, self._model, options, curvature, settings.damping, loss, None)

    def _scan(
        self,
        request: Request,
        test: Examples,
        asked: Asked,
        into: Reduction,
        has_train: bool = False,
    ) -> None:
        context, (_, settings, curvature, *_) = request.context, self._contents
        objective = asked.objective(request.loss)
        context.ranks.require_same("of and normalize", asked.settings())
        context.ranks.require_same("index", self._contents.shards.checksums)
        loss = Scalar("loss", request.loss) if asked.is_loss or has_train else None
        _require_same(difference(self._contents.signature, context, (test, objective), loss))
        if context.device not in self._sketchers:
            self._sketchers = {context.device: settings.sketcher(context, curvature)}
        sketcher = self._sketchers[context.device]
        scan(context, self._contents, sketcher, test, objective, asked.normalize, into)

    def _questions(self, context: CallContext, test: Data) -> Examples:
        """`test`, with the random draws that it has beside the index's own data."""
        mark = (self._contents.signature.example or {}).get("data set")
        return context.read(test, "test", is_apart=mark is None or mark != data_set_mark(test))

    def _opened(self, context: CallContext, train: Data) -> Examples:
        candidates.require_whole(whole := context.opened(train, "train"), self._contents.shards)
        return whole

    def _exact(
        self, request: Request, whole: Examples, rows: Tensor, test: Examples, asked: Asked
    ) -> tuple[Examples, Scorer]:
        context, (*_, shards, signature) = request.context, self._contents
        part = candidates.indexed_part(whole, rows, shards)
        scorer = request.inverse_scorer("index", part, test, asked)
        # The scan tries the made-up examples. A changed setting is tried on these too.
        settings = Signature({}, settings=signature.settings)
        _require_same(difference(settings, context, (part, scorer.objective), None))
        if not candidates.has_stored_lengths(scorer, part, rows, shards, request.loss):
            _require_same("the gradients of its examples differ")
        return part, scorer


@documented()
def load_index(
    path: Folder,
    model: nn.Module,
    *,
    loss: Loss | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    collate_fn: Collate | None = None,
) -> GradientIndex:
    """Opens an index that was built earlier, on any device, and checks all its files.

    Args:
        path: The folder of `build_index`.
        model: The network, with the weights that the index was built on. Others are refused.
        loss: The `loss` of the build, if it had one.
        forward: The `forward` of the build, if it had one.

    Returns:
        A `GradientIndex`, to ask questions of.

    Example:
        >>> import tempfile
        >>> model, train = nn.Linear(4, 3), (torch.randn(10, 4), torch.arange(10) % 3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = build_index(model, train, folder)
        ...     len(load_index(folder, model))
        10
    """
    require_module(model)
    with opening(model, "load_index") as placement:
        contents = IndexContents.of(checked_path("path", path).absolute(), placement)
        difference = model_difference(contents.curvature, model)
    if difference:
        raise Refusal(
            f"The index in {path} was built on other weights: {difference}. Load the checkpoint "
            "that it belongs to, or build another."
        )
    options = Options(forward, None, batch_size, max_memory, collate_fn=collate_fn)
    return GradientIndex(contents, model, loss, options)


def _require_same(found: str | None) -> None:
    if found:
        raise Refusal(
            f"The index was built with another loss or forward pass: {found}. Use the loss=, "
            "forward= and model's settings of the build, with the same activations and scaling of "
            "an adapter. To ask about another function of the output, pass it as of=."
        )


def _zeros(context: CallContext, rows: int, columns: int) -> Tensor:
    size, advice = rows * columns * context.dtype.itemsize, "Use top, or ask fewer questions."
    require_room(f"The [{rows}, {columns}] result", size, context.device, advice)
    return torch.zeros(rows, columns, dtype=context.dtype, device=context.device)


def _listed_count(k: int, shortlist: int | None, has_train: bool, size: int) -> int:
    if shortlist is None:
        return min(_SHORTLIST_FACTOR * k, size) if has_train else k
    if not has_train:
        raise Refusal("shortlist is the examples that are scored exactly, so it needs train=.")
    return min(require_integer("shortlist", shortlist, k), size)


def _compared(exact: Tensor, estimates: Tensor, k: int, shortlist: int) -> Fidelity:
    """How well the estimates match the exact scores.

    A question whose exact scores are all equal has no ranking, and is left out.
    """
    is_ranked = exact.amax(0) > exact.amin(0)
    x, y = (side[:, is_ranked].double() for side in (exact, estimates))
    lowest = y.topk(shortlist, 0).values[-1]
    recall = (y.gather(0, x.topk(k, 0).indices) >= lowest).double().mean()
    x, y = x - x.mean(0), y - y.mean(0)
    correlations = ((x * y).sum(0) / (x.norm(dim=0) * y.norm(dim=0))).nan_to_num(0)
    return Fidelity(correlations.mean().to(exact), recall.to(exact), len(exact))
