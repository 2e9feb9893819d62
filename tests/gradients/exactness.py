from dataclasses import replace

import torch

from gengap_fast import gradient_gram
from gengap_fast.gradients.algebra.products import Products
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import Options, run_call
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.losses.objectives import Scalar
from tests.oracles import assert_close, call, gram_of, loop_gradients


def as_rows(model, x):
    return call(model, x).reshape(1, -1)


def assert_exact(model, x, y, tolerance=1e-11, **options):
    assert_matches(
        model, (x, y), loop_gradients(model, x, y, forward=as_rows), tolerance, **options
    )


def captured(model, data, of="loss", loss=None, forward=None, batch_size=None):
    """The gradients of all of `data`, in the form that the kernels get."""

    def work(context):
        live = live_gradients(context, context.read(data, "data"), Scalar(of, loss))
        return live.panel(range(len(live.examples)), lambda amount: None)[0]

    return run_call(model, Options(forward, batch_size=batch_size), work)


def parameter_grams(model, data, names, **options):
    """Each parameter's share of the Gram matrix, from one capture."""
    whole, device = captured(model, data, **options), next(model.parameters()).device
    for name in names:
        part = Gradients(whole.count)
        if name in whole.outer:
            part.outer[name] = replace(whole.outer[name], bias=None)
        if name in whole.lookups:
            part.lookups[name] = whole.lookups[name]
        if not part.names() and (rows := whole.formed(name)) is not None:
            part.dense[name] = rows
        gram = torch.zeros(whole.count, whole.count, dtype=torch.float64, device=device)
        Products(1 << 28).add(gram, part, part, lambda share: None)
        yield name, (gram.triu() + gram.triu(1).T).cpu()


def assert_matches(model, data, expected, tolerance, **options):
    """Parameter by parameter, and then all together. `expected` is `[n, elements]` by name."""
    whole = gram_of(expected)
    names = [name for name, rows in expected.items() if rows.any()]
    # Chosen alone, a weight is captured without its bias, and a bias without its weight.
    alone = [(k, gradient_gram(model, data, params=k, **options)) for k in names[:2]]
    for name, gram in (*parameter_grams(model, data, names, **options), *alone):
        own = expected[name] @ expected[name].T
        # Some, such as the bias of attention's keys, are zero but for rounding.
        allowed = tolerance * (own.norm() + tolerance * whole.norm())
        error = (gram - own).norm()
        assert error <= allowed, f"{name} is off by {error:.2e}, of {own.norm():.2e}"
    assert_close(gradient_gram(model, data, **options), whole, tolerance)


def own_loss_gradients(model, batches):
    """The loop, on the loss that the model computes itself."""
    parameters = {name: p for name, p in model.eval().named_parameters() if p.requires_grad}
    rows = []
    for batch in batches:
        for i in range(len(batch["labels"])):
            loss = model(**{key: value[i : i + 1] for key, value in batch.items()}).loss
            parts = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            rows.append([part.flatten().double() for part in parts])
    return dict(zip(parameters, map(torch.stack, zip(*rows, strict=True)), strict=True))
