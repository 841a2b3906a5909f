"""Spell an export so that transformers 4.51 and serving stacks read it as transformers 5 does.

They keep a config key that they don't know and take the default for the one that it replaced, so a file
with only the new keys would load without a word, as another model.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.load.migrations import FUSED, RENAMED, is_transformers_own

_FULL, _SLIDING = "full_attention", "sliding_attention"
_LENGTH, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"


def with_older_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json of transformers 5, with the keys that 4.51 reads beside its own."""
    fields = copy.deepcopy(dict(config))
    rope = fields.get("rope_parameters")
    if not is_transformers_own(fields) or not rope:
        return fields
    if fields["model_type"] == "gemma3_text":
        kinds = fields["layer_types"]
        fields["sliding_window_pattern"] = kinds.index(_FULL) + 1 if _FULL in kinds else len(kinds) + 1
        fields["rope_local_base_freq"] = rope[_SLIDING]["rope_theta"]
        rope = rope[_FULL]
    if "rope_theta" not in rope:  # It differs by layer, in a model that 4.51 doesn't have.
        return fields

    scaling = dict(rope)
    for key, neox_key in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        if key in scaling:
            fields[neox_key if fields["model_type"] == "gpt_neox" else key] = scaling.pop(key)
    if scaling["rope_type"] in ("yarn", "longrope"):
        # Given an original length, 4.51 ignores the factor and divides the two lengths.
        original = scaling.get(_ORIGINAL, fields[_LENGTH])
        if original == fields[_LENGTH]:
            scaling.pop(_ORIGINAL, None)
        elif scaling.get("factor"):
            fields[_LENGTH] = round(scaling["factor"] * original)
        if scaling["rope_type"] == "longrope" and _ORIGINAL in scaling:
            fields[_ORIGINAL] = original  # the only place where 4.51 looks for it
    if scaling["rope_type"] != "default":
        fields["rope_scaling"] = scaling
    return fields


def with_published_names(weights: Weights, config: Mapping[str, Any]) -> Weights:
    """Under the names that the model has on the hub, with a tensor for each matrix of each expert."""
    if not is_transformers_own(config):
        return weights
    kind = config["model_type"]

    @functools.lru_cache(maxsize=1)  # The parts of one tensor are written one after another.
    def whole(load: Callable[[], torch.Tensor]) -> torch.Tensor:
        return load()

    def part_of(weight: Weight, expert: int, first: int, rows: int) -> Weight:
        shape = torch.Size([rows, *weight.shape[2:]])
        return Weight(shape, weight.dtype, lambda: whole(weight.load)[expert, first : first + rows].clone())

    published = {}
    for name, weight in weights.items():
        for old, new in RENAMED.get(kind, {}).items():
            name = name.replace(new, old)
        module, _, leaf = name.rpartition(".")
        parts = FUSED.get(kind, {}).get(leaf) if module.endswith(".experts") else None
        if parts is None:
            published[name] = weight
            continue
        rows = weight.shape[1] // len(parts)
        for expert in range(weight.shape[0]):
            for index, part in enumerate(parts):
                published[f"{module}.{expert}.{part}.weight"] = part_of(weight, expert, index * rows, rows)
    return published
