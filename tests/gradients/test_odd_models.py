from collections import Counter

import pytest

from tests.gradients.odd_models import try_model

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def test_no_generated_model_is_silently_wrong(pytestconfig):
    """`--odd-models 2000 -rP` makes it long, and prints the counts."""
    outcomes = [try_model(seed) for seed in range(pytestconfig.getoption("--odd-models"))]
    counts = Counter((one.is_independent, one.verdict) for one in outcomes)
    for (is_independent, verdict), count in sorted(counts.items()):
        print(f"{'independent' if is_independent else 'interacting'}, {verdict}: {count}")
    refused = [one.description for one in outcomes if one[:2] == (True, "refused")]
    print(*refused, sep="\n")
    assert [one.description for one in outcomes if one.verdict == "wrong"] == []
    assert len(refused) < 0.01 * counts[True, "right"], refused
    assert counts[False, "refused"] > 0
