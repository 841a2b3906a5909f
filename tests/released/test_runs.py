"""Run folders that 0.1.0 left when SIGTERM stopped it. The figures are those of its unbroken runs."""

from pathlib import Path

import pytest
import yaml

from foundry_ext import train

from .cases import RUNS, STOPPED_AT
from .harness import assert_same_metrics, command, copy_run, exported_weights, metrics, recorded

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_continues_from_its_own_config(name):
    run = copy_run(name)
    before = (run / "metrics.jsonl").read_text()
    trainer = train(yaml.safe_load((run / "config.yaml").read_text()))
    # Starting again would give the same losses, but not the same step_seconds.
    assert (run / "metrics.jsonl").read_text().startswith(before)
    # An optimizer whose saved state isn't found moves the losses from the second new step on.
    assert_same_metrics(metrics(run), recorded("runs")[name])
    assert trainer.state.step_record["step"] == 7
    assert (run / "report.png").exists() and any((run / "hf").glob("*.safetensors"))
    if "callbacks" in RUNS[name]:
        callbacks = {type(each).__name__: each for each in trainer.state.callbacks}
        assert {"SpeedMonitor", "LRMonitor"} <= set(callbacks)
        assert callbacks["Counter"].steps == [1, 2, 3, 4, 5, 6, 7]


def test_the_train_command_takes_a_stored_checkpoint_as_load_path():
    run = copy_run("t5-adafactor")
    assert command("train", run / "config.yaml", "run_dir=runs/new", f"load_path={run}") == 0
    assert_same_metrics(metrics("runs/new"), recorded("runs")["t5-adafactor"][STOPPED_AT:])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_exports(name):
    flags = ["--merge-lora"] if "peft_config" in RUNS[name]["model"] else []
    assert command("export", copy_run(name), "out", "--dtype", "float32", *flags) == 0
    assert exported_weights("out") == pytest.approx(recorded("exports")[name], rel=1e-6)


def test_stored_runs_are_drawn():
    assert command("report", copy_run("llama-adamw"), copy_run("t5-adafactor"), "--output", "both.png") == 0
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")
