"""The denoisers that a `mixture_of_denoisers` block asks for, each sized to fill its rows."""

import bisect
import itertools
import logging
import warnings
from dataclasses import dataclass, replace

from foundry_ext.config.loaders import DenoiserOptions
from foundry_ext.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Denoiser:
    """Hides `density` of a chunk: in spans of `mean_span` tokens on average or, without one, at its end."""

    mean_span: float | None
    density: float
    prefix: str | None = None
    weight: float = 1.0

    def __str__(self) -> str:
        if self.mean_span is None:
            return f"the trailing span of {self.density:g}"
        return f"the denoiser [{self.mean_span:g}, {self.density:g}]"


_T5 = [Denoiser(3, 0.15)]
_UL2 = [
    *(Denoiser(span, 0.15, "[NLU]") for span in (3, 8)),
    *(Denoiser(span, density, "[NLG]") for span, density in ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))),
    Denoiser(None, 0.25, "[S2S]"),
]
_T5GEMMA_2 = [
    *(Denoiser(span, density) for span, density in ((3, 0.15), (12, 0.5), (32, 0.15), (32, 0.5))),
    Denoiser(None, 0.75, weight=4),
]
_PRESETS = {None: _T5, "ul2": _UL2, "t5gemma2": _T5GEMMA_2}


def choose_denoisers(options: DenoiserOptions) -> list[Denoiser]:
    denoisers = [Denoiser(span, density) for span, density in options.span_mean_lengths_and_ratios or ()]
    denoisers += [Denoiser(None, density) for density in options.sequence_mask_ratios or ()]
    denoisers = denoisers or _PRESETS[options.preset]
    prefixes = options.prefixes or [None if options.without_prefixes else each.prefix for each in denoisers]
    weights = options.weights or [each.weight for each in denoisers]
    chosen = zip(denoisers, prefixes, weights, strict=True)
    return [replace(each, prefix=prefix, weight=weight) for each, prefix, weight in chosen if weight]


@dataclass(frozen=True)
class Corruption:
    """The counts for one denoiser on a chunk of `raw` tokens. They are the same for every example."""

    denoiser: Denoiser
    raw: int
    framing: int  # the number of prefix and end-of-sequence tokens in the input

    @property
    def hidden(self) -> int:
        return min(max(round(self.raw * self.denoiser.density), 1), self.raw - 1)

    @property
    def kept(self) -> int:
        return self.raw - self.hidden

    @property
    def sentinels(self) -> int:
        if self.denoiser.mean_span is None:
            return 0
        # Spans never touch, so each needs a kept token before it.
        return min(max(round(self.hidden / self.denoiser.mean_span), 1), self.kept)

    @property
    def input_length(self) -> int:
        return self.framing + self.kept + self.sentinels

    @property
    def target_length(self) -> int:
        return self.hidden + self.sentinels + 1

    def row_length(self, decoder_only: bool) -> int:
        lengths = (self.input_length, self.target_length)
        return sum(lengths) if decoder_only else max(lengths)


def fit_corruptions(
    framed: list[tuple[Denoiser, int]],
    options: DenoiserOptions,
    max_seq_len: int,
    decoder_only: bool,
    sentinel_count: int,
) -> list[Corruption]:
    """For each denoiser and its framing, the longest chunk whose example fits the row and the sentinels."""
    filling = [_longest(denoiser, framing, max_seq_len, decoder_only) for denoiser, framing in framed]
    limit = options.truncate_raw_tokens_to
    if limit == "min":  # as in Foundry 0.6, a trailing span counts only when there is nothing else
        limit = min(each.raw for each in [each for each in filling if each.sentinels] or filling)
    if isinstance(limit, int):
        if limit < 2:
            raise ConfigError("mixture_of_denoisers.truncate_raw_tokens_to must be at least 2.")
        filling = [replace(each, raw=min(each.raw, limit)) for each in filling]
    fitted = [_within_sentinels(each, options, max_seq_len, decoder_only, sentinel_count) for each in filling]
    for each in fitted:
        span, density = each.denoiser.mean_span, each.denoiser.density
        if span is not None and density / span > 1 - density + 1e-9:
            raise ConfigError(
                f"mixture_of_denoisers: {each.denoiser} leaves too few tokens to keep its spans apart. "
                f"Raise the mean length to {density / (1 - density):.3g} or lower the ratio."
            )
    return fitted


def _longest(denoiser: Denoiser, framing: int, max_seq_len: int, decoder_only: bool) -> Corruption:
    def row_length(raw: int) -> int:
        return Corruption(denoiser, raw, framing).row_length(decoder_only)

    raw = bisect.bisect_right(range(2, 2 * max_seq_len + 2), max_seq_len, key=row_length) + 1
    if raw < 2:
        raise ConfigError(
            f"max_seq_len {max_seq_len} is too short for {denoiser}: it needs at least {row_length(2)}."
        )
    return Corruption(denoiser, raw, framing)


def _within_sentinels(
    wanted: Corruption, options: DenoiserOptions, max_seq_len: int, decoder_only: bool, available: int
) -> Corruption:
    if wanted.sentinels <= available:
        return wanted
    if not available:
        raise ConfigError(
            "The tokenizer has no sentinels (<extra_id_0> onwards) to mark spans with. "
            "Set model.adapt_vocab_for_denoising: true to add them."
        )

    def sentinels(raw: int) -> int:
        return replace(wanted, raw=raw).sentinels

    shorter = replace(wanted, raw=bisect.bisect_right(range(2, wanted.raw), available, key=sentinels) + 1)
    longest = shorter.row_length(decoder_only)
    shortage = (
        f"at this max_seq_len {wanted.denoiser} needs {wanted.sentinels} sentinels, "
        f"and the tokenizer has {available}"
    )
    if options.listed_count:
        longer_spans = (replace(wanted.denoiser, mean_span=span) for span in itertools.count(2))
        fitting = next(
            each
            for each in longer_spans
            if _longest(each, wanted.framing, max_seq_len, decoder_only).sentinels <= available
        )
        raise ConfigError(
            f"mixture_of_denoisers: {shortage}. Lower max_seq_len to {longest}, raise the mean span length "
            f"to {fitting.mean_span}, or pad the rows with "
            f"truncate_raw_tokens_to: {shorter.raw}."
        )
    notice = f"text_denoising: {shortage}, so its rows hold {longest} tokens and the rest is padding."
    if options.preset:
        log.info(notice)
    else:
        warnings.warn(f"{notice} A longer mean span in mixture_of_denoisers would fill them.", stacklevel=2)
    return shorter
