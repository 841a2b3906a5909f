import socket

import pytest

from tests.support.texts import WORD_COUNT, numbered


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOUNDRY_EXT_CACHE", str(tmp_path / "token-cache"))
    return tmp_path / "token-cache"


@pytest.fixture
def book(tmp_path):
    """One document in which no word comes twice."""
    path = tmp_path / "book.txt"
    path.write_text(numbered(0, WORD_COUNT))
    return path


@pytest.fixture
def no_network(monkeypatch):
    """Fails the test afterwards, since libraries swallow the errors of requests that they can do without."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("this test allows no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture
def datasets_online(monkeypatch, no_network):
    """`datasets` as a user has it: offline, it would make no request whatever we did."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("datasets.load.get_session", lambda: pytest.fail("datasets made a request"))
