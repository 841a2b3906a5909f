"""Write a model in transformers' own format, one shard of the output in memory at a time."""

import functools
import json
import logging
import math
import shutil
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.export import lora
from foundry_ext.checkpoint.export.average import last_checkpoints, mean_weights
from foundry_ext.checkpoint.export.card import CARD, model_card, run_facts
from foundry_ext.checkpoint.export.plain_trainer import open_plain_checkpoint
from foundry_ext.checkpoint.export.portable import with_older_keys, with_published_names
from foundry_ext.checkpoint.export.weights import Weight, Weights, distinct, live_weights, saved_weights
from foundry_ext.checkpoint.live_run import ADAPTER_CONFIG, ADDED, CONFIG
from foundry_ext.checkpoint.load.migrations import migrated_assets, open_checkpoint
from foundry_ext.checkpoint.storage.catalog import Checkpoint, last_config, locate
from foundry_ext.config import without_secrets
from foundry_ext.config.model import DTYPE_NAMES
from foundry_ext.errors import CheckpointError, ConfigError, nearest_hint
from foundry_ext.models.configs import T5_TYPES
from foundry_ext.models.own_modules import OWN_SETTINGS, OWN_WEIGHTS
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.storage import is_remote

log = logging.getLogger(__name__)

SHARD_BYTES = 10**9
_BASE = "base"  # the folder, inside an adapter's, of a base model that is published nowhere
_LISTING = ".exported.json"  # the files of an export, so that a later one knows what it may replace


def export(
    checkpoint: str | Path,
    out: str | Path,
    dtype: str | None = None,
    merge_lora: bool = False,
    average: int = 1,
) -> Path:
    """Export a checkpoint, or the best (else newest) of a save or run folder, to the new folder `out`.

    Args:
        checkpoint: A path or a bucket's address.
        out: A folder that is new or empty. It is also returned.
        dtype: float32, bfloat16 or float16. By default the weights keep their own.
        merge_lora: Whether to write a LoRA run as a whole model, and not as an adapter.
        average: How many of the run's checkpoints to average, counting back from this one.
    """
    if average < 1:
        raise ConfigError(f"--average is {average}. Give a number of checkpoints, 1 or more.")
    if dtype is not None and dtype not in DTYPE_NAMES:
        hint = nearest_hint(dtype, DTYPE_NAMES)
        raise ConfigError(f"The dtype must be float32, bfloat16 or float16, not {dtype}.{hint}")
    if is_remote(str(out)):
        raise ConfigError(f"An export goes to a local folder, not to {out}.")
    out = Path(out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} already exists and is not an empty folder. Remove it, or choose another.")
    scratch = _temporary_sibling(out, "downloads")
    try:
        entry = locate(str(checkpoint), scratch, Ranks(alone=True), best=average == 1)
        if isinstance(entry, Checkpoint):
            source, run = f"step {entry.manifest.step} of {entry.uri}", entry.manifest.config
            assets, saved = migrated_assets(entry), open_checkpoint(entry)
            if CONFIG not in assets:
                raise CheckpointError(f"{entry.uri} is not of a transformers model, so it can't be exported.")
            is_whole_model = merge_lora or ADAPTER_CONFIG not in assets
            ignored = [name for name in saved.state["ignored_weights"] if not name.startswith(ADDED)]
            if lacking := [name for name in ignored if is_whole_model or "lora_" in name]:
                raise CheckpointError(f"{entry.uri} lacks {lacking[0]}, which save_ignore_keys left out.")
            chosen = last_checkpoints(entry, average) if average > 1 else [entry]
            models = {each.uri: saved_weights(open_checkpoint(each)) for each in chosen}
            facts = _facts_at(entry, Path(checkpoint), saved.state, average)
        elif average > 1:
            raise ConfigError(f"--average needs a run's checkpoints, and {checkpoint} is Composer's.")
        else:
            weights, assets, run = open_plain_checkpoint(entry)
            source, facts = entry.uri(), {}
            models = {source: weights}
        if merge_lora and ADAPTER_CONFIG not in assets:
            raise ConfigError(f"{checkpoint} has no LoRA adapter to merge. Leave out --merge-lora.")
        is_untied = False
        if merge_lora:  # before averaging, since a product of means isn't the mean of the products
            for uri in models:
                merged, is_untied = lora.merged_weights(models[uri], assets)
                models[uri] = merged | _own_weights(models[uri], assets)
            del assets[ADAPTER_CONFIG]
        weights = mean_weights(models) if average > 1 else next(iter(models.values()))
        if is_untied:
            weights, assets = _untied(weights, assets)
        if dtype is not None:
            weights = _converted(weights, vars(torch)[DTYPE_NAMES[dtype]])
        _write(out, weights, assets, run, facts)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info("Exported %s to %s", source, out)
    return out


