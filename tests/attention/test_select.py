import enum
import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from omegaconf import OmegaConf

from foundry_ext import configure_attn_implementation, print_attn_implementation
from foundry_ext.attention import select
from foundry_ext.errors import ConfigError
from tests.support.attention import tiny_hf_config


class InternLM2Config(transformers.PretrainedConfig):
    model_type = "internlm2"


def chosen(config, setting, is_trainable=True):
    configure_attn_implementation(config, SimpleNamespace(flash_attn=setting), is_trainable)
    return config._attn_implementation


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(select, "is_flash_attn_2_available", lambda: True)


@pytest.mark.parametrize(
    ("family", "changes", "backend"),
    [
        ("llama", {}, "sdpa"),
        ("gemma", {}, "sdpa"),
        ("gemma2", {}, "blockwise"),
        ("gemma3_text", {}, "sdpa"),
        ("qwen2", {}, "sdpa"),
        ("t5", {}, "blockwise"),
        ("bloom", {}, "eager"),
    ],
)
def test_auto_is_exact(family, changes, backend):
    assert chosen(tiny_hf_config(family, **changes), "auto") == backend


@pytest.mark.parametrize(
    ("setting", "backend"),
    [
        ("disabled", "eager"),
        ("eager", "eager"),
        ("sdpa", "sdpa"),
        ("fa2", "flash_attention_2"),
        ("flash_attention_2", "flash_attention_2"),
        ("flex_attention", "flex_attention"),
    ],
)
def test_an_available_choice_is_honoured(setting, backend, gpu):
    assert chosen(tiny_hf_config("llama"), setting) == backend


def test_gemma_2_without_its_cap_still_gets_a_fast_backend():
    assert chosen(tiny_hf_config("gemma2", attn_logit_softcapping=None), "auto") in ("blockwise", "sdpa")


def test_the_setting_may_be_a_key_an_attribute_or_an_enum():
    member = enum.Enum("Setting", {"OFF": "disabled"}).OFF
    mapping = {"flash_attn": "disabled"}
    for arguments in (mapping, OmegaConf.create(mapping), SimpleNamespace(flash_attn=member)):
        config = tiny_hf_config("llama", attn_implementation="sdpa")
        configure_attn_implementation(config, arguments, is_trainable=False)
        assert config._attn_implementation == "eager"


@pytest.mark.parametrize("setting", ["fa3", "SDPA", "", True, None, ["sdpa"]])
def test_anything_else_is_refused(setting):
    with pytest.raises(ConfigError, match="Choose one of: auto, disabled, sdpa, fa2"):
        chosen(tiny_hf_config("llama"), setting)


def test_sdpa_for_a_soft_capped_model_is_honoured_with_a_warning():
    with pytest.warns(UserWarning, match="soft-cap"):
        assert chosen(tiny_hf_config("gemma2"), "sdpa") == "sdpa"


def test_flex_attention_gives_way_where_it_would_lose_dropout(gpu):
    with pytest.warns(UserWarning, match="no dropout.*Using sdpa"):
        assert chosen(tiny_hf_config("llama", attention_dropout=0.1), "flex_attention") == "sdpa"


def test_losing_dropout_is_no_loss_to_a_model_that_is_not_trained(gpu):
    config = tiny_hf_config("llama", attention_dropout=0.1)
    assert chosen(config, "flex_attention", is_trainable=False) == "flex_attention"


@pytest.mark.parametrize(
    ("family", "setting", "reason", "backend"),
    [
        ("llama", "fa2", "CUDA", "sdpa"),
        ("llama", "flex_attention", "CUDA", "sdpa"),
        ("gemma2", "fa2", "CUDA", "blockwise"),
        ("bloom", "sdpa", "for bloom models", "eager"),
    ],
)
def test_an_unavailable_choice_warns_and_falls_back(family, setting, reason, backend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match=f"{reason}.*Using {backend}"):
        assert chosen(tiny_hf_config(family), setting) == backend


def test_fa2_names_the_missing_package(gpu, monkeypatch):
    monkeypatch.setattr(select, "is_flash_attn_2_available", lambda: False)
    with pytest.warns(UserWarning, match="flash-attn package"):
        assert chosen(tiny_hf_config("llama"), "fa2") == "sdpa"


def test_internlm2_keeps_the_setting_in_its_own_attribute(caplog):
    config = InternLM2Config()
    assert chosen(config, "sdpa") is None
    assert config.attn_implementation == "sdpa"
    with caplog.at_level(logging.INFO, "foundry_ext"):
        print_attn_implementation(config)
    assert "Attention backend: sdpa" in caplog.text


def test_print_names_the_fallback_and_not_the_request(caplog):
    config = tiny_hf_config("t5")
    with pytest.warns(UserWarning):
        chosen(config, "fa2")
    with caplog.at_level(logging.INFO, "foundry_ext"):
        print_attn_implementation(config)
    assert "Attention backend: blockwise" in caplog.text
