"""EK-FAC's scores on a Llama that FSDP2 has sharded, beside a whole one. A rank has one core."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.report import Bytes, Ratio, Seconds, Share


@pytest.fixture
def run(board, slow, tmp_path_factory):
    def ranks(job, is_sharded, size):
        folder = tmp_path_factory.mktemp(job)
        command = [
            sys.executable,
            "-m",
            "benchmarks.sharded_rank",
            folder,
            job,
            str(int(is_sharded)),
        ]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        options = {"cwd": Path(__file__).parents[1], "env": environment}
        started = [subprocess.Popen([*command, str(k), str(size)], **options) for k in range(size)]
        assert [rank.wait() for rank in started] == [0] * size
        found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
        return {key: max(own[key] for own in found) for key in found[0]}

    return ranks


def _require_same(found, whole):
    own, expected = (torch.tensor(one["scores"]) for one in (found, whole))
    assert (own - expected).norm() <= 1e-3 * expected.norm()


def test_memory(board, run):
    whole = run("memory", False, 1)
    for size in 1, 2, 4:
        _require_same(found := run("memory", True, size) if size > 1 else whole, whole)
        cells = {"peak": Bytes(found["peak"]), "of the whole": Share(found["peak"] / whole["peak"])}
        cells["weights and curvature"] = Bytes(found["weights"] // size + found["held"])
        cells["traffic/formula"] = Ratio(found["traffic"]) if size > 1 else None
        board.add("A rank's memory", f"{size} ranks" if size > 1 else "whole", cells)


@pytest.mark.parametrize("job", ["full", "lora"])
def test_time(board, run, job):
    whole, found = (run(job, is_sharded, 2) for is_sharded in (False, True))
    _require_same(found, whole)
    cells = {
        "whole": Seconds(whole["seconds"]),
        "sharded/whole": Ratio(found["seconds"] / whole["seconds"]),
    }
    board.add("Two ranks", {"full": "all parameters", "lora": "LoRA"}[job], cells)
