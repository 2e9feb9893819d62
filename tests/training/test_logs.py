import json
import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from gengap_fast import Monitor
from tests import zoo
from tests.training.runs import Witness, read_events, train

PROBES = {
    "number": lambda model: np.float32(2),
    "nested": lambda model: {'a\n"$': torch.ones(1), "matrix": torch.eye(2), "text": "x"},
}


def logged_run(log, steps=5):
    model = zoo.mlp()
    optimizer = Witness(model.parameters(), lr=torch.tensor(0.25))
    options = {"every": 2, "reference": "start", "probes": PROBES, "probe_every": [2, 3]}
    with Monitor(model, optimizer, **options, log=log) as monitor:
        train(model, optimizer, steps)
    distances = dict(zip((0, 2, 4), monitor.history["distance"].tolist(), strict=True))
    expected = {step: {} for step in (0, 2, 3, 4)}
    for step, distance in distances.items():
        expected[step] |= {"zeta": optimizer.zetas[step], "lr": 0.25, "distance": distance}
    for step in (2, 3):
        expected[step] |= {"number": 2, 'nested/a\n"$': 1}
    return expected


def read_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_a_callable_gets_python_numbers_once_a_step():
    calls = []
    expected = logged_run(lambda values, step: calls.append((step, values)))
    assert calls == [(step, pytest.approx(values)) for step, values in expected.items()]
    assert {type(v) for _, values in calls for v in values.values()} == {float}
    assert {type(step) for step, _ in calls} == {int}


def test_tensorboard(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        expected = logged_run(writer)
        events = read_events(tmp_path)
    assert events.keys() == expected[2].keys()
    for tag, by_step in events.items():
        assert by_step == pytest.approx({s: v[tag] for s, v in expected.items() if tag in v})


def test_json_lines_are_appended(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    runs = [logged_run(path), logged_run(str(path))]
    lines = [{"step": step, **values} for run in runs for step, values in run.items()]
    assert read_lines(path) == [pytest.approx(line) for line in lines]


def test_json_lines_after_a_torn_line_and_with_nan(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"step": 7, "ze')
    model = torch.nn.Linear(2, 2)
    model.weight.grad = torch.full((2, 2), math.nan)
    Monitor(model, optimizer := Witness(model.parameters()), log=path)
    optimizer.step()
    assert path.read_text() == '{"step": 7, "ze\n{"step": 0, "zeta": null, "lr": 0.1}\n'


ENDLESS_RUN = """
import itertools, resource, sys, torch, gengap_fast

model = torch.nn.Linear(2, 2)
model.weight.grad = torch.ones(2, 2)
optimizer = torch.optim.SGD(model.parameters())
gengap_fast.Monitor(model, optimizer, log=sys.argv[1])
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
for step in itertools.count():
    # For a while, the disk is full in mid-line.
    resource.setrlimit(resource.RLIMIT_FSIZE, (500 if step < 20 else most, most))
    optimizer.step()
"""


def test_json_lines_stay_whole_through_a_full_disk_and_a_kill(tmp_path):
    path = tmp_path / "log.jsonl"
    run = subprocess.Popen([sys.executable, "-c", ENDLESS_RUN, path], stderr=subprocess.PIPE)
    while run.poll() is None and not (path.exists() and path.stat().st_size > 20_000):
        time.sleep(0.01)
    run.kill()
    assert b"no room for another line" in run.communicate()[1]
    assert run.returncode == -signal.SIGKILL
    steps = [line["step"] for line in read_lines(path)]
    before = steps.index(20)
    assert steps == [*range(before), *range(20, steps[-1] + 1)]
    assert 0 < before < 20


def test_a_logger_that_raises_warns_once_and_is_tried_again():
    steps = []

    def log(values, step):
        if step < 3:
            raise ConnectionError("the server is away")
        steps.append(step)

    with pytest.warns(UserWarning, match="step 0 with ConnectionError: the server") as caught:
        logged_run(log)
    assert (len(caught), steps) == (1, [3, 4])
