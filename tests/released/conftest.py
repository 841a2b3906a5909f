import logging

import pytest

from .harness import copy_inputs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's working directory. Stored configs name their text and tokenizer relative to it."""
    copy_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOUNDRY_EXT_CACHE", str(tmp_path / "fresh-cache"))
    return tmp_path


@pytest.fixture(autouse=True)
def restored_logger():
    """A command takes the package's logger over, which would hide its records from later tests."""
    logger = logging.getLogger("foundry_ext")
    handlers, level, propagate = list(logger.handlers), logger.level, logger.propagate
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)
