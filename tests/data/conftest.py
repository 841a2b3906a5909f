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
