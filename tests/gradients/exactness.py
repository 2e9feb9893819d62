import torch

from gengap_fast import gradient_gram
from tests.oracles import assert_close, call, gram_of, loop_gradients


def as_rows(model, x):
    return call(model, x).reshape(1, -1)


def assert_exact(model, x, y, tolerance=1e-11, **options):
    assert_matches(
        model, (x, y), loop_gradients(model, x, y, forward=as_rows), tolerance, **options
    )


def assert_matches(model, data, expected, tolerance, **options):
    """Parameter by parameter, and then all together. `expected` is `[n, elements]` by name."""
    whole = gram_of(expected)
    for name, rows in expected.items():
        if rows.any():
            own = rows @ rows.T
            # Some, such as the bias of attention's keys, are zero but for rounding.
            allowed = tolerance * (own.norm() + tolerance * whole.norm())
            error = (gradient_gram(model, data, params=name, **options) - own).norm()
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
