"""The kernel of a large training set, against dense matrices in the space of the weights."""

import pytest
import torch
from torch import nn

import gengap_fast as gf
from gengap_fast.curvature.fitted import record_of
from tests.curvature.problems import blobs, mlp, newton_scores, numbers, overfitted, trained
from tests.oracles import assert_close, flat_gradients, margin


def _fitted(model, train, rank, **options):
    return gf.fit_curvature(model, train, kind="kernel", rank=rank, **options)


@pytest.mark.parametrize("max_memory", [None, 100_000])
def test_a_score_is_a_newton_step_within_the_span_of_the_landmarks(max_memory):
    model, train, test = overfitted()
    curvature = _fitted(model, train, 20, held_out=test, max_memory=max_memory)
    assert (curvature.rank, curvature.calibration) == (20, "held out")
    assert "20 landmarks" in repr(curvature)
    own, other = (flat_gradients(model, data, margin) for data in (train, test))
    span = torch.linalg.qr(own[record_of(curvature).tensors["landmarks"].cpu()].T).Q
    margins, damping, steps = numbers(model, train, margin), curvature.damping, []
    pulls, inside = (-margins).sigmoid(), own @ span
    for i in range(45):
        bends = (pulls * (1 - pulls)).index_fill(0, torch.tensor(i), 0)
        hessian = inside.T @ (bends[:, None] * inside) / 45 + damping * torch.eye(20).double()
        steps.append(-pulls[i] / 45 * torch.linalg.solve(hessian, inside[i]))
    steps, options = torch.stack(steps), {"curvature": curvature, "max_memory": max_memory}
    # An example's own margin also loses what only the damping held, and that sets the scale.
    within = (steps * inside).sum(1)
    whole = within - pulls * (own - inside @ span.T).square().sum(1) / (45 * damping)
    found = gf.influence_scores(model, train, test, of="margin", **options)
    assert_close(found, (whole / within).sqrt()[:, None] * steps @ (other @ span).T, 1e-9)
    left_out = margins + whole
    rises = nn.functional.softplus(-left_out) - nn.functional.softplus(-margins)
    assert_close(gf.self_influence(model, train, **options), rises, 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-3)])
def test_landmarks_that_span_every_gradient_give_the_whole_kernel(dtype, tolerance):
    model, train, test = nn.Linear(6, 3).double(), blobs(90, 1), blobs(9, 2)
    # With copies, and with more landmarks than there are directions.
    train = tuple(torch.cat([part, part[:30]]) for part in train)
    trained(model, train, 50).to(dtype)
    whole, curvature = (_fitted(model, train, rank) for rank in (None, 60))
    assert curvature.damping == pytest.approx(whole.damping, rel=1e-2)
    found = gf.influence_scores(model, train, test, curvature=curvature)
    assert_close(found, newton_scores(model, train, test, curvature.damping), tolerance)


@pytest.mark.parametrize("rank", [25, 50, 100])
def test_few_landmarks_keep_the_size_on_a_network_that_memorizes(rank):
    model = nn.Sequential(nn.Linear(30, 64), nn.Tanh(), nn.Linear(64, 3)).double()
    train, test = blobs(300, 1, width=30), blobs(300, 2, width=30)
    trained(model, train, 400)
    whole, few = (
        gf.influence_scores(model, train, test, of="margin", curvature=curvature).std()
        for curvature in (_fitted(model, train, k, held_out=test) for k in (None, rank))
    )
    assert 1 / 2 < few / whole < 2


@pytest.mark.parametrize(("rank", "expected"), [(44, 44), (45, None), (46, None)])
def test_a_rank_of_all_the_examples_is_the_whole_kernel(rank, expected):
    assert _fitted(*overfitted()[:2], rank).rank == expected


@pytest.mark.parametrize("steps", [0, 5000])
@pytest.mark.parametrize("rank", [1, 10])
def test_untrained_and_memorizing_networks_stay_finite(steps, rank):
    model, test = trained(mlp(), train := blobs(30, 1), steps, rate=1).float(), blobs(90, 2)
    found = gf.class_sensitivity(model, train, test, curvature=_fitted(model, train, rank))
    assert 0 < found.sup_beta < 100


def test_a_fit_resumes_with_its_own_landmarks(tmp_path):
    model, train, test = overfitted()

    def scores(**options):
        curvature = _fitted(model, train, 20, held_out=test, max_memory=60_000, **options)
        return gf.influence_scores(model, train, test, curvature=curvature)

    expected = scores()
    assert torch.equal(expected, scores(resume_dir=tmp_path))
    tiles = sorted(tmp_path.glob("tile-gram-*"))
    assert len(tiles) > 2
    for file in (*tiles[1::2], tmp_path / "stage-kernel.safetensors"):
        file.unlink()
    assert torch.equal(scores(resume_dir=tmp_path), expected)


def test_landmarks_keep_to_max_memory():
    (model, train, _), needed = overfitted(), 8 * 45 * 30 + 56 * 30**2
    assert _fitted(model, train, 30, max_memory=needed).rank == 30
    with pytest.raises(ValueError, match="lower rank="):
        _fitted(model, train, 30, max_memory=needed - 1)
