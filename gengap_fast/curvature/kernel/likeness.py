"""Whether a test set is of the training set's kind, as calibrating on it assumes."""

import math

import numpy as np
import torch

from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.reductions import WholeMatrix
from gengap_fast.gradients.engine.tiling import reduce_tiles, squared_norms
from gengap_fast.gradients.losses.objectives import Objective

COMPARED = 512
# Neighbours are often mutual, so this is about three of the count's true standard errors.
_STANDARD_ERRORS = 3.5
# Cosines that are this close are a tie, as between copies of an example.
_TIE = 1e-4


def is_same_kind(
    context: CallContext, train: Examples, test: Examples, objective: Objective
) -> bool:
    """Among as many of each, a test example's nearest gradient is then a test one half the time.

    Training examples are not asked, as training draws them towards each other.
    """
    count, generator = min(COMPARED, len(train), len(test)), np.random.default_rng(0)
    theirs, ours = (
        side.select(np.sort(generator.permutation(len(side))[:count])) for side in (train, test)
    )
    across, within = torch.zeros(2, count, count, dtype=torch.float64, device=context.device)
    live = live_gradients(context.within("test"), ours, objective)
    reduce_tiles("Comparing test with train", live, live, WholeMatrix(within, mirrored=True))
    rows, columns = (live_gradients(context.within("across"), x, objective) for x in (ours, theirs))
    reduce_tiles("Comparing test with train", rows, columns, WholeMatrix(across))
    norms = squared_norms(live_gradients(context.within("train"), theirs, objective)).sqrt()
    own = within.diagonal().sqrt()
    nearest_train = (across / own.outer(norms)).nan_to_num().amax(1)
    nearest_test = (within / own.outer(own)).nan_to_num().fill_diagonal_(-1).amax(1)
    excess = 2 * int((nearest_test > nearest_train + _TIE).sum()) - count
    return context.ranks.from_first(lambda: excess <= _STANDARD_ERRORS * math.sqrt(count))
