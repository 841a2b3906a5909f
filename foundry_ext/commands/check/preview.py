"""One example as text, and each stream's size, without tokenising the corpus or filling the cache."""

import itertools
import os
import warnings

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import DatasetOptions, FinetuningDataset
from foundry_ext.config.loaders import FinetuningLoaderOptions, TextLoaderOptions
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.finetuning.encoder import NUMBER, SCORED
from foundry_ext.data.loaders import LoaderContext, build_examples, build_objective, finetuning_source
from foundry_ext.data.randomness import make_key
from foundry_ext.data.schedule import Schedule
from foundry_ext.data.sources.documents import Source
from foundry_ext.data.tokens.cache import TokenCache, reading
from foundry_ext.data.tokens.corpus import Part, held_out_start, open_sources, report_unknown
from foundry_ext.data.tokens.encoder import ID_BITS, DocumentEncoder
from foundry_ext.data.tokens.pieces import Piece, Tokens
from foundry_ext.errors import DataError
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.storage import is_remote

_READ, _TOKENISED = 1 << 25, 1 << 22  # characters, over all streams


def decoded_example(
    loader: LoaderSection,
    tokenizer: PreTrainedTokenizerBase,
    *,
    is_encoder_decoder: bool,
    max_seq_len: int | None = None,
) -> dict[str, str] | None:
    """The first example's `input`, and its `target` unless that is the next token.

    Only the start of the text is read, and nothing is cached or downloaded: the result is None for data
    that may lie elsewhere and for loaders that aren't ours.
    """
    options = loader.options
    if isinstance(options, FinetuningLoaderOptions):
        if options.dataset.hf_name or any(map(is_remote, options.dataset.path or ())):
            return None
        return _finetuning_example(options.dataset, tokenizer, is_encoder_decoder)
    if not isinstance(options, TextLoaderOptions):
        return None
    context = LoaderContext(1, is_encoder_decoder=is_encoder_decoder, max_seq_len=max_seq_len)
    objective = build_objective(options, tokenizer, context)
    dataset = options.dataset
    if not _needs_no_download(dataset):
        return None

    length = objective.chunk_lengths[0]
    with reading():
        source, _ = open_sources(dataset)[0]
        runs = DocumentEncoder(tokenizer).encode(source.documents(lambda share: None), source.name)
        tokens = list(itertools.islice(itertools.chain.from_iterable(runs), length))
    if len(tokens) < length:
        raise DataError(f"{source.name} has {len(tokens)} tokens, and one example takes {length}. Add text.")
    rows = objective.rows(0, np.array([tokens], np.int64), make_key(context.seed))
    inputs, labels = rows["input_ids"][0], rows["labels"][0]
    if options.name == "text":
        return {"input": tokenizer.decode(inputs)}
    shown = rows.get("attention_mask", np.ones_like(rows["input_ids"]))[0] == 1
    if not is_encoder_decoder:
        shown &= labels == IGNORE_INDEX
    return {
        "input": tokenizer.decode(inputs[shown]),
        "target": tokenizer.decode(labels[labels != IGNORE_INDEX]),
    }


def _finetuning_example(
    dataset: FinetuningDataset, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool
) -> dict[str, str]:
    with reading():
        source, encoder = finetuning_source(dataset, tokenizer, is_encoder_decoder)
        first = itertools.islice(source.documents(lambda share: None), 1)
        tokens = next(encoder.encode(first, source.name), None)
    if tokens is None:
        raise DataError(f"{source.name} holds no examples.")
    tokens = tokens[tokens & NUMBER == 0]
    ids, is_scored = tokens & ID_BITS, tokens >= SCORED
    return {"input": tokenizer.decode(ids[~is_scored]), "target": tokenizer.decode(ids[is_scored])}


def _needs_no_download(dataset: DatasetOptions) -> bool:
    return not any(
        each.hf_name
        or each.remote
        or any(map(is_remote, each.path or ()))
        or (each.local and not os.path.exists(each.local))
        for each in dataset.sources().values()
    )


def stream_lines(
    config: RunConfig, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool
) -> list[str]:
    options = config.train_loader.options
    if not isinstance(options, TextLoaderOptions) or not _needs_no_download(dataset := options.dataset):
        return []
    encoder, cache, parts, notes = DocumentEncoder(tokenizer), TokenCache(dataset.cache_dir), [], []
    with reading():
        sources = open_sources(dataset)
        for (name, own), (source, weight) in zip(dataset.sources().items(), sources, strict=True):
            if tokens := cache.find(source, encoder):
                stop, is_exact = held_out_start(tokens, own.held_out_fraction, encoder.eos_id), True
            else:
                tokens, is_exact = _estimate(source, encoder, len(sources))
                stop = tokens.count - round(tokens.count * own.held_out_fraction)
            report_unknown(source.name, tokens.lost_share, own.max_unknown_share if is_exact else 1)
            parts.append(Part(source.name, tokens, 0, stop, weight, source.summary(name)))
            notes.append("" if is_exact else " (estimated from its start)")
    context = LoaderContext(1, is_encoder_decoder=is_encoder_decoder, max_seq_len=config.max_seq_len)
    examples = build_examples(options, tokenizer, context, parts)
    batch, drop_last = config.global_train_batch_size, options.drop_last is not False
    schedule = Schedule(
        examples, dataset, batch, drop_last, config.train_subset_num_batches, config.max_duration
    )
    return [line + note for line, note in zip(schedule.summary(), notes, strict=True)]


def _estimate(source: Source, encoder: DocumentEncoder, streams: int) -> tuple[Tokens, bool]:
    """Tokens that can be counted but not read, and whether all of the source went into the count."""
    shares, sample, read, sampled = [1.0], [], 0, 0
    with warnings.catch_warnings(action="ignore"):  # the run gives them
        for items, size in encoder.tasks(source.documents(lambda share: shares.append(share))):
            if sampled < _TOKENISED / streams:
                sample.append((None, items))
                sampled += size
            if (read := read + size) > _READ / min(streams, 8) and shares[-1] < 1:
                break
        else:
            shares.append(1.0)
    results = [result for _, result in encoder.encode_tasks(sample, source.name)]
    whole = read / max(shares[-1], 1e-9)
    count = round(sum(len(each.tokens) for each in results) * whole / max(sampled, 1))
    lost = sum(each.lost for each in results) / max(sum(each.characters for each in results), 1)
    return Tokens([(Piece(""), 0, count)], encoder.dtype.str, "", lost, ""), sampled == whole
