import pytest

import gengap_fast as gf
from tests.reporting.pages import Page


@pytest.fixture
def written(tmp_path):
    return lambda *args, **options: Page(gf.report(*args, path=tmp_path / "r.html", **options).path)
