"""Span corruption and UL2's mixture of denoisers, applied to many chunks at once."""

import logging

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.config.loaders import DenoiserOptions
from foundry_ext.data.objectives.denoisers import Corruption, choose_denoisers, fit_corruptions
from foundry_ext.data.objectives.objective import Objective, Rows
from foundry_ext.data.randomness import draw, random_partition
from foundry_ext.data.tokenizer import leading_ids
from foundry_ext.models.sentinels import sentinel_ids
from foundry_ext.ops.loss.terms import IGNORE_INDEX

log = logging.getLogger(__name__)


class Denoising(Objective):
    """The input is a chunk with a sentinel for each hidden span; the target is each sentinel and its span."""

    def __init__(
        self,
        options: DenoiserOptions,
        tokenizer: PreTrainedTokenizerBase,
        max_seq_len: int,
        decoder_only: bool,
    ) -> None:
        self._width = max_seq_len
        self._decoder_only = decoder_only
        self._sentinels = np.array(sentinel_ids(tokenizer), np.int64)
        self._eos = tokenizer.eos_token_id
        self._pad = self._eos if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._input_end = [self._eos] if options.context_eos or not decoder_only else []
        if options.context_eos is False and not decoder_only:
            log.info(
                "context_eos: false is for decoder_only_format; an encoder's input always ends with EOS."
            )

        denoisers = choose_denoisers(options)
        # An encoder that was a Gemma has only ever read texts that begin with BOS.
        start = leading_ids(tokenizer) if decoder_only or options.preset == "t5gemma2" else []
        self._prefixes = [
            start + (tokenizer(each.prefix, add_special_tokens=False)["input_ids"] if each.prefix else [])
            for each in denoisers
        ]
        framing = [len(prefix) + len(self._input_end) for prefix in self._prefixes]
        self.corruptions = fit_corruptions(
            list(zip(denoisers, framing, strict=True)),
            options,
            max_seq_len,
            decoder_only,
            len(self._sentinels),
        )
        self.chunk_lengths = [each.raw for each in self.corruptions]
        self.weights = [each.weight for each in denoisers]
        lengths = [each.input_length + each.target_length for each in self.corruptions]
        self.tokens_per_row = float(np.average(lengths, weights=self.weights))
        self._target_width = max(each.target_length for each in self.corruptions)
        self._has_padding = any(self._filled_length(each) < max_seq_len for each in self.corruptions)

    def rows(self, task: int, chunks: np.ndarray, keys: np.ndarray) -> Rows:
        corruption, prefix = self.corruptions[task], self._prefixes[task]
        inputs, targets = self._corrupt(corruption, chunks, keys)
        input_end, filled = corruption.input_length, self._filled_length(corruption)

        input_ids = np.full((len(chunks), self._width), self._pad)
        input_ids[:, : len(prefix)] = prefix
        input_ids[:, len(prefix) : len(prefix) + inputs.shape[1]] = inputs
        input_ids[:, input_end - len(self._input_end) : input_end] = self._input_end

        label_width, first = (self._width, input_end) if self._decoder_only else (self._target_width, 0)
        labels = np.full((len(chunks), label_width), IGNORE_INDEX)
        labels[:, first : first + targets.shape[1]] = targets
        labels[:, first + targets.shape[1]] = self._eos
        if self._decoder_only:
            input_ids[:, first:filled] = labels[:, first:filled]

        rows = {"input_ids": input_ids, "labels": labels}
        if self._has_padding:
            rows["attention_mask"] = np.zeros_like(input_ids)
            rows["attention_mask"][:, :filled] = 1
        return rows

    def _filled_length(self, corruption: Corruption) -> int:
        return corruption.input_length + (corruption.target_length if self._decoder_only else 0)

    def _corrupt(
        self, corruption: Corruption, chunks: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        count, spans = len(chunks), corruption.sentinels
        if not spans:
            return chunks[:, : corruption.kept], chunks[:, corruption.kept :]
        # As in T5, kept and hidden runs alternate, starting with a kept one.
        kept_ends = random_partition(draw(keys, 0), corruption.kept, spans)
        hidden_ends = random_partition(draw(keys, 1), corruption.hidden, spans)
        lengths = np.diff(np.stack([kept_ends, hidden_ends], axis=2), axis=1, prepend=0)
        is_hidden = np.repeat(np.tile([False, True], count * spans), lengths.ravel()).reshape(chunks.shape)
        inputs = self._with_sentinels(chunks[~is_hidden], before=kept_ends)
        targets = self._with_sentinels(chunks[is_hidden], before=hidden_ends - lengths[:, :, 1])
        return inputs, targets

    def _with_sentinels(self, tokens: np.ndarray, before: np.ndarray) -> np.ndarray:
        """The rows of the flat `tokens`, with sentinel j of row i put before the token at `before[i, j]`."""
        count, spans = before.shape
        merged = np.empty((count, len(tokens) // count + spans), np.int64)
        is_token = np.ones(merged.shape, bool)
        slots = (np.arange(count)[:, None], before + np.arange(spans))
        merged[slots], is_token[slots] = self._sentinels[:spans], False
        merged[is_token] = tokens
        return merged
