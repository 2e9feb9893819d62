"""LSTM, GRU and RNN: linear maps on the input and on the last state, and a cell between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.capture.expansions.host import Host
from gengap_fast.gradients.capture.rules.linear import linear_of_zeros

State = tuple[Tensor, ...]  # what is put out, and for an LSTM its memory too


class CellKind(NamedTuple):
    """A kind of recurrent cell. `step` maps (state, input map, state map) to the next state.

    If `adds`, the two maps' outputs are summed beforehand and passed as (None, sum).
    """

    step: Callable[[State, Any, Tensor], State]
    adds: bool = True


def _lstm(state: State, _: None, gates: Tensor) -> State:
    let_in, keep, new, let_out = gates.chunk(4, -1)
    memory = keep.sigmoid() * state[1] + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * memory.tanh(), memory


def _gru(state: State, from_input: Tensor, from_state: Tensor) -> State:
    (x_reset, x_keep, x_new), (reset, keep, new) = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
    return (new + (x_keep + keep).sigmoid() * (state[0] - new),)


CELLS = {
    "lstm": CellKind(_lstm),
    "gru": CellKind(_gru, adds=False),
    "rnn_tanh": CellKind(lambda state, _, total: (total.tanh(),)),
    "rnn_relu": CellKind(lambda state, _, total: (total.relu(),)),
}


class _Weights(NamedTuple):
    input: Tensor
    state: Tensor
    input_bias: Tensor | None
    state_bias: Tensor | None
    projection: Tensor | None = None


class _LinearInAdvance:
    """Records a recurrent weight as one linear call for all steps, made in advance on zeros.

    Each step adds the true product, with no gradient for the weight. The call's input is filled in
    at the end, so it gets the same gradient as a call for each step would, at the price of one.
    """

    def __init__(self, host: Host, like: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        shaped = like[..., :1].expand(*like.shape[:-1], weight.shape[1])
        self._rows = torch.zeros_like(shaped, memory_format=torch.contiguous_format)
        with host.steps():
            self.start = linear_of_zeros(self._rows, weight, bias)
        self._weight = weight.detach().T
        self._seen: dict[int, Tensor] = {}

    def at(self, time: int, start: Tensor, rows: Tensor) -> Tensor:
        self._seen[time] = rows
        return torch.addmm(start, rows, self._weight)

    def fill(self) -> None:
        with torch.no_grad():
            seen = [self._seen[time] for time in range(len(self._seen))]
            torch.cat(seen, out=self._rows.data.flatten(0, -2))


def one_step(
    cell: CellKind,
    host: Host,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    if torch.is_autocast_enabled(input.device.type):
        return None
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    with host.steps():
        from_input = F.linear(input.clone(), w_ih, b_ih)
        # Marked as data, though the first state may be a constant.
        from_state = F.linear(state[0] + torch.zeros_like(input[:, :1]), w_hh, b_hh)
    parts = (None, from_input + from_state) if cell.adds else (from_input, from_state)
    state = cell.step(state, *parts)
    return state[0] if isinstance(hx, Tensor) else state


def layers(cell: CellKind, host: Host, rows: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    """Expands a multi-layer LSTM, GRU or RNN call, on padded or on packed sequences."""
    if isinstance(arguments[2], bool):
        sizes, batch_first, arguments = None, arguments[-1], arguments[:-1]
    else:
        sizes, batch_first, arguments = arguments[0].tolist(), False, arguments[1:]
    hx, flat, has_biases, depth, dropout, is_training, is_two_way = arguments
    if (is_training and dropout) or torch.is_autocast_enabled(rows.device.type):
        return None
    starts = list(zip(*(x.unbind() for x in ([hx] if isinstance(hx, Tensor) else hx)), strict=True))
    each, ways, ends = len(flat) // len(starts), 1 + is_two_way, []
    # Copied, as the model may overwrite its input later.
    rows = (rows.transpose(0, 1) if batch_first else rows).clone(
        memory_format=torch.contiguous_format
    )
    for layer in range(depth):
        outputs = []
        for number in range(layer * ways, (layer + 1) * ways):
            own: list[Any] = list(flat[number * each : (number + 1) * each])
            weights = _Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            output, end = _run(cell, host, rows, sizes, weights, starts[number], number % ways == 1)
            outputs.append(output)
            ends.append(end)
        rows = torch.cat(outputs, -1) if is_two_way else outputs[0]
    return rows.transpose(0, 1) if batch_first else rows, *map(torch.stack, zip(*ends, strict=True))


def _run(
    cell: CellKind,
    host: Host,
    rows: Tensor,
    sizes: Sequence[int] | None,
    weights: _Weights,
    start: State,
    is_backwards: bool,
) -> tuple[Tensor, State]:
    """Runs one layer in one direction. `sizes` are a packed sequence's batch sizes by step."""

    def by_step(values: Tensor) -> Sequence[Tensor]:
        return values.unbind() if sizes is None else values.split(sizes)

    with host.steps():
        from_input = F.linear(rows, weights.input, weights.input_bias)
    recurrence = _LinearInAdvance(host, from_input, weights.state, weights.state_bias)
    projection = None
    if weights.projection is not None:
        projection = _LinearInAdvance(host, from_input, weights.projection, None)

    def steps() -> list[Tensor]:
        starts = by_step(from_input + recurrence.start if cell.adds else recurrence.start)
        inputs = [None] * len(starts) if cell.adds else by_step(from_input)
        projected = by_step(projection.start) if projection else ()
        outputs, state = list(starts), start
        for time in range(len(starts))[:: -1 if is_backwards else 1]:
            count = len(starts[time])
            is_whole = count == len(state[0])
            own = state if is_whole else tuple(part[:count] for part in state)
            own = cell.step(own, inputs[time], recurrence.at(time, starts[time], own[0]))
            if projection:
                own = projection.at(time, projected[time], own[0]), *own[1:]
            outputs[time], pairs = own[0], zip(own, state, strict=True)
            state = own if is_whole else tuple(torch.cat([new, old[count:]]) for new, old in pairs)
        for linear in filter(None, (recurrence, projection)):
            linear.fill()
        return [(torch.stack if sizes is None else torch.cat)(outputs), *state]

    # About what autograd keeps: the gates, and the products of those.
    output, *end = host.unwatched(steps, 2 * from_input.nbytes)
    return output, tuple(end)
