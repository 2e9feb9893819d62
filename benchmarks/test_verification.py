"""What share of a call goes to checking its gradients, and to the preflight that plans it."""

import functools
import statistics
from collections import Counter

import pytest
import torch

from benchmarks import workloads
from benchmarks.timing import Timing, timed
from gengap_fast import class_sensitivity, gradient_gram
from gengap_fast.gradients.checks.verification import Verifier
from gengap_fast.gradients.engine import context


def classifier_call(function, build, counts):
    def make(device):
        arguments = workloads.classifier_with_data(build, counts, device)
        return lambda: function(*arguments, progress=False)

    return make


def language_model_call(device):
    torch.manual_seed(0)
    model = workloads.distilgpt2().to(device).eval()
    ids = torch.randint(model.config.vocab_size, (32, 64), device=device)
    return lambda: gradient_gram(model, {"input_ids": ids, "labels": ids}, progress=False)


CALLS = {
    "MLP Gram": classifier_call(gradient_gram, workloads.mlp, [512]),
    "CNN Gram": classifier_call(gradient_gram, workloads.cnn, [256]),
    "ResNet-18 Gram": classifier_call(gradient_gram, workloads.small_image_resnet18, [64]),
    "distilgpt2 Gram": language_model_call,
    "CNN sensitivity": classifier_call(
        functools.partial(class_sensitivity, curvature="ekfac"), workloads.cnn, [1024, 256]
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_share_of_verification(board, request, monkeypatch, name):
    if name == "distilgpt2 Gram" and board.device.type == "cpu":
        request.getfixturevalue("slow")
    call, spent = CALLS[name](board.device), Counter()

    def clocked(owner, attribute, part):
        function = getattr(owner, attribute)

        def run(*arguments):
            seconds, result = timed(lambda: function(*arguments), board.device)
            spent[part] += seconds
            return result

        monkeypatch.setattr(owner, attribute, run)

    for method in ("choose", "check_outputs", "check_gradients"):
        clocked(Verifier, method, "verification")
    clocked(context, "preflight", "preflight")
    call()
    runs = []
    for _ in range(5):
        spent.clear()
        runs.append((timed(call, board.device)[0], spent.copy()))
    shares = {
        part: f"{statistics.median(parts[part] / total for total, parts in runs):.1%}"
        for part in ("verification", "preflight")
    }
    board.add("Verification", name, {"call": Timing([total for total, _ in runs]), **shares})
