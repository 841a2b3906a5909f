"""Open a checkpoint of any release as if today's had saved it. All knowledge of earlier releases is here.

Releases before 0.2.0 ran on transformers 4.51, which named some weights and config keys differently.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from foundry_ext.checkpoint.live_run import CONFIG
from foundry_ext.checkpoint.load.reader import SavedState, StoredTensor, read_box, read_state
from foundry_ext.checkpoint.storage.catalog import Checkpoint
from foundry_ext.checkpoint.storage.manifest import ASSETS, STATE
from foundry_ext.config import RunConfig
from foundry_ext.data.batches import FINGERPRINT_MARK, SeekableLoader
from foundry_ext.data.tokenizer_saving import portable_tokenizer_files
from foundry_ext.errors import CheckpointError
from foundry_ext.models.configs import read_config
from foundry_ext.models.sentinels import LEGACY_SENTINELS, has_other_legacy_sentinels
from foundry_ext.parallel.local_shards import Box

_TOKENIZER_CONFIG = "tokenizer_config.json"
# transformers 4.51 carried these along from a newer config.json without reading them.
_UNREAD_BY_4 = (
    "dtype",
    "layer_types",
    "_sliding_window_pattern",
    "use_bidirectional_attention",
    "rope_parameters",
    "scale_decoder_outputs",
)
_GRANITE_NAMES = {
    "_moe.input_linear.weight": "_moe.experts.gate_up_proj",
    "_moe.output_linear.weight": "_moe.experts.down_proj",
    "_moe.router.layer.": "_moe.router.",
}
# By model type, parts of a weight's name in 4.51 and in 5. The hub's files still have the former.
RENAMED = {
    "mixtral": {".block_sparse_moe.": ".mlp."},
    "phimoe": {".block_sparse_moe.gate.": ".mlp.router.", ".block_sparse_moe.": ".mlp."},
    "aria_text": {
        ".experts.fc1.weight": ".experts.gate_up_proj",
        ".experts.fc2.weight": ".experts.down_proj",
    },
    "granitemoe": _GRANITE_NAMES,
    "granitemoeshared": _GRANITE_NAMES,
    "gpt_neox": {"embed_out.": "lm_head."},
}
_NUMBERED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_NAMED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# By model type, each of 5's tensors for all experts, and the matrices of one expert that it holds in order.
FUSED = {
    **dict.fromkeys(("mixtral", "phimoe"), _NUMBERED),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "jamba"), _NAMED),
}
_FACTORS = _ROWS, _COLUMNS = "exp_avg_sq_row", "exp_avg_sq_col"  # Adafactor's, one of each for a matrix
# The types whose experts 4.51 had fused already, and the factor along which gate and up lie end to end.
_FUSED_IN_4 = {"granitemoe": _ROWS, "granitemoeshared": _ROWS, "aria_text": _COLUMNS, "llama4_text": _COLUMNS}
_EXPERT_MATRIX = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_ADAPTED_EXPERT = re.compile(r"\.(experts\.\d+\.\w+|gate|router\.layer)\.(lora_|modules_to_save)")


def open_checkpoint(entry: Checkpoint, trust_pickle: bool = False) -> SavedState:
    """Open one of our checkpoints, already verified. No tensor is read yet."""
    saved = read_state(entry, trust_pickle)
    if f"{ASSETS}/{CONFIG}" in entry.manifest.files:
        migrate_weights(saved, json.loads(entry.read(f"{ASSETS}/{CONFIG}")))
    return saved


def is_transformers_own(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is read by transformers' code. A model's own code keeps its own names."""
    return config.get("model_type") in CONFIG_MAPPING and not config.get("auto_map")


