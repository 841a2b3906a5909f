"""From a `dataset` block to the ranges of cached tokens that a loader reads."""

import importlib.util
import warnings
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.config.datasets import PYTHON_DOCS, CachedDataset, DatasetOptions
from foundry_ext.data.sources.documents import Source, TextField
from foundry_ext.data.sources.files import FileSource, PythonDocs
from foundry_ext.data.tokens.cache import TokenCache, reading
from foundry_ext.data.tokens.encoder import DocumentEncoder, Encoder
from foundry_ext.data.tokens.pieces import Tokens
from foundry_ext.errors import ConfigError, DataError

_UNKNOWN_WARNED, _UNKNOWN_REFUSED = 0.0005, 0.02
_BOUNDARY_SEARCH = 1 << 22  # tokens searched on each side of the split for a document's start


@dataclass(frozen=True)
class Weight:
    """How much of an epoch a source gets: a share of it, or else a number of passes over the source."""

    proportion: float | None = None
    repeat: float = 1.0


@dataclass(frozen=True)
class Part:
    """Tokens `start` to `stop` of one source."""

    name: str
    tokens: Tokens
    start: int
    stop: int
    weight: Weight
    summary: str = ""  # names its stream and its files

    def __len__(self) -> int:
        return self.stop - self.start


def open_sources(options: DatasetOptions) -> list[tuple[Source, Weight]]:
    """In the order of `options.sources()`."""
    weighted = []
    for name, own in options.sources().items():
        source, weight = _open_source(own), Weight()
        if stream := (options.streams or {}).get(name):
            repeat = stream.repeat if stream.choose is None else stream.choose / max(source.row_count, 1)
            weight = Weight(stream.proportion, 1.0 if repeat is None else repeat)
        weighted.append((source, weight))
    return weighted


def _open_source(options: DatasetOptions) -> Source:
    if options.path == [PYTHON_DOCS]:
        return PythonDocs()
    if options.path:
        return FileSource(options.path, TextField(options.text_field), options.encoding, options.quoted)
    # `datasets` and `streaming` take seconds to import.
    if options.hf_name:
        from foundry_ext.data.sources.hub import HubSource

        return HubSource(options, TextField(options.text_field))
    if importlib.util.find_spec("streaming") is None:
        raise ConfigError(
            "MDS shards need the `streaming` package, which comes with LLM Foundry. "
            "Add it with: python -m foundry_ext.install foundry"
        )
    from foundry_ext.data.sources.shards import ShardSource

    return ShardSource(options, TokenCache(options.cache_dir).local)


def load_corpus(
    options: DatasetOptions, tokenizer: PreTrainedTokenizerBase, is_train: bool = True
) -> list[Part]:
    """The training tokens of each source, or with `use_held_out` the rest. Tokenises what isn't cached."""
    encoder, cache, parts = DocumentEncoder(tokenizer), TokenCache(options.cache_dir), []
    with reading():
        for (name, own), (source, weight) in zip(
            options.sources().items(), open_sources(options), strict=True
        ):
            tokens = checked_tokens(cache, source, encoder, own, is_train)
            boundary = held_out_start(tokens, own.held_out_fraction, encoder.eos_id)
            summary = source.summary(name)
            if options.use_held_out:  # evaluation reads each example once, whatever the weights
                parts.append(Part(source.name, tokens, boundary, tokens.count, Weight(), summary))
            else:
                parts.append(Part(source.name, tokens, 0, boundary, weight, summary))
    return parts


def checked_tokens(
    cache: TokenCache, source: Source, encoder: Encoder, options: CachedDataset, is_train: bool
) -> Tokens:
    # With its test split left out, a source to evaluate on would be its training split.
    if (splits := source.left_out_splits) and not is_train and not options.use_held_out:
        raise DataError(
            f"{source.name} holds several splits. Name the one to evaluate on, such as {splits[0]}."
        )
    tokens = cache.tokens(source, encoder)
    report_unknown(source.name, tokens.lost_share, options.max_unknown_share)
    return tokens


def report_unknown(name: str, share: float, allowed: float | None) -> None:
    """Refuse a source that loses more than `allowed` (`max_unknown_share`) of its text to <unk>."""
    message = (
        f"{name}: {share:.{1 if share > 0.01 else 2}%} of the text is lost to <unk>, as the tokenizer "
        "lacks its characters. Use one made for such text, or train one with `foundry-ext tokenizer`."
    )
    if share > (_UNKNOWN_REFUSED if allowed is None else allowed):
        raise DataError(f"{message} To go on all the same, raise dataset.max_unknown_share, at most to 1.")
    if share >= _UNKNOWN_WARNED and name != PYTHON_DOCS:  # which is only there to try things on
        warnings.warn(message, stacklevel=2)


def held_out_start(tokens: Tokens, fraction: float, eos_id: int) -> int:
    """The last `fraction` of the tokens is held out, from the start of a document if one is near."""
    exact = tokens.count - round(tokens.count * fraction)
    farthest = min(min(exact, tokens.count - exact) // 2, _BOUNDARY_SEARCH)
    for reach in (farthest >> 8, farthest):
        starts = np.flatnonzero(tokens.read(exact - reach, exact + reach) == eos_id) + exact - reach + 1
        # At the very edge of a narrower search, a start just outside it could be as near.
        if len(starts) and (reach == farthest or np.abs(starts - exact).min() < reach):
            return int(starts[np.abs(starts - exact).argmin()])
    return exact
