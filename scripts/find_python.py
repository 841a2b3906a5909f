"""Prints a Python that suits foundry-ext: one of this machine's, or else conda-forge's, put in `.python`.

It runs on any Python from 3.8, such as the 3.10 of a new TPU VM.
"""

import asyncio
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

CHECK = Path(__file__).with_name("check_python.py")
FOLDER = Path(".python").resolve()
FETCHED = FOLDER / "env/bin/python"


def suits(python: object) -> bool:
    path = shutil.which(str(python)) or ""
    # Debian leaves out ensurepip, without which `venv` fails.
    commands = ([path, str(CHECK), *sys.argv[1:]], [path, "-c", "import ensurepip"])
    return bool(path) and all(subprocess.run(each, capture_output=True).returncode == 0 for each in commands)


def fetch() -> Path:
    print(f"No suitable Python here: installing conda-forge's 3.11 in {FOLDER}", file=sys.stderr)
    tools = str(FOLDER / "tools")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--upgrade",
        "--target",
        tools,
        "py-rattler==0.14.0",
    ]
    if subprocess.run(pip, stdout=sys.stderr).returncode:
        sys.exit("That needs pip and a connection. Or install Python 3.11, and run: make PYTHON=/path/to/it")
    sys.path.insert(0, tools)
    rattler = importlib.import_module("rattler")

    async def install() -> None:
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], ["python 3.11.*"], virtual_packages=system)
        await rattler.install(records, FOLDER / "env", show_progress=False)

    asyncio.run(install())
    return FETCHED


if __name__ == "__main__":
    print(
        next(filter(suits, (FETCHED, "python3.11", "python3", "python3.12", "python3.13")), None) or fetch()
    )
