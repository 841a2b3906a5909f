"""Translate Foundry's `fsdp_config` and `tp_config`, and Accelerate's spelling, into our layout keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from foundry_ext.config.problems import Key, Problems, dotted
from foundry_ext.config.validation import choices
from foundry_ext.config.values import CountOrAll

# In Accelerate's order: its configs number them from 1.
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
RESHARDING_STRATEGIES = ("FULL_SHARD", "HYBRID_SHARD")

_FLAGS: dict[str, Key] = {
    "activation_checkpointing": ("activation_checkpointing",),
    "xla_fsdp_grad_ckpt": ("activation_checkpointing",),
    "cpu_offload": ("parallelism", "cpu_offload"),
    "offload_params": ("parallelism", "cpu_offload"),
    "reshard_after_forward": ("parallelism", "reshard_after_forward"),
}
_SIZES: dict[str, Key] = {
    "data_parallel_shard_degree": ("parallelism", "shard"),
    "data_parallel_replicate_degree": ("parallelism", "replicate"),
    "tensor_parallel_degree": ("parallelism", "tensor"),
}
_UNUSED_KEYS_BY_REASON = {
    "FSDP2 prefetches by itself": (
        "backward_prefetch backward_prefetch_limit forward_prefetch forward_prefetch_limit limit_all_gathers"
    ),
    "each block is sharded on its own": (
        "auto_wrap auto_wrap_policy ignored_modules min_num_params transformer_layer_cls_to_wrap"
    ),
    "`precision` decides, and gradients are reduced in fp32": "mixed_precision keep_low_precision_grads",
    "checkpoints have one format": (
        "state_dict_type sharded_ckpt_prefix_dir load_monolith_rank0_only load_planner save_planner"
    ),
    "`model.init_device` decides who reads the weights": "sync_module_states cpu_ram_efficient_loading",
    "`device` chooses XLA": "xla xla_fsdp_v2",
    "not in FSDP2": (
        "activation_checkpointing_reentrant activation_cpu_offload process_group te_checkpoint_wrapper "
        "te_shard_fp8_weight use_orig_params verbose"
    ),
}
_WHY_UNUSED = {
    "fsdp_config": {
        name: reason for reason, names in _UNUSED_KEYS_BY_REASON.items() for name in names.split()
    },
    "tp_config": dict.fromkeys(("strategy", "layer_plan"), "each model family has its own plan"),
}
_TRANSLATED = {
    "fsdp_config": {*_FLAGS, *_SIZES, "sharding_strategy", "version"} - {"tensor_parallel_degree"},
    "tp_config": {"tensor_parallel_degree"},
}
LEGACY_BLOCKS = tuple(_TRANSLATED)


@dataclass
class Translation:
    """Our keys with their values, and what the user has to be told."""

    settings: dict[Key, Any] = field(default_factory=dict)
    sources: dict[Key, Key] = field(default_factory=dict)  # the old key behind each of ours
    notes: list[str] = field(default_factory=list)


def strategy_name(value: Any) -> str | None:
    """The FSDP1 strategy that `value` spells, in any letter case or as Accelerate's number."""
    text = str(value).strip().upper().lstrip("_")
    numbered = {str(number): name for number, name in enumerate(STRATEGIES, start=1)}
    return text if text in STRATEGIES else numbered.get(text)