def migrate_weights(saved: SavedState, config: Mapping[str, Any]) -> None:
    """Give the weights and their optimizer state the names and shapes of transformers 5, in place.

    `config` is the model's config.json. What has those names already stays as it is.
    """
    kind = config.get("model_type", "")
    is_current = "revision" in saved.state  # which no release before 0.2.0 saved
    if is_current or not is_transformers_own(config) or kind not in (*RENAMED, *FUSED, *_FUSED_IN_4):
        return
    if adapted := [name for name in saved.state.get("model", {}) if _ADAPTED_EXPERT.search(name)]:
        raise CheckpointError(
            f"{saved.uri} has a LoRA adapter on experts or their router, such as {adapted[0]}, and "
            "transformers 5 no longer has those layers. Export it with --merge-lora under foundry_ext 0.1.0, "
            "and name the result as model.pretrained_model_name_or_path of a new run."
        )

    def renamed(name: str) -> str:
        for old, new in RENAMED.get(kind, {}).items():
            name = name.replace(old, new)
        return name

    weights = {renamed(name): each for name, each in saved.state.get("model", {}).items()}
    fusions = _fusions(list(weights), FUSED.get(kind, {}))
    fused_into = {part: name for name, experts in fusions.items() for expert in experts for part in expert}
    kept = {name: each for name, each in weights.items() if name not in fused_into}
    saved.state["model"] = kept | {name: _stacked(weights, experts) for name, experts in fusions.items()}
    saved.ties = [[renamed(name) for name in group] for group in saved.ties]
    for key in ("ignored_weights", "base_weights"):
        if key in saved.state:
            saved.state[key] = {renamed(name): each for name, each in saved.state[key].items()}

    for class_name, optimizer in saved.state.get("optimizers", {}).items():
        states = {renamed(name): slots for name, slots in optimizer.get("state", {}).items()}
        if kind in _FUSED_IN_4:
            for name in states:
                if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
                    states[name] = _state_by_matrix(name, states[name], class_name, _FUSED_IN_4[kind])
        optimizer["state"] = {name: slots for name, slots in states.items() if name not in fused_into}
        for name, experts in fusions.items():
            own = {part: states[part] for expert in experts for part in expert if states.get(part)}
            if own:
                optimizer["state"][name] = _fused_state(own, experts)
        for group in optimizer.get("param_groups", {}).values():
            group["params"] = [fused_into.get(name, name) for name in map(renamed, group.get("params", []))]


