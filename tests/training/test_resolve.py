"""A config is parsed once, and `train`, `check` and `prepare` read the same things from it."""

import dataclasses

import pytest
from transformers import GPT2Config

from foundry_ext import apply_to_train_specs, get_train_spec, train
from foundry_ext.checkpoint.load.changes import breaking_changes
from foundry_ext.commands.prepare import prepare
from foundry_ext.config import load_config, parse_config, without_secrets
from foundry_ext.config.model import ModelOptions
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.start import find_devices
from foundry_ext.training.resolve import resolve_run
from tests.support.checkpoints import saved_tensors
from tests.support.observing import train_with
from tests.support.runs import step_metrics, tiny_config
from tests.support.stand_ins import saved_model
from tests.support.tokenizers import tiny_tokenizer

DEFAULTS = {
    "model__z_loss": 0,
    "model__pretrained": False,
    "model__config_overrides": {},
    "model__adapt_vocab_for_denoising": False,
    "tokenizer__kwargs": {},
    "train_loader__drop_last": True,
    "train_loader__dataset__shuffle": True,
    "train_loader__dataset__shuffle_seed": 17,
    "train_loader__dataset__text_field": "text",
    "train_loader__dataset__eval_fraction": 0,
    "optimizer__betas": [0.9, 0.95],
    "optimizer__weight_decay": 1e-5,
    "scheduler__t_max": "1dur",
    "seed": 17,
}
CHANGES = {
    "model__z_loss": 1e-4,
    "train_loader__drop_last": False,
    "train_loader__dataset__shuffle": False,
    "train_loader__dataset__shuffle_seed": 1,
    "train_loader__dataset__eval_fraction": 0.1,
    "train_loader__dataset__max_seq_len": 16,
    "optimizer__betas": [0.9, 0.99],
    "scheduler__t_max": "10ba",
    "seed": 1,
}


def bare(tmp_path, **changes):
    return tiny_config("llama", tmp_path, model={"name": "hf_llama", "flavor": "debug"}, **changes)


def refused(saved, current):
    config = resolve_run(parse_config(current), find_devices).config
    return list(breaking_changes(without_secrets(parse_config(saved)), config))


def test_a_run_continues_after_its_defaults_are_written_out(tmp_path):
    train(bare(tmp_path, max_duration="2ba"))
    train(bare(tmp_path, **DEFAULTS))
    train(bare(tmp_path / "unbroken"))
    assert step_metrics(tmp_path / "run", "loss") == step_metrics(tmp_path / "unbroken/run", "loss")
    assert refused(bare(tmp_path, **DEFAULTS), bare(tmp_path)) == []


@pytest.mark.parametrize("key", CHANGES)
def test_a_value_other_than_the_default_is_still_a_change(tmp_path, key):
    plain, changed = bare(tmp_path), bare(tmp_path, **{key: CHANGES[key]})
    assert refused(plain, changed) == refused(changed, plain) == [key.replace("__", ".")]


@pytest.mark.parametrize("written", [{}, {"model__should_save_peft_only": True}])
def test_a_lora_checkpoint_holds_the_base_model_unless_the_config_says_otherwise(tmp_path, written):
    lora = {"r": 2, "target_modules": ["q_proj"]}
    config = parse_config(bare(tmp_path, max_duration="1ba", model__peft_config=lora, **written))
    train(config)
    has_base = any("embed_tokens" in name for name in saved_tensors(tmp_path / "run"))
    assert has_base == (not config.model.options.should_save_peft_only) == (not written)


def test_prepare_takes_the_tokenizer_of_the_spec_that_hf_causal_lm_picks(tmp_path, restored_specs):
    def with_a_word(section):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["quietly follows"])
        return tokenizer

    apply_to_train_specs(lambda spec: dataclasses.replace(spec, build_tokenizer_fn=with_a_word))
    model = {
        "name": "hf_causal_lm",
        "pretrained_model_name_or_path": str(saved_model(tmp_path, "llama")),
        "allow_embedding_resizing": True,
    }
    cache = tmp_path / "cache"
    config = tiny_config("llama", tmp_path, model=model, train_loader__dataset__cache_dir=str(cache))
    prepare(parse_config(config))
    prepared = set(cache.rglob("*"))
    train(config | {"max_duration": "1ba"})
    assert prepared and set(cache.rglob("*")) == prepared


def test_sections_are_typed_and_still_read_as_they_were_written():
    config = load_config("yamls/llama.yaml", ["model.z_loss='1e-3'"])
    assert isinstance(config.model.options, ModelOptions)
    assert config.model.options.z_loss == config.model["z_loss"] == 1e-3
    assert config.train_loader.options.dataset.text_field == "text"
    assert "text_field" not in config.train_loader["dataset"]
    assert parse_config(config) is config


def test_a_config_that_was_edited_after_parsing_is_parsed_again(tmp_path):
    config = parse_config(bare(tmp_path))
    config.train_loader["dataset"]["max_seq_len"] = 16
    assert parse_config(config).train_loader.options.dataset.max_seq_len == 16
    config.model["z_los"] = 1
    with pytest.raises(ConfigError, match="Did you mean 'z_loss'"):
        train(config)


def test_a_plugin_may_edit_its_section_and_pass_it_on(tmp_path):
    default = get_train_spec("hf_llama").build_dataloader_fn

    def shorter_rows(section, tokenizer, context):
        section["dataset"]["max_seq_len"] = 16
        return default(section, tokenizer, context)

    trainer = train_with(bare(tmp_path, max_duration="1ba"), build_dataloader_fn=shorter_rows)
    assert trainer.state.step_record["tokens"] == 8 * 16


def test_a_model_that_ignores_sequence_ids_is_not_given_shared_rows(tmp_path):
    def resolved(model, **changes):
        return resolve_run(parse_config(tiny_config("llama", tmp_path, model=model, **changes)), find_devices)

    GPT2Config().save_pretrained(tmp_path / "gpt2")
    pretrained = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(tmp_path / "gpt2")}
    foundrys = pretrained | {"pretrained": False}
    packed = {"name": "finetuning", "dataset": {"path": "pairs.jsonl", "packing": True}}
    assert resolved(pretrained, eval_loader=packed).spec.name == "hf_decoder"
    with pytest.raises(ConfigError, match=r"eval_loader\.dataset\.packing.*hf_decoder"):
        resolved(foundrys, eval_loader=packed)
    with pytest.raises(ConfigError, match=r"train_loader\.dataset\.mask_documents.*hf_decoder"):
        resolved(foundrys, train_loader__dataset__mask_documents=True)
    with pytest.raises(ConfigError, match="attn_uses_sequence_id"):
        resolved({"name": "mpt_causal_lm"}, train_loader=packed)
    apart = {"name": "mpt_causal_lm", "attn_config": {"attn_uses_sequence_id": True}}
    assert resolved(apart, train_loader=packed).spec.name == "mpt_causal_lm"
