"""Foundry is imported only for a run that needs one of its parts."""

import json
import subprocess
import sys

import pytest

from foundry_ext.commands.listing import shipped_yaml
from tests.support.runs import saved_corpus, saved_tokenizer, step_metrics

WITHOUT_FOUNDRY = """
import json, sys
sys.modules["llmfoundry"] = sys.modules["streaming"] = None  # importing either now fails
from foundry_ext.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
"""


@pytest.mark.slow
def test_each_family_trains_resumes_and_exports_with_foundry_blocked(tmp_path):
    commands = []
    for name in ("t5_tpu", "llama", "gemma"):
        run = [
            str(shipped_yaml(name)),
            f"variables.data={saved_corpus(tmp_path, documents=600)}",
            f"tokenizer.name={saved_tokenizer(tmp_path)}",
            f"run_dir={tmp_path / name}",
            *("device=cpu", "max_seq_len=32", "global_train_batch_size=4", "scheduler.t_warmup=1ba"),
            *("model.flavor=debug", "model.config_overrides=null", "callbacks.lr_monitor={}"),
        ]
        commands += [["check", *run], ["prepare", *run]]
        commands += [["train", *run, f"max_duration={steps}ba"] for steps in (1, 2)]
        commands.append(["export", str(tmp_path / name), str(tmp_path / name / "exported")])
    subprocess.run([sys.executable, "-c", WITHOUT_FOUNDRY, json.dumps(commands)], check=True)
    for name in ("t5_tpu", "llama", "gemma"):
        assert step_metrics(tmp_path / name, "step") == [1, 2]
        assert (tmp_path / name / "exported/model.safetensors").exists()
