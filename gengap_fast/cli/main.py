"""Parses the command line. A user's mistake is one line on standard error, and status 2."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gengap: {' '.join(message.split())}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="gengap", description="Generalization diagnostics for PyTorch models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{demo,doctor}")
    demo = commands.add_parser("demo", help="train on handwritten digits and run all three kernels")
    demo.add_argument(
        "--out",
        type=Path,
        default=Path("gengap-demo"),
        metavar="DIR",
        help="where to save the pictures (default: %(default)s)",
    )
    commands.add_parser("doctor", help="print versions and back ends, and check each kernel")
    options = parser.parse_args(arguments)

    # Each command is imported on use, as the demo loads scikit-learn and Matplotlib.
    try:
        if options.command == "demo":
            from gengap_fast.cli.demo import run_demo

            return run_demo(options.out)
        from gengap_fast.cli.doctor import run_doctor

        return run_doctor()
    except (OSError, ValueError) as error:
        parser.error(str(error))
