"""Each stream's tokens, share and passes, without tokenising the corpus or filling the cache."""

import os
import warnings

from transformers import PreTrainedTokenizerBase

from foundry_ext import storage
from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import DatasetOptions
from foundry_ext.config.loaders import TextLoaderOptions
from foundry_ext.data.loaders import LoaderContext, build_examples
from foundry_ext.data.schedule import RunLength, Schedule
from foundry_ext.data.sources.documents import Source
from foundry_ext.data.tokens.cache import TokenCache, reading
from foundry_ext.data.tokens.corpus import Part, held_out_start, open_sources, report_unknown
from foundry_ext.data.tokens.encoder import DocumentEncoder
from foundry_ext.data.tokens.pieces import Piece, Tokens

_READ, _TOKENISED = 1 << 25, 1 << 22  # characters, over all streams


def is_at_hand(dataset: DatasetOptions) -> bool:
    """Whether it can be read without a download."""
    return not any(
        each.hf_name
        or each.remote
        or any(map(storage.is_remote, each.path or ()))
        or (each.local and not os.path.exists(each.local))
        for each in dataset.sources().values()
    )


def stream_lines(
    config: RunConfig, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool
) -> list[str]:
    options = config.train_loader.options
    if not isinstance(options, TextLoaderOptions) or not is_at_hand(dataset := options.dataset):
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
    return [
        line + note
        for line, note in zip(
            Schedule(examples, dataset, RunLength.of_run(examples, config)).summary(), notes, strict=True
        )
    ]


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
