"""Functions that hide linear maps, against the loop, with nothing on the fallback."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from gengap_fast import gradient_gram
from gengap_fast.curvature.exact.twice import twice_differentiable
from tests import zoo
from tests.gradients.exactness import assert_exact, assert_matches, captured, own_loss_gradients
from tests.gradients.test_rules import check, weight
from tests.oracles import assert_close, loop_gram

pytestmark = pytest.mark.usefixtures("no_fallback")
RECURRENT = {
    "LSTM": nn.LSTM,
    "LSTM with a projection": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=2, **options),
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "ReLU": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def everything(output, state):
    """Of a batch-first output, and of the last states."""
    states = state if isinstance(state, tuple) else (state,)
    return torch.cat([output.flatten(1), *(part.transpose(0, 1).flatten(1) for part in states)], 1)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
@settings(max_examples=8)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 2), st.data())
def test_recurrent_layers(name, count, length, depth, data):
    options = {k: data.draw(st.booleans()) for k in ("bias", "batch_first", "bidirectional")}

    def function(net, x):
        output, state = net.rnn(x if options["batch_first"] else x.transpose(0, 1))
        return everything(output if options["batch_first"] else output.transpose(0, 1), state)

    rnn = RECURRENT[name](3, 4, depth, dropout=0.5 * (depth > 1), **options)
    check(function, torch.randn(count, length, 3), rnn=rnn)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_packed_sequences_of_unsorted_lengths(name):
    def function(net, x):
        lengths = (x[:, 0, 0].abs() * 50).long().cpu() % 5 + 1
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, state = net.rnn(packed)
        return everything(pad_packed_sequence(output, True, total_length=5)[0], state)

    check(function, torch.randn(7, 5, 3), rnn=RECURRENT[name](3, 4, 2, bidirectional=True))


def test_an_encoders_state_and_a_learned_one_start_a_decoder():
    def function(net, x):
        _, state = net.encoder(x, net.start.expand(1, len(x), 4).contiguous())
        return everything(*net.decoder(x.cos(), (state, state.sin())))

    layers = {"encoder": nn.GRU(3, 4, batch_first=True), "decoder": nn.LSTM(3, 4, batch_first=True)}
    check(function, torch.randn(5, 4, 3), start=weight(1, 1, 4), **layers)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells_in_a_loop(kind, bias):
    def function(net, x):
        state = None
        for step in x.unbind(1):
            state = net.cell(step, state)
        return torch.cat(state, 1) if kind is nn.LSTMCell else state

    check(function, torch.randn(5, 4, 3), cell=kind(3, 4, bias))


def test_a_trained_float32_lstm_over_a_long_sequence():
    model = zoo.Net(
        lambda net, x: net.head(net.lstm(net.table(x))[0][:, -1]),
        table=nn.Embedding(9, 8),
        lstm=nn.LSTM(8, 16, batch_first=True),
        head=nn.Linear(16, 3),
    )
    x = torch.randint(9, (24, 40))
    y, optimizer = x[:, -3] % 3, torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(25):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_close(gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-4)


EINSUMS = [
    ("btp,qp->btq", (5, 4)),
    ("btp,pq", (4, 5)),
    ("...p,pq->...q", (4, 5)),
    ("btp,phd->bhtd", (4, 2, 3)),
    ("btp,hpd->bthd", (2, 4, 3)),
    ("btp,tpq->bq", (3, 4, 5)),
    ("btp,tqp->btq", (3, 5, 4)),
    ("btp,ptq->btq", (4, 3, 5)),
    ("btp,p->bt", (4,)),
    ("btp,p->btp", (4,)),
    ("btp,q->bqt", (5,)),
    ("btp,qr->btpq", (5, 2)),
]


@pytest.mark.parametrize(("equation", "shape"), EINSUMS)
@pytest.mark.parametrize("count", [1, 3, 4])
def test_einsum(equation, shape, count):
    check(lambda n, x: torch.einsum(equation, x, n.w), torch.randn(count, 3, 4), w=weight(*shape))


@pytest.mark.parametrize(
    "function",
    [
        lambda n, x: torch.einsum("qp,btp->qbt", n.w, x).transpose(0, 1),
        lambda n, x: torch.einsum("btp,rp,qr->btq", [x, n.w, n.v]),
        lambda n, x: torch.einsum("btp,pq,buq->btu", x, n.v, x.cos()),
        lambda n, x: torch.einsum("btp,qp->btq", x, n.w * n.v).view(len(x), -1),
    ],
    ids=["the weight first", "two weights", "bilinear", "computed"],
)
def test_einsum_of_more_operands(function):
    check(function, torch.randn(5, 3, 4), w=weight(4, 4), v=weight(4, 4))


def routed(apply):
    """Each token goes to one of three experts: `apply(net, tokens, expert)`."""

    def function(net, x):
        tokens = x.flatten(0, 1)
        choices, out = tokens[:, :3].argmax(1), tokens.new_zeros(len(tokens), 5)
        for expert in choices.unique():
            rows = (choices == expert).nonzero()[:, 0]
            out = out.index_add(0, rows, apply(net, tokens[rows], expert))
        return out.view(len(x), -1)

    return function


def for_each_expert(x):
    return x.flatten(0, 1).expand(3, -1, -1)


STACKS = {
    "bmm": lambda n, x: torch.bmm(for_each_expert(x), n.w).tanh().sum(0).view(len(x), -1),
    "baddbmm": lambda n, x: torch.baddbmm(n.b, for_each_expert(x), n.w).prod(0).view(len(x), -1),
    "matmul": lambda n, x: x[:, None] @ n.w,
    "from the left": lambda n, x: n.w.mT @ x[:, None].mT,
    "transposed": lambda n, x: x[:, None] @ n.w.view(3, 5, 4).mT,
    "picked by a tensor": routed(lambda n, rows, expert: rows @ n.w[expert] + n.b[expert]),
    "picked by a number": routed(lambda n, rows, k: F.linear(rows, n.w.view(3, 5, 4)[int(k)])),
    "one member twice": lambda n, x: (x @ n.w[1]) * (x.cos() @ n.w[1]) + x @ n.w[2],
    "two ways round": lambda n, x: (x @ n.w[0]).tanh() @ n.w[1].T,
    "a member and the whole": lambda n, x: (x @ n.w[0]) * (x @ n.w.sum(0)),
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("count", [1, 3, 6])
def test_stacked_experts(name, count):
    check(STACKS[name], torch.randn(count, 4, 4), w=weight(3, 4, 5), b=weight(3, 1, 5))


def test_a_stack_stays_factored():
    model = zoo.Net(lambda n, x: (x[:, None] @ n.w).sum((1, 2)), w=weight(3, 40, 50))
    assert captured(model, zoo.labelled(5, 2, 40)).outer["w"].shape == (3, 50, 40)


@pytest.mark.real_device("transformers counts its tokens with a GPU's histc", "grouped_mm")
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_mixtral(experts):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, initializer_range=0.3, experts_implementation=experts)
    model, ids = MixtralForCausalLM(config), torch.randint(20, (5, 6))
    batch = {"input_ids": ids, "labels": ids}
    assert_matches(model, batch, own_loss_gradients(model, [batch]), 1e-4)


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", ["rows", "offsets", "with the last offset"])
def test_embedding_bags(form, mode, padding_idx):
    is_closed = form == "with the last offset"

    def function(net, x):
        if form == "rows":
            return net.bag(x)
        is_kept = x != 1
        ends = F.pad(is_kept.sum(1).cumsum(0), (1, 0))
        return net.bag(x[is_kept], ends if is_closed else ends[:-1])

    x = torch.randint(7, (6, 4))
    x[2], x[3, :2] = torch.tensor([0, 0, 0, 0]), 5
    bag = nn.EmbeddingBag(7, 3, mode=mode, padding_idx=padding_idx, include_last_offset=is_closed)
    check(function, x, bag=bag)


def test_an_embedding_bag_with_learned_weights():
    check(
        lambda n, x: n.bag(x, per_sample_weights=n.importance(x)[..., 0]),
        torch.randint(7, (6, 4)),
        bag=nn.EmbeddingBag(7, 3, mode="sum"),
        importance=nn.Embedding(7, 1),
    )


def in_steps(net, x):
    state = None
    for step in x.unbind(1):
        state = net.part(step, state)
    return state


CHECKPOINTED = {
    "LSTM": (lambda n, x: n.part(x)[0], lambda: nn.LSTM(4, 4, batch_first=True)),
    "GRUCell": (in_steps, lambda: nn.GRUCell(4, 4)),
    "einsum": (lambda n, x: torch.einsum("btp,pq->btq", x, n.part), lambda: weight(4, 4)),
    "a stack": (lambda n, x: x[:, None] @ n.part, lambda: weight(3, 4, 5)),
    "a bag": (lambda n, x: n.part((x[:, 0] > 0).long()) * x[:, 1], lambda: nn.EmbeddingBag(2, 4)),
}


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_under_activation_checkpointing(name):
    inner, build = CHECKPOINTED[name]

    def function(net, x):
        return checkpoint(lambda h: inner(net, h.tanh()).sin(), net.a(x), use_reentrant=False)

    check(function, torch.randn(5, 3, 4), a=nn.Linear(4, 4), part=build())


def test_a_stack_whose_rows_crowd_on_one_member_is_not_padded():
    def function(net, x):
        return (x[:, 1:] @ net.w[0]).sum(1) + x[:, 0] @ net.w[1]

    model = zoo.Net(function, w=weight(40, 4, 3))
    assert captured(model, zoo.labelled(5, 30, 4)).dense["w"].shape == (5, 480)
    check(function, torch.randn(5, 30, 4), w=weight(40, 4, 3))


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 3])])
def test_a_bag_breaks_ties_as_torch_does_under_second_derivatives(offsets):
    bag, ids = nn.EmbeddingBag(4, 2, mode="max"), torch.tensor([[2, 1, 0], [3, 3, 1]])
    nn.init.ones_(bag.weight)
    given = (ids,) if offsets is None else (ids.flatten(), offsets)
    expected = torch.autograd.grad(bag(*given).sum(), bag.weight)
    with twice_differentiable():
        assert torch.equal(*torch.autograd.grad(bag(*given).sum(), bag.weight), *expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: torch.addcmul(net.shift, x, net.gain, value=0.5),
        lambda net, x: x.addcmul(net.gain, x.tanh()),
        lambda net, x: torch.addcmul(x, net.gain, net.shift),
    ],
)
def test_addcmul(function):
    parts = {name: nn.Parameter(torch.randn(4)) for name in ("gain", "shift")}
    model = zoo.Net(
        lambda net, x: net.head(function(net, x).mean(1)), head=nn.Linear(4, 3), **parts
    )
    assert_exact(model.double(), torch.randn(5, 3, 4).double(), torch.arange(5) % 3)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.EmbeddingBag])
def test_one_output_near_zero_is_not_taken_for_a_random_one(kind, batch_size):
    """There, torch's function and our steps differ by much of the output, in rounding alone."""
    is_bag = kind is nn.EmbeddingBag
    body = kind(50, 16) if is_bag else kind(16, 16, batch_first=True)
    model = nn.ModuleList([body, nn.Linear(16, 1)])
    x, y = torch.randint(50, (8, 30)) if is_bag else torch.randn(8, 6, 16), torch.randn(8, 1)

    def forward(model, x):
        return model[1](model[0](x) if is_bag else model[0](x)[0][:, -1])

    for example in x[:4]:
        model[1].bias.data -= (1 - 1e-4) * forward(model, example[None]).detach()[0]
        found = gradient_gram(
            model, (x, y), loss=F.mse_loss, forward=forward, batch_size=batch_size
        )
        assert_close(found, loop_gram(model, x, y, scalar=F.mse_loss, forward=forward), 1e-5)
