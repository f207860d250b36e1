import pytest


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """An empty folder of saved winners for each test."""
    monkeypatch.setenv("FLYDSL_AUTOTUNE_CACHE_DIR", str(tmp_path / "results"))
    monkeypatch.delenv("FLYDSL_AUTOTUNE", raising=False)
    monkeypatch.delenv("FLYDSL_AUTOTUNE_CONFIG_DIR", raising=False)
    return tmp_path / "results"
