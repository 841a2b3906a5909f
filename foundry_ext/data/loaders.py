"""Build our loaders: `text`, `text_denoising` and `finetuning`."""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from composer import DataSpec
from composer.utils import dist
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foundry_ext.config.checks import parse_loader
from foundry_ext.config.datasets import CachedDataset, DatasetOptions, FinetuningDataset, listed
from foundry_ext.config.loaders import (
    DenoiserOptions,
    DenoisingLoaderOptions,
    FinetuningLoaderOptions,
    LoaderOptions,
    TextLoaderOptions,
)
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.batches import Batches, SeekableLoader, count_tokens
from foundry_ext.data.examples import Examples, SingleSource
from foundry_ext.data.finetuning.chat import set_template_defaults
from foundry_ext.data.finetuning.encoder import ExampleEncoder
from foundry_ext.data.finetuning.records import ExampleFields
from foundry_ext.data.finetuning.rows import FinetuningRows
from foundry_ext.data.mixture import Mixture
from foundry_ext.data.objectives.denoising import Denoising
from foundry_ext.data.objectives.objective import NextToken, Objective
from foundry_ext.data.schedule import Schedule
from foundry_ext.data.sources.documents import Source
from foundry_ext.data.sources.files import FileSource
from foundry_ext.data.sources.listing import format_of
from foundry_ext.data.tokens.cache import TokenCache, reading
from foundry_ext.data.tokens.corpus import Part, Weight, checked_tokens, load_corpus
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.models.sentinels import adapt_tokenizer_for_denoising

_EVAL_SEED = 0  # not the run's, so that runs with different seeds are scored on the same examples

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoaderContext:
    """What a run tells a `build_dataloader_fn`.

    Attributes:
        batch_size: The rows of each batch that this process loads.
        data_rank: Which slice of the global batch that is. Processes that split one model share a slice.
        data_size: How many slices there are.
        seed: The run's.
        is_train: False for an evaluation's loader.
        is_encoder_decoder: Whether labels are a target of their own, and not the inputs again.
        pin_memory: Whether the batches go to a GPU.
        max_seq_len: The run's, for a dataset that doesn't give its own.
        max_duration: The run's, for phases and the count of passes.
        epoch_batches: The run's `train_subset_num_batches`.
    """

    batch_size: int
    data_rank: int = 0
    data_size: int = 1
    seed: int = 17
    is_train: bool = True
    is_encoder_decoder: bool = False
    pin_memory: bool = False
    max_seq_len: int | None = None
    max_duration: int | str | None = None
    epoch_batches: int = -1


