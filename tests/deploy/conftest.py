import pytest


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    """These tests read as if no engine were installed. Each engine's own tests ask it."""
    monkeypatch.setattr("sglang_wavefill.deploy.ask_engine.find_spec", lambda _: None)
