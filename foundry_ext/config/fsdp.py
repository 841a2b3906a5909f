"""Translate Foundry's `fsdp_config` and `tp_config`, and Accelerate's spelling, into our layout keys."""

from collections.abc import Mapping

from pydantic import TypeAdapter

from foundry_ext.config.keys import Block, Key, dotted
from foundry_ext.config.problems import Problems
from foundry_ext.config.validation import choices
from foundry_ext.config.values import CountOrAll

FOUNDRY_BLOCKS = ("fsdp_config", "tp_config")
# In Accelerate's order: its configs number them from 1.
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
RESHARDING_STRATEGIES = ("FULL_SHARD", "HYBRID_SHARD")

# Our name for each key. All but `activation_checkpointing` are under `parallelism`.
OUR_NAMES = {
    "activation_checkpointing": "activation_checkpointing",
    "xla_fsdp_grad_ckpt": "activation_checkpointing",
    "cpu_offload": "cpu_offload",
    "offload_params": "cpu_offload",
    "reshard_after_forward": "reshard_after_forward",
    "data_parallel_shard_degree": "shard",
    "data_parallel_replicate_degree": "replicate",
    "tensor_parallel_degree": "tensor",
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
    "each model family has its own plan": "strategy layer_plan",
    "not in FSDP2": (
        "activation_checkpointing_reentrant activation_cpu_offload process_group te_checkpoint_wrapper "
        "te_shard_fp8_weight use_orig_params verbose"
    ),
}
_WHY_UNUSED = {name: reason for reason, names in _UNUSED_KEYS_BY_REASON.items() for name in names.split()}
_TP_KEYS = {"tensor_parallel_degree", "strategy", "layer_plan"}
_FSDP_KEYS = {*OUR_NAMES, *_WHY_UNUSED, "sharding_strategy", "version"} - _TP_KEYS

Settings = dict[str, tuple[Key, object]]  # by our name, the key that was written and its value


def strategy_name(value: object) -> str | None:
    """The FSDP1 strategy that `value` spells, in any letter case or as Accelerate's number."""
    text = str(value).strip().upper().lstrip("_")
    numbered = {str(number): name for number, name in enumerate(STRATEGIES, start=1)}
    return text if text in STRATEGIES else numbered.get(text)


def translate(values: Block, problems: Problems) -> list[str]:
    """Replace the two blocks in `values` by our keys, and return what the user has to be told."""
    notes: list[str] = []
    settings = _read_blocks(values, notes, problems)
    layout = values.get("parallelism") or {}
    if not isinstance(layout, Mapping):
        return notes  # the schema reports it
    layout = dict(layout)
    if "sharding_strategy" in settings:
        _apply_strategy(settings, layout, notes)
    for name, (source, value) in settings.items():
        block, prefix = (values, "") if name == "activation_checkpointing" else (layout, "parallelism.")
        if block.setdefault(name, value) != value:
            notes.append(f"{prefix}{name} is set, so {dotted(source)} is not used for it.")
    if layout:
        values["parallelism"] = layout
    return notes


def _read_blocks(values: Block, notes: list[str], problems: Problems) -> Settings:
    settings: Settings = {}
    unused: dict[str, list[str]] = {}
    for block_name, known in zip(FOUNDRY_BLOCKS, (_FSDP_KEYS, _TP_KEYS), strict=True):
        block = values.pop(block_name, None) or {}
        if not isinstance(block, Mapping):
            problems.add((block_name,), "expected a block of `key: value` lines.")
            continue
        for written, value in block.items():
            key, name = (block_name, written), str(written).removeprefix("fsdp_")
            if name not in known:
                prefix = "fsdp_" if name != written else ""
                problems.add(key, f"unknown key.{choices(written, (prefix + other for other in known))}")
            elif name in _WHY_UNUSED:
                unused.setdefault(_WHY_UNUSED[name], []).append(dotted(key))
            elif value is None or name == "version":
                continue
            elif name in ("sharding_strategy", "reshard_after_forward") and strategy_name(value):
                settings["sharding_strategy"] = key, strategy_name(value)
            elif name == "sharding_strategy":
                problems.add(key, f"unknown strategy {value!r}.{choices(value, STRATEGIES)}")
            elif "${" in str(value):  # to-fsdp2 carries a reference over as it is
                settings[OUR_NAMES[name]] = key, value
            else:
                is_size = name.endswith("_degree")
                kind, expected = (CountOrAll, "1 or more, or -1") if is_size else (bool, "true or false")
                try:
                    settings[OUR_NAMES[name]] = key, TypeAdapter(kind).validate_python(value)
                except ValueError:
                    problems.add(key, f"expected {expected}, not {value!r}.")
    if unused:
        listed = "".join(f"\n  {', '.join(keys)}: {reason}" for reason, keys in unused.items())
        notes.append(f"These keys have no meaning here and are not used:{listed}")
    return settings


def _apply_strategy(settings: Settings, layout: Block, notes: list[str]) -> None:
    """Replace `sharding_strategy` in `settings` by what it implies. `layout` is the user's `parallelism`."""
    key, strategy = settings.pop("sharding_strategy")
    if strategy == "NO_SHARD":
        settings.update(replicate=(key, -1), shard=(key, 1))
        return
    settings.setdefault("reshard_after_forward", (key, strategy in RESHARDING_STRATEGIES))
    sizes = {name: value for name, (_, value) in settings.items()} | layout
    if str(strategy).startswith("HYBRID") and "replicate" not in sizes:
        if sizes.get("shard", -1) != -1:
            settings["replicate"] = key, -1
        else:
            notes.append(
                f"{dotted(key)} is {strategy}, but no group size is given, so the model is sharded over all "
                "devices. Set parallelism.shard to the devices of one node and parallelism.replicate to -1."
            )
