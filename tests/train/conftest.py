import pytest


@pytest.fixture(autouse=True)
def compose_once(monkeypatch):
    """Hydra composes each config one more time, only to read `hydra.mode`, which no config here sets."""
    monkeypatch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)
