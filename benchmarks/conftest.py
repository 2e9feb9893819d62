"""`pytest benchmarks --benchmark` runs the benchmarks and prints their table last."""

import pytest
import torch

from benchmarks.board import Board

BOARD = pytest.StashKey[Board]()


def pytest_addoption(parser):
    group = parser.getgroup("gengap_fast")
    group.addoption("--benchmark", action="store_true", help="run the benchmarks")
    group.addoption(
        "--with-slow", action="store_true", help="add T, Fashion-MNIST, and plain torch on D and E"
    )
    group.addoption("--with-peers", action="store_true", help="add kronfluence on D and E")
    group.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def board(pytestconfig):
    if not pytestconfig.getoption("--benchmark", default=False):
        pytest.skip("benchmarks run with --benchmark")
    # Our calls turn TF32 off, so the contenders must too.
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    pytestconfig.stash[BOARD] = Board(torch.device(pytestconfig.getoption("--device")))
    return pytestconfig.stash[BOARD]


def pytest_terminal_summary(terminalreporter, config):
    if BOARD in config.stash:
        terminalreporter.section("benchmarks")
        terminalreporter.write_line(config.stash[BOARD].report())
