import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from gengap_fast import agreement, distributional_gap, feature_calibration

RANDOM = np.random.default_rng(0)
FEATURES, LABELS, PREDICTIONS = (RANDOM.integers(k, size=200) for k in (4, 3, 3))


def named(values):
    return [f"class {value}" for value in values]


FORMS = {
    "tensor": torch.from_numpy,
    "column": lambda v: torch.from_numpy(v).bfloat16()[:, None],
    "list": np.ndarray.tolist,
    "list of tensors": lambda v: list(torch.from_numpy(v)),
    "series": lambda v: pd.Series(v, index=range(500, 700), dtype="Int64"),
    "frame": lambda v: pd.DataFrame({"label": v}),
    "text": named,
    "text array": lambda v: np.array(named(v)),
    "bytes": lambda v: np.array(named(v), dtype="S"),
    "text series": lambda v: pd.Series(named(v), dtype="string"),
    "categories": lambda v: pd.Series(named(v), dtype="category"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_column_against_pandas(form):
    features, labels, predictions = map(FORMS[form], (FEATURES, LABELS, PREDICTIONS))
    found = feature_calibration(features, labels, predictions)
    joints = [pd.crosstab(FEATURES, v, normalize=True).to_numpy() for v in (LABELS, PREDICTIONS)]
    assert found.label_joint.numpy() == pytest.approx(joints[0])
    assert found.prediction_joint.numpy() == pytest.approx(joints[1])
    assert found.tv.item() == pytest.approx(np.abs(joints[0] - joints[1]).sum() / 2)
    assert json.loads(json.dumps(found.to_dict()))["classes"] in ([0, 1, 2], named(range(3)))
    found = agreement(predictions, features, labels)
    assert found.agreement == (PREDICTIONS == FEATURES).mean()
    assert found.accuracy == (PREDICTIONS == LABELS).mean()
    gap = distributional_gap((labels, labels), (labels, predictions)).gap
    assert gap.item() == pytest.approx(-(LABELS != PREDICTIONS).mean())


def test_constant_calibration_and_labels_from_another_set():
    found = feature_calibration(None, ["a", "a", "a", "b"], ["b", "c"])
    assert (found.classes, found.tv) == (("a", "b", "c"), 0.75)
    found = feature_calibration([5, 5], [0, 0, 1, 1], [0, 1], label_features=[5, 5, 5, 2])
    assert (found.features.tolist(), found.tv) == ([2, 5], 0.25)
    assert found.label_joint.tolist() == [[0, 0.25], [0.5, 0.25]]


@pytest.mark.parametrize("is_shared", [True, False])
def test_null_tv_is_what_a_perfectly_calibrated_model_gets(is_shared):
    generator = np.random.default_rng(1)

    def labelled(features):
        return (generator.random(len(features)) < (features + 1) / 6).astype(int)

    def trial():
        features, others = generator.integers(4, size=400), generator.integers(4, size=2000)
        if is_shared:
            return feature_calibration(features, labelled(features), labelled(features))
        labels, predictions = labelled(others), labelled(features)
        return feature_calibration(features, labels, predictions, label_features=others)

    tv, null_tv = np.mean([(found.tv, found.null_tv) for found in (trial() for _ in range(300))], 0)
    assert null_tv == pytest.approx(tv, rel=0.06)


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.9999])
@pytest.mark.parametrize("hits", [0, 1, 17, 39, 40])
def test_the_intervals_against_scipy(hits, confidence):
    other = np.arange(40) < hits
    found = agreement(np.ones(40), other, ~other, confidence=confidence)
    for interval, count in ((found.agreement_interval, hits), (found.accuracy_interval, 40 - hits)):
        expected = stats.binomtest(count, 40).proportion_ci(confidence, "exact")
        assert interval.tolist() == pytest.approx(list(expected), abs=1e-10)


def test_the_gap_of_a_statistic():
    train, test = ((torch.randn(n, 2), [0, 1] * (n // 2)) for n in (30, 50))
    found = distributional_gap(
        train, test, statistic=lambda x, predicted: x.numpy()[:, 0] * (predicted == 1)
    )
    values = [(x[:, 0].double() * torch.tensor(p)).numpy() for x, p in (train, test)]
    assert found.gap.item() == pytest.approx(values[0].mean() - values[1].mean())
    welch = stats.ttest_ind(*values, equal_var=False).statistic
    assert (found.gap / found.stderr).item() == pytest.approx(welch)
    found = distributional_gap(train, test, statistic=lambda x, _: x > 0)
    assert found.test.tolist() == (test[0] > 0).double().mean(0).tolist()
    with pytest.raises(ValueError, match="for each of the 30 examples of train"):
        distributional_gap(train, test, statistic=lambda x, _: x.mean())


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([0, 1], "has 2 entries|has 2\\."),
        ([], "empty|has 0"),
        ([0, 1, None], "none missing"),
        (pd.Series([0, 1, pd.NA], dtype="Int64"), "none missing"),
        (pd.Series(["a", "b", None]), "none missing"),
        ([0.2, 0.9, 0.4], "made classes first"),
        (torch.randn(3, 2), "argmax"),
        ([0, 1, "1"], "has both"),
        (["0", "1", "1"], "Name the classes alike"),
        ([0, 1, -100], "padding"),
        (pd.Series([0, 1, 1], index=[2, 1, 0]), "same pandas index in different orders"),
    ],
)
def test_bad_columns_are_refused(predictions, message):
    labels = pd.Series([0, 1, 1])
    for call in (
        lambda: feature_calibration(labels, labels, predictions),
        lambda: agreement(labels, predictions, labels),
        lambda: distributional_gap((labels, labels), (labels, predictions)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_classes_that_never_meet_give_a_warning():
    with pytest.warns(UserWarning, match="named alike"):
        agreement(["cats", "dogs"], ["cats", "dogs"], ["cat", "dog"])


def test_binned_features_and_a_statistic_that_broadcasts():
    assert len(feature_calibration(pd.cut(pd.Series(FEATURES), 2), LABELS, LABELS).features) == 2
    side = LABELS, PREDICTIONS[:, None]
    with pytest.raises(ValueError, match="broadcast"):
        distributional_gap(side, side, statistic=np.not_equal)
