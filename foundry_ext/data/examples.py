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
        two_cycles = np.tile(np.array(lengths)[self._tasks], 2)  # so that a rotated one is a slice
        self._starts = np.cumsum([0, *two_cycles])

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
    def rows(self, epoch: int, positions: np.ndarray) -> Rows:
        """The rows at these positions of this epoch, as a batch's arrays."""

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


class TextExamples(Examples):
    """Chunks of the `parts`, which the `objective` turns into rows.

    Without an `order_seed` the chunks stay in the order of the text. An epoch has `epoch_size` rows if given.
    """

    def __init__(
        self,
        parts: list[Part],
        objective: Objective,
        *,
        noise_seed: int,
        order_seed: int | None,
        epoch_size: int | None = None,
    ) -> None:
        self.parts, self.objective = parts, objective
        self.row_tokens, self.tokens_per_row = max(objective.chunk_lengths), objective.tokens_per_row
        self._noise_seed, self._order_seed = noise_seed, order_seed
        self._chunking = Chunking(objective.chunk_lengths, objective.weights)
        self._first_tokens, self._part_lengths = np.array([(part.start, len(part)) for part in parts]).T
        self.available = [self._chunking.count(len(part)) for part in parts]  # chunks
        self._size = (epoch_size or self._default_size()) if any(self.available) else 0

    def __len__(self) -> int:
        return self._size

    def _default_size(self) -> int:
        return sum(self.available)

    def contents(self) -> str:
        tokens = sum(map(len, self.parts))
        return f"its {tokens:,} tokens give {len(self)} examples of up to {self.row_tokens} tokens"

    def _rows_of(
        self, part_of: np.ndarray, chunks: np.ndarray, rotation: np.ndarray | int, keys: np.ndarray
    ) -> Rows:
        """A row for each chunk of each part, with the noise of its key."""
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


class SingleSource(TextExamples):
    """The chunks of one part, shuffled anew each epoch."""

    def usage(self, rows: int) -> list[tuple[float, float]]:
        return [(1, rows / max(self.available[0], 1))]

    def rows(self, epoch: int, positions: np.ndarray) -> Rows:
        (available,), indices = self.available, positions
        if self._order_seed is not None:
            indices = permute(positions, len(self), make_key(self._order_seed, epoch, _ORDER))
        # Where an epoch isn't whole passes over the text, the next one carries on from its end.
        chunks = (indices + epoch * len(self) % available) % available
        if self._order_seed is not None and len(self) % available:
            chunks = permute(chunks, available, make_key(self._order_seed, 0, _SUBSET))
        keys = draw(make_key(self._noise_seed, epoch, _NOISE), indices)
        rotation = int(make_key(self._noise_seed, epoch, _ROTATION)[0] >> np.uint64(1))
        return self._rows_of(np.zeros_like(chunks), chunks, rotation, keys)
