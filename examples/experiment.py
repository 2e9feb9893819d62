"""What the scripts share: their flags, their data for each seed, and their tables and pictures."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from examples import datasets, training
from examples.datasets import Split

_FLAGS = {
    "data": {"choices": datasets.BY_NAME, "help": "the data set"},
    "model": {"choices": training.MODELS, "help": "the network"},
    "size": {"help": "how many training examples"},
    "pool": {"help": "shrinks images this many times"},
    "width": {"help": "of the hidden layers"},
    "group": {"help": "the classes of one side. The default is Fashion-MNIST's clothing"},
    "tasks": {"help": "two classes and an auxiliary one. The defaults look alike in Fashion-MNIST"},
    "questions": {"help": "how many test examples to ask about"},
    "fitted": {"help": "how many training rows the curvature is fitted on"},
    "bytes": {"help": "of the index, for each row"},
    "dtype": {"help": "of the base in training. Where the hardware has bfloat16, that is faster"},
    "networks": {"help": "each is mlp or cnn, a hyphen, and gelu or relu"},
    "trainings": {"help": "names from examples/trainings.py"},
    "pairs": {"help": "how many of the largest scores are checked, by a run each"},
    "runs": {"help": "how many subsets to train on"},
    "repeats": {"help": "how many seeds each half of the data is trained with"},
    "averaged": {"help": "how many seeds a mean of scores is over"},
    "peers": {"help": "add other libraries"},
    "left_out": {"help": "how many training examples of each class are left out in turn"},
    "asked": {"help": "how many test examples of each class"},
    "seeds": {"help": "how many times to repeat it all"},
    "device": {"help": "such as cuda"},
    "out": {"help": "the folder for the picture"},
}
_QUICK = {"data": "digits", "size": 100, "pool": 1, "width": 16, "epochs": 4, "batch_size": 50}


class Experiment:
    """Each keyword becomes a flag with that default. `quick` replaces defaults under --quick."""

    def __init__(self, description: str, arguments: list[str] | None, quick=None, **defaults):
        self._parser = parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        defaults |= {
            "seeds": defaults.pop("seeds", 3),
            "device": "cpu",
            "out": Path("gengap-examples"),
        }
        for name, value in defaults.items():
            form = {"help": "default: %(default)s"} | _FLAGS.get(name, {})
            if isinstance(value, bool):
                form["action"] = "store_true"
            elif isinstance(value, list):
                form |= {"nargs": "+", "type": type(value[0])}
            else:
                form["type"] = _count if type(value) is int else type(value)
            parser.add_argument(f"--{name.replace('_', '-')}", default=value, **form)
        parser.add_argument("--quick", action="store_true", help="only check that the script runs")
        if parser.parse_args(arguments).quick:
            small = {name: value for name, value in _QUICK.items() if name in defaults}
            parser.set_defaults(**small | {"seeds": 1} | (quick or {}))
        self.options = parser.parse_args(arguments)
        self.results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.options.out.mkdir(parents=True, exist_ok=True)
        self._data = self._read() if "data" in defaults else None

    def seeds(self) -> Iterator[int]:
        for seed in range(self.options.seeds):
            torch.manual_seed(seed)
            yield seed

    def data(self, seed: int, sets: int = 1) -> list[Split]:
        """Disjoint random training sets of --size examples, and then the test set."""
        (x, y), test = self._data
        if sets * self.options.size > len(x):
            self._parser.error(f"--size can be at most {len(x) // sets} for {self.options.data}.")
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        return [*((x[rows], y[rows]) for rows in order.split(self.options.size)[:sets]), test]

    def mixed(self, seed: int) -> list[Split]:
        """A training and a test set of one kind. The digits' own test set has other writers."""
        x, y = (torch.cat(column) for column in zip(*self.data(seed), strict=True))
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        return [(x[rows], y[rows]) for rows in order.tensor_split([self.options.size])]

    def record(self, row: str, values: dict[str, float]) -> None:
        for column, value in values.items():
            self.results[row][column].append(float(value))

    def finish(self, name: str, figure: Figure) -> dict[str, dict[str, list[float]]]:
        """Prints each mean over the seeds with its standard deviation, and saves the picture."""
        tables = defaultdict(list)
        for row, values in self.results.items():
            tables[tuple(values)].append([row, *map(_mean_and_spread, values.values())])
        for columns, rows in tables.items():
            print_table(["", *columns], rows)
        self.save(name, figure)
        return self.results

    def save(self, name: str, figure: Figure) -> None:
        figure.savefig(path := self.options.out / f"{name}.png", dpi=90)
        print(f"Saved {path}")

    def _read(self) -> list[Split]:
        try:
            splits = datasets.BY_NAME[self.options.data]()
        except FileNotFoundError as error:
            self._parser.error(str(error))
        splits = [(F.avg_pool2d(x, self.options.pool), y) for x, y in splits]
        spread, mean = torch.std_mean(splits[0][0])
        device = self.options.device
        return [(((x - mean) / spread).to(device), y.to(device)) for x, y in splits]


def panels(columns: int, rows: int = 1):
    figure = Figure(figsize=(3.8 * columns, 3.2 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def draw_seeds(ax, curves: list[torch.Tensor], label: str) -> None:
    """The mean curve by epoch, with the range over the seeds as a band."""
    values, epochs = torch.stack(curves).cpu(), range(1, len(curves[0]) + 1)
    (line,) = ax.plot(epochs, values.mean(0), label=label)
    ax.fill_between(epochs, values.amin(0), values.amax(0), color=line.get_color(), alpha=0.2)
    ax.set_xlabel("epoch")
    ax.legend(fontsize=8)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """As Markdown."""
    rows = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print()


def _mean_and_spread(values: list[float]) -> str:
    spread = f" ± {np.std(values, ddof=1):.2g}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.3g}{spread}"


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)
