"""Data that is larger than memory, and examples of several lengths.

Run as a module, it is one call of the first benchmark, so that its peak is that of a whole process.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from benchmarks.report import Bytes, Ratio, Seconds
from benchmarks.timing import interleaved, timed, with_peak_memory
from gengap_fast import gradient_gram, self_influence, top_influences

IMAGE_BYTES = 3 * 224 * 224 * 4


class Images(torch.utils.data.Dataset):
    """Random crops of a noise pattern, as cheap to make as an image can be."""

    def __init__(self, count):
        self.count = count
        self.pattern = torch.rand(3, 448, 448, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        top, left = torch.randint(224, (2,)).tolist()
        return self.pattern[:, top : top + 224, left : left + 224], index % 10


def main(count, folder):
    torch.manual_seed(0)
    stem = nn.AvgPool2d(4), nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model, cpu = nn.Sequential(*stem, nn.Flatten(), nn.Linear(1152, 10)), torch.device("cpu")

    def call():
        options = {"max_memory": "1GiB", "resume_dir": folder}
        return top_influences(model, Images(count), Images(16), 10, **options)

    added, (seconds, found) = with_peak_memory(lambda: timed(call, cpu), cpu)
    print(json.dumps([added, seconds, found.to_dict()]))


def test_images_that_do_not_fit_in_memory(board, slow, tmp_path):
    many = 10 * (psutil.virtual_memory().total // IMAGE_BYTES // 9)

    def started(count, name):
        command = [sys.executable, "-m", "benchmarks.test_streaming", str(count), tmp_path / name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])

    runs = {n: json.loads(started(n, str(n)).communicate()[0]) for n in (many // 10, many)}
    killed, tiles = started(many, "killed"), len(list((tmp_path / str(many)).glob("tile-*")))
    while killed.poll() is None and len(list(tmp_path.glob("killed/tile-*"))) < tiles // 2:
        time.sleep(0.05)
    killed.kill()
    assert killed.wait() < 0
    assert json.loads(started(many, "killed").communicate()[0])[2] == runs[many][2]
    for count, (added, seconds, _) in runs.items():
        assert added is None or added < 1 << 30
        cells = {"data": Bytes(count * IMAGE_BYTES), "memory": Bytes.of(added)}
        cells |= {"time": Seconds(seconds), "over the first": Ratio(seconds / runs[many // 10][1])}
        board.add("Streaming", f"{count:,} images", cells)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = (
            nn.Embedding(1000, 64),
            nn.Linear(64, 128),
            nn.Linear(128, 10),
        )

    def forward(self, ids):
        return self.head(self.hidden(self.table(ids)).relu().mean(1))


@pytest.mark.parametrize("call", [gradient_gram, self_influence])
def test_two_alternating_lengths(board, call):
    torch.manual_seed(0)
    model = Pooled().to(board.device)
    mixed = [(torch.randint(1000, (8 if k % 2 else 32,)), k % 10) for k in range(1024)]
    forms = {"alternating": mixed, "sorted": mixed[::2] + mixed[1::2]}
    runs = {name: lambda d=d: call(model, d, progress=False) for name, d in forms.items()}
    if call is gradient_gram:
        order = torch.cat([torch.arange(0, 1024, 2), torch.arange(1, 1024, 2)])
        torch.testing.assert_close(runs["alternating"]()[order][:, order], runs["sorted"]())
    timings = interleaved(runs, 5, board.device)
    ratio = Ratio(timings["alternating"].median / timings["sorted"].median)
    board.add("Two lengths", call.__name__, {**timings, "alternating/sorted": ratio})


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
