"""Where LLM Foundry is missing, our parts work, and a config that needs it gets the command that adds it."""

import re
import sys

import pytest

from foundry_ext import foundry, train
from foundry_ext.errors import ConfigError
from tests.support.runs import step_metrics, tiny_config


@pytest.fixture(autouse=True)
def no_foundry(monkeypatch):
    """Importing Foundry fails, and so does importing our modules that have imported it already."""
    for name in list(sys.modules):
        if name.startswith("foundry_ext.foundry."):
            monkeypatch.delitem(sys.modules, name)
            monkeypatch.delattr(name, raising=False)
        elif name.startswith("llmfoundry."):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "llmfoundry", None)


def test_our_parts_and_composers_train(tmp_path):
    parts = {
        "callbacks": {"speed_monitor": {}, "nan_monitor": {}},
        "loggers": {"inmemory": {}},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1}},
    }
    train(tiny_config("llama", tmp_path, max_duration="1ba", **parts))
    assert len(step_metrics(tmp_path / "run", "loss")) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"name": "mpt_causal_lm"}}, "the model 'mpt_causal_lm'"),
        ({"optimizer": {"name": "decoupled_lionw"}}, "optimizer.name: the optimizer 'decoupled_lionw'"),
        ({"callbacks": {"scheduled_gc": {"batch_interval": 1}}}, "the callback 'scheduled_gc'"),
        ({"callbacks": {"hf_checkpointer": {}}}, "the callback 'hf_checkpointer'"),
        ({"callbacks": {"xyz": {}}}, "no callback called 'xyz' here. Any other callback"),
        ({"model__name": "hf_lama"}, "Did you mean 'hf_llama'? Any other model"),
        ({"eval_loader": {"name": "finetuning", "dataset": {"local": "a"}}}, "over MDS shards"),
        ({"icl_tasks": "tasks.yaml"}, "icl_tasks: in-context evaluation"),
        ({"tokenizer": {"name": "tiktoken"}}, "tiktoken"),
        ({"model__additional_eval_metrics": ["token_accuracy"]}, "metric 'token_accuracy'"),
        ({"code_paths": ["plugin.py"]}, "plugin.py"),
    ],
)
def test_a_part_of_foundrys_gets_the_install_command(tmp_path, monkeypatch, changes, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin.py").write_text("from llmfoundry import registry")
    with pytest.raises(ConfigError, match=re.escape(f"{cause} needs LLM Foundry")) as caught:
        train(tiny_config("llama", tmp_path, **changes))
    assert str(caught.value).endswith(foundry.INSTALL_COMMAND)
