"""One call that measures a model and writes one HTML file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_leaves

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import INFLUENCE
from gengap_fast.common.messages import (
    Refusal,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result
from gengap_fast.common.tokenizers import Tokenizer, require_decoder
from gengap_fast.curvature.fitted import Curvature
from gengap_fast.curvature.kinds import AUTO, KINDS
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import Options
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.reporting.subject import Settings, Subject
from gengap_fast.storage.files import (
    checked_path,
    replacing,
    require_not_among,
    require_replaceable,
)
from gengap_fast.training.monitor import Monitor, monitor_files, require_monitor
from gengap_fast.weights.files.checkpoints import checkpoint_files
from gengap_fast.weights.sources import Weights

__all__ = ["Report", "report"]


@dataclass(frozen=True)
class Report(Result):
    """A page that `report` has written. It serves as a path.

    Attributes:
        path: The HTML file.
        left_out: The sections that do not apply, each with the reason.
        results: What the page shows, whole, by name. `"doubtful_labels"` has the flagged examples'
            indices, the most doubtful first. `"duplicates"` has `[k, 2]` pairs within train, and
            `"leaks"` pairs of a training and a test index. Those and `"class_sensitivity"` are
            None if they were not measured, and other names are then missing.
    """

    path: Path
    left_out: dict[str, str]
    results: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)


@documented(INFLUENCE)
def report(
    model: nn.Module,
    train: Data,
    test: Data,
    *,
    path: str | os.PathLike[str],
    start: Weights | None = None,
    monitor: Monitor | None = None,
    train_batch_size: int | None = None,
    layers: Selector | None = None,
    class_names: Sequence[str] | Mapping[int, str] | None = None,
    show_inputs: bool = False,
    tokenizer: Tokenizer | None = None,
    sections: str | Iterable[str] | None = None,
    max_examples: int = 1000,
    curvature: str | Curvature = "auto",
    damping: float | None = None,
    seed: int = 0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    params: Selector | None = None,
    batch_size: int | None = None,
    max_memory: float | str | None = None,
    progress: bool | None = None,
) -> Report:
    """Explains a trained model in one self-contained HTML file.

    The page opens with findings in plain sentences: the generalization gap, the classes that carry
    it or interfere, leaks, and the labels that look wrong. A section that does not apply says why.
    If one fails, the rest is written and its error is then raised.

    Args:
        test: Examples that were not trained on, in any form that `train` takes.
        path: The file to write.
        start: The weights before training, as a module, a state dict or a checkpoint. It adds each
            layer's distance from there.
        monitor: The `Monitor` of the run. It adds the training history, and if it tracked
            the examples, a better order of the doubtful labels.
        train_batch_size: The batch size of that run. With `monitor`, it adds the bound for SGD.
        layers: Which layers to compare with `start`, as in `layer_geometry`.
        class_names: A list of names, or a mapping from label to name.
        show_inputs: Whether to show examples as pictures or text. That puts training data in the
            page.
        tokenizer: Turns token ids into text, under `show_inputs`.
        sections: The titles of the sections to measure, such as `["Findings"]`. By default, all.
        max_examples: The most examples of each side in the sections that take pairs. The others use
            all the data.
        curvature: As in `class_sensitivity`. A kernel has no cosines, so under `"auto"` and
            `"kernel"` the rankings and neighbours come from `"ekfac"`.
        seed: Sets those samples, and every other draw.

    Returns:
        A `Report`, with the `.path`, the `.results` and what was `.left_out`.

    Example:
        >>> import tempfile
        >>> data = torch.randn(30, 4), torch.arange(30) % 3
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     list(report(nn.Linear(4, 3), data, data, path=f"{folder}/model.html").left_out)
        ['Distance by layer', 'Training history']
    """
    from gengap_fast.reporting.page import render
    from gengap_fast.reporting.sections import WITH_CURVATURE, chosen_titles, measured_sections

    require_replaceable(path := checked_path("path", path))
    arrays = (leaf for leaf in tree_leaves((train, test)) if isinstance(leaf, np.memmap))
    require_not_among((Path(a.filename) for a in arrays if a.filename), path, "path", "the data")
    require_not_among(checkpoint_files(start), path, "path", "start")
    if monitor is not None:
        require_monitor(monitor)
        require_not_among(monitor_files(monitor), path, "path", "the monitor's log or reference")
    titles = chosen_titles(sections)
    require_decoder(tokenizer)
    if not isinstance(curvature, Curvature):
        require_choice("curvature", curvature, (AUTO, *KINDS))
    if train_batch_size is not None:
        train_batch_size = require_integer("train_batch_size", train_batch_size, 1)
    settings = Settings(
        start=start,
        monitor=monitor,
        train_batch_size=train_batch_size,
        layers=layers,
        class_names=None if class_names is None else _names_by_label(class_names),
        show_inputs=require_flag("show_inputs", show_inputs),
        tokenizer=tokenizer,
        curvature=curvature,
        max_examples=require_integer("max_examples", max_examples, 2),
        damping=None if damping is None else require_number("damping", damping),
        seed=require_integer("seed", seed, 0),
        loss=loss,
        options=Options(forward, params, batch_size, max_memory, progress, False, collate_fn),
    )
    with TURN:
        subject = Subject(model, settings)
        subject.measure(train, test, not WITH_CURVATURE.isdisjoint(titles))
        # Make the folder now, so that a failure comes before the slow sections.
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            found = measured_sections(subject, titles)
        finally:
            subject.train.examples.close()
            subject.test.examples.close()
    page = render(type(model).__name__, found)
    with replacing(path) as partial:
        partial.write_text(page, "utf-8")
    if subject.faults:
        subject.faults[0].add_note(f"A part of the report failed. The rest is in {path}.")
        raise subject.faults[0]
    left_out = {part.title: part.reason for part in found if part.reason is not None}
    return Report(path, left_out, subject.results)


def _names_by_label(names: Any) -> dict[int, str]:
    """`class_names` as a dict by label. A pandas column's labels are its index."""
    if isinstance(names, Iterable) and not isinstance(names, str | Set):
        pairs = list(names.items() if hasattr(names, "items") else enumerate(names))
        if all(hasattr(label, "__index__") for label, _ in pairs):
            return {int(label): str(name) for label, name in pairs}
    raise Refusal("class_names must be a list of names, or a mapping from integer label to name.")
