"""Parses the command line. A user's mistake is one line on standard error, and status 2."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.results import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, _one_line(message))


def _one_line(message: object) -> str:
    text = " ".join(str(message).split()).replace(" layers=", " --layers")
    return f"gengap: {printable(text)}\n"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="gengap", description="Generalization diagnostics for PyTorch models.")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{demo,distance,doctor}"
    )
    demo = commands.add_parser("demo", help="train on handwritten digits and run all three kernels")
    demo.add_argument(
        "--out",
        type=Path,
        default=Path("gengap-demo"),
        metavar="DIR",
        help="where to save the report and the pictures (default: %(default)s)",
    )
    distance = commands.add_parser("distance", help="compare checkpoints, layer by layer")
    distance.add_argument("first", metavar="A", help="a checkpoint file or folder")
    distance.add_argument(
        "others",
        nargs="+",
        metavar="B",
        help="one more for a table by layer, or several for a matrix",
    )
    distance.add_argument(
        "--layers",
        action="append",
        metavar="GLOB",
        help="compare the tensors whose names match, in place of all matrices; may be repeated",
    )
    distance.add_argument("--json", action="store_true", help="print JSON, with all digits")
    doctor = commands.add_parser(
        "doctor", help="print versions and back ends, and check each kernel"
    )
    doctor.add_argument(
        "--full",
        action="store_true",
        help="also check and time the three main calls, on the first GPU if there is one",
    )
    options = parser.parse_args(arguments)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(options)
    except (OSError, Refusal) as error:
        parser.error(str(error))


def _show_warning(message: object, *_: object, **__: object) -> None:
    sys.stderr.write(_one_line(f"warning: {message}"))


def _run(options: argparse.Namespace) -> int:
    # Each command is imported on use, as the demo loads scikit-learn and Matplotlib.
    if options.command == "demo":
        from gengap_fast.cli.demo import run_demo

        return run_demo(options.out)
    if options.command == "distance":
        from gengap_fast.cli.distance import run_distance

        return run_distance([options.first, *options.others], options.layers, options.json)
    from gengap_fast.cli.doctor import run_doctor

    return run_doctor(options.full)