def _fusions(names: list[str], layout: Mapping[str, tuple[str, ...]]) -> dict[str, list[list[str]]]:
    """For each fused tensor whose parts are all among `names`, those of each expert."""
    counts: dict[str, int] = {}
    for match in filter(None, map(_EXPERT_MATRIX.fullmatch, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    fusions, present = {}, set(names)
    for module, count in counts.items():
        for fused, parts in layout.items():
            experts = [[f"{module}.{index}.{part}.weight" for part in parts] for index in range(count)]
            if all(present.issuperset(expert) for expert in experts):
                fusions[f"{module}.{fused}"] = experts
    return fusions


def _fused_state(states: dict[str, dict[str, Any]], experts: list[list[str]]) -> dict[str, Any]:
    """An expert that no token has reached may have no state, or fewer steps. They now count together."""
    fused = {}
    for slot, first in next(iter(states.values())).items():
        values = {name: slots[slot] for name, slots in states.items()}
        if not isinstance(first, StoredTensor | torch.Tensor):
            fused[slot] = max(values.values()) if slot == "step" else first
        elif slot == "step":
            fused[slot] = torch.stack([read_box(step) for step in values.values()]).max()
        elif slot in _FACTORS:
            fused[slot] = read_box(_stacked(values, experts)).unflatten(1, (len(experts[0]), -1))
        else:
            fused[slot] = _stacked(values, experts)
    return fused


def _state_by_matrix(name: str, slots: dict[str, Any], optimizer: str, doubled: str) -> dict[str, Any]:
    """Muon left experts that were fused to AdamW, and Adafactor took gate and up for one matrix."""
    if optimizer == "Muon" and "exp_avg" in slots:
        return {"momentum_buffer": slots["exp_avg"], "step": slots["step"]}
    matrices, migrated = 2 if name.endswith("gate_up_proj") else 1, dict(slots)
    for slot in _FACTORS:
        if slot in slots and len(slots[slot].shape) == 2:
            factor = read_box(slots[slot])
            if slot == doubled:
                migrated[slot] = factor.unflatten(1, (matrices, -1))
            else:
                migrated[slot] = factor[:, None].repeat(1, matrices, 1)
    return migrated


def _stacked(tensors: Mapping[str, StoredTensor | torch.Tensor], experts: list[list[str]]) -> StoredTensor:
    """Each expert's parts end to end, and the experts along a new first dimension. What is absent is zero."""
    first = next(tensors[part] for expert in experts for part in expert if part in tensors)
    shape = torch.Size([len(experts), len(experts[0]) * first.shape[0], *first.shape[1:]])

    def read(box: Box) -> torch.Tensor:
        zeros = partial(torch.zeros, first.shape, dtype=first.dtype, device="cpu")
        result = torch.empty(box.sizes, dtype=first.dtype, device="cpu")
        for index, expert in enumerate(experts[box.slices[0]]):
            parts = [read_box(tensors[part]) if part in tensors else zeros() for part in expert]
            result[index] = torch.cat(parts)[box.slices[1:]]
        return result

    return StoredTensor(shape, first.dtype, read)


def migrated_assets(entry: Checkpoint) -> dict[str, bytes]:
    """The checkpoint's config and tokenizer files, which today's libraries read as the run had them."""
    assets, run = entry.assets(), entry.manifest.config
    if CONFIG in assets:
        assets[CONFIG] = _migrated_config(assets[CONFIG])
    denoises = run.get("train_loader", {}).get("name") not in ("text", "finetuning")
    used_sentinels = denoises or run["model"].get("adapt_vocab_for_denoising")
    # Only the first release, whose sentinels were others, saved no base_weights.
    if (
        used_sentinels
        and has_other_legacy_sentinels(assets)
        and "base_weights" not in json.loads(entry.read(STATE))
    ):
        settings = {**json.loads(assets[_TOKENIZER_CONFIG]), LEGACY_SENTINELS: True}
        assets[_TOKENIZER_CONFIG] = json.dumps(settings, indent=2).encode()
    return portable_tokenizer_files(assets)


def has_legacy_sentinels(assets: Mapping[str, bytes]) -> bool:
    return bool(json.loads(assets.get(_TOKENIZER_CONFIG, "{}")).get(LEGACY_SENTINELS))


def _migrated_config(content: bytes) -> bytes:
    fields = json.loads(content)
    if not is_transformers_own(fields) or not str(fields.get("transformers_version")).startswith("4."):
        return content
    fields = {key: value for key, value in fields.items() if key not in _UNREAD_BY_4}
    rope = fields.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn" and "original_max_position_embeddings" in rope:
        # 4.51 took the factor from the two lengths, whatever the file said.
        rope["factor"] = fields["max_position_embeddings"] / rope["original_max_position_embeddings"]
    if fields["model_type"] == "gemma" and fields.get("hidden_act") == "gelu":
        fields["hidden_act"] = "gelu_python"  # still the exact GELU; 5 would read "gelu" as the tanh form
    return read_config(fields).to_json_string().encode()


def keep_foundrys_loader(config: RunConfig, saved: SavedState) -> None:
    """A run that began on Foundry's `finetuning` loader, where ours now serves, keeps its batches."""
    is_ours_now = config.train_loader.options is not None
    began_on_ours = str(saved.state.get("data_fingerprint")).startswith(FINGERPRINT_MARK)
    loaders = [
        each
        for each in config.loaders().values()
        if each.name == "finetuning" and each.dataset.get("hf_name")
    ]
    if config.train_loader in loaders and is_ours_now and not began_on_ours:
        for loader in loaders:
            loader.options = None


def corrections(
    saved: SavedState, run: Mapping[str, Any], model_type: str | None, loader: object
) -> list[str]:
    """What has changed for a run since its release, where comparing files, tokens and state can't tell."""
    if "revision" in saved.state:
        return []
    found = []
    dataset = run["train_loader"].get("dataset", {})
    streams = (dataset.get("streams") or {}).values()
    is_all_shards = bool(streams) and all(each.get("local") or each.get("remote") for each in streams)
    if is_all_shards and not dataset.get("phases") and isinstance(loader, SeekableLoader):
        found.append("since release 0.2.0 streams of MDS shards are mixed in another order")
    optimizer = run["optimizer"]["name"]
    if optimizer in ("adafactor", "adamw_scaled", "muon") and model_type in _FUSED_IN_4:
        found.append(f"since release 0.2.0 {optimizer} treats each expert's matrices apart")
    return found
