"""Estimates scores, from the stored signs and the sketches of some questions."""

import functools

import torch
from torch import Tensor

from gengap_fast import kernels
from gengap_fast.common.progress import Advance
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import BYTES_A_PAIR, live_gradients
from gengap_fast.gradients.engine.panels import LivePanels
from gengap_fast.gradients.engine.tiling import Reduction, run_tiles
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.index.contents import IndexContents
from gengap_fast.index.shards import Stored, StoredPanels
from gengap_fast.index.sketch import Sketcher


def scan(
    context: CallContext,
    contents: IndexContents,
    sketcher: Sketcher,
    test: Examples,
    objective: Objective,
    normalize: bool,
    into: Reduction,
) -> None:
    def prepare(gradients: Gradients) -> Gradients:
        prepared = sketcher.inverse.prepare(gradients)
        levels, steps = sketcher.levels(context, prepared)
        if normalize:
            steps *= sketcher.inverse.unit_scales(context, prepared).to(steps)
        else:
            steps /= len(contents.shards)
        return Gradients(len(levels), dense={"levels": levels, "steps": steps[:, None]})

    questions = LivePanels.of(live_gradients(context, test, objective, prepare))
    by_pairs = context.budget // 16 // (BYTES_A_PAIR * max(map(len, questions.spans())))
    most = max(1, min(by_pairs, context.budget // 6 // contents.settings.example_bytes))
    fits = len(contents.shards) * contents.settings.example_bytes <= context.budget // 6
    stays = fits and context.device.type != "cpu"
    stored = StoredPanels(contents.shards, most, context.device, stays)
    run_tiles("Index", context, stored, questions, functools.partial(_estimates, normalize), into)


def _estimates(
    normalize: bool, stored: Stored, questions: list[Gradients], advance: Advance
) -> Tensor:
    levels, steps = (questions[0].dense[name] for name in ("levels", "steps"))
    values = torch.zeros(len(stored.signs), len(levels), dtype=torch.float64, device=levels.device)
    kernels.sign_scores(values, stored.signs, levels)
    scales = stored.scales if normalize else stored.scales * stored.lengths
    values.mul_(scales[:, None]).mul_(steps.T)
    advance(1)
    return values.clamp_(-1, 1) if normalize else values
