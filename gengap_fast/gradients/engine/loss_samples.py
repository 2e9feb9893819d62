"""Functions cannot be compared, so their values on some examples stand for `loss` and `forward`."""

import numpy as np
import torch
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.algebra.contractions import own_products
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss

_RANDOM_EXAMPLES = 32
_MOST_CLASSES = 1024


def loss_sample(context: CallContext, examples: Examples, loss: Loss | None) -> Tensor:
    """`[3, examples]`: the loss, the loss at a fixed output, and the gradient's norm.

    The second is free of the model's rounding, and the third shows what a pass detaches.
    """
    live = live_gradients(context.alone(), examples.select(_chosen(examples)), Scalar("loss", loss))
    parts = []
    for batch, (gradients,) in live.of(live.examples.batches(live.batch_size)):
        norms = own_products(gradients, {}, context.scratch_bytes).clamp_min(0).sqrt()
        parts.append(torch.stack([row.cpu().double() for row in (*_losses(live, batch), norms)]))
    return torch.cat(parts, 1)


def _losses(live: LiveGradients, batch: Batch) -> tuple[Tensor, Tensor]:
    prediction = live.predict(batch)
    losses, output = live.scalars(prediction, batch).detach(), prediction.output
    if prediction.own_loss is not None:
        return losses, torch.zeros_like(losses)
    # In (0, 1), where losses on probabilities are defined too.
    wave = torch.arange(output[0].numel(), dtype=torch.float64, device="cpu").sin() * 0.45 + 0.5
    fixed = wave.to(output).view(output.shape[1:]).expand_as(output).clone()
    at_fixed = live.scalars(prediction.with_output(fixed), batch).detach()
    return losses, at_fixed.nan_to_num(0, 0, 0)


def _chosen(examples: Examples) -> Tensor:
    """A few at random, and one of each class, which may have a weight of its own."""
    chosen = np.random.RandomState(0).permutation(len(examples)) < _RANDOM_EXAMPLES
    if is_labels(labels := examples.labels()) and labels.ndim == 1:
        _, firsts = np.unique(labels.numpy(), return_index=True)
        chosen[firsts[:_MOST_CLASSES]] = True
    return torch.from_numpy(chosen)
