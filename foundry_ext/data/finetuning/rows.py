"""An epoch's rows of fine-tuning examples, padded or packed, by position."""

import bisect
import collections
import itertools
import warnings

import numpy as np

from foundry_ext.config.datasets import FinetuningDataset
from foundry_ext.data.examples import Examples
from foundry_ext.data.finetuning.encoder import SCORED, STARTS_EXAMPLE, STARTS_RECORD
from foundry_ext.data.objectives.objective import Rows
from foundry_ext.data.randomness import make_key, permute
from foundry_ext.data.tokens.corpus import Part
from foundry_ext.data.tokens.encoder import ID_BITS
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.ops.loss.terms import IGNORE_INDEX

_TARGET_MULTIPLE = 8


class FinetuningRows(Examples):
    """Which examples share a row is settled once, so every epoch has them all, in as many rows."""

    def __init__(
        self,
        part: Part,
        options: FinetuningDataset,
        *,
        width: int,
        is_encoder_decoder: bool,
        pad_id: int,
        eos_id: int,
        order_seed: int | None,
    ) -> None:
        self.parts, self.options, self.row_tokens = [part], options, width
        self._is_encoder_decoder, self._is_packed = is_encoder_decoder, options.packs
        self._pad_id, self._eos_id, self._order_seed = pad_id, eos_id, order_seed
        starts, lengths, prompts, self.has_rejected = _scan(part, options)
        if is_encoder_decoder:
            is_long, is_kept = np.maximum(prompts, lengths - prompts) > width, prompts < lengths
        else:
            is_long, is_kept = lengths > width, prompts < np.minimum(lengths, width)
        if self.has_rejected:
            is_kept = is_kept.reshape(-1, 2).all(1).repeat(2)
        _report_lengths(part.name, width, is_long, is_kept, lengths)
        self._starts, self._lengths, self._prompts = starts[is_kept], lengths[is_kept], prompts[is_kept]
        inputs, targets = np.minimum(self._prompts, width), np.minimum(self._lengths - self._prompts, width)
        longest, sizes = int(targets.max(initial=1)), np.minimum(self._lengths, width)
        if is_encoder_decoder and options.packs:  # Targets get the share of a row that they have of the data.
            longest = max(longest, int(width * targets.sum() / max(inputs.sum(), 1)))
        self._target_width = min(-(-longest // _TARGET_MULTIPLE) * _TARGET_MULTIPLE, width)
        if is_encoder_decoder:  # A pair takes the larger of its shares of the two widths, so both sides fit.
            sizes = np.maximum(inputs, -(-targets * width // self._target_width))
        row_of = pack(sizes, width) if options.packs else np.arange(is_kept.sum())
        if self.has_rejected:
            row_of //= 2
        self.tokens_per_row = float(np.minimum(self._lengths, width * (1 + is_encoder_decoder)).sum()) / (
            row_of.max(initial=0) + 1
        )
        self._members = np.argsort(row_of, kind="stable")
        self._row_starts = np.cumsum([0, *np.bincount(row_of)])

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def stop_ids(self) -> list[int]:
        """The tokens that end what is scored. One that also stands within answers isn't a stop."""
        ends, within = collections.Counter[int](), collections.Counter[int]()
        held = np.zeros(0, np.uint32)  # the last token of a run, whose successor is in the next
        for run in itertools.chain(self.parts[0].tokens.scan(), [np.zeros(1, np.uint32)]):
            tokens, held = np.concatenate([held, run]), run[-1:]
            is_scored = tokens >= SCORED
            for counter, follows in ((ends, ~is_scored[1:]), (within, is_scored[1:])):
                ids, counts = np.unique(tokens[:-1][is_scored[:-1] & follows] & ID_BITS, return_counts=True)
                counter.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
        return [token for token, count in ends.most_common() if within[token] <= count // 100]

    def contents(self) -> str:
        return f"its {len(self._starts):,} examples fill {len(self):,} rows"

    def usage(self, rows: int) -> list[tuple[float, float]]:
        return [(1, rows / max(len(self), 1))]

    def rows(self, epoch: int, positions: np.ndarray) -> Rows:
        if self._order_seed is not None:
            positions = permute(positions, len(self), make_key(self._order_seed, epoch))
        members = [
            self._members[self._row_starts[index] : self._row_starts[index + 1]] for index in positions
        ]
        if not self.has_rejected:
            rows = self._rows_of(members)
            return rows | self._kept_fields(members, rows)
        chosen, rejected = [pair[:1] for pair in members], [pair[1:] for pair in members]
        rows = self._rows_of(chosen)
        rows |= {f"rejected_{name}": values for name, values in self._rows_of(rejected).items()}
        return rows | self._kept_fields(chosen, rows)

    def _kept_fields(self, members: list[np.ndarray], rows: Rows) -> Rows:
        """One number a row or, under packing, one for each place of the labels, with 0 for padding."""
        if not (names := self.options.keep_fields):
            return {}
        indices = np.concatenate(members)
        ends = self._starts[indices] + self._lengths[indices]
        halves = self._read_all(self.parts[0].tokens.read, ends.tolist(), (ends + 2 * len(names)).tolist())
        numbers = np.stack(halves).astype("<u2").view("<f4")
        if self._is_packed:
            examples = rows["decoder_sequence_id" if self._is_encoder_decoder else "sequence_id"]
            firsts = np.cumsum([0, *map(len, members[:-1])])
            numbers = numbers[firsts[:, None] + examples] * (examples >= 0)[..., None]
        return {name: numbers[..., column] for column, name in enumerate(names)}

    def _rows_of(self, members: list[np.ndarray]) -> Rows:
        width = self.row_tokens
        input_ids = np.full((len(members), width), self._pad_id)
        labels = np.full(
            (len(members), self._target_width if self._is_encoder_decoder else width), IGNORE_INDEX
        )
        sequence_id, decoder_sequence_id = np.full_like(input_ids, -1), np.full_like(labels, -1)
        examples = iter(self._read_all(self._example, np.concatenate(members)))
        for row, own in enumerate(members):
            end = label_end = 0
            for number in range(len(own)):
                inputs, targets = next(examples)
                start, end = end, end + len(inputs)
                input_ids[row, start:end], sequence_id[row, start:end] = inputs, number
                start, label_end = label_end, label_end + len(targets)
                labels[row, start:label_end], decoder_sequence_id[row, start:label_end] = targets, number
        rows = {
            "input_ids": input_ids,
            "labels": labels,
            "attention_mask": (sequence_id >= 0).astype(np.int64),
        }
        if self._is_packed:
            rows["sequence_id"] = sequence_id
        if self._is_packed and self._is_encoder_decoder:
            rows["decoder_sequence_id"] = decoder_sequence_id
        return rows

    def _example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, prompt, width = int(self._starts[index]), self._prompts[index], self.row_tokens
        tokens = self.parts[0].tokens.read(start, start + int(self._lengths[index])).astype(np.int64)
        ids = tokens & ID_BITS
        if not self._is_encoder_decoder:
            return ids[:width], np.where(tokens & SCORED, ids, IGNORE_INDEX)[:width]
        inputs = ids[: min(prompt, width)].copy()
        if ids[prompt - 1] == self._eos_id:  # an input that is cut keeps its end
            inputs[-1] = self._eos_id
        return inputs, ids[prompt:][:width]


def pack(lengths: np.ndarray, width: int) -> np.ndarray:
    """Each example's row, by best-fit decreasing: the longest first, into the fullest row that has room."""
    row_of, row_count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # the distinct amounts of room that rows have, sorted
    rows_with_room: dict[int, list[int]] = collections.defaultdict(list)
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, row_count = row_count, width, row_count + 1
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        row_of[index], room = row, room - length
        if not rows_with_room[room]:
            bisect.insort(rooms, room)
        rows_with_room[room].append(row)
    return row_of


def _scan(part: Part, options: FinetuningDataset) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Each example's first token, its length, and how many tokens come before its first scored one.

    Also whether every second example is a rejected one.
    """
    found: list[list[np.ndarray]] = [[], [], [], []]
    offset = 0
    for tokens in part.tokens.scan():
        starts_turn = np.diff((tokens >= SCORED).astype(np.int8), prepend=0) > 0
        both = STARTS_EXAMPLE | STARTS_RECORD
        kinds = (tokens & both, tokens & both == both, tokens & both == STARTS_RECORD, starts_turn)
        for places, marks in zip(found, kinds, strict=True):
            places.append(np.flatnonzero(marks) + offset)
        offset += len(tokens)
    starts, records, rejected, turns = (np.concatenate([*places, [len(part)]]) for places in found)
    has_rejected = len(rejected) > 1
    if has_rejected and len(rejected) != len(records):
        raise DataError(f"{part.name} mixes preferences with other records. Keep one kind.")
    if has_rejected and options.packs:
        raise ConfigError("A row holds one preference. Remove dataset.packing and dataset.packing_ratio.")
    starts, lengths = starts[:-1], np.diff(starts) - 2 * len(options.keep_fields or ())
    prompts = np.minimum(turns[np.searchsorted(turns, starts)] - starts, lengths)
    boundary = records[-1 - round((len(records) - 1) * options.held_out_fraction)]
    chosen = (starts >= boundary) == options.use_held_out
    return starts[chosen], lengths[chosen], prompts[chosen], has_rejected


def _report_lengths(
    name: str, width: int, is_long: np.ndarray, is_kept: np.ndarray, lengths: np.ndarray
) -> None:
    if not is_long.any() and is_kept.all():
        return
    message = (
        f"{name}: {is_long.sum():,} of {len(lengths):,} examples are longer than max_seq_len ({width}), the "
        f"longest with {lengths.max():,} tokens. {(is_long & is_kept).sum():,} are cut short, and "
        f"{(~is_kept).sum():,} are left out, as they would have nothing to score. Raise max_seq_len."
    )
    if not is_kept.any():
        raise DataError(message)
    warnings.warn(message, stacklevel=2)
