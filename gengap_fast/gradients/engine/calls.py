"""Describes a call fully enough to tell whether stored work, or another rank's, belongs to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gengap_fast.data.batches import Examples
from gengap_fast.gradients.engine.context import Job
from gengap_fast.gradients.engine.loss_samples import loss_sample
from gengap_fast.gradients.engine.resume import Call, ResumeFolder
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.files import checked_path
from gengap_fast.storage.fingerprints import data_fingerprint
from gengap_fast.storage.records import Tensors


def resumable(
    job: Job,
    resume_dir: Any,
    weights: Mapping[str, str],
    sides: Mapping[str, Examples],
    settings: Mapping[str, Any],
    loss: Loss | None,
    more_losses: Tensors | None = None,
) -> Job:
    """`job`, keeping its work in `resume_dir` if there is one. `settings` are plain JSON types."""
    for name, value in {**settings, "use of resume_dir": resume_dir is not None}.items():
        job.team.require_same(name, value)
    if resume_dir is None:
        return job
    folder = checked_path("resume_dir", resume_dir)
    data = {name: data_fingerprint(examples) for name, examples in sides.items()}
    losses = {name: loss_sample(job, examples, loss) for name, examples in sides.items()}
    settings = {**settings, "params": list(job.capture.parameters)}
    call = Call(weights, data, settings, losses | (more_losses or {}))
    model_dtype = job.capture.predictor.model_dtype
    checkpoints = ResumeFolder(folder, call, job.team, job.device, model_dtype)
    job.capture.lessons.keep_in(checkpoints)
    return replace(job, checkpoints=checkpoints)
