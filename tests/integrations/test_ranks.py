"""The real trainers on two local processes."""

import csv

import pytest
import torch

from tests.integrations.trainers import LIGHTNING_CHATTER, fit_mlp
from tests.training.runs import assert_same_bits, run_on_two_ranks


@pytest.mark.slow
@LIGHTNING_CHATTER
def test_lightning_and_transformers_on_two_ranks(tmp_path):
    alone = fit_mlp(tmp_path / "alone")
    for result in run_on_two_ranks("tests.integrations.trainers", tmp_path):
        torch.testing.assert_close(result["ddp"], alone, rtol=1e-5, atol=0)
        # This run was resumed from a checkpoint that rank 0 wrote.
        torch.testing.assert_close(result["fsdp2"], alone, rtol=1e-5, atol=0)
        zetas = result["bert, resumed: False"]["zeta"].tolist()
        assert zetas == pytest.approx(result["bert's zetas"], rel=1e-12)
        assert_same_bits(result["bert, resumed: True"], result["bert, resumed: False"])
        assert_same_bits(result["bert on each node"], result["bert, resumed: False"])
    (metrics,) = (tmp_path / "ddp").rglob("metrics.csv")
    logged = [row["gengap/zeta"] for row in csv.DictReader(metrics.read_text().splitlines())]
    assert [float(z) for z in logged if z] == pytest.approx(alone["zeta"].tolist(), rel=1e-5)
