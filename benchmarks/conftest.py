"""`pytest benchmarks --benchmark` runs the benchmarks and prints their table last."""

from pathlib import Path

import pytest
import torch

from benchmarks import report
from benchmarks.board import Board

BOARD = pytest.StashKey[Board]()


def pytest_addoption(parser):
    group = parser.getgroup("gengap_fast")
    group.addoption("--benchmark", action="store_true", help="run the benchmarks")
    slow = "add the larger models, scaling, retraining and real data"
    group.addoption("--with-slow", action="store_true", help=slow)
    group.addoption("--with-peers", action="store_true", help="add other libraries")
    group.addoption("--results", type=Path, help="also write the tables to this file, as JSON")


@pytest.fixture(scope="session")
def board(pytestconfig):
    if not pytestconfig.getoption("--benchmark", default=False):
        pytest.skip("benchmarks run with --benchmark")
    # Our calls turn TF32 off, so the contenders must too.
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    if path := pytestconfig.getoption("--results"):
        # Now, and not after an hour of timing.
        path.touch()
    device = pytestconfig.getoption("--device") or ("cuda" if torch.cuda.is_available() else "cpu")
    pytestconfig.stash[BOARD] = Board(torch.device(device))
    return pytestconfig.stash[BOARD]


@pytest.fixture
def slow(pytestconfig):
    if not pytestconfig.getoption("--with-slow", default=False):
        pytest.skip("runs with --with-slow")


def pytest_terminal_summary(terminalreporter, config):
    if BOARD in config.stash:
        terminalreporter.section("benchmarks")
        results = config.stash[BOARD].machine(), config.stash[BOARD].tables
        terminalreporter.write_line(report.as_text(*results))
        if path := config.getoption("--results"):
            path.write_text(report.as_json(*results))
