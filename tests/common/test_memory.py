import pytest
import torch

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
