"""Brings what earlier releases stored up to date."""

from typing import Any

from torch import Tensor

from gengap_fast.common.messages import warn
from gengap_fast.storage.records import Record
from gengap_fast.storage.signatures import FIXED_LOSSES, GRADIENTS, LOSSES, OUTPUTS, Signature

# How version 1 sampled the Fisher, and why its loss may differ.
DRAWN_LABELS = "drawn labels"
WEIGHTS_CANCELLED = (
    "Version 0.1 let class weights cancel under a mean, so what it fitted with them serves the "
    "unweighted loss."
)
FORMER_MEANINGS = {
    "augmentation": "Version 0.2 trained on one fixed draw",
    "a batch's loss": "Version 0.2 trained on the mean of the examples' losses",
}
_RECIPE_DIGESTS = (
    "optimizer",
    "the optimizer's parameters",
    "the optimizer's settings and schedule",
    "the modules' settings",
)


def current_operator(record: Record, fisher: str | None, remedy: str) -> Record:
    """A fit with today's fields and its stored numbers. Warns if fitted on drawn labels."""
    if record.version == 1:
        estimator = DRAWN_LABELS if fisher == "sampled" else None
        record = Record({**record.fields, "estimator": estimator, "fitted_by": 1}, record.tensors)
    if record.fields.get("estimator") == DRAWN_LABELS:
        warn(
            "This curvature was fitted with drawn labels, as in version 0.1. On a model that fits "
            f"its training set, its scores can be a thousand times too large. {remedy}"
        )
    return record


def current_curvature(file: Record) -> Record:
    """A curvature's file. Versions 1 and 2 have a tensor of losses for a signature."""
    if "signature" in file.fields:
        return file
    tensors, given = dict(file.tensors), None
    if (is_default := file.fields.get("default_loss")) is not None:
        given = [[]] if is_default else [["loss"], ["forward"], ["loss", "forward"]]
    signature = _of_sample(tensors.pop("losses"))._replace(given=given)
    return file._replace(fields={**file.fields, "signature": signature._asdict()}, tensors=tensors)


def current_call(file: Record) -> dict[str, Any]:
    """The fields of the file that says whose a resume folder is."""
    fields = {"grouped": [], "by_size": False, **file.fields}
    if "signatures" not in fields:
        fields["signatures"] = {k: _of_sample(x)._asdict() for k, x in file.tensors.items()}
    if file.version == 1 and fields["settings"].get("curvature fisher") == "sampled":
        fields["settings"] = {**fields["settings"], "curvature estimator": DRAWN_LABELS}
    # These digests stood for a retraining recipe, which is now checked by taking a run again.
    settings = {k: v for k, v in fields["settings"].items() if k not in _RECIPE_DIGESTS}
    return {**fields, "settings": settings}


def current_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an index's manifest. Version 1 has one made-up example's outputs at most."""
    if "signature" in fields:
        return fields
    signature = Signature({}, given=[[k for k in ("loss", "forward") if fields[f"has_{k}"]]])
    if probe := fields["probe"]:
        inputs, targets = probe["example"][1]
        example = {"inputs": inputs, "targets": targets, "label_key": probe["label_key"]}
        signature = signature._replace(values={OUTPUTS: probe["outputs"]}, example=example)
    return {**fields, "signature": signature._asdict()}


def _of_sample(sample: Tensor) -> Signature:
    """`sample` is `[3, examples]`. Its second row is zero for a model's own loss."""
    if not sample.numel():
        return Signature({})
    losses, fixed, norms = sample
    values = {LOSSES: losses.tolist(), GRADIENTS: [float(norms[losses.argmax()])]}
    return Signature(values | ({FIXED_LOSSES: fixed.tolist()} if fixed.any() else {}))
