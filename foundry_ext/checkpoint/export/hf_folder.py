"""Write a model in transformers' own format, one shard of the output in memory at a time."""

import json
import logging
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from foundry_ext.checkpoint.export import lora
from foundry_ext.checkpoint.export.weights import Weights, distinct, live_weights, saved_weights
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, CONFIG, base_model, model_assets, model_class
from foundry_ext.checkpoint.load.reader import open_checkpoint
from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.storage.catalog import Checkpoint, locate
from foundry_ext.checkpoint.storage.manifest import ASSETS
from foundry_ext.checkpoint.storage.stores import is_remote
from foundry_ext.errors import CheckpointError, ConfigError, nearest_hint
from foundry_ext.parallel.runtime import Runtime

log = logging.getLogger(__name__)

SHARD_BYTES = 10**9
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
_LISTING = ".exported.json"  # the files of an export, so that a later one knows what it may replace


def export(
    checkpoint: str | Path, out: str | Path, dtype: str | None = None, merge_lora: bool = False
) -> Path:
    """Export a checkpoint, or the newest one in a save folder or a run folder, to the new folder `out`."""
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(
            f"The dtype must be float32, bfloat16 or float16, not {dtype}.{nearest_hint(dtype, _DTYPES)}"
        )
    if is_remote(str(out)):
        raise ConfigError(f"An export goes to a local folder, not to {out}.")
    out = Path(out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} already exists and is not an empty folder. Remove it, or choose another.")
    scratch = _temporary_sibling(out, "downloads")
    try:
        entry = locate(str(checkpoint), scratch, Ranks(alone=True))
        if not isinstance(entry, Checkpoint):
            raise CheckpointError(
                f"{checkpoint} was not written by foundry_ext. To convert a Composer checkpoint, train with "
                "it as load_path and only_composer_checkpoint: true, then export that run."
            )
        files = [file for file in entry.manifest.files if file.startswith(f"{ASSETS}/")]
        assets = {file.removeprefix(f"{ASSETS}/"): entry.fetch(file).read_bytes() for file in files}
        if CONFIG not in assets:
            raise CheckpointError(f"{entry.uri} is not of a transformers model, so it can't be exported.")
        if merge_lora and ADAPTER_CONFIG not in assets:
            raise ConfigError(f"{entry.uri} has no LoRA adapter to merge. Leave out --merge-lora.")
        saved = open_checkpoint(entry)
        is_whole_model = merge_lora or ADAPTER_CONFIG not in assets
        if lacking := [name for name in saved.state["ignored_weights"] if is_whole_model or "lora_" in name]:
            raise CheckpointError(f"{entry.uri} lacks {lacking[0]}, which save_ignore_keys left out.")
        weights = saved_weights(saved)
        _write(out, weights, assets, entry.manifest.config["model"], _DTYPES.get(dtype or ""), merge_lora)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info("Exported step %d of %s to %s", entry.manifest.step, entry.uri, out)
    return out


def write_hf_folder(wrapper: nn.Module, runtime: Runtime, out: Path) -> None:
    """Export the live model, however it is spread out. Every rank must call this."""
    ranks = Ranks()

    def write() -> None:
        with live_weights(wrapper, ranks) as weights:
            if weights is None:
                return
            for leftover in out.parent.glob(f".{out.name}.partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if assets := model_assets(wrapper):
                running_class = model_class(base_model(wrapper))
                _write(out, weights, assets, runtime.config.model, running_class=running_class)
            else:
                log.info("%s is not a transformers model, so there is no %s.", type(wrapper).__name__, out)

    ranks.each(write)


def _write(
    out: Path,
    weights: Weights,
    assets: dict[str, bytes],
    model_options: dict[str, Any],
    dtype: torch.dtype | None = None,
    merge_lora: bool = False,
    running_class: type | None = None,
) -> None:
    config = json.loads(assets[CONFIG])
    as_adapter = ADAPTER_CONFIG in assets and not merge_lora
    if as_adapter:
        resized = any(map(model_options.get, ("adapt_vocab_for_denoising", "allow_embedding_resizing")))
        weights = lora.adapter_weights(weights, assets, resized, running_class)
    else:
        if merge_lora:
            weights, untied = lora.merged_weights(weights, assets)
            if untied:
                _untie(config)
        weights = distinct(weights)
    weights = {name: weight.to(dtype) for name, weight in weights.items()}

    assets = dict(assets)
    if as_adapter:  # With a config.json beside it, transformers would look here for the base weights too.
        del assets[CONFIG]
        assets[ADAPTER_CONFIG] = _json({**json.loads(assets[ADAPTER_CONFIG]), "inference_mode": True})
    else:
        assets.pop(ADAPTER_CONFIG, None)
        largest = max(weights.values(), key=lambda weight: weight.bytes)
        assets[CONFIG] = _json({**config, "torch_dtype": str(largest.dtype).removeprefix("torch.")})

    partial = _temporary_sibling(out, "partial")
    try:
        partial.mkdir(parents=True)
        for name, content in assets.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        if as_adapter:  # PEFT reads no shards.
            _save(weights, partial / "adapter_model.safetensors")
        else:
            _save_in_shards(weights, partial)
        (partial / _LISTING).write_bytes(_json({"format": 1, "files": sorted(_files(partial))}))
        _move_into_place(partial, out)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Could not write {out}: {error}. Check the disk, and export again.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _untie(config: dict[str, Any]) -> None:
    if config.get("is_encoder_decoder"):
        # tie_word_embeddings also scales T5's output, and its two stacks share an embedding regardless.
        raise CheckpointError(
            "The adapter changes a shared embedding, which this model can't hold once merged. "
            "Export the adapter."
        )
    config["tie_word_embeddings"] = False


def _save_in_shards(weights: Weights, folder: Path) -> None:
    split = split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: weight.bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        _save({name: weights[name] for name in names}, folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_bytes(_json(index))


def _save(weights: Weights, path: Path) -> None:
    save_file({name: weight.load().contiguous() for name, weight in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask


def _move_into_place(partial: Path, out: Path) -> None:
    """Replace an earlier export. A folder that has anything else in it is moved aside instead."""
    if not (out.is_dir() and any(out.iterdir())):
        partial.replace(out)
        return
    try:
        is_ours = _files(out) <= {_LISTING, *json.loads((out / _LISTING).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        is_ours = False
    earlier = out.rename(out.with_name(f"{out.name}.earlier-{uuid.uuid4().hex[:8]}"))
    partial.rename(out)
    if is_ours:
        shutil.rmtree(earlier, ignore_errors=True)
    else:
        log.warning("%s had files that no export wrote, so it is now %s.", out, earlier)


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def _temporary_sibling(out: Path, purpose: str) -> Path:
    return out.with_name(f".{out.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2, sort_keys=True).encode() + b"\n"
