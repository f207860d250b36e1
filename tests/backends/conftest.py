import pytest


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("FLYDSL_CHECK", "1")
