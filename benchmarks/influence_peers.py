"""Influence scores from other libraries, called as their documentation advises."""

import copy
import logging
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from benchmarks import plain_torch, workloads


def kronfluence_scores(
    model, train, test, *, empirical=False, damping=None, batch_sizes=(256, 256), of=None
):
    from kronfluence.task import Task

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            inputs, labels, drawn = batch
            return F.cross_entropy(model(inputs), drawn if sample else labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return of(model(batch[0]), batch[1]) if of else self.compute_train_loss(batch, model)

    drawn = workloads.sampled_targets(model, train[0])
    rows, columns = (
        TensorDataset(*(tensor.cpu() for tensor in side))
        for side in ((*train, drawn), (*test, test[1]))
    )
    options = {"empirical": empirical, "damping": damping, "batch_sizes": batch_sizes}
    return run_kronfluence(model, Classification(), rows, columns, **options)


def kronfluence_margins(model, train, test):
    """With our rule for the damping. Its default is 1e-8."""

    def summed_margins(logits, labels):
        others = logits.scatter(1, labels[:, None], -torch.inf)
        return (logits.gather(1, labels[:, None])[:, 0] - others.logsumexp(1)).sum()

    return kronfluence_scores(model, train, test, of=summed_margins)


def trak_margins(models, train, test, dimensions=512):
    """With our sign: the rise in the margin when an example is removed. Its scale is arbitrary."""
    from trak import TRAKer

    with tempfile.TemporaryDirectory() as folder:
        traker = TRAKer(
            copy.deepcopy(models[0]),
            "image_classification",
            len(train[0]),
            folder,
            device=train[0].device,
            proj_dim=dimensions,
            use_half_precision=False,
            logging_level=logging.ERROR,
        )
        for number, model in enumerate(models):
            traker.load_checkpoint(model.state_dict(), number)
            for batch in zip(*(side.split(500) for side in train), strict=True):
                traker.featurize(batch, num_samples=len(batch[0]))
        traker.finalize_features()
        for number, model in enumerate(models):
            traker.start_scoring_checkpoint("test", model.state_dict(), number, len(test[0]))
            traker.score(test, num_samples=len(test[0]))
        # It pins memory even with no GPU, which raises.
        with mock.patch.object(torch.Tensor, "pin_memory"):
            return -torch.tensor(traker.finalize_scores("test"))


def run_kronfluence(
    model, task, rows, columns, *, empirical, damping=None, batch_sizes, collate=None
):
    """EK-FAC scores as `[n_train, n_test]`, with the 1/n that kronfluence leaves out."""
    from kronfluence.analyzer import Analyzer, prepare_model
    from kronfluence.arguments import FactorArguments, ScoreArguments
    from kronfluence.utils.dataset import DataLoaderKwargs

    dtype, device = (first := next(model.parameters())).dtype, first.device
    factor_options = FactorArguments(
        use_empirical_fisher=empirical,
        activation_covariance_dtype=dtype,
        gradient_covariance_dtype=dtype,
        per_sample_gradient_dtype=dtype,
        lambda_dtype=dtype,
    )
    score_options = ScoreArguments(
        damping_factor=damping,
        per_sample_gradient_dtype=dtype,
        precondition_dtype=dtype,
        score_dtype=dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer(
            "benchmark",
            prepare_model(copy.deepcopy(model), task),
            task,
            cpu=first.is_cpu,
            disable_tqdm=True,
            output_dir=folder,
        )
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        analyzer.fit_all_factors("factors", rows, batch_sizes[0], factor_args=factor_options)
        analyzer.compute_pairwise_scores(
            "scores",
            "factors",
            columns,
            rows,
            per_device_train_batch_size=batch_sizes[0],
            per_device_query_batch_size=batch_sizes[1],
            score_args=score_options,
        )
        scores = analyzer.load_pairwise_scores("scores")["all_modules"]
    return scores.T.to(device) / len(rows)


def kronfluence_sensitivity(model, train, test, batch_sizes):
    scores = kronfluence_scores(model, train, test, batch_sizes=batch_sizes)
    return plain_torch.class_means(scores, train[1], test[1])


def curvlinops_sensitivity(model, train, test, damping, chunk=128):
    """With the empirical Fisher and one damping for all layers. It leaves the pairs to torch."""
    from curvlinops import EKFACLinearOperator, KFACInverseLinearOperator

    def batches(side):
        return list(zip(side[0].split(chunk), side[1].split(chunk), strict=True))

    def gradients(batch):
        return plain_torch.example_gradients(model, *batch).values()

    own = copy.deepcopy(model)
    curvature = EKFACLinearOperator(
        own,
        torch.nn.CrossEntropyLoss(),
        list(own.parameters()),
        batches(train),
        check_deterministic=False,
        fisher_type="empirical",
        separate_weight_and_bias=False,
    )
    inverse = KFACInverseLinearOperator(curvature, damping, use_exact_damping=True)
    solved = [inverse @ [g.movedim(0, -1) for g in gradients(batch)] for batch in batches(test)]
    queries = [torch.cat(parts, -1).flatten(0, -2) for parts in zip(*solved, strict=True)]
    del solved
    rows = [
        sum(g.flatten(1) @ query for g, query in zip(gradients(batch), queries, strict=True))
        for batch in batches(train)
    ]
    return plain_torch.class_means(torch.cat(rows) / len(train[1]), train[1], test[1])
