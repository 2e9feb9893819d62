import torch

from gengap_fast.common.digests import digest, digests


def test_digests_on_threads_are_those_of_a_loop(set_threads):
    set_threads(2)
    groups = [[torch.randn(size)] for size in (1 << 17, 3, (1 << 17) - 1, 1 << 18, 0)]
    assert digests(groups) == [digest(group) for group in groups]
