"""From a `dataset` block to the ranges of cached tokens that a loader reads."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.config.datasets import PYTHON_DOCS, DatasetOptions, StreamOptions
from foundry_ext.data.sources.documents import Source, TextField
from foundry_ext.data.sources.files import FileSource, PythonDocs
from foundry_ext.data.tokens.cache import TokenFile, cache_root, cached_tokens, reading
from foundry_ext.data.tokens.encoder import DocumentEncoder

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
    tokens: TokenFile
    start: int
    stop: int
    weight: Weight

    def __len__(self) -> int:
        return self.stop - self.start


def open_sources(options: DatasetOptions) -> list[tuple[Source, Weight]]:
    if options.path == [PYTHON_DOCS]:
        return [(PythonDocs(), Weight())]
    if options.path:
        return [(FileSource(options.path, TextField(options.text_field), options.encoding), Weight())]
    # `datasets` and `streaming` take seconds to import.
    if options.hf_name:
        from foundry_ext.data.sources.hub import HubSource

        return [(HubSource(options.hf_name, options), Weight())]
    from foundry_ext.data.sources.shards import ShardSource

    streams = options.streams or {"": StreamOptions(local=options.local, remote=options.remote)}
    weighted: list[tuple[Source, Weight]] = []
    for stream in streams.values():
        source = ShardSource(stream, options, cache_root(options.cache_dir))
        repeat = stream.repeat if stream.choose is None else stream.choose / max(source.row_count, 1)
        weighted.append((source, Weight(stream.proportion, 1.0 if repeat is None else repeat)))
    return weighted


def load_corpus(options: DatasetOptions, tokenizer: PreTrainedTokenizerBase) -> list[Part]:
    """The training tokens of each source, or with `use_held_out` the rest. Tokenises what isn't cached."""
    encoder = DocumentEncoder(tokenizer)
    parts = []
    with reading():
        for source, weight in open_sources(options):
            file = cached_tokens(source, encoder, cache_root(options.cache_dir))
            boundary = _held_out_start(file.open(), options.held_out_fraction, encoder.eos_id)
            if options.use_held_out:  # evaluation reads each example once, whatever the weights
                parts.append(Part(source.name, file, boundary, file.count, Weight()))
            else:
                parts.append(Part(source.name, file, 0, boundary, weight))
    return parts


def _held_out_start(tokens: np.ndarray, fraction: float, eos_id: int) -> int:
    """The last `fraction` of the tokens is held out, from the start of a document if one is near."""
    exact = len(tokens) - round(len(tokens) * fraction)
    reach = min(min(exact, len(tokens) - exact) // 2, _BOUNDARY_SEARCH)
    starts = np.flatnonzero(tokens[exact - reach : exact + reach] == eos_id) + exact - reach + 1
    return int(starts[np.abs(starts - exact).argmin()]) if len(starts) else exact
