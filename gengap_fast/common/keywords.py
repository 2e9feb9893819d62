"""What the keywords mean that several public calls share. `documented` puts these in `help()`."""

_FORMS = """`(inputs, targets)`, a mapping of columns, a `Dataset`, a `DataLoader`, or a list of
    examples or of batches. It may be larger than memory."""

GENERAL = {
    "model": """The network. It runs in eval mode, and its weights, gradients and modes are as they
        were afterwards.""",
    "data": f"The n examples: {_FORMS}",
    "other": "The m examples of the columns, in any form that `data` takes. By default, `data`.",
    "train": f"The training examples: {_FORMS}",
    "test": "The examples to ask about, in any form that training data takes.",
    "loss": """A function `(output, target) -> loss`, which is applied to each example alone. By
        default it is the model's own loss if it has one, and else cross-entropy.""",
    "forward": """A function `(model, inputs) -> output`, for a model that is not called as
        `model(inputs)`, or whose result is no tensor and has no `.logits`.""",
    "params": """Which parameters to differentiate: glob patterns such as `"*lora_*"`, or a
        predicate `(name, tensor) -> bool`. By default, all that require a gradient.""",
    "collate_fn": """A function from a list of examples to a batch, for data that is not a
        `DataLoader`. It is called on each example alone. By default, tensors are stacked.""",
    "batch_size": """The most examples that run together, which changes a result only by rounding.
        By default, as many as fit.""",
    "max_memory": """The working memory, in bytes or as text such as `"2GiB"`. By default, a quarter
        to a half of what is free.""",
    "progress": """Whether to show a progress bar. By default one appears after a second, on a
        terminal or in a notebook.""",
    "distributed": """Whether to share the work among the ranks of `torch.distributed`. Every rank
        makes the same call, and gets the whole result.""",
    "resume_dir": """A folder that keeps finished work, so that the same call goes on from there
        after a kill. Treat it as you treat the training data.""",
    "groups": "One integer or text label for each example, to use in place of its class.",
    "delta": "δ: the bound may fail with this probability.",
    "ax": "The matplotlib axes to draw in. By default, those of a new figure.",
}

WEIGHTS = {
    "a": """One network: a module, a state dict, a sequence of tensors, one tensor, or the path of a
        checkpoint or of an adapter's folder.""",
    "b": "The other, in any of those forms. Layers pair by name, or by position if they have none.",
    "layers": """Which tensors are layers: glob patterns on their names, or a predicate
        `(name, tensor) -> bool`. By default, the floating-point weights with two or more axes.""",
    "tau": """τ, each layer's weight in the sum: one number, a sequence with one for each layer, or
        a mapping by name.""",
}

ELASTICITY = {
    "of": """The scalar f: `"output"`, `"logit"`, `"margin"`, the index of an output, or a function
        `(output, target) -> [n]`. By default it is the output if the model has one, and else the
        margin: the logit of the example's class less the log-sum-exp of the others.""",
    "lr": """The rate of a real SGD step, which is taken on a float64 copy. By default the result is
        the limit of small steps, which is far faster.""",
    "kind": """`"cosine"`, or `"sign"` for only the sign of each cosine.""",
}

INFLUENCE = {
    "curvature": """H: a `Curvature` from `fit_curvature`, or a kind to fit on `train`. `"ekfac"`
        and `"kfac"` are approximations for any network, `"ggn"` and `"hessian"` are exact and suit
        small models, and `"identity"` compares plain gradients. `"kernel"` gives the change when
        an example is left out, at its right size.""",
    "damping": """λ, which is added to every eigenvalue of H. By default it is a tenth of the mean
        eigenvalue of each layer, and a kernel's is calibrated. Give a number to compare
        checkpoints, which turns calibration off.""",
    "of": """What to explain about a test example: its `"loss"`, `"margin"`, `"logit"` or
        `"output"`, the output with some index, or a function `(output, target) -> [n]`.""",
    "normalize": """Whether to give s(i, z) / sqrt(s(i, i) · s(z, z)), a cosine from −1 to 1. Use it
        to find neighbours: raw scores favour examples with large gradients, whatever is asked.""",
    "n_train": """n, the size of the whole training set, if `train` is only a part of it. A part
        needs both this and a fitted `curvature`.""",
    "k": "How many training examples to find for each test example.",
    "largest": """Whether to find the highest scores. `False` finds the lowest, which on the loss
        are the most harmful examples.""",
}

TRAINING = {
    "model": "The network before training. Copies of it are trained, and it stays as it is.",
    "optimizer": """A function from the list of parameters to an optimizer, such as
        `lambda parameters: torch.optim.SGD(parameters, lr=0.1)`.""",
    "scheduler": "A function from the optimizer to a scheduler.",
    "scheduler_step": """When the scheduler steps: after each `"batch"` or each `"epoch"`. It is
        needed unless the scheduler's kind or its horizon says which.""",
    "clip": "The `max_norm` of `clip_grad_norm_`, to clip the gradients before each step.",
    "stay_in_eval": """Glob patterns on the names of modules that train in eval mode, such as a
        backbone whose batch norm is frozen.""",
    "epochs": "How many epochs each run takes.",
    "batch_size": "How many examples each training step takes.",
    "loss": """A function `(output, target) -> loss`, as in your own loop. By default it is the
        model's own loss if it has one, and else cross-entropy.""",
    "seed": "Sets the batches, the dropout masks and every other draw.",
    "of": INFLUENCE["of"],
}

THEOREMS = {
    "n": "How many training examples there are.",
    "batch_size": "B, how many examples each training step takes.",
    "alpha": "α, the norm to which each layer's weight is scaled.",
    "depth": "l, how many layers the network has.",
    "lipschitz": "L, the Lipschitz constant of the loss.",
    "radius": "R, the largest norm of an input.",
    "smoothness": "β, the Lipschitz constant of the loss's gradient.",
    "max_loss": "M, the largest value that the loss can take.",
    "train_loss": "L_S, the mean normalized loss on the training set.",
    "epsilon": "ε, the stability: a number, or a `Bound`, whose unmet assumptions carry over.",
    "eta": "η, the theorem's slack. The bound holds once n is large enough for it.",
    "c": "The constant of the learning rates, which are at most c/t at step t.",
    "lrs": """λ, the learning rate at each step, as in a monitor's `history["lr"]`.""",
    "zetas": """ζ at each step, as in a monitor's `history["zeta"]`.""",
    "steps": """A monitor's `history["step"]`, so that a history with gaps is refused.""",
}

BOUNDS = {
    "data": f"The whole training set: {_FORMS}",
    "start": """The weights before training, as a module, a state dict or a checkpoint. They must
        not depend on the data. By default, zero.""",
    "alpha": THEOREMS["alpha"],
}