def _facts_at(entry: Checkpoint, given: Path, state: Mapping[str, Any], average: int) -> dict[str, str]:
    """For the model card. The figures are in the run's folder, which may be the path that was `given`."""
    facts = {"Steps": f"{entry.manifest.step:,}"}
    if "timestamp" in state:
        facts["Tokens"] = f"{state['timestamp']['Timestamp']['token']:,}"
    if average > 1:  # on which no figure was measured
        return facts | {"Weights": f"the mean of {average} checkpoints"}
    for folder in (given, Path(entry.uri).parent.parent):
        if last_config(folder).get("run_name") == entry.manifest.config.get("run_name"):
            return facts | run_facts(folder / "metrics.jsonl", entry.manifest.step)
    return facts


def write_hf_folder(
    wrapper: nn.Module, runtime: Runtime, out: Path, checkpoint: Checkpoint | None = None
) -> None:
    """Export the live model, however it is spread out, or its weights at `checkpoint`. All ranks call it."""
    ranks = Ranks()

    def write() -> None:
        with live_weights(wrapper, ranks) as weights:
            if weights is None:
                return
            if checkpoint is not None:  # It may lack the frozen weights, which haven't changed since.
                weights |= saved_weights(open_checkpoint(checkpoint))
            for leftover in out.parent.glob(f".{out.name}.partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if assets := live_run.model_assets(wrapper):
                running_class = live_run.model_class(live_run.base_model(wrapper))
                step = checkpoint.manifest.step if checkpoint else math.inf
                run, facts = runtime.config.to_dict(), run_facts(out.with_name("metrics.jsonl"), step)
                _write(out, weights, assets, run, facts, running_class)
            else:
                log.info("%s is not a transformers model, so there is no %s.", type(wrapper).__name__, out)

    ranks.each(write)


def _write(
    out: Path,
    weights: Weights,
    assets: dict[str, bytes],
    run: Mapping[str, Any],
    facts: Mapping[str, str],
    running_class: type | None = None,
) -> None:
    """`run` is the run's config, and `facts` are for the model card."""
    config, partial = json.loads(assets[CONFIG]), _temporary_sibling(out, "partial")
    own = {name.removeprefix(ADDED): weight for name, weight in _own_weights(weights, assets).items()}
    weights = {name: weight for name, weight in weights.items() if not name.startswith(ADDED)}
    assets = {name: content for name, content in assets.items() if name != OWN_SETTINGS}
    try:
        if own:
            settings = without_secrets({key: run[key] for key in ("model", "code_paths") if key in run})
            _write_assets(partial, {OWN_SETTINGS: _json(settings)}, without="")
            _save(own, partial / OWN_WEIGHTS)
        if ADAPTER_CONFIG in assets:
            _write_adapter(partial, out, weights, assets, run, running_class)
        elif config.get("model_type") == "mt5" and config["tie_word_embeddings"]:  # which 5 would not scale
            _write_model(partial, *_untied(weights, assets))
        else:
            _write_model(partial, weights, assets)
        card = model_card(partial, config, run, facts)
        (partial / CARD).write_bytes(card)
        listing = {"format": 1, "files": sorted(_files(partial)), "card": zlib.crc32(card)}
        (partial / _LISTING).write_bytes(_json(listing))
        _move_into_place(partial, out)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Could not write {out}: {error}. Check the disk, and export again.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _own_weights(weights: Weights, assets: dict[str, bytes]) -> Weights:
    """What a subclass trains beside the model. Where a checkpoint doesn't say, that is all that it added."""
    names = [name for name in weights if name.startswith(ADDED)]
    if OWN_SETTINGS in assets:
        names = [ADDED + name for name in json.loads(assets[OWN_SETTINGS])["trained"]]
    if lacking := [name for name in names if name not in weights]:
        raise CheckpointError(f"The checkpoint lacks {lacking[0]}, which save_ignore_keys left out.")
    return {name: weights[name] for name in names}


def _converted(weights: Weights, dtype: torch.dtype) -> Weights:
    @functools.cache  # so that tied names stay tied
    def convert(weight: Weight) -> Weight:
        return Weight(weight.shape, dtype, lambda: weight.load().to(dtype))

    return {name: convert(each) if each.dtype.is_floating_point else each for name, each in weights.items()}


def _write_model(folder: Path, weights: Weights, assets: dict[str, bytes]) -> None:
    largest = max(weights.values(), key=lambda weight: weight.bytes)
    dtype = str(largest.dtype).removeprefix("torch.")
    config = {**with_older_keys(json.loads(assets[CONFIG])), "dtype": dtype, "torch_dtype": dtype}
    _write_assets(folder, {**assets, CONFIG: _json(config)}, without=ADAPTER_CONFIG)
    weights = with_published_names(distinct(weights), config)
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


def _write_adapter(
    folder: Path,
    final_folder: Path,
    weights: Weights,
    assets: dict[str, bytes],
    run: Mapping[str, Any],
    running_class: type | None,
) -> None:
    adapter = {**json.loads(assets[ADAPTER_CONFIG]), "inference_mode": True}
    config = json.loads(assets[CONFIG])
    resized = any(map(run["model"].get, ("adapt_vocab_for_denoising", "allow_embedding_resizing")))
    # PEFT would resize the published model, and transformers ties a T5's head as it does that.
    would_be_tied = resized and config["model_type"] in T5_TYPES and not config["tie_word_embeddings"]
    if would_be_tied or lora.needs_own_base(adapter, run):
        if base := lora.base_weights(weights, assets, running_class):
            _write_model(folder / _BASE, base, assets)
            # The exported base already has the changes that these settings would make.
            adapter |= {"init_lora_weights": True, "layer_replication": None, "revision": None}
            adapter["base_model_name_or_path"] = str(final_folder.resolve() / _BASE)
            log.info("The adapter needs the very model that it was trained on, which is in %s/.", _BASE)
        elif lora.needs_own_base(adapter, run):
            adapter["base_model_name_or_path"] = None  # or PEFT would put it on another model unasked
            log.warning(
                "The adapter needs the very model that it was trained on, which is not a published one. "
                "This checkpoint leaves that out, and the run's final hf/ folder has both."
            )
    # With a config.json beside it, transformers would look here for the base weights too.
    _write_assets(folder, {**assets, ADAPTER_CONFIG: _json(adapter)}, without=CONFIG)
    chosen = lora.adapter_weights(weights, assets, resized, running_class)
    _save(chosen, folder / "adapter_model.safetensors")  # PEFT reads no shards.


def _write_assets(folder: Path, assets: dict[str, bytes], without: str) -> None:
    for name in assets.keys() - {without}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(assets[name])


def _untied(weights: Weights, assets: dict[str, bytes]) -> tuple[Weights, dict[str, bytes]]:
    """For a head that no longer equals the embedding."""
    config = {**json.loads(assets[CONFIG]), "tie_word_embeddings": False}
    if config["model_type"] in T5_TYPES:
        # T5 scales its output only while it is tied, so the scale moves into the head.
        config["scale_decoder_outputs"] = False
        head, scale = weights["lm_head.weight"], config["d_model"] ** -0.5
        weights = {**weights, "lm_head.weight": Weight(head.shape, head.dtype, lambda: head.load() * scale)}
    elif config.get("is_encoder_decoder"):
        raise CheckpointError(
            "The adapter changes a shared embedding, which this model can't hold once merged. "
            "Export the adapter."
        )
    return weights, {**assets, CONFIG: _json(config)}


def _save(weights: Weights, path: Path) -> None:
    save_file({name: weight.load().contiguous() for name, weight in weights.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask


def _move_into_place(partial: Path, out: Path) -> None:
    """Replace an earlier export. A folder that has anything else in it is moved aside instead."""
    if not (out.is_dir() and any(out.iterdir())):
        partial.replace(out)
        return
    try:
        listing = json.loads((out / _LISTING).read_bytes())
        is_edited = (out / CARD).exists() and zlib.crc32((out / CARD).read_bytes()) != listing["card"]
        is_ours = _files(out) <= {_LISTING, *listing["files"]} and not is_edited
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
