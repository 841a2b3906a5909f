"""An epoch's examples by position. Each depends only on the seed, the epoch and that position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from math import lcm
from typing import Any, TypeVar

import numpy as np

from foundry_ext import storage
from foundry_ext.data.objectives.objective import Objective, Rows
from foundry_ext.data.randomness import draw, make_key, permute
from foundry_ext.data.tokens.corpus import Part
from foundry_ext.data.tokens.pieces import Tokens
from foundry_ext.errors import ConfigError, DataError

Read = TypeVar("Read")

_LONGEST_CYCLE = 10_000
_ORDER, _NOISE, _ROTATION, _SUBSET = range(4)  # each use of a seed gets its own key


class Chunking:
    """Cuts tokens end to end into chunks whose tasks, and so lengths, follow a weighted cycle.

    Cutting every chunk to the longest length instead would throw text away for all the shorter tasks.
    """

    def __init__(self, lengths: list[int], weights: list[float]) -> None:
        shares = [Fraction(weight / sum(weights)).limit_denominator(_LONGEST_CYCLE) for weight in weights]
        size = min(lcm(*(share.denominator for share in shares)), _LONGEST_CYCLE)
        counts = [max(round(share * size), 1) for share in shares]
        # Tasks are interleaved, so that a corpus shorter than the cycle has about the right mixture too.
        slots = sorted(
            ((turn + 0.5) / count, task) for task, count in enumerate(counts) for turn in range(count)
        )
        self._tasks = np.array([task for _, task in slots])
        self._starts = np.cumsum([0, *np.tile(np.array(lengths)[self._tasks], 2)])  # two, to rotate within

    def count(self, tokens: int) -> int:
        size = len(self._tasks)
        cycles, rest = divmod(tokens, int(self._starts[size]))
        return cycles * size + int(np.searchsorted(self._starts[1:], rest, side="right"))

    def locate(
        self, chunks: np.ndarray, tokens: np.ndarray, rotation: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chunk's first token and its task, with the whole cycles rotated by `rotation` slots."""
        size = len(self._tasks)
        cycle, slot = np.divmod(chunks, size)
        # The last, partial cycle is never rotated: that would change how many chunks fit in it.
        first = np.where(cycle < tokens // self._starts[size], rotation % size, 0)
        starts = cycle * self._starts[size] + self._starts[first + slot] - self._starts[first]
        return starts, self._tasks[(first + slot) % size]


class Examples(ABC):
    """The rows of an epoch."""

    parts: list[Part]
    row_tokens: int  # the most that one row takes from the cache
    tokens_per_row: float  # on average, as the run counts them

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, epoch: int, positions: np.ndarray) -> Rows: ...

    @abstractmethod
    def contents(self) -> str:
        """For a message that there is too little."""

    @abstractmethod
    def usage(self, rows: int) -> list[tuple[float, float]]:
        """Each part's share of a run of so many rows, and the passes that the run makes over it."""

    def _read_all(self, read: Callable[..., Read], *arguments: Iterable[Any]) -> list[Read]:
        if not any(storage.is_remote(part.tokens.folder) for part in self.parts):
            return list(map(read, *arguments))
        with ThreadPoolExecutor(storage.REQUESTS_AT_ONCE) as pool:
            return list(pool.map(read, *arguments))


