import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "ops.py"
PROGRAM = """
import runpy, sys
for name in "composer llmfoundry transformers pydantic omegaconf yaml torch_xla numpy triton".split():
    sys.modules[name] = None  # importing it now fails
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_ops_script_passes_its_own_checks_with_nothing_but_torch(tmp_path):
    arguments = ["--device", "cpu", "--small", "--no-compile", "--rounds", "1"]
    command = [sys.executable, "-c", PROGRAM, SCRIPT, *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("| ours |") == 4
