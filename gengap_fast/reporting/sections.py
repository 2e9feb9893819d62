"""A report's sections, in order, each with how to read it."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from matplotlib.axes import Axes

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.plotting.history import history_height, plot_history
from gengap_fast.reporting import class_sections, example_sections
from gengap_fast.reporting.attempts import Missing
from gengap_fast.reporting.bounds_section import bounds
from gengap_fast.reporting.findings import findings
from gengap_fast.reporting.intervals import gap_in_means, gap_in_shares
from gengap_fast.reporting.page import Bar, Block, Section, Table, drawn
from gengap_fast.reporting.subject import Subject
from gengap_fast.training.monitor import curves_of

_MOST_UNFOLDED_LAYERS = 30


def summary(subject: Subject) -> list[Block]:
    rows: list[list[Any]] = []
    notes: list[Block] = [_loss_note(subject.settings.loss)]
    losses, errors = [], []
    for name, side in (("train", subject.train), ("test", subject.test)):
        rows.append([name, len(side.examples), None, None])
        if isinstance(side.losses, Refusal):
            notes.append(f"There is no loss on {name}. {side.losses}")
        else:
            losses.append(side.losses)
            rows[-1][2] = losses[-1].mean()
            subject.results[f"{name}_losses"] = side.losses
        if side.labels is not None:
            errors.append(side.errors())
            rows[-1][3] = errors[-1].mean()
            subject.results[f"{name}_errors"] = errors[-1].bool()
    gaps = [
        pair[1].mean() - pair[0].mean() if len(pair) == 2 else None for pair in (losses, errors)
    ]
    rows.append(["test − train", None, *gaps])
    intervals = [
        [name, *interval]
        for name, pair, rule in (("loss", losses, gap_in_means), ("error", errors, gap_in_shares))
        if len(pair) == 2 and (interval := rule(*pair))
    ]
    if intervals:
        notes.insert(0, Table("The gap's 95% interval", ["gap in", "from", "to"], intervals))
    count = sum(parameter.numel() for parameter in subject.model.parameters())
    if subject.differentiated < count:
        notes.append(f"S_ker and influence use {subject.differentiated:,} of the parameters.")
    caption = f"{type(subject.model).__name__}, with {count:,} parameters"
    return [Table(caption, ["data", "examples", "loss", "error"], rows), *notes]


def _loss_note(loss: Loss | None) -> str:
    name = getattr(loss, "__name__", type(loss).__name__)
    name = "the model's own, or else cross-entropy" if loss is None else f"the given {name}"
    return f"The loss is {name}. It is taken on each example alone, and then averaged."


def distances(subject: Subject) -> list[Block]:
    if (found := subject.geometry) is None:
        raise Refusal("Pass the weights from before training as start=.")
    subject.results["layer_geometry"] = found
    largest = float(found.distance.nan_to_num().max()) or 1.0
    bars = [Bar(f"{d:.4g}", d / largest if d > 0 else 0) for d in found.distance.tolist()]
    columns = found.names, bars, found.angle.rad2deg(), found.norm_b, found.norm_a
    header = ["layer", "distance", "degrees", "norm at the start", "norm now"]
    rows = list(zip(*columns, strict=True))
    blocks: list[Block] = [
        f"d(f, g), the sum of these layers' distances, is {found.distance.sum():.4g}."
    ]
    if len(rows) <= _MOST_UNFOLDED_LAYERS:
        return [*blocks, Table("Each layer", header, rows)]

    def by_depth(ax: Axes) -> None:
        ax.bar(range(1, len(rows) + 1), found.distance.tolist(), width=1)
        ax.set(xlabel="layer, in the model's order", ylabel="distance", xlim=(0.5, len(rows) + 0.5))

    farthest = found.distance.argsort(descending=True, stable=True)[:10].tolist()
    return [
        *blocks,
        drawn(by_depth, "The distance of each layer", (6, 2.6)),
        Table("The ten that turned farthest", header, [rows[layer] for layer in farthest]),
        Table(f"All {len(rows)} layers", header, rows, is_folded=True),
    ]


def history(subject: Subject) -> list[Block]:
    found, monitor = subject.run_findings(), subject.settings.monitor
    if monitor is None or not len(monitor.history["step"]):
        raise Refusal("The monitor has seen no step. Make it before training starts.")
    curves = curves_of(monitor)
    draw = functools.partial(plot_history, monitor.history, curves, found.lowest_step, ())
    size = 6, history_height(len(curves))
    blocks: list[Block] = [*found.sentences]
    blocks.append(drawn(draw, "ζ and the probes at each recorded step", size))
    if (examples := subject.history()) is not None:
        subject.results["examples"] = examples
        if not examples.mean_margin.isnan().all():
            blocks.append(drawn(examples.plot, "When each example was learned", (6, 3.6)))
    return blocks


_SECTIONS: list[tuple[str, Callable[[Subject], list[Block]], str]] = [
    ("Findings", findings, "These say where to look first, and are no tests of significance."),
    (
        "Summary",
        summary,
        "The last row is the generalization gap, over all the data. Its interval is for examples "
        "that are independent draws, and leaves out how training varies. The model is in eval "
        "mode, and each example is read once, with any random augmentation that its data set "
        "applies.",
    ),
    (
        "Worst test errors",
        example_sections.worst_errors,
        "A classifier's test errors with the highest loss, or another model's test examples, "
        "beside the training examples whose gradients are most like or against theirs. A cosine "
        "below 0 suggests that training on that example raises the error's loss. Often it looks "
        "alike but has another label, and one of the two may be wrong. Numbers count from 0 on "
        "each side.",
    ),
    (
        "Doubtful labels",
        example_sections.doubtful_labels,
        "An example's neighbours are those nearest to it in the model's last layers. One whose "
        "neighbours mostly have another label may have a wrong one, or be unlike the rest of its "
        "class. Numbers count from 0 within train.",
    ),
    (
        "Duplicates and leaks",
        example_sections.copies,
        "Examples whose inputs are the same, or far closer than those of their other neighbours. "
        "A test example that was trained on makes the gap look smaller than it is. Copies that are "
        "shifted, cropped or reworded are not found.",
    ),
    (
        "Distance by layer",
        distances,
        "How far each layer's weights have turned since the start, whatever their norms: 0 is the "
        "same direction, 1.41 a right angle, and 2 the opposite direction.",
    ),
    (
        "Training history",
        history,
        "ζ adds up each layer's gradient norm over its weight norm, times the monitor's τ. Under "
        "plain SGD, a step turns the network by at most about ζ times the learning rate. That "
        "does not hold for Adam, or with momentum or weight decay. ζ is read after any clipping, "
        "which caps it, and it falls as the weights grow, so it can fall in a run that diverges. "
        "A low ζ alone does not show that training was stable. The monitor's distance and probes "
        "are drawn too, if it has any, with a dotted line where the validation loss turned.",
    ),
    (
        "Local elasticity",
        class_sections.elasticity,
        "S_ker is how far a small step that raises one test example's margin moves that of "
        "another, and a cell is its mean. A strong diagonal means that what is learned "
        "stays in its class.",
    ),
    (
        "Class sensitivity",
        class_sections.sensitivity,
        "A cell is the mean size of the influence score of one class's training examples on "
        "another's test examples. A bright cell between two different classes means that they "
        "interfere.",
    ),
    (
        "Most influential examples",
        example_sections.influential_examples,
        "A high mean score suggests that the test loss would rise without that training example. "
        "Harmful ones, and those that sway their own loss most, may have wrong labels. "
        "Numbers count from 0 within train: for a subset, they are not the whole set's indices.",
    ),
    (
        "Calibration of class shares",
        class_sections.calibration,
        "A model that fits its training set tends to predict each class on test data as often as "
        "that class occurs in training. A total variation far above that of sampling alone means "
        "that it does not, or that the two sets have other class shares.",
    ),
    (
        "Bounds",
        bounds,
        "Each holds with probability 0.95 under its assumptions, and is an estimate where some "
        "are unmet. A vacuous one says nothing against the model, and is usual for a network.",
    ),
]


# The sections that take influence scores.
WITH_CURVATURE = frozenset(
    {
        "Findings",
        "Worst test errors",
        "Class sensitivity",
        "Most influential examples",
        "Bounds",
    }
)


def chosen_titles(names: Any) -> list[str]:
    """The titles that `names` chooses, ignoring case, in the page's order."""
    titles = {title.casefold(): title for title, *_ in _SECTIONS}
    if names is None:
        return list(titles.values())
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    unknown = [name for name in names if not isinstance(name, str) or name.casefold() not in titles]
    if unknown or not names:
        raise Refusal(
            f"sections has {listed(unknown)}. Use some of: {listed(titles.values(), len(titles))}."
        )
    return [title for key, title in titles.items() if key in map(str.casefold, names)]


def measured_sections(subject: Subject, titles: Collection[str]) -> list[Section]:
    found = []
    for title, build, reading in (section for section in _SECTIONS if section[0] in titles):
        blocks = subject.attempt(functools.partial(build, subject))
        if isinstance(blocks, Missing):
            found.append(Section(title, reading, [], blocks.reason, blocks.fault is not None))
        else:
            found.append(Section(title, reading, blocks))
    return found