def build_dataloader(
    loader_config: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, context: LoaderContext
) -> DataSpec:
    """One of our loaders, from its block of a config."""
    options = parse_loader(loader_config).options
    if options is None:
        raise ConfigError(f"The loader '{loader_config.get('name')}' doesn't read through our token cache.")
    for key, reason in options.unneeded_settings():
        log.info("%s isn't needed: %s.", key, reason)
    examples = build_examples(options, tokenizer, context)
    drop_last = context.is_train if options.drop_last is None else options.drop_last
    batches = Batches(examples, context.batch_size, context.data_rank, context.data_size, drop_last=drop_last)
    _require_enough_text(options, batches, whole_batch=drop_last or context.is_train)
    worker_settings = {"prefetch_factor", "persistent_workers", "timeout"} if options.num_workers else set()
    schedule = Schedule(
        examples,
        options.dataset,
        batches.global_batch_size,
        drop_last,
        context.epoch_batches,
        context.max_duration,
    )
    loader = SeekableLoader(
        batches,
        schedule,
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


def held_out_sections(train: LoaderSection) -> dict[str, LoaderSection]:
    """The loaders for what a training loader holds out, by their evaluators' labels: one for each stream."""
    if train.options is None or not (dataset := train.options.dataset).holds_out:
        return {}
    keys = {key: value for key, value in train.dataset.items() if key not in ("epoch_size", "phases")}
    whole = parse_loader(
        {**train, "dataset": keys | {"use_held_out": True, "shuffle": False}, "drop_last": False}
    )
    assert whole.options is not None
    if not isinstance(dataset, DatasetOptions) or not dataset.streams:
        return {"eval": whole}
    sections = {}
    for name, source in dataset.sources().items():
        if source.held_out_fraction:
            own = {**dataset.streams[name].model_dump(exclude_none=True), "proportion": None, "repeat": None}
            block = {
                **whole.without("dataset", "num_workers"),
                "dataset": {**whole.dataset, "streams": {name: own}},
            }
            # Built, not parsed: the dataset's keys may be for the other streams' kinds of source.
            sections[f"eval/{name}"] = section = LoaderSection(block)
            alone = source.model_copy(update={"use_held_out": True, "shuffle": False, "epoch_size": None})
            section.options = whole.options.model_copy(update={"dataset": alone, "num_workers": 0})
    return sections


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
    max_seq_len = _max_seq_len(options.dataset, context)
    if not isinstance(options, DenoisingLoaderOptions):
        if context.is_encoder_decoder:
            raise ConfigError(
                "The `text` loader would show an encoder-decoder model the very tokens that it must predict. "
                "Use `name: text_denoising`."
            )
        return NextToken(max_seq_len, tokenizer.eos_token_id if options.dataset.mask_documents else None)
    mixture = options.mixture_of_denoisers or DenoiserOptions()
    _check_format("mixture_of_denoisers", mixture.decoder_only_format, context)
    return Denoising(mixture, tokenizer, max_seq_len, not context.is_encoder_decoder)


def build_examples(
    options: LoaderOptions,
    tokenizer: PreTrainedTokenizerBase,
    context: LoaderContext,
    parts: list[Part] | None = None,
) -> Examples:
    """Tokenises what isn't cached, unless the `parts` of the text are given."""
    dataset = options.dataset
    seed = context.seed if context.is_train else _EVAL_SEED
    shuffle = context.is_train if dataset.shuffle is None else dataset.shuffle
    order_seed = (seed if dataset.shuffle_seed is None else dataset.shuffle_seed) if shuffle else None
    if isinstance(options, FinetuningLoaderOptions):
        return _finetuning_rows(options.dataset, tokenizer, context, order_seed)
    assert isinstance(options, TextLoaderOptions)
    objective = build_objective(options, tokenizer, context)  # first: its errors needn't wait for tokenising
    if options.dataset.phases and not context.is_train:
        raise ConfigError("dataset.phases are for the training loader. Remove them from this one.")
    parts = parts or load_corpus(options.dataset, tokenizer, context.is_train)
    kind = Mixture if options.dataset.streams else SingleSource
    return kind(
        parts, objective, noise_seed=seed, order_seed=order_seed, epoch_size=options.dataset.epoch_size
    )


def finetuning_source(
    dataset: FinetuningDataset, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool
) -> tuple[Source, ExampleEncoder]:
    check_token_ids(tokenizer, dataset.bos_token_id, dataset.eos_token_id)
    encoder = ExampleEncoder(tokenizer, is_encoder_decoder, dataset.chat_template_kwargs or {})
    fields = ExampleFields(dataset, has_template=bool(tokenizer.chat_template))
    name = dataset.hf_name or ""
    is_file = format_of(name) and ("://" in name or os.path.isfile(os.path.expanduser(name)))
    if dataset.path or is_file:
        return FileSource(dataset.path or [name], fields, dataset.encoding, dataset.quoted), encoder
    from foundry_ext.data.sources.hub import HubSource  # `datasets` takes seconds to import

    return HubSource(dataset, fields), encoder


def adopt_chat_format(model: object, tokenizer: PreTrainedTokenizerBase, train_loader: object) -> None:
    """Have the model stop, and the tokenizer render its template, as the training examples do."""
    examples = train_loader.dataset.examples if isinstance(train_loader, SeekableLoader) else None
    if not isinstance(examples, FinetuningRows):
        return
    set_template_defaults(tokenizer, examples.options.chat_template_kwargs or {})
    if isinstance(model, PreTrainedModel) and model.can_generate():
        known = listed(model.generation_config.eos_token_id) or []
        if taught := [token for token in examples.stop_ids() if token not in known]:
            model.generation_config.eos_token_id = [*known, *taught]


def reads_preferences(data: DataSpec) -> bool:
    loader = data.dataloader if isinstance(data, DataSpec) else data
    examples = loader.dataset.examples if isinstance(loader, SeekableLoader) else None
    return isinstance(examples, FinetuningRows) and examples.has_rejected


def check_token_ids(tokenizer: PreTrainedTokenizerBase, bos_id: int | None, eos_id: int | None) -> None:
    """Foundry's `finetuning` accepts these two keys and uses the tokenizer's ids, so its YAMLs carry them."""
    for token, given in (("bos_token", bos_id), ("eos_token", eos_id)):
        if given not in (None, own := getattr(tokenizer, f"{token}_id")):
            raise ConfigError(
                f"dataset.{token}_id differs from the tokenizer's ({own}), which `finetuning` uses. "
                f"Remove it, or set tokenizer.kwargs.{token}."
            )


def _finetuning_rows(
    dataset: FinetuningDataset,
    tokenizer: PreTrainedTokenizerBase,
    context: LoaderContext,
    order_seed: int | None,
) -> FinetuningRows:
    width = _max_seq_len(dataset, context)
    _check_format("dataset", dataset.decoder_only_format, context)
    with reading():
        source, encoder = finetuning_source(dataset, tokenizer, context.is_encoder_decoder)
        tokens = checked_tokens(TokenCache(dataset.cache_dir), source, encoder, dataset, context.is_train)
    return FinetuningRows(
        Part(source.name, tokens, 0, tokens.count, Weight(), source.summary()),
        dataset,
        width=width,
        is_encoder_decoder=context.is_encoder_decoder,
        pad_id=encoder.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        eos_id=encoder.eos_id,
        order_seed=order_seed,
    )


def _max_seq_len(dataset: CachedDataset, context: LoaderContext) -> int:
    if (max_seq_len := dataset.max_seq_len or context.max_seq_len) is None:
        raise ConfigError("dataset.max_seq_len is missing: set it to the number of tokens in a row.")
    return max_seq_len


def _check_format(block: str, decoder_only_format: bool | None, context: LoaderContext) -> None:
    decoder_only = not context.is_encoder_decoder
    if decoder_only_format not in (None, decoder_only):
        raise ConfigError(
            f"{block}.decoder_only_format must be {str(decoder_only).lower()} for "
            f"{'a decoder-only' if decoder_only else 'an encoder-decoder'} model. Change or remove it."
        )


def _require_enough_text(options: LoaderOptions, batches: Batches, whole_batch: bool) -> None:
    examples = batches.examples
    if len(examples) >= (batches.global_batch_size if whole_batch else 1):
        return
    name = ", ".join(part.name for part in examples.parts)
    remedy = "Add text, or lower max_seq_len" + (" or the batch size" if whole_batch else "")
    if isinstance(options, FinetuningLoaderOptions):
        remedy = "Add examples, or lower the batch size"
    if options.dataset.use_held_out:
        name, remedy = f"The held-out part of {name}", "Raise dataset.eval_fraction, or set it to 0"
    elif isinstance(options, TextLoaderOptions) and options.dataset.epoch_size and len(examples):
        remedy = "Raise dataset.epoch_size"
    needed = f"one batch of {batches.global_batch_size}" if whole_batch else "one example"
    raise DataError(f"{name} is smaller than {needed}: {examples.contents()}. {remedy}.")
