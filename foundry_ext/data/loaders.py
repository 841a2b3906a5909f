"""Build the `text` and `text_denoising` loaders."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from composer import DataSpec
from composer.utils import dist
from transformers import PreTrainedTokenizerBase

from foundry_ext.config.checks import parse_loader
from foundry_ext.config.loaders import (
    DenoiserOptions,
    DenoisingLoaderOptions,
    TextLoaderOptions,
)
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.batches import Batches, SeekableLoader, count_tokens
from foundry_ext.data.examples import Examples
from foundry_ext.data.objectives.denoising import Denoising
from foundry_ext.data.objectives.objective import NextToken, Objective
from foundry_ext.data.tokens.corpus import load_corpus
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.models.sentinels import adapt_tokenizer_for_denoising
from foundry_ext.spec import TrainSpec

_EVAL_SEED = 0  # not the run's, so that runs with different seeds are scored on the same examples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoaderContext:
    """`batch_size` rows go to each of `data_size` readers, of which this process is number `data_rank`."""

    batch_size: int
    data_rank: int = 0
    data_size: int = 1
    seed: int = 17
    is_train: bool = True
    is_encoder_decoder: bool = False
    pin_memory: bool = False
    max_seq_len: int | None = None  # the run's, for a dataset that doesn't give its own


def build_dataloader(
    loader_config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> DataSpec:
    """Any loader, as a TrainSpec builds it by default."""
    return TrainSpec.build_dataloader_fn(loader_config, tokenizer, context)


def build_text_loader(
    options: TextLoaderOptions, tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> DataSpec:
    for key, reason in options.unneeded_settings():
        log.info("%s isn't needed: %s.", key, reason)
    examples = _build_examples(options, tokenizer, context)
    drop_last = context.is_train if options.drop_last is None else options.drop_last
    batches = Batches(examples, context.batch_size, context.data_rank, context.data_size, drop_last=drop_last)
    _require_enough_text(options, batches, whole_batch=drop_last or context.is_train)
    worker_settings = {"prefetch_factor", "persistent_workers", "timeout"} if options.num_workers else set()
    loader = SeekableLoader(
        batches,
        is_train=context.is_train,
        pin_memory=context.pin_memory and options.pin_memory is not False,
        **options.model_dump(include={"num_workers", *worker_settings}),
    )
    return DataSpec(
        loader,
        num_samples=len(batches) * batches.global_batch_size if drop_last else len(examples),
        get_num_tokens_in_batch=functools.partial(
            count_tokens, is_encoder_decoder=context.is_encoder_decoder
        ),
    )


def held_out_section(train: LoaderSection) -> LoaderSection | None:
    """The loader for the text that a training loader holds out, or None when it holds none out."""
    if train.options is None or not train.options.dataset.held_out_fraction:
        return None
    dataset = {**train.dataset, "use_held_out": True, "shuffle": False, "epoch_size": None}
    return parse_loader({**train, "dataset": dataset, "drop_last": False})


def build_text_denoising_dataloader(
    tokenizer: PreTrainedTokenizerBase, device_batch_size: int, **loader_config: Any
) -> DataSpec:
    """`text_denoising` as Foundry's registry calls it, for runs that Foundry's own script assembles."""
    config = parse_loader({**loader_config, "name": "text_denoising"})
    # As in Foundry 0.6. That script builds the model afterwards, and sizes it for the tokenizer.
    adapt_tokenizer_for_denoising(tokenizer)
    # Foundry doesn't say what a loader is for. Its YAMLs keep the last batch, unshuffled, only to evaluate.
    is_eval = config.get("drop_last") is False and not config.dataset.get("shuffle")
    context = LoaderContext(
        batch_size=int(device_batch_size),
        data_rank=dist.get_global_rank(),
        data_size=dist.get_world_size(),
        is_train=not is_eval,
        is_encoder_decoder=not (config.get("mixture_of_denoisers") or {}).get("decoder_only_format"),
        pin_memory=bool(config.get("pin_memory")),
    )
    return build_dataloader(config, tokenizer, context)


def build_objective(
    options: TextLoaderOptions, tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> Objective:
    max_seq_len = options.dataset.max_seq_len or context.max_seq_len
    if max_seq_len is None:
        raise ConfigError("dataset.max_seq_len is missing: set it to the number of tokens in a row.")
    if not isinstance(options, DenoisingLoaderOptions):
        if context.is_encoder_decoder:
            raise ConfigError(
                "The `text` loader would show an encoder-decoder model the very tokens that it must predict. "
                "Use `name: text_denoising`."
            )
        return NextToken(max_seq_len, tokenizer.eos_token_id if options.dataset.mask_documents else None)
    mixture = options.mixture_of_denoisers or DenoiserOptions()
    decoder_only = not context.is_encoder_decoder
    if mixture.decoder_only_format not in (None, decoder_only):
        raise ConfigError(
            f"mixture_of_denoisers.decoder_only_format must be {str(decoder_only).lower()} for "
            f"{'a decoder-only' if decoder_only else 'an encoder-decoder'} model. Change or remove it."
        )
    return Denoising(mixture, tokenizer, max_seq_len, decoder_only)


def _build_examples(
    options: TextLoaderOptions, tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> Examples:
    dataset = options.dataset
    objective = build_objective(options, tokenizer, context)  # first: its errors needn't wait for tokenising
    seed = context.seed if context.is_train else _EVAL_SEED
    order_seed = seed if dataset.shuffle_seed is None else dataset.shuffle_seed
    shuffle = context.is_train if dataset.shuffle is None else dataset.shuffle
    return Examples(
        load_corpus(dataset, tokenizer),
        objective,
        noise_seed=seed,
        order_seed=order_seed if shuffle else None,
        epoch_size=dataset.epoch_size,
    )


def _require_enough_text(options: TextLoaderOptions, batches: Batches, whole_batch: bool) -> None:
    examples = batches.examples
    if len(examples) >= (batches.global_batch_size if whole_batch else 1):
        return
    name = ", ".join(part.name for part in examples.parts)
    remedy = "Add text, or lower max_seq_len" + (" or the batch size" if whole_batch else "")
    if options.dataset.use_held_out:
        name, remedy = f"The held-out part of {name}", "Raise dataset.eval_fraction, or set it to 0"
    elif options.dataset.epoch_size and len(examples):
        remedy = "Raise dataset.epoch_size"
    needed = f"one batch of {batches.global_batch_size}" if whole_batch else "one example"
    raise DataError(
        f"{name} is smaller than {needed}: its {sum(map(len, examples.parts)):,} tokens give "
        f"{len(examples)} examples of up to {max(examples.objective.chunk_lengths)} tokens. {remedy}."
    )
