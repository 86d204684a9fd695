import sys

import pytest


@pytest.fixture(autouse=True)
def bind_gloo_to_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
