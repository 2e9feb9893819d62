"""The keywords that say what a score is."""

from typing import Any, NamedTuple

from gengap_fast.common.messages import (
    Refusal,
    require_flag,
    require_integer,
)
from gengap_fast.curvature.fitted import (
    Curvature,
)
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.losses.objectives import LossDirection, Objective, Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss


class Asked(NamedTuple):
    of: Of | None = "loss"
    normalize: bool = False
    n_train: int | None = None

    def objective(self, loss: Loss | None) -> Objective:
        is_direction = require_flag("normalize", self.normalize) and self.is_loss
        return LossDirection(loss) if is_direction else Scalar(self.of, loss)

    @property
    def is_loss(self) -> bool:
        return isinstance(self.of, str) and self.of == "loss"

    def size(self, train: Examples, curvature: str | Curvature) -> int:
        """The training set size n that a score is divided by."""
        count = len(train) if self.n_train is None else require_integer("n_train", self.n_train, 1)
        if count < len(train):
            raise Refusal(
                f"n_train is {count}, and train has {len(train)} examples. It is the size of the "
                "training set that train is a part of."
            )
        if getattr(curvature, "kind", curvature) == "identity":
            return count
        if not isinstance(curvature, Curvature) and count > len(train):
            raise Refusal(
                f"n_train is {count}, so train's {len(train)} examples are only a part of the "
                "training set, and the call would fit its curvature on that part. Pass "
                "curvature=fit_curvature(model, whole), with the whole set or a large sample of it."
            )
        if isinstance(curvature, Curvature) and self.n_train is None and count < curvature.n_train:
            raise Refusal(
                f"train has {count} examples, and the curvature was fitted on {curvature.n_train}. "
                "Scores are divided by the size of the whole training set, so pass that as "
                f"n_train: n_train={curvature.n_train} if the fit had all of it."
            )
        return count

    def settings(self) -> dict[str, Any]:
        """These keywords as plain JSON. A default is None, as older resume folders omit it."""
        of = None if self.is_loss else "a function" if callable(self.of) else str(self.of)
        count = self.n_train and int(self.n_train)
        return {"of": of, "normalize": self.normalize or None, "n_train": count}
