import pytest

from gengap_fast.gradients.capture import capture


@pytest.fixture
def looped(monkeypatch):
    """The names of the parameters that take the fallback."""
    names, loop = set(), capture.looped_gradients

    def spy(parameters, *rest):
        names.update(parameters)
        return loop(parameters, *rest)

    monkeypatch.setattr(capture, "looped_gradients", spy)
    return names


@pytest.fixture
def no_fallback(monkeypatch):
    def refuse(parameters, *rest):
        raise AssertionError(f"on the fallback: {list(parameters)}")

    monkeypatch.setattr(capture, "looped_gradients", refuse)