class ChunkExamples(Examples):
    """Chunks of a corpus, chosen, ordered and given to an objective."""

    def __init__(
        self,
        parts: list[Part],
        objective: Objective,
        *,
        noise_seed: int,
        order_seed: int | None,
        epoch_size: int | None = None,
    ) -> None:
        """Without an `order_seed` the chunks stay in the order of the text."""
        self.parts = parts
        self.objective = objective
        self.row_tokens = max(objective.chunk_lengths)
        self.tokens_per_row = objective.tokens_per_row
        self._noise_seed = noise_seed
        self._order_seed = order_seed
        self._chunking = Chunking(objective.chunk_lengths, objective.weights)
        self.available = [self._chunking.count(len(part)) for part in parts]
        self._drawn = drawn_per_epoch(parts, self.available, epoch_size)
        self._part_starts = np.cumsum([0, *self._drawn])
        self._first_tokens, self._part_lengths = np.array([(part.start, len(part)) for part in parts]).T

    def __len__(self) -> int:
        return int(self._part_starts[-1])

    def contents(self) -> str:
        tokens = sum(map(len, self.parts))
        return f"its {tokens:,} tokens give {len(self)} examples of up to {self.row_tokens} tokens"

    def usage(self, rows: int) -> list[tuple[float, float]]:
        drawn = zip(self.drawn_in(rows), self.available, strict=True)
        return [(count / max(rows, 1), count / max(available, 1)) for count, available in drawn]

    def drawn_in(self, rows: int) -> list[float]:
        return [drawn * rows / max(len(self), 1) for drawn in self._drawn]

    def rows(self, epoch: int, positions: np.ndarray) -> Rows:
        indices = positions
        if self._order_seed is not None:
            indices = permute(positions, len(self), make_key(self._order_seed, epoch, _ORDER))
        keys = draw(make_key(self._noise_seed, epoch, _NOISE), indices)
        rotation = int(make_key(self._noise_seed, epoch, _ROTATION)[0] >> np.uint64(1))
        part_of = np.searchsorted(self._part_starts, indices, side="right") - 1
        chunks = indices - self._part_starts[part_of]
        for part in np.unique(part_of):
            chunks[part_of == part] = self._chunks_of(part, epoch, chunks[part_of == part])
        return self._rows_of(part_of, chunks, rotation, keys)

    def _rows_of(
        self, part_of: np.ndarray, chunks: np.ndarray, rotation: np.ndarray | int, keys: np.ndarray
    ) -> Rows:
        starts, tasks = self._chunking.locate(chunks, self._part_lengths[part_of], rotation)
        starts = starts + self._first_tokens[part_of]
        stops = starts + np.array(self.objective.chunk_lengths)[tasks]
        sources = [self.parts[index].tokens for index in part_of.tolist()]
        texts = self._read_all(Tokens.read_bytes, sources, starts.tolist(), stops.tolist())
        rows: Rows = {}
        for task in np.unique(tasks):
            chosen = np.flatnonzero(tasks == task)
            tokens = np.frombuffer(b"".join([texts[row] for row in chosen.tolist()]), sources[0].dtype)
            made = self.objective.rows(task, tokens.reshape(len(chosen), -1).astype(np.int32), keys[chosen])
            if len(chosen) == len(chunks):
                return made
            for name, values in made.items():
                if name not in rows:
                    rows[name] = np.empty((len(chunks), values.shape[1]), np.int64)
                rows[name][chosen] = values
        return rows

    def _chunks_of(self, part: int, epoch: int, draws: np.ndarray) -> np.ndarray:
        """The chunk for each draw. Where an epoch isn't whole passes over a part, the next one carries on."""
        available, drawn = self.available[part], self._drawn[part]
        chunks = (draws + epoch * drawn % available) % available
        if self._order_seed is None or drawn % available == 0:
            return chunks
        return permute(chunks, available, make_key(self._order_seed, part, _SUBSET))


def drawn_per_epoch(parts: list[Part], available: list[int], epoch_size: int | None) -> list[int]:
    proportions = [part.weight.proportion for part in parts]
    shares = [
        part.weight.repeat * count if proportion is None else proportion
        for part, count, proportion in zip(parts, available, proportions, strict=True)
    ]
    if not any(available):
        return available
    for part, count in zip(parts, available, strict=True):
        if not count and part.weight.proportion:
            raise DataError(
                f"{part.name} has {len(part):,} tokens, too few for one example. Remove the stream."
            )
    if not any(shares):
        raise ConfigError("dataset.streams: every stream with text has a weight of zero. Raise one.")
    total = epoch_size or (sum(shares) if proportions[0] is None else sum(available))
    # Rounding the running total keeps the sum exact.
    return np.diff(np.rint(np.cumsum([0, *shares]) * total / sum(shares)).astype(int)).tolist()
