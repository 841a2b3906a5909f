"""The command line, in fresh interpreters: most of these tests are about what it doesn't import."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from foundry_ext.commands.listing import shipped_yaml, shipped_yamls
from foundry_ext.config import load_config
from foundry_ext.errors import ConfigError
from tests.support.configs import VALID
from tests.support.processes import start_process
from tests.support.runs import tiny_config

ROOT = Path(__file__).parents[1]
REFUSING_TORCH = """
import sys
sys.modules["torch"] = None  # any import of it now fails
from foundry_ext.cli import main
sys.exit(main())
"""


def without_torch(*words, cwd=ROOT):
    command = [sys.executable, "-c", REFUSING_TORCH, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )


@pytest.fixture
def misspelt(tmp_path):
    (tmp_path / "run.yaml").write_text(VALID.replace("shuffle", "shufle"))
    return tmp_path / "run.yaml"


def test_help_names_every_command():
    result = without_torch("--help")
    assert result.returncode == 0
    assert all(
        f" {name} " in result.stdout for name in ("train", "check", "prepare", "export", "report", "list")
    )


@pytest.mark.parametrize("command", ["train", "check", "prepare"])
def test_a_mistake_is_one_line_and_needs_no_torch(misspelt, command):
    result = without_torch(command, "run.yaml", cwd=misspelt.parent)
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr
        == "error: run.yaml:14: train_loader.dataset.shufle: unknown key. Did you mean 'shuffle'?\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "train_loader.dataset.path=nowhere/"], "nothing matches 'nowhere/'"),
        (["train", "train_loader.dataset.path=\x1b[2J/"], "\\x1b"),
        (["check", "--hardware", "v5x"], "--hardware: 'v5x' isn't known"),
        (["check", "--devices", "3", "parallelism.tensor=2"], "doesn't fill the run's 3 devices"),
    ],
)
def test_other_mistakes_need_no_torch_either(tmp_path, words, message):
    (tmp_path / "run.yaml").write_text(VALID)
    result = without_torch(words[0], tmp_path / "run.yaml", *words[1:])
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr


def test_list_shows_what_is_shipped_and_prints_it():
    overview = without_torch("list").stdout
    assert all(f" {name} " in overview for name in ("hf_t5", "hf_gemma", "t5_tpu", "recipes/ul2"))
    assert "3.1-8b" in overview
    assert without_torch("list", "ul2").stdout == (ROOT / "yamls/recipes/ul2.yaml").read_text()
    with pytest.raises(ConfigError, match="Did you mean 't5_tpu'"):
        shipped_yaml("t5-tpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", shipped_yamls())
def test_every_shipped_yaml_is_valid(name):
    assert load_config(shipped_yaml(name)).run_name


def test_to_fsdp2_says_what_it_did(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "fsdp_config:\n  fsdp_sharding_strategy: 1\n  fsdp_use_orig_params: true\n"
    )
    first, second = (
        without_torch("to-fsdp2", "--config_file", "a.yaml", "--overwrite", cwd=tmp_path) for _ in "12"
    )
    assert first.stderr == "Wrote a.yaml\nwarning: Dropped fsdp_use_orig_params (removed in FSDP2).\n"
    assert "already at version 2" in second.stderr
    assert (first.returncode, second.returncode) == (0, 0)


@pytest.mark.slow
def test_report_needs_no_torch(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    assert without_torch("report", ".", cwd=tmp_path).stdout.endswith("2.0000\nWrote report.png\n")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def run_main(output, module, words):
    """A command's `main`, with all that it and its children print sent to a file."""
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.argv = [module, *map(str, words)]
    sys.exit(__import__(module, fromlist=["main"]).main())


def printed_by(tmp_path, module, *words):
    process = start_process(run_main, tmp_path / "output", module, words, env={"PYTHONPATH": str(ROOT)})
    process.join(300)
    return process.exitcode, (tmp_path / "output").read_text()


def plan_in_ascii(output, file):
    sys.stdout.reconfigure(encoding="ascii")
    run_main(output, "foundry_ext.cli", ["check", file])


@pytest.mark.slow
def test_output_survives_a_locale_without_its_signs(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tiny_config("t5", tmp_path)))
    process = start_process(plan_in_ascii, tmp_path / "output", tmp_path / "run.yaml")
    process.join(300)
    assert process.exitcode == 0
    assert "8 rows of 32 ? 8 tokens" in (tmp_path / "output").read_text()


@pytest.mark.slow
def test_under_the_launcher_several_ranks_give_one_message(tmp_path, misspelt):
    code, output = printed_by(tmp_path, "composer.cli.launcher", "-n", 3, ROOT / "scripts/train.py", misspelt)
    assert code == 1
    assert output.count("Did you mean 'shuffle'?") == 1
    assert "Traceback" not in output and len(output.splitlines()) <= 6


@pytest.mark.slow
def test_a_run_prints_its_own_lines_and_real_warnings_only(tmp_path):
    config = tiny_config("llama", tmp_path, scheduler__t_warmup="1ba", callbacks={"memory_monitor": {}})
    config["train_loader"]["dataset"]["eval_fraction"] = 0.1
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    code, output = printed_by(tmp_path, "foundry_ext.cli", "train", tmp_path / "run.yaml")

    assert code == 0
    lines = output.splitlines()
    (warning,) = (line for line in lines if line.startswith("warning: "))
    assert "memory monitor only works on CUDA" in warning
    ours = {"Attention", "Tokenising", "Model", "Data", "Devices", "Batch", "Folder", "step", "eval", "Saved"}
    assert {line.split()[0] for line in lines[:-3] if line != warning} <= ours
    assert [Path(line.split()[-1]).name for line in lines[-3:]] == ["metrics.jsonl", "hf", "report.png"]
    assert "\r" not in output
