import runpy
import sys

import pytest

from tests.support.docs import ROOT

SCRIPT = str(ROOT / "scripts/check_python.py")


def test_this_python_is_accepted():
    assert "remedy" in runpy.run_path(SCRIPT)


def test_another_version_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    with pytest.raises(SystemExit, match=r"needs 3\.11.*make PYTHON="):
        runpy.run_path(SCRIPT)


def test_a_python_without_its_shared_library_is_refused(monkeypatch):
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: 0)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(SystemExit, match="no shared libpython"):
        runpy.run_path(SCRIPT)
