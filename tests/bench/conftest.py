import pytest

from bench import timing


@pytest.fixture
def no_clock(monkeypatch):
    monkeypatch.setattr(timing, "once", lambda run, device: (run(), 1.0)[1])
