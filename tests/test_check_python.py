import runpy
import sys

import pytest

from tests.support.docs import ROOT

SCRIPT = str(ROOT / "scripts/check_python.py")


@pytest.mark.xla
def test_this_python_is_accepted():
    assert "remedy" in runpy.run_path(SCRIPT)


def test_another_version_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    with pytest.raises(SystemExit, match=r"needs 3\.11.*make PYTHON="):
        runpy.run_path(SCRIPT)


@pytest.mark.xla
def test_a_python_without_its_shared_library_is_refused(monkeypatch):
    monkeypatch.setattr("sys.base_prefix", "/nowhere")
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(SystemExit, match="no shared libpython"):
        runpy.run_path(SCRIPT)


def test_a_suitable_python_is_found_before_one_is_fetched(tmp_path, monkeypatch, capsys):
    (tmp_path / "python3.11").write_text("#!/bin/sh\nexit 1\n")  # as check_python.py does on an unfit one
    (tmp_path / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    for name in ("python3.11", "python3"):
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["find_python.py", "--no-xla"])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "scripts/find_python.py"), run_name="__main__")
    assert capsys.readouterr().out == "python3\n"
