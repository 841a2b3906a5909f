"""What a run that began under release 0.1.0 keeps, though a new run would do otherwise."""

import json
from collections.abc import Mapping
from typing import Any

from foundry_ext.checkpoint.storage.catalog import Checkpoint
from foundry_ext.checkpoint.storage.manifest import STATE, DamagedCheckpoint
from foundry_ext.data.batches import SeekableLoader
from foundry_ext.models.sentinels import LEGACY_SENTINELS, has_other_legacy_sentinels

_TOKENIZER_CONFIG = "tokenizer_config.json"


def is_from_0_1(state: Mapping[str, Any]) -> bool:
    """Whether that release itself wrote the checkpoint."""
    return "base_weights" not in state


def corrections(state: Mapping[str, Any], config: Mapping[str, Any], loader: object) -> list[str]:
    """What has changed for a run since its release, where comparing its files and tokens can't tell."""
    dataset = config["train_loader"].get("dataset", {})
    streams = (dataset.get("streams") or {}).values()
    is_all_shards = bool(streams) and not any(stream.get("path") for stream in streams)
    is_ours = isinstance(loader, SeekableLoader)
    if "revision" not in state and is_ours and is_all_shards and not dataset.get("phases"):
        return ["since release 0.2.0 streams of MDS shards are mixed in another order"]
    return []


def migrated_assets(entry: Checkpoint) -> dict[str, bytes]:
    """The checkpoint's assets. A tokenizer whose sentinels are now others says which it was trained with."""
    assets, config = entry.assets(), entry.manifest.config
    denoises = config.get("train_loader", {}).get("name") not in ("text", "finetuning")
    used_sentinels = denoises or config["model"].get("adapt_vocab_for_denoising")
    if used_sentinels and has_other_legacy_sentinels(assets) and is_from_0_1(_state(entry)):
        settings = {**json.loads(assets[_TOKENIZER_CONFIG]), LEGACY_SENTINELS: True}
        assets[_TOKENIZER_CONFIG] = json.dumps(settings, indent=2).encode()
    return assets


def has_legacy_sentinels(entry: Checkpoint) -> bool:
    return bool(json.loads(migrated_assets(entry).get(_TOKENIZER_CONFIG, "{}")).get(LEGACY_SENTINELS))


def _state(entry: Checkpoint) -> dict[str, Any]:
    """Empty if it is damaged, which the run reports once it verifies the checkpoint."""
    try:
        return json.loads(entry.fetch(STATE).read_bytes())
    except (DamagedCheckpoint, ValueError):
        return {}
