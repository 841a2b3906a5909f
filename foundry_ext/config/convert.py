"""Convert the `fsdp_config` of an Accelerate or Foundry config from FSDP1. Imports no torch."""

import copy
import logging
import warnings
from collections.abc import Mapping

from foundry_ext.config import RunConfig
from foundry_ext.config.fsdp import (
    FOUNDRY_BLOCKS,
    RESHARDING_STRATEGIES,
    STRATEGIES,
    strategy_name,
    translate,
)
from foundry_ext.config.keys import Block, walk
from foundry_ext.config.problems import Problems
from foundry_ext.config.validation import choices
from foundry_ext.errors import nearest_hint

log = logging.getLogger(__name__)

# Accelerate's keys, without their `fsdp_`: it reads them either way.
_STRATEGY_KEYS = ("sharding_strategy", "reshard_after_forward")  # FSDP1 obeys the first where it has both
_DROPPED = {
    "backward_prefetch": "removed in FSDP2",
    "backward_prefetch_policy": "removed in FSDP2",
    "sync_module_states": "removed in FSDP2",
    "use_orig_params": "removed in FSDP2",
    "forward_prefetch": "not implemented in FSDP2",
}
_KEPT = (
    "activation_checkpointing",
    "auto_wrap_policy",
    "cpu_ram_efficient_loading",
    "min_num_params",
    "offload_params",
    "state_dict_type",
    "transformer_layer_cls_to_wrap",
)
_HYBRID_ADVICE = (
    "Accelerate's FSDP2 config has no hybrid mode, so the model will be sharded over all nodes and not "
    "within each. To keep that, stay on FSDP1, or train with foundry-ext and set parallelism.replicate."
)
_UNSUPPORTED_STRATEGIES = {
    "NO_SHARD": "FSDP2 always shards parameters. For a whole copy on each device, use "
    "`distributed_type: MULTI_GPU` (DDP) and remove fsdp_config.",
    "HYBRID_SHARD": _HYBRID_ADVICE,
    "HYBRID_SHARD_ZERO2": _HYBRID_ADVICE,
}


def convert_config_to_fsdp2(config: Mapping[str, object]) -> Block:
    """Convert a config from FSDP1. What is dropped or changes its meaning is reported as a warning.

    Args:
        config: An Accelerate config, which moves to `fsdp_version: 2`, or a Foundry config, whose
            `fsdp_config` and `tp_config` become `parallelism` and `activation_checkpointing`.

    Returns:
        A converted copy.
    """
    converted, notes = convert(config, Problems())
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return converted


def convert(config: Mapping[str, object], problems: Problems) -> tuple[Block, list[str]]:
    """The converted copy, and what the user has to be told about it."""
    values = copy.deepcopy(dict(config))
    block = values.get("fsdp_config")
    notes: list[str] = []
    if not block:
        log.info("There is no fsdp_config, so nothing was changed.")
    elif not isinstance(block, Mapping):
        problems.add(("fsdp_config",), "expected a block of `key: value` lines.")
    elif _is_foundry_config(values):
        notes = _convert_foundry(values, problems)
    elif str(block.get("fsdp_version", block.get("version"))) == "2":
        log.info("fsdp_config is already at version 2, so nothing was changed.")
    else:
        values["fsdp_config"] = _convert_accelerate(block, notes, problems)
    problems.raise_if_any()
    return values, notes


def _is_foundry_config(values: Block) -> bool:
    if "distributed_type" in values or "compute_environment" in values:
        return False
    if any(name in RunConfig.model_fields and name != "fsdp_config" for name in values):
        return True
    names = [str(name) for name in values["fsdp_config"]]
    return "sharding_strategy" in names and not any(name.startswith("fsdp_") for name in names)


def _convert_foundry(values: Block, problems: Problems) -> list[str]:
    for key, value in walk(values):
        if isinstance(value, str) and any(f"${{{block}" in value for block in FOUNDRY_BLOCKS):
            problems.add(key, "refers to a block that will be replaced. Write the value itself.")
    notes = translate(values, problems)
    values.setdefault("parallelism", {"shard": -1})  # the default, written out for the reader
    return notes


def _convert_accelerate(block: Mapping[str, object], notes: list[str], problems: Problems) -> Block:
    names = {key: str(key).removeprefix("fsdp_") for key in block}
    strategies = [key for name in _STRATEGY_KEYS for key in block if names[key] == name]
    deciding = next((key for key in strategies if block[key] is not None), None)
    converted: Block = {}
    dropped = []
    for key, value in block.items():
        name = names[key]
        if key == deciding:
            converted["fsdp_reshard_after_forward"] = _reshards(key, value, notes, problems)
        elif name in _STRATEGY_KEYS:
            dropped.append(f"{key} ({deciding} decides)" if deciding else f"{key} (empty)")
        elif name in _DROPPED:
            dropped.append(f"{key} ({_DROPPED[name]})")
        elif name == "version":
            if str(value) not in ("1", "None"):
                problems.add(("fsdp_config", key), f"expected 1 or 2, but found {value!r}.")
            converted["fsdp_version"] = 2
        elif name == "state_dict_type" and str(value).upper() in ("LOCAL_STATE_DICT", "2"):
            converted[key] = "SHARDED_STATE_DICT"
            notes.append(
                f"{key} was LOCAL_STATE_DICT, which FSDP2 lacks, and is now SHARDED_STATE_DICT. To continue "
                "from an existing checkpoint, first save it again under FSDP1 as a sharded or full one."
            )
        else:
            converted[key] = value
            if name not in _KEPT:
                known = (f"fsdp_{other}" for other in (*_KEPT, *_DROPPED, *_STRATEGY_KEYS))
                notes.append(
                    f"{key} isn't a key that Accelerate knows. It was kept.{nearest_hint(key, known)}"
                )
    if dropped:
        notes.append(f"Dropped {', '.join(dropped)}.")
    return {**converted, "fsdp_version": 2}


def _reshards(key: str, value: object, notes: list[str], problems: Problems) -> bool:
    strategy = strategy_name(value)
    if strategy in _UNSUPPORTED_STRATEGIES:
        notes.append(f"{key} was {strategy}. {_UNSUPPORTED_STRATEGIES[strategy]}")
    if strategy:
        return strategy in RESHARDING_STRATEGIES
    if key.endswith("reshard_after_forward") and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    problems.add(("fsdp_config", key), f"unknown strategy {value!r}.{choices(value, STRATEGIES)}")
    return False
