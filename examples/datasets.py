"""The data of the examples. Images come as (train, test) pairs of (pixels in [0, 1], labels)."""

import functools
import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Split = tuple[Tensor, Tensor]

# Where Debian's dataset-fashion-mnist puts it.
_FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
# And where its wordnet-base puts the nouns.
_WORDNET = "/usr/share/wordnet"


def digits() -> tuple[Split, Split]:
    """The 8 × 8 handwritten digits that ship with scikit-learn: 1,200 and 597."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(labels)
    return (x[:1200], y[:1200]), (x[1200:], y[1200:])


def fashion_mnist() -> tuple[Split, Split]:
    """Zalando's 28 × 28 pictures of clothes: 60,000 and 10,000."""
    folder = Path(os.environ.get("FASHION_MNIST", _FASHION_MNIST))
    if not (folder / "train-images-idx3-ubyte.gz").exists():
        raise FileNotFoundError(
            f"Fashion-MNIST is not in {folder}. Install Debian's dataset-fashion-mnist, or set "
            "FASHION_MNIST to a folder with its four .gz files, such as the FashionMNIST/raw "
            "that torchvision downloads."
        )

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    def split(name: str) -> Split:
        images = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28) / 255
        return images, read(f"{name}-labels-idx1", 8).long()

    return split("train"), split("t10k")


def from_torchvision(name: str) -> tuple[Split, Split]:
    """MNIST or CIFAR10, from the folder that torchvision has downloaded it to."""
    root = os.environ.get("TORCHVISION_DATA", "data")
    try:
        from torchvision import datasets

        parts = [getattr(datasets, name)(root, train=train) for train in (True, False)]
    except (ImportError, RuntimeError) as error:
        raise FileNotFoundError(
            f"{name} cannot be read from {root!r}. Install torchvision, and run "
            f"torchvision.datasets.{name}({root!r}, download=True) once, or set TORCHVISION_DATA "
            "to the folder that has it."
        ) from error

    def split(part) -> Split:
        images = torch.as_tensor(part.data) / 255
        images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()
        return images, torch.as_tensor(part.targets)

    return split(parts[0]), split(parts[1])


def definitions() -> tuple[list[str], Tensor]:
    """Princeton WordNet's definitions of nouns, each with its topic, such as animal or food."""
    file = Path(os.environ.get("WORDNET", _WORDNET)) / "data.noun"
    if not file.exists():
        raise FileNotFoundError(
            f"There is no {file}. Install Debian's wordnet-base, or set WORDNET to its folder."
        )
    lines = [line for line in file.read_text("utf-8").splitlines() if not line.startswith(" ")]
    texts = [line.partition("| ")[2].partition(";")[0].strip() for line in lines]
    return texts, torch.tensor([int(line.split()[1]) for line in lines])


BY_NAME = {
    "digits": digits,
    "fashion-mnist": fashion_mnist,
    "mnist": functools.partial(from_torchvision, "MNIST"),
    "cifar10": functools.partial(from_torchvision, "CIFAR10"),
}
