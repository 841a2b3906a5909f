import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_the_yamls(tmp_path):
    source = tmp_path / "source"  # a copy, so that no earlier build's list of files is reused
    for folder in ("foundry_ext", "yamls"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for file in ("setup.py", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)

    [wheel] = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"foundry_ext/{name.removeprefix('foundry_ext/')}" for name in expected}
    assert {"foundry_ext/py.typed", "foundry_ext/yamls/t5_tpu.yaml"} <= shipped
