"""YAMLs written for stock Foundry run with only their size, data and precision changed."""

import math
from pathlib import Path

import pytest

from foundry_ext import ComposerHFLlama, ComposerHFT5, train
from foundry_ext.config import load_config
from foundry_ext.errors import ConfigError
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.stand_ins import saved_model, saved_pairs, saved_shards

pytestmark = pytest.mark.slow

SMALL = [
    *("variables.max_seq_len=16", "global_train_batch_size=4", "max_duration=3ba", "scheduler.t_warmup=1ba"),
    "precision=fp32",
]
SMALL_MPT = ["model.d_model=32", "model.n_heads=2", "model.n_layers=2", "model.vocab_size=384"]


@pytest.mark.parametrize(
    ("name", "model_type", "wrapper"),
    [
        ("hf_t5", "t5", ComposerHFT5.__name__),
        ("hf_causal_lm", "llama", ComposerHFLlama.__name__),
        ("hf_causal_lm", "qwen2", "ComposerHFDecoder"),
        ("mpt_causal_lm", "llama", "ComposerMPTCausalLM"),
    ],
)
def test_a_foundry_yaml_trains(tmp_path, monkeypatch, capsys, name, model_type, wrapper):
    monkeypatch.chdir(tmp_path)
    data = saved_pairs(tmp_path) if name == "hf_t5" else saved_shards(tmp_path, 16)
    changes = [f"variables.model_name={saved_model(tmp_path, model_type)}", f"variables.data_local={data}"]
    with pytest.warns(UserWarning, match="fsdp_config.mixed_precision"):
        config = load_config(
            Path(__file__).parent / "foundry_yamls" / f"{name}.yaml",
            [*SMALL, *changes, *(SMALL_MPT if name == "mpt_causal_lm" else [])],
        )
    trainer = train(config)
    trainer.close()

    assert type(trainer.state.model).__name__ == wrapper
    (run,) = (tmp_path / "runs").iterdir()
    losses = step_metrics(run, "loss")
    assert len(losses) == 3 and all(abs(loss - math.log(359)) < 1.5 for loss in losses)
    assert abs(read_metrics(run)[-1]["eval_cross_entropy"] - math.log(359)) < 1.5
    assert (run / "hf" / "config.json").exists()
    console = capsys.readouterr().out
    assert all(f"step {step}/3" in console for step in (1, 2, 3))
    assert "lr-" in console  # lr_monitor's


@pytest.mark.parametrize(("key", "value"), [("z_loss", 1e-4), ("mimetic_init", True), ("flash_attn", "sdpa")])
def test_foundrys_models_name_an_option_that_only_ours_take(tmp_path, key, value):
    qwen2 = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(saved_model(tmp_path, "qwen2"))}
    with pytest.raises(ConfigError, match=f"takes no model.{key}.* hf_decoder"):
        train(tiny_config("llama", tmp_path, model=qwen2 | {"pretrained": False, key: value}))
    mpt = {"name": "mpt_causal_lm", "d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 384}
    with pytest.raises(ConfigError, match=f"takes no model.{key}"):
        train(tiny_config("llama", tmp_path, model=mpt | {key: value}, max_duration="1ba"))


def test_from_scratch_hf_causal_lm_is_foundrys_own(tmp_path):
    qwen2 = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(saved_model(tmp_path, "qwen2"))}
    trainer = train(tiny_config("llama", tmp_path, model=qwen2 | {"pretrained": False}, max_duration="1ba"))
    assert type(trainer.state.model).__name__ == "ComposerHFCausalLM"
    assert abs(step_metrics(tmp_path / "run", "loss")[0] - math.log(359)) < 1.5
