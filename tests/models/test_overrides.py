import copy
import json
import logging

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, rope_config_validation

from foundry_ext.errors import ConfigError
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
        ({"num_attention_heads": 3}, "multiple of num_key_value_heads"),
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
        return wrapper.model.model.rotary_emb.inv_freq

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
    assert json.loads(yarn.config.to_json_string())["rope_scaling"] == YARN


def test_our_table_of_rope_keys_is_the_librarys(monkeypatch):
    from transformers import modeling_rope_utils

    assert ROPE_KEYS.keys() == ROPE_INIT_FUNCTIONS.keys()

    class Checked(Exception):
        pass

    def report_keys(rope_type, received, required, optional=frozenset(), ignore_keys=None):
        raise Checked(required - {"rope_type"}, optional)

    monkeypatch.setattr(modeling_rope_utils, "_check_received_keys", report_keys)
    for rope_type, (required, optional) in ROPE_KEYS.items():
        config = LlamaConfig()
        config.rope_scaling = {"rope_type": rope_type}
        with pytest.raises(Checked) as caught:
            rope_config_validation(config)
        assert caught.value.args == (set(required), set(optional))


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
        config = apply_overrides(AutoConfig.for_model(**fields), overrides)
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
    config = apply_overrides(AutoConfig.for_model(**fields), overrides)
    assert {name: getattr(config, name) for name in kept} == kept


@pytest.mark.parametrize("model_type", ["t5", "llama", "gemma", "gemma2", "gemma3_text", "dbrx"])
def test_an_override_changes_nothing_else(model_type):
    config = AutoConfig.for_model(model_type, custom_field=[1, 2], pad_token_id=7)
    before = copy.deepcopy(config.to_dict())
    assert apply_overrides(config, {"vocab_size": 99}).to_dict() == {**before, "vocab_size": 99}
    assert config.to_dict() == before
