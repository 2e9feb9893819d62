"""Brings a curvature from a file or a resume folder of version 1 up to date."""

from gengap_fast.common.messages import warn
from gengap_fast.gradients.engine.resume import DRAWN_LABELS
from gengap_fast.storage.records import Record


def upgraded(record: Record, fisher: str | None, version: int | None, remedy: str) -> Record:
    """The record with today's fields and its stored numbers. Warns if fitted on drawn labels."""
    if version == 1:
        estimator = DRAWN_LABELS if fisher == "sampled" else None
        record = Record({**record.fields, "estimator": estimator, "fitted_by": 1}, record.tensors)
    if record.fields.get("estimator") == DRAWN_LABELS:
        warn(
            "This curvature was fitted with drawn labels, as in version 0.1. On a model that fits "
            f"its training set, its scores can be a thousand times too large. {remedy}"
        )
    return record
