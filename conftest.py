"""Options that the tests and the benchmarks share."""

import importlib.util
import sys
import zlib
from pathlib import Path

import pytest


def pytest_addoption(parser):
    where = 'such as "cuda", or "standin" for the tests\' own. Benchmarks take a GPU by default'
    parser.addoption("--device", help=f"where to run the library's calls, {where}")
    share = "run part K of N of the tests. Without K, the package's source picks the part"
    parser.addoption("--share", type=_share, default="1/1", metavar="[K/]N", help=share)
    missing = "skip whatever imports a package that is not installed"
    parser.addoption("--skip-missing", action="store_true", help=missing)


def _share(text):
    """Each change to the package draws a part anew, and the same source draws the same one."""
    part, _, parts = text.rpartition("/")
    if not part:
        sources = sorted(Path(__file__).with_name("gengap_fast").rglob("*.py"))
        part = 1 + zlib.crc32(b"".join(map(Path.read_bytes, sources))) % max(1, int(parts))
    if not 1 <= int(part) <= int(parts):
        raise ValueError(text)
    return int(part), int(parts)


def pytest_terminal_summary(terminalreporter, config):
    part, parts = config.getoption("--share")
    if parts > 1:
        terminalreporter.write_line(f"To run these tests again, pass --share {part}/{parts}.")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        _skip_if_missing(report, collector, report.call.excinfo.value.__cause__)
        # pytest keeps the half-run module, and others that import it would miss the true cause.
        name = collector.nodeid.removesuffix(".py").replace("/", ".")
        sys.modules.pop(name, None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        _skip_if_missing(report, item, call.excinfo.value)
    return report


def _skip_if_missing(report, node, error):
    if node.config.getoption("--skip-missing") and isinstance(error, ModuleNotFoundError):
        # A module that an installed package lacks is a true failure.
        package = (error.name or "").partition(".")[0]
        if package and not importlib.util.find_spec(package):
            report.outcome = "skipped"
            report.longrepr = str(node.path), 1, f"needs {package}"
