"""Makes a transformers config from the fields of a config.json, so that it means what the file meant."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

Fields = Mapping[str, Any]
# transformers 5 ties these models' heads whatever their configs say. Ours follow the rule of transformers 4,
# so that an export loads rightly in both: the head is tied if and only if the decoder's output is scaled.
T5_TYPES = ("t5", "mt5", "umt5", "longt5")


def read_config(fields: Fields) -> PreTrainedConfig:
    """The config of a file that any release of transformers wrote."""
    if fields["model_type"] in T5_TYPES:
        fields = {**fields, "tie_word_embeddings": _scales_output(fields)}
    return make_config(CONFIG_MAPPING[fields["model_type"]], fields)


def make_config(config_class: type[PreTrainedConfig], fields: Fields) -> PreTrainedConfig:
    """As `config_class(**fields)`, but a T5 is tied and scaled as `tie_word_embeddings` says."""
    arguments = copy.deepcopy(dict(fields))
    for field in dataclasses.fields(config_class):
        # transformers refuses a whole number, such as a soft-cap of 30, where it declares a float.
        if field.type in (float, float | None) and type(arguments.get(field.name)) is int:
            arguments[field.name] = float(arguments[field.name])
    config = config_class(**arguments)
    if config.model_type in T5_TYPES:
        is_tied = fields.get("tie_word_embeddings", config.model_type != "mt5")
        config.tie_word_embeddings = config.scale_decoder_outputs = is_tied
    return config


def is_tied_but_unscaled(fields: Fields) -> bool:
    """Whether this is a T5 that we train untied, though its files may have only the embedding for a head."""
    is_t5 = fields.get("model_type") in T5_TYPES
    return is_t5 and bool(fields.get("tie_word_embeddings")) and not _scales_output(fields)


def first_layer_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Where layers differ, as Gemma 4's do, the model's config refuses to give a size such as `head_dim`."""
    return config.per_layer_config[0] if config.is_heterogeneous else config


def stack_configs(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    """The configs of a T5Gemma's text encoder and of its decoder. Any other model has none."""
    if config.model_type not in ("t5gemma", "t5gemma2"):
        return {}
    return {"encoder": vars(config.encoder).get("text_config", config.encoder), "decoder": config.decoder}


def settable_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Its fields. Gemma 4's sizes by layer are given as its constructor takes them, to follow the depth."""
    fields = config.to_dict()
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):  # DBRX's nested configs refuse the base class's keys
            fields[key] = value.to_diff_dict()
    if config.model_type != "gemma4_text":
        return fields
    last = config.per_layer_config[config.num_hidden_layers - 1]  # which is always a global layer
    by_kind = {key: value for key, value in fields.items() if key != "per_layer_config"}
    by_kind["global_head_dim"] = last.head_dim
    by_kind["num_global_key_value_heads"] = last.num_key_value_heads if config.attention_k_eq_v else None
    rebuilt = make_config(type(config), by_kind).to_dict()
    return by_kind if rebuilt.get("per_layer_config") == fields.get("per_layer_config") else fields


def _scales_output(fields: Fields) -> bool:
    if "scale_decoder_outputs" in fields:
        return fields["scale_decoder_outputs"]
    if fields["model_type"] == "mt5":  # transformers 5 calls every mT5 tied, and scales none
        is_from_4 = str(fields.get("transformers_version")).startswith("4.")
        return is_from_4 and fields.get("tie_word_embeddings", False)
    return fields.get("tie_word_embeddings", True)
