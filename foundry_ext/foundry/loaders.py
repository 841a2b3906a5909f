"""Build one of Foundry's loaders, or a plugin's, with the defaults and token counts that our runs need."""

import functools
import inspect
import itertools
import warnings
from typing import Any

from composer import DataSpec, State
from composer.core import ensure_data_spec
from composer.utils import dist
from llmfoundry import registry
from llmfoundry.utils.exceptions import BaseContextualError
from streaming import StreamingDataset
from streaming.base.world import World
from torch.utils.data import DistributedSampler
from transformers import PreTrainedTokenizerBase

from foundry_ext.data.batches import count_tokens
from foundry_ext.data.loaders import LoaderContext, check_token_ids
from foundry_ext.data.sources.hub import without_download_counts
from foundry_ext.errors import ConfigError, DataError, nearest_hint
from foundry_ext.foundry.finetuning import correct_loader, correct_settings, find_packer

_LANGUAGE_MODEL_LOADERS = ("text", "finetuning")
_EVALUATOR_KEYS = ("label", "metric_names")
_NEEDS_TOKEN_CACHE = ("eval_fraction", "use_held_out", "text_field", "encoding", "cache_dir")


def build_foundry_dataloader(
    config: dict[str, Any], tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> DataSpec:
    name = config.pop("name", None)
    config = {key: value for key, value in config.items() if key not in _EVALUATOR_KEYS}
    if name not in registry.dataloaders:
        known = {*registry.dataloaders.get_all(), "text_denoising"}
        raise ConfigError(
            f"No loader is named '{name}'; there are {', '.join(sorted(known))}.{nearest_hint(name, known)}"
        )
    replication, odd_ones = divmod(dist.get_world_size(), context.data_size)
    if odd_ones:
        raise ConfigError(
            f"Foundry's `{name}` loader shares rows out among {dist.get_world_size()} process(es), and "
            f"this run reads {context.data_size} slices. Use `text_denoising`, or `text` with dataset.path."
        )
    builder = registry.dataloaders.get(name)
    _default_loader_settings(config, set(inspect.signature(builder).parameters), context)
    if isinstance(dataset := config.get("dataset"), dict):
        # Ranks that split one model between them must read the same rows.
        if replication > 1:
            dataset["replication"] = replication
        if name in _LANGUAGE_MODEL_LOADERS:
            _complete_dataset(name, dataset, tokenizer, context)
    try:
        with without_download_counts():
            built = builder(tokenizer=tokenizer, device_batch_size=context.batch_size, **config)
    except (BaseContextualError, FileNotFoundError, ValueError) as failure:
        raise DataError(f"The `{name}` loader: {failure}") from failure
    spec = ensure_data_spec(built)
    if name == "finetuning":
        correct_loader(spec.dataloader, config["dataset"])
    if replication > 1:
        _read_as_rank(spec.dataloader, context.data_rank)
    if name not in _LANGUAGE_MODEL_LOADERS:
        return spec
    counter = functools.partial(count_tokens, is_encoder_decoder=context.is_encoder_decoder)
    return DataSpec(spec.dataloader, get_num_tokens_in_batch=counter)


def _read_as_rank(loader: Any, data_rank: int) -> None:
    """`replication` takes ranks that share rows for neighbours, and a pipeline's stages are not."""
    if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
        sampler.rank = data_rank
    if isinstance(dataset := getattr(loader, "dataset", None), StreamingDataset):
        world = dataset._parallel_rank_world
        dataset._parallel_rank_world = World(world.num_nodes, world.ranks_per_node, 1, data_rank)


def _default_loader_settings(config: dict[str, Any], accepted: set[str], context: LoaderContext) -> None:
    settings = {"num_workers": 0, "drop_last": context.is_train, "pin_memory": context.pin_memory, **config}
    if not settings["num_workers"]:  # torch refuses Foundry's defaults for these when there are no workers
        settings.update(prefetch_factor=None, persistent_workers=False)
    config.update({key: value for key, value in settings.items() if key in accepted})


def _complete_dataset(
    name: str, dataset: dict[str, Any], tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> None:
    if context.max_seq_len is not None:
        dataset.setdefault("max_seq_len", context.max_seq_len)
    if name == "finetuning":
        dataset.setdefault("shuffle", context.is_train)
        check_token_ids(tokenizer, dataset.pop("bos_token_id", None), dataset.pop("eos_token_id", None))
        decoder_only = not context.is_encoder_decoder
        if dataset.setdefault("decoder_only_format", decoder_only) != decoder_only:
            raise ConfigError(
                f"dataset.decoder_only_format must be {str(decoder_only).lower()} for this model. "
                "Change or remove it."
            )
        correct_settings(dataset, context.is_train)
        return
    for key in _NEEDS_TOKEN_CACHE:
        if dataset.get(key):
            raise ConfigError(
                f"dataset.{key} doesn't apply to `text` over MDS shards, which Foundry streams. "
                "Remove it, or read the text with dataset.path."
            )
    if dataset.pop("mask_documents", False) and dataset.get("bos_token_id") is None:
        dataset.setdefault("eos_token_id", tokenizer.eos_token_id)


def resume_packing(state: State) -> bool:
    """Bring a loader that packs to the state's epoch, or return False if it isn't one.

    The collator keeps the examples that didn't fit for later batches. They are in no checkpoint, so it has
    to see the same batches again.
    """
    loader = state.dataloader
    collator = find_packer(loader)
    if collator is None or collator.max_leftover_bins_to_keep == 0:
        return False
    collator._leftover_bins = []  # After a rollback it holds those of later steps.
    if "train" in state.dataset_resumption:
        warnings.warn(
            "The examples that packing_ratio had held back for later batches are left out of this epoch, "
            "because a streamed dataset resumes after them. With dataset.max_leftover_bins_to_keep: 0 "
            "none are held back, and a run resumes exactly.",
            stacklevel=1,
        )
        return True
    for epoch in range(int(state.timestamp.epoch)):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for _ in itertools.islice(
            loader, None if state.dataloader_len is None else int(state.dataloader_len)
        ):
            pass
    return True
