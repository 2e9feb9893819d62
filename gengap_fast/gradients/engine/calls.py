"""Describes a call fully enough to tell whether stored work, or another rank's, belongs to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gengap_fast.common.messages import Refusal
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.resume import (
    CALL_FILE,
    FORMAT,
    START_AGAIN,
    ResumeFolder,
    read_mark,
)
from gengap_fast.gradients.engine.signing import difference, signed
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.files import checked_path, require_disk
from gengap_fast.storage.fingerprints import matching_names, weights_difference
from gengap_fast.storage.records import Record
from gengap_fast.storage.signatures import Signature
from gengap_fast.storage.versions import FORMER_MEANINGS, WEIGHTS_CANCELLED, current_call

_CURVATURE = "the curvature's data"


class Call(NamedTuple):
    """Everything that decides a call's result."""

    weights: Mapping[str, str]
    sides: Mapping[str, Examples]  # by argument
    settings: Mapping[str, Any]  # plain JSON
    loss: Loss | None
    of: Of | None = "loss"  # the scalar of the side that is called "test"
    curvature: Signature | None = None  # that of one which was fitted beforehand

    def objective(self, side: str) -> Scalar:
        return Scalar(self.of if side == "test" else "loss", self.loss)


def resumable(
    context: CallContext,
    resume_dir: Any,
    call: Call,
    size: int = 0,
    folder_type: type[ResumeFolder] = ResumeFolder,
) -> CallContext:
    """A copy of `context` that keeps its work in `resume_dir`, if one is given.

    `size` is the bytes that the folder will hold, as far as that is known.
    """
    ranks, argument = context.ranks, folder_type.argument
    for name, value in {**call.settings, "use of resume_dir": resume_dir is not None}.items():
        ranks.require_same(name, value)
    if resume_dir is None:
        return context
    folder = checked_path(argument, resume_dir)
    mark = ranks.from_first(lambda: read_mark(argument, folder))
    if mark is not None:
        fields = current_call(mark)
        names = matching_names(fields["settings"]["params"], fields["weights"], call.weights)
        # A fitted curvature has given the parameters its own names.
        if call.curvature is None and list(names.values()) == list(context.parameters):
            context = context.renamed(names)
        if found := _difference(fields, mark.version, context, call):
            raise Refusal(f"{argument} {folder} was left by a call with {found}. {START_AGAIN}")
    advice = f"Give {argument} a folder on a larger disk."
    ranks.from_first(lambda: require_disk(f"The work in {argument}", size, folder, advice))
    if mark is None:
        own = _mark(context, call)
        ranks.from_first(lambda: FORMAT.write(folder / CALL_FILE, own))
        mark = ranks.from_first(lambda: own)
    context.attempts.keep_in(store := folder_type(folder, mark, ranks, context.placement))
    return replace(context, store=store)


def _mark(context: CallContext, call: Call) -> Record:
    signatures = {k: signed(context, side, call.objective(k)) for k, side in call.sides.items()}
    if call.curvature is not None:
        signatures[_CURVATURE] = Signature(call.curvature.values)
    fields = {
        "weights": call.weights,
        "data": {name: examples.fingerprint() for name, examples in call.sides.items()},
        "settings": {**call.settings, "params": list(context.parameters)},
        "grouped": [name for name, examples in call.sides.items() if examples.takes_any_order],
        "by_size": True,
        "signatures": {name: signature._asdict() for name, signature in signatures.items()},
    }
    return Record(fields, {})


def _difference(
    fields: Mapping[str, Any], version: int | None, context: CallContext, call: Call
) -> str | None:
    if found := weights_difference(fields["weights"], call.weights):
        return f"other weights: {found}"
    for name, examples in call.sides.items():
        if name in fields["data"] and not examples.as_stored(before := fields["data"][name]):
            return (
                f"other data: {name} was ({before}), and is now ({examples.fingerprint()}). "
                "Order and padding count"
            )
    settings = {**call.settings, "params": list(context.parameters)}
    for name in (*settings, *fields["settings"]):
        if (before := fields["settings"].get(name)) != (now := settings.get(name)):
            note = (
                f". {FORMER_MEANINGS[name]}"
                if version != FORMAT.version and name in FORMER_MEANINGS
                else ""
            )
            if name == "curvature" and now == "auto" and " " not in str(before):
                note = f'. Pass curvature="{before}" to go on with it'
            return f"other settings: {name} was {before!r:.200}, and is now {now!r:.200}{note}"
    signatures = {name: Signature(**own) for name, own in fields["signatures"].items()}
    if found := _other_function(signatures, context, call):
        note = f". {WEIGHTS_CANCELLED[:-1]}" if version == 1 else ""
        return f"another loss or forward pass: {found}{note}"
    return None


def _other_function(
    signatures: Mapping[str, Signature], context: CallContext, call: Call
) -> str | None:
    for name, examples in call.sides.items():
        stored, objective = signatures[name], call.objective(name)
        if found := difference(stored, context, (examples, objective), objective, examples):
            return f"on {name}, {found}"
    dtype = context.runner.model_dtype
    is_other = call.curvature and signatures[_CURVATURE].differing(call.curvature, dtype)
    return "the two curvatures were fitted with different ones" if is_other else None
