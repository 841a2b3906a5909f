"""What a run that began under release 0.1.0 keeps, though a new run would do otherwise."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foundry_ext.checkpoint.storage.catalog import Checkpoint, newest_run, scan
from foundry_ext.checkpoint.storage.manifest import STATE, DamagedCheckpoint
from foundry_ext.checkpoint.storage.stores import open_store
from foundry_ext.models.sentinels import LEGACY_SENTINELS, has_other_legacy_sentinels

_TOKENIZER_CONFIG = "tokenizer_config.json"


def is_from_0_1(state: Mapping[str, Any]) -> bool:
    """Whether that release itself wrote the checkpoint."""
    return "base_weights" not in state


def legacy_config(state: Mapping[str, Any]) -> dict[str, Any] | None:
    """The fields of transformers' config that the run keeps, or None if it began under a later release."""
    return {} if is_from_0_1(state) else state.get("legacy_config")


def holds_legacy_run(location: str, run_name: str | None) -> bool:
    """Whether the save folder's newest checkpoint of that name is of a run that began under 0.1.0."""
    with tempfile.TemporaryDirectory() as scratch:
        store = open_store(location, Path(scratch))
        named = [
            each
            for each in scan(store).checkpoints(store)
            if each.manifest.config.get("run_name") == run_name
        ]
        states = filter(None, map(_state, newest_run(named)))
        return (state := next(states, None)) is not None and legacy_config(state) is not None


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
