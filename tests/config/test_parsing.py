import copy
import dataclasses
import importlib.util
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from foundry_ext.config import RunConfig, parse_config
from foundry_ext.config.environment import check_environment
from foundry_ext.errors import ConfigError
from tests.support.configs import VALID, load, mistakes


def test_all_mistakes_come_at_once_with_key_line_and_nearest_name(tmp_path):
    text = (
        VALID.replace("z_loss", "zloss")
        .replace("debug", "v1_1-bse")
        .replace("shuffle", "shufle")
        .replace("0.0003", "-1")
        .replace("cosine_with", "cosin_with")
        .replace("max_duration", "max_duraton")
        .replace("size: 1000", "size: 2.5")
    ) + "precision: bf16\ntensor: 2\ncallbacks:\n  speed_monitor: {}\n  generate: {}\n"
    assert mistakes(tmp_path, text) == [
        "run.yaml:5: model.flavor: hf_t5 has no flavor 'v1_1-bse'. Did you mean 'v1_1-base'?",
        "run.yaml:6: model.zloss: unknown key. Did you mean 'z_loss'?",
        "run.yaml:14: train_loader.dataset.shufle: unknown key. Did you mean 'shuffle'?",
        "run.yaml:17: optimizer.lr: expected at least 0, but found -1.",
        "run.yaml:19: scheduler.name: unknown scheduler 'cosin_with_warmup'. "
        "Did you mean 'cosine_with_warmup'?",
        "run.yaml:22: max_duraton: unknown key. Did you mean 'max_duration'?",
        "run.yaml:23: global_train_batch_size: expected a whole number, but found 2.5.",
        "run.yaml:24: precision: expected 'fp32', 'amp_bf16', 'amp_fp16' or 'amp_fp8', but found 'bf16'. "
        "Did you mean 'amp_bf16'?",
        "run.yaml:25: tensor: unknown key here. Did you mean 'parallelism.tensor'?",
        "run.yaml:28: callbacks.generate: unknown callback 'generate'. Did you mean 'generate_callback'?",
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=true", "seed: expected a whole number, but found true."),
        ("max_seq_len=0", "max_seq_len: expected at least 2, but found 0."),
        ("max_duration=10steps", "max_duration: expected a time such as 1000ba"),
        ("max_duration=0.5ba", "max_duration: expected a time such as 1000ba"),
        ("max_duration=1dur", "max_duration: expected a length above zero"),
        ("scheduler.t_warmup=100", "expected a time with its unit, such as 100ba"),
        ("optimizer.lr=.nan", "optimizer.lr: expected a number"),
        ("optimizer.betas=[0.9]", "optimizer.betas.1: the list is too short."),
        ("optimizer=adamw", "optimizer: expected a block of `key: value` lines, but found 'adamw'."),
        ("optimizer.name=null", "optimizer.name: required"),
        ("tokenizer.kwarg={}", "tokenizer.kwarg: unknown key. Did you mean 'kwargs'?"),
        ("model.z_loss=-1", "model.z_loss: expected at least 0"),
        ("model.flavor=null", "model: give pretrained_model_name_or_path, or a flavor (debug, "),
        ("optimizer.beta=[0.9, 0.9]", "optimizer.beta: unknown key. Did you mean 'betas'?"),
        ("optimizer={name: clip_lion, lr: -1}", "optimizer.lr: expected at least 0"),
        ("parallelism.shard=0", "parallelism.shard: expected 1 or more, or -1"),
        ("activation_checkpointing=some", "expected true, false, selective, or n for every n-th block"),
        ("device_train_microbatch_size=0", "expected at least 1 or 'auto', but found 0"),
        ("icl_tasks=true", "icl_tasks: expected a list or text, but found true."),
        ("data_local=here", "Values of your own go under `variables`."),
        ("algorithms.gradient_clipping.clipping_type=norm", "clipping_threshold: required, but not set."),
        ("callbacks.lr_monitor=true", "callbacks.lr_monitor: expected a block"),
        ("eval_loader=[{name: text, dataset: {path: a}}]", "eval_loader.0.label: required"),
        ("train_loader.dataset={path: null, streams: {a: {local: b, repet: 2}}}", "Did you mean 'repeat'?"),
    ],
)
def test_one_mistake_gets_one_message(tmp_path, override, expected):
    (message,) = mistakes(tmp_path, VALID, override)
    assert expected in message


def test_exactly_eight_keys_are_required():
    with pytest.raises(ConfigError) as caught:
        parse_config({})
    assert {line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]} == {
        *("model", "tokenizer", "train_loader", "optimizer", "scheduler"),
        *("max_seq_len", "max_duration", "global_train_batch_size"),
    }


@pytest.mark.parametrize("make", [dict, OmegaConf.create])
def test_a_mapping_parses_like_its_file_and_is_left_alone(tmp_path, make):
    mapping = make(yaml.safe_load(VALID.replace("0.0003", "'3e-4'")))
    before = copy.deepcopy(mapping)
    assert parse_config(mapping) == load(tmp_path)
    assert repr(mapping) == repr(before)


def test_a_config_survives_being_saved(tmp_path):
    extra = {
        "run_dir": Path("runs/a"),
        "parallelism": {"replicate": -1},
        "activation_checkpointing": 2,
        "metadata": {"price": r"\${5}", "escaped": r"a\\\${b}"},
        "eval_loader": [{"label": "a", "name": "text", "dataset": {"path": "a.txt"}}],
    }
    config = parse_config({**yaml.safe_load(VALID), **extra})
    again = load(tmp_path, yaml.safe_dump(config.to_dict()))
    assert again == config
    assert again.model_fields_set == config.model_fields_set
    assert "seed" not in again.model_fields_set
    assert again.metadata == {"price": "${5}", "escaped": r"a\${b}"}
    assert (again.parallelism.replicate, again.parallelism.shard) == (-1, 1)
    assert (again.eval_loader, again.eval_loaders) == (None, extra["eval_loader"])


def test_foundrys_keys_keep_their_defaults_unless_the_run_decides():
    from llmfoundry.utils.config_utils import TrainConfig

    defaults = {field.name: field.default for field in dataclasses.fields(TrainConfig)}
    ours = RunConfig.model_fields
    assert {
        name for name in defaults if not ours[name].is_required() and ours[name].default != defaults[name]
    } == {
        *("precision", "device_train_microbatch_size", "device_eval_batch_size", "autoresume"),
        *("python_log_level", "n_gpus", "device_train_batch_size", "device_train_grad_accum"),
    }


def test_what_the_machine_lacks_is_named_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "corpus").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    changes = ("device=xla", "model.peft_config={r: 2}", "train_loader.dataset.path=corpsu")
    config = load(tmp_path, VALID, *changes, "loggers.tensorboard={}")
    with pytest.raises(ConfigError) as caught:
        check_environment(config)
    for expected in ("install xla", "install peft", "install tensorboard", "mean 'corpus'?"):
        assert expected in str(caught.value)