def translate(values: Mapping[str, Any], problems: Problems) -> Translation:
    """What the old blocks in `values` mean. Where `values` sets one of our keys too, that one wins."""
    translation = Translation()
    unused: dict[str, list[str]] = {}
    strategy = None
    for block in LEGACY_BLOCKS:
        settings = values.get(block) or {}
        if not isinstance(settings, Mapping):
            problems.add((block,), "expected a block of `key: value` lines.")
            continue
        for written, value in settings.items():
            key, name = (block, written), str(written).removeprefix("fsdp_")
            if name in _WHY_UNUSED[block]:
                unused.setdefault(_WHY_UNUSED[block][name], []).append(dotted(key))
            elif name not in _TRANSLATED[block]:
                prefix = "fsdp_" if name != written else ""
                known = [prefix + other for other in (*_TRANSLATED[block], *_WHY_UNUSED[block])]
                problems.add(key, f"unknown key.{choices(written, known)}")
            elif value is None or name == "version":
                continue
            elif name == "sharding_strategy" or (name == "reshard_after_forward" and strategy_name(value)):
                strategy = (key, strategy_name(value))
                if strategy[1] is None:
                    problems.add(key, f"unknown strategy {value!r}.{choices(value, STRATEGIES)}")
            else:
                _translate_value(key, name, value, translation, problems)
    if strategy and strategy[1]:
        _translate_strategy(strategy[0], strategy[1], values, translation)
    _prefer_explicit_keys(values, translation)
    if unused:
        listed = "".join(f"\n  {', '.join(keys)}: {reason}" for reason, keys in unused.items())
        translation.notes.append(f"These keys have no meaning here and are not used:{listed}")
    return translation


def with_translation(values: Mapping[str, Any], translation: Translation) -> dict[str, Any]:
    """A copy of `values` with our keys standing where the first of the old blocks stood."""
    ours: dict[str, Any] = {}
    layout = {key[1]: value for key, value in translation.settings.items() if len(key) > 1}
    written = values.get("parallelism") or {}
    if layout and isinstance(written, Mapping):
        ours["parallelism"] = {**written, **layout}
    ours.update({str(key[0]): value for key, value in translation.settings.items() if len(key) == 1})

    result: dict[str, Any] = {}
    for name, value in values.items():
        if name in LEGACY_BLOCKS:
            result.update({new: ours[new] for new in ours if new not in values})
        else:
            result[name] = ours.get(name, value)
    return result


def _translate_value(key: Key, name: str, value: Any, translation: Translation, problems: Problems) -> None:
    is_flag = name in _FLAGS
    target = _FLAGS[name] if is_flag else _SIZES[name]
    try:
        if "${" not in str(value):  # to-fsdp2 carries a reference over as it is
            value = TypeAdapter(bool if is_flag else CountOrAll).validate_python(value)
    except ValueError:
        problems.add(key, f"expected {'true or false' if is_flag else '1 or more, or -1'}, not {value!r}.")
    if not problems.covers(key):
        translation.settings[target] = value
        translation.sources[target] = key


def _translate_strategy(key: Key, name: str, values: Mapping[str, Any], translation: Translation) -> None:
    implied: dict[str, Any] = {}
    ours = values.get("parallelism")
    sizes = {
        **{target[-1]: size for target, size in translation.settings.items() if target in _SIZES.values()},
        **(ours if isinstance(ours, Mapping) else {}),
    }
    if name == "NO_SHARD":
        translation.settings.pop(("parallelism", "shard"), None)
        translation.settings.pop(("parallelism", "replicate"), None)
        implied = {"replicate": -1, "shard": 1}
    else:
        implied["reshard_after_forward"] = name in RESHARDING_STRATEGIES
    if name.startswith("HYBRID") and "replicate" not in sizes:
        if sizes.get("shard", -1) != -1:
            implied["replicate"] = -1
        else:
            translation.notes.append(
                f"{dotted(key)} is {name}, but no group size is given, so the model is sharded over all "
                "devices. Set parallelism.shard to the devices of one node and parallelism.replicate to -1."
            )
    for axis, value in implied.items():
        translation.settings.setdefault(("parallelism", axis), value)
        translation.sources.setdefault(("parallelism", axis), key)


def _prefer_explicit_keys(values: Mapping[str, Any], translation: Translation) -> None:
    for target, value in list(translation.settings.items()):
        block: Any = values.get(str(target[0])) if len(target) > 1 else values
        if isinstance(block, Mapping) and target[-1] in block:
            del translation.settings[target]
            if block[target[-1]] != value:
                source = dotted(translation.sources[target])
                translation.notes.append(f"{dotted(target)} is set, so {source} is not used for it.")
