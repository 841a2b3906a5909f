import copy
import logging

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foundry_ext.errors import ConfigError
from foundry_ext.models.configs import read_config
from foundry_ext.models.overrides import ROPE_KEYS, apply_overrides
from tests.support.wrappers import ARCHITECTURES, ONE_PER_FAMILY, build

YARN = {"rope_type": "yarn", "factor": 4, "beta_fast": 16}


@pytest.mark.parametrize("architecture", ONE_PER_FAMILY)
def test_an_unknown_key_is_refused_with_the_nearest_name(architecture):
    with pytest.raises(ConfigError, match=r"vocab_sise.*Did you mean 'vocab_size'"):
        build(architecture, overrides={"vocab_sise": 512})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scaling": {**YARN, "beta_fats": 1}}, "Did you mean 'beta_fast'"),
        (
            {"rope_scaling": {"rope_type": "linear", "factor": 2, "beta_fast": 1}},
            "beta_fast is not a setting",
        ),
        ({"rope_scaling": {"rope_type": "linear"}}, "also needs factor"),
        ({"rope_scaling": {"factor": 2}}, "rope_type must be one of"),
        ({"rope_scaling": 2}, "must be a mapping"),
        ({"hidden_size": "wide"}, "must be a number"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"attn_implementation": "sdpa"}, "model.flash_attn"),
        ({"architectures": [object()]}, "not JSON serializable"),
    ],
)
def test_a_bad_override_says_what_is_wrong(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build("llama", overrides=overrides)


def test_nested_mappings_merge():
    config = AutoConfig.for_model(
        "t5", task_specific_params={"summary": {"beams": 4, "length": 9}, "other": {}}
    )
    merged = apply_overrides(config, {"task_specific_params": {"summary": {"beams": 2}}})
    assert merged.task_specific_params == {"summary": {"beams": 2, "length": 9}, "other": {}}
    assert config.task_specific_params["summary"]["beams"] == 4
    with pytest.raises(ConfigError, match=r"summary\.beam is not.*'beams'"):
        apply_overrides(config, {"task_specific_params": {"summary": {"beam": 2}}})


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "t5"])
def test_rope_scaling_goes_from_null_to_a_mapping_and_back(architecture, tmp_path):
    def frequencies(wrapper):
        buffers = dict(wrapper.model.model.rotary_emb.named_buffers())
        return buffers.get("full_attention_inv_freq", buffers.get("inv_freq"))

    unscaled = build(architecture)
    scaled = build(architecture, overrides={"rope_scaling": {"type": "linear", "factor": 4}})
    assert torch.allclose(frequencies(scaled), frequencies(unscaled) / 4)

    scaled.config.save_pretrained(tmp_path)
    saved = {"pretrained_model_name_or_path": str(tmp_path), "pretrained": False}
    halved = build(architecture, overrides={"rope_scaling": {"factor": 2}}, **saved)
    assert torch.allclose(frequencies(halved), frequencies(unscaled) / 2)
    assert torch.equal(
        frequencies(build(architecture, overrides={"rope_scaling": None}, **saved)), frequencies(unscaled)
    )
    yarn = build(architecture, overrides={"rope_scaling": YARN}, **saved)
    rope = yarn.config.rope_parameters
    assert rope.get("full_attention", rope).items() >= YARN.items()


def test_our_table_of_rope_keys_is_the_librarys(monkeypatch):
    assert ROPE_KEYS.keys() == {"default", *ROPE_INIT_FUNCTIONS}

    class Checked(Exception):
        pass

    def report_keys(rope_type, received, required, optional_keys=(), ignore_keys=None):
        raise Checked({*required, *optional_keys} - {"rope_type", "rope_theta", "partial_rotary_factor"})

    config = LlamaConfig()
    monkeypatch.setattr(LlamaConfig, "_check_received_keys", staticmethod(report_keys))
    for rope_type, (required, optional) in ROPE_KEYS.items():
        config.rope_parameters = {"rope_type": rope_type}
        with pytest.raises(Checked) as caught:
            config.validate_rope()
        assert caught.value.args == ({*required, *optional},)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"rope_theta": 50, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}}),
        ("gemma3_text", {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("gemma3_text", {"rope_local_base_freq": 9.0, "sliding_window_pattern": 3, "num_hidden_layers": 7}),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_theta": 9.0}}}),
        ("gemma2", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}),
        ("olmo3", {"rope_theta": 50.0}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50.0}),
    ],
)
def test_old_and_new_names_mean_what_they_mean_to_the_constructor(model_type, overrides):
    config = apply_overrides(AutoConfig.for_model(model_type), overrides)
    expected = AutoConfig.for_model(model_type, **copy.deepcopy(overrides))
    assert config.rope_parameters == expected.rope_parameters
    assert vars(config).get("layer_types") == vars(expected).get("layer_types")


def test_a_whole_number_serves_for_a_float():
    config = apply_overrides(AutoConfig.for_model("gemma3_text"), {"final_logit_softcapping": 30})
    assert config.final_logit_softcapping == 30


@pytest.mark.parametrize(
    ("fields", "overrides", "expected"),
    [
        ({"model_type": "llama"}, {"hidden_size": 1024}, {"head_dim": 32}),
        ({"model_type": "llama"}, {"num_attention_heads": 8}, {"head_dim": 512, "num_key_value_heads": 8}),
        ({"model_type": "t5"}, {"num_layers": 2}, {"num_decoder_layers": 2}),
        ({"model_type": "t5"}, {"num_hidden_layers": 2}, {"num_decoder_layers": 2}),
        (
            {"model_type": "t5"},
            {"feed_forward_proj": "gated-gelu"},
            {"dense_act_fn": "gelu_new", "is_gated_act": True},
        ),
        (
            {"model_type": "t5", "feed_forward_proj": "gated-silu"},
            {"feed_forward_proj": "relu"},
            {"is_gated_act": False},
        ),
    ],
)
def test_derived_fields_follow_their_source_and_are_reported(fields, overrides, expected, caplog):
    with caplog.at_level(logging.INFO, "foundry_ext"):
        config = apply_overrides(read_config(fields), overrides)
    assert {name: getattr(config, name) for name in expected} == expected
    assert all(name in caplog.text for name in expected)


@pytest.mark.parametrize(
    ("fields", "overrides", "kept"),
    [
        ({"model_type": "llama"}, {"hidden_size": 1024, "head_dim": 128}, {"head_dim": 128}),
        ({"model_type": "llama", "head_dim": 48}, {"hidden_size": 1024}, {"head_dim": 48}),
        ({"model_type": "t5", "num_decoder_layers": 1}, {"num_layers": 2}, {"num_decoder_layers": 1}),
        (
            {"model_type": "gemma2", "tie_word_embeddings": False},
            {"hidden_size": 64},
            {"tie_word_embeddings": False},
        ),
    ],
)
def test_a_field_that_was_set_explicitly_stays(fields, overrides, kept):
    config = apply_overrides(read_config(fields), overrides)
    assert {name: getattr(config, name) for name in kept} == kept


@pytest.mark.parametrize("model_type", ["t5", "llama", "gemma", "gemma2", "gemma3_text", "dbrx"])
def test_an_override_changes_nothing_else(model_type):
    config = read_config({"model_type": model_type, "custom_field": [1, 2], "pad_token_id": 7})
    before = copy.deepcopy(config.to_dict())
    assert apply_overrides(config, {"vocab_size": 99}).to_dict() == {**before, "vocab_size": 99}
    assert config.to_dict() == before
