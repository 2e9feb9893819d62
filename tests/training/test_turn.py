"""A step's turn, against the weights before and after it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from gengap_fast import Monitor
from tests import stored
from tests.oracles import layer_distance
from tests.training.runs import assert_same_bits
from tests.training.test_state import through_a_file
from tests.training.test_wholes import KINDS, trained_weights


@pytest.mark.parametrize("kind", KINDS)
def test_the_turn_is_the_distance_across_a_step(kind):
    model, optimizer, train = stored.monitored_run(kind)
    monitor, expected = Monitor(model, optimizer, turn=True, tau=2, every=2), []
    for _ in range(5):
        before = trained_weights(model, kind)
        train(1)
        expected.append([*map(layer_distance, before, trained_weights(model, kind))])
    expected = torch.tensor(expected[::2], dtype=torch.float64)
    torch.testing.assert_close(
        torch.stack([*monitor.layer_turns.values()], 1).cpu(), expected.cpu()
    )
    assert monitor.history["turn"].tolist() == pytest.approx((2 * expected.sum(1)).tolist())
    if kind == "plain":
        assert (monitor.history["turn"] <= 1.1 * 0.25 * monitor.history["zeta"]).all()


def test_a_state_with_no_turns_goes_on_with_them():
    model, optimizer, train = stored.monitored_run("plain")
    with Monitor(model, optimizer) as first:
        train(2)
    (monitor := Monitor(model, optimizer, turn=True)).load_state_dict(first.state_dict())
    train(1)
    assert [*map(math.isnan, monitor.history["turn"].tolist())] == [True, True, False]
    with pytest.raises(ValueError, match="turn=True"):
        first.load_state_dict(through_a_file(monitor.state_dict()))


def tracked_run(epochs, state=None):
    """Goes on from `state`, which is of two epochs."""
    model, data, test = stored.problem()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    loader = DataLoader(TensorDataset(*data), 5)
    for epoch in range(epochs):
        if epoch == (2 if state else 0):
            monitor = Monitor(model, optimizer, turn=True, probe_every=2)
            monitor.track(loader, validation=test)
            if state:
                monitor.load_state_dict(state)
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return monitor


def test_a_stored_tracked_state_goes_on():
    state = torch.load(stored.FOLDER / "monitor-3.pt", weights_only=True)
    resumed, whole = tracked_run(4, state), tracked_run(4)
    torch.testing.assert_close(vars(resumed.examples), vars(whole.examples))
    torch.testing.assert_close(resumed.layer_turns, whole.layer_turns)
    assert_same_bits(resumed.history["step"], whole.history["step"])
    assert resumed.findings == whole.findings
