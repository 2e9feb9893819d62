import resource
import sys

import psutil
import pytest
import torch

from gengap_fast import gradient_gram
from gengap_fast.common.memory import free_memory, memory_budget

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GiB", 2**31),
        ("1.5 MB", 1_500_000),
        ("3kb", 3000),
        ("512", 512),
        ("1G", 10**9),
        (1e6, 10**6),
    ],
)
def test_sizes(text, size):
    assert memory_budget(text, CPU) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1GB", "2 giga", 0, -5, float("nan"), [1]])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="max_memory is"):
        memory_budget(text, CPU)


def test_the_default_is_a_share_of_what_is_free():
    assert 0.2 < memory_budget(None, CPU) / free_memory(CPU) < 0.6


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("line", "folder", "limit", "use", "cache"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", "{}_file"),
        (
            "4:cpu,memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_{}_file",
        ),
    ],
)
@pytest.mark.parametrize("group", ["job/step", "job", ""])
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, use, cache, group):
    (tmp_path / "own").write_text(f"1:name=systemd:/\n{line}\n")
    (own := tmp_path / folder / "job/step").mkdir(parents=True)
    (own / limit).write_text("max\n")
    counts = f"anon 5\n{cache.format('active')} 100\n{cache.format('inactive')} 200\n"
    for name, text in {limit: "9000\n", use: "4000\n", "memory.stat": counts}.items():
        (tmp_path / folder / group / name).write_text(text)
    monkeypatch.setattr("gengap_fast.common.limits._MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr("gengap_fast.common.limits._GROUPS", tmp_path)
    assert free_memory(cpu := torch.device("cpu")) == 5300
    assert memory_budget(None, cpu) == 2048


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(
    ("kind", "use"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")]
)
def test_the_processs_own_limit_counts(kind, use):
    before, data = resource.getrlimit(kind), torch.ones(20000, 2)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), use) + (1 << 30), before[1]))
    try:
        with pytest.raises(ValueError, match=r"needs 1\.5 GiB"):
            gradient_gram(torch.nn.Linear(2, 1), data, of="output")
    finally:
        resource.setrlimit(kind, before)
