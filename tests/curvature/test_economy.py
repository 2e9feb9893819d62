"""The cheaper ways to fit and to score give the dense answer, and do save the work."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import (
    fit_curvature,
    influence_scores,
    load_curvature,
    mean_influence,
    self_influence,
)
from gengap_fast.curvature.kronecker import inverse, moments
from gengap_fast.gradients.algebra.terms import FactoredGradient, Lookup
from gengap_fast.gradients.engine.kept import KeptGradients
from tests import zoo
from tests.curvature.test_kronecker import KINDS, MODELS, pooled
from tests.gradients.test_expansions import routed
from tests.oracles import (
    assert_close,
    empirical_roots,
    exact_roots,
    kronecker_scores,
    loop_gradients,
)

EXACT = exact_roots(F.cross_entropy)
EMPIRICAL = empirical_roots(F.cross_entropy)
WIDE = {
    "thin outputs": (lambda: nn.Sequential(nn.Linear(4, 90), nn.Tanh(), nn.Linear(90, 3)), (4,)),
    "thin on both sides": (lambda: nn.Sequential(nn.Linear(40, 45), nn.Tanh()), (40,)),
    "both, over positions": (lambda: pooled(nn.Linear(50, 48), nn.Tanh()), (2, 50)),
}


def both_ways(monkeypatch):
    """Rotating both sides, and preconditioning one. A loop over them shares one slow oracle."""
    for choose in (lambda *_: set(), lambda blocks, *_: {block.weight for block in blocks}):
        monkeypatch.setattr(inverse, "one_sided", choose)
        yield


def assert_all_calls(model, train, test, curvature, expected, tolerance=1e-9):
    assert_close(influence_scores(model, train, test, curvature=curvature), expected, tolerance)
    turned = influence_scores(model, test, train, curvature=curvature, n_train=1024)
    assert_close(turned.T * 1024 / len(train[1]), expected, tolerance)
    for batch_size in None, 2:
        means = mean_influence(model, train, test, curvature=curvature, batch_size=batch_size)
        assert_close(means, expected.mean(1), tolerance)


@pytest.mark.parametrize("name", MODELS | WIDE)
def test_both_ways_give_the_dense_scores(name, monkeypatch):
    build, shape = (MODELS | WIDE)[name]
    model, train, test = build().double(), zoo.labelled(14, *shape), zoo.labelled(5, *shape)
    curvature = fit_curvature(model, train, fisher="empirical")
    expected = kronecker_scores(model, train, test, EMPIRICAL)
    for _ in both_ways(monkeypatch):
        assert_all_calls(model, train, test, curvature, expected)


def test_in_float32_a_training_example_as_the_question_keeps_its_digits(monkeypatch):
    """Nothing of it lies outside the thin bases, where the weights are by far the largest."""
    model = nn.Sequential(nn.Linear(600, 500), nn.Tanh(), nn.Linear(500, 3))
    x, y = zoo.labelled(30, 600)
    train, test = (x + 3, y), (x[:2] + 3, y[:2])
    for _ in both_ways(monkeypatch):
        found = influence_scores(model.float(), train, test)
        assert_close(found, influence_scores(model.double(), train, test), 1e-4)


def test_few_questions_leave_the_training_gradients_unrotated(monkeypatch):
    model, rotated = pooled(nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 60)), []
    train = zoo.labelled(200, 4, 60)
    curvature, rotate = fit_curvature(model, train), inverse.Block.rotated
    monkeypatch.setattr(inverse.Block, "rotated", lambda *a: rotated.append(a) or rotate(*a))
    influence_scores(model, train, zoo.labelled(2, 4, 60), curvature=curvature)
    assert not rotated
    # Formed, the questions would not fit.
    influence_scores(model, train, train, curvature=curvature, max_memory="8MiB")
    assert rotated


def test_few_examples_make_a_small_file_however_wide_the_outputs(tmp_path):
    model = pooled(nn.Linear(300, 4, bias=False), nn.Linear(4, 2000, bias=False))
    fit_curvature(model, zoo.labelled(6, 3, 300)).save(path := tmp_path / "curvature")
    assert path.stat().st_size < 1.2 * 4 * 18 * (300 + 2000)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["mlp", "cnn", "groups", "short sequences", *WIDE])
def test_a_limited_rank_makes_the_rest_isotropic(name, kind, tmp_path, monkeypatch):
    build, shape = (MODELS | WIDE)[name]
    model, train, test = build().double(), zoo.labelled(14, *shape), zoo.labelled(5, *shape)
    fit_curvature(model, train, kind=kind, fisher="empirical", rank=2).save(tmp_path / "file")
    curvature = load_curvature(tmp_path / "file", model)
    assert curvature.rank == curvature.to_dict()["rank"] == 2
    expected = kronecker_scores(model, train, test, EMPIRICAL, kind=kind, rank=2)
    own = kronecker_scores(model, train, train, EMPIRICAL, damping=1e-2, kind=kind, rank=2)
    for _ in both_ways(monkeypatch):
        assert_all_calls(model, train, test, curvature, expected)
        found = self_influence(model, train, curvature=curvature, damping=1e-2)
        assert_close(found, own.diagonal(), 1e-9)


@pytest.mark.parametrize("name", ["mlp", *WIDE])
def test_a_rank_that_leaves_nothing_out_changes_nothing(name):
    build, shape = (MODELS | WIDE)[name]
    model, train, test = build().double(), zoo.labelled(14, *shape), zoo.labelled(5, *shape)
    found = influence_scores(model, train, test, curvature=fit_curvature(model, train, rank=500))
    assert_close(found, influence_scores(model, train, test), 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_side_too_wide_to_form_is_sketched(monkeypatch, kind):
    monkeypatch.setattr(moments, "WIDEST_EXACT", 100)
    monkeypatch.setattr(moments, "WIDEST_FACTOR", 100)
    model, mixing = nn.Linear(150, 3).double(), torch.randn(30, 150, dtype=torch.float64)
    train, test = ((x.double() @ mixing, y) for x, y in (zoo.labelled(n, 30) for n in (200, 5)))
    curvature = fit_curvature(model, train, kind=kind, fisher="exact", rank=4, batch_size=64)
    assert not curvature.diagonal
    expected = kronecker_scores(model, train, test, EXACT, kind=kind, rank=4)
    assert_close(influence_scores(model, train, test, curvature=curvature), expected, 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rank": 0}, "rank"), ({"rank": 1.5}, "rank"), ({"rank": 2, "kind": "ggn"}, "take a rank")],
)
def test_a_bad_rank_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_curvature(zoo.mlp(), zoo.labelled(4, 6), **options)


def test_a_resume_folder_refuses_another_rank(tmp_path):
    model, train = zoo.mlp(), zoo.labelled(9, 6)
    fit_curvature(model, train, rank=2, resume_dir=tmp_path)
    with pytest.raises(ValueError, match="rank was 2, and is now 3"):
        fit_curvature(model, train, rank=3, resume_dir=tmp_path)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("length", [1, 3])
def test_a_tied_head_is_never_formed(monkeypatch, is_transposed, length):
    def function(net, x):
        hidden = F.embedding(x, net.table).cumsum(1).tanh()
        logits = (net.table @ hidden.mT).mT if is_transposed else F.linear(hidden, net.table)
        return logits.mean(1)

    model = zoo.Net(function, table=nn.Parameter(torch.randn(40, 12) / 3)).double()
    train, test = ((torch.randint(9, (n, length)), torch.randint(9, (n,))) for n in (20, 5))
    left, right = (loop_gradients(model, *side)["table"] for side in (train, test))
    squares = left.square().mean(0)
    weighted = left / (squares + 0.1 * squares.mean()) / 20
    for kind in FactoredGradient, Lookup:
        monkeypatch.setattr(kind, "formed", None)
    with pytest.warns(UserWarning, match="No layer has Kronecker factors"):
        curvature = fit_curvature(model, train, fisher="empirical")
    assert_close(
        influence_scores(model, train, test, curvature=curvature), weighted @ right.T, 1e-9
    )
    assert_close(self_influence(model, train, curvature=curvature), (weighted * left).sum(1), 1e-9)
    monkeypatch.undo()
    assert_all_calls(model, train, test, curvature, weighted @ right.T)


@pytest.mark.parametrize("kind", KINDS)
def test_a_recurrent_layers_weights_are_blocks(kind):
    def written_out(net, x):
        """Each linear layer is one call, on all the steps, with the gradient of a real loop."""

        def run(driven):
            states = [torch.zeros_like(driven[:, 0])]
            for step in driven.unbind(1):
                states.append((step + states[-1] @ net.back.weight.detach().T).tanh())
            return torch.stack(states, 1)

        driven = net.forth(x)
        before = run(driven + net.back.bias)[:, :-1].detach()
        driven = driven + net.back(before) - before @ net.back.weight.detach().T
        return net.head(run(driven)[:, -1])

    rnn, head = nn.RNN(3, 4, batch_first=True), nn.Linear(4, 3)
    model = zoo.Net(lambda n, x: n.head(n.rnn(x)[0][:, -1]), rnn=rnn, head=head).double()
    plain = zoo.Net(written_out, forth=nn.Linear(3, 4), back=nn.Linear(4, 4), head=head)
    plain.forth.weight, plain.forth.bias = rnn.weight_ih_l0, rnn.bias_ih_l0
    plain.back.weight, plain.back.bias = rnn.weight_hh_l0, rnn.bias_hh_l0
    train, test = zoo.labelled(20, 4, 3), zoo.labelled(5, 4, 3)
    curvature = fit_curvature(model, train, kind=kind, fisher="exact")
    assert not curvature.diagonal
    assert_all_calls(
        model, train, test, curvature, kronecker_scores(plain, train, test, EXACT, kind=kind)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_stacked_experts_have_the_blocks_of_separate_ones(kind):
    experts = nn.ModuleList(nn.Linear(4, 5, bias=False) for _ in range(3))
    stack = nn.Parameter(torch.stack([expert.weight.detach() for expert in experts]))
    apart = zoo.Net(routed(lambda n, rows, k: n.experts[k](rows).tanh()), experts=experts)
    stacked = zoo.Net(routed(lambda n, rows, k: F.linear(rows, n.w[k]).tanh()), w=stack)
    train, test = zoo.labelled(30, 4, 4), zoo.labelled(5, 4, 4)
    fits = [fit_curvature(model.double(), train, kind=kind) for model in (apart, stacked)]
    assert not fits[1].diagonal
    assert_all_calls(
        stacked, train, test, fits[1], influence_scores(apart, train, test, curvature=fits[0])
    )


def test_a_decoder_that_takes_one_step_at_a_time_has_the_same_blocks():
    def stepwise(net, x):
        state = None
        for step in x.split(1, 1):
            output, state = net.lstm(step, state)
        return output[:, 0]

    lstm = nn.LSTM(4, 3, batch_first=True).double()
    at_once = zoo.Net(lambda net, x: net.lstm(x)[0][:, -1], lstm=lstm)
    train, test = zoo.labelled(20, 4, 4), zoo.labelled(5, 4, 4)
    found = influence_scores(zoo.Net(stepwise, lstm=lstm), train, test)
    assert_close(found, influence_scores(at_once, train, test), 1e-9)


def test_a_rule_that_is_wrong_for_an_example_alone_gives_no_block():
    model, train = zoo.with_a_late_fault()
    assert fit_curvature(model, train, kind="kfac").diagonal == ("a.weight", "a.bias")


def counting_trunk():
    """A model, and for each pass of its trunk the examples and whether it made a graph."""
    model, passes = (
        nn.Sequential(nn.Linear(6, 4000), nn.Tanh(), nn.Linear(4000, 8), nn.Linear(8, 3)),
        [],
    )
    model[2].register_forward_hook(lambda _, x, out: passes.append((len(out), out.requires_grad)))
    return model, passes


def test_a_frozen_trunk_runs_once_with_no_graph():
    (model, passes), train, test = counting_trunk(), zoo.labelled(2000, 6), zoo.labelled(50, 6)
    scores = influence_scores(model, train, test, params="3.*")
    assert sum(count for count, _ in passes) < 1.2 * 2050
    # Two examples show that the model can do without one.
    assert sum(count for count, has_graph in passes if has_graph) == 2
    assert all(parameter.requires_grad for parameter in model.parameters())
    curvature = fit_curvature(model, train, params="3.*")
    assert_close(scores, influence_scores(model, train, test, curvature=curvature), 1e-5)


@pytest.mark.parametrize("fisher", ["sampled", "exact"])
def test_gradients_that_outgrow_their_room_are_computed_again(monkeypatch, fisher):
    model, train, test = zoo.cnn().double(), zoo.labelled(20, 2, 8, 8), zoo.labelled(5, 2, 8, 8)

    def results():
        curvature = fit_curvature(model, train, fisher=fisher, batch_size=4)
        return [
            influence_scores(model, train, test, curvature=own, batch_size=4)
            for own in (curvature, "ekfac")
        ]

    kept = results()
    monkeypatch.setattr(KeptGradients, "if_room", lambda *_: KeptGradients(30_000))
    again = results()
    assert torch.equal(again[0], kept[0])
    assert_close(again[1], kept[1], 1e-12)
