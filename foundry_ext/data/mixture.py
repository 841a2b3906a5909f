"""Interleave streams in proportions that may change during the run."""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from foundry_ext.data.examples import TextExamples
from foundry_ext.data.objectives.objective import Rows
from foundry_ext.data.randomness import draw, make_key, permute
from foundry_ext.errors import ConfigError, DataError

_RESOLUTION = 10**9  # proportions become whole numbers, so that every machine counts alike
_ORDER, _NOISE, _ROTATION = range(3)


class Phase(NamedTuple):
    start: int  # in rows since the start of the run
    weights: list[float]


class Interleaving:
    """Deals positions to streams as evenly as their weights allow, with no table and no state.

    The streams are the leaves of a binary tree. Of the first n positions that reach a node, its first half
    gets n times its share of the weight, rounded down.
    """

    def __init__(self, weights: list[int]) -> None:
        self._sums = [0, *itertools.accumulate(weights)]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's stream, and how many earlier positions went to it."""
        sums = np.array(self._sums)
        low, high = np.zeros_like(positions), np.full_like(positions, len(sums) - 1)
        for _ in range((len(sums) - 2).bit_length()):
            middle = (low + high) // 2  # where one stream is left, the first half is empty and gets nothing
            part, whole = sums[middle] - sums[low], sums[high] - sums[low]
            earlier, rest = _divided_product(positions, part, whole)
            is_first = rest + part >= whole
            positions = np.where(is_first, earlier, positions - earlier)
            low, high = np.where(is_first, low, middle), np.where(is_first, middle, high)
        return low, positions

    def counts(self, positions: int, low: int = 0, high: int | None = None) -> list[int]:
        """How many of the first `positions` each stream gets."""
        sums, high = self._sums, high or len(self._sums) - 1
        if high - low == 1:
            return [positions]
        middle = (low + high) // 2
        first = positions * (sums[middle] - sums[low]) // max(sums[high] - sums[low], 1)
        return self.counts(first, low, middle) + self.counts(positions - first, middle, high)


class Mixture(TextExamples):
    """Each stream is read in whole passes, shuffled anew, and goes on across epochs and phases."""

    def _default_size(self) -> int:
        if self.parts[0].weight.proportion is not None:
            return sum(self.available)
        return sum(self._first_weights())

    def _first_weights(self) -> list[int]:
        """Each stream's proportion, or else its rows in an epoch."""
        weights = [part.weight for part in self.parts]
        shares = [
            weight.repeat * count if weight.proportion is None else weight.proportion
            for weight, count in zip(weights, self.available, strict=True)
        ]
        if not any(shares):
            raise ConfigError("dataset.streams: every stream with text has a weight of zero. Raise one.")
        if weights[0].proportion is not None:
            return _whole(shares)
        # Rounding the running total keeps the sum exact.
        return np.diff(np.rint(np.cumsum([0, *shares])).astype(int)).tolist()

    def schedule(self, epoch_rows: int, later: list[Phase]) -> None:
        """Call this before reading rows. `epoch_rows` is how many the run takes from each epoch."""
        self._epoch_rows = epoch_rows
        weights = [self._first_weights(), *(_whole(phase.weights) for phase in later)]
        for part, count, *shares in zip(self.parts, self.available, *weights, strict=True):
            if not count and any(shares):
                raise DataError(
                    f"{part.name} has {len(part):,} tokens, too few for one example. Remove the stream."
                )
        self._phase_starts = [0, *(phase.start for phase in later)]
        self._phases = list(map(Interleaving, weights))
        self._drawn_before = [np.zeros(len(self.parts), np.int64)]
        for phase, (start, stop) in zip(self._phases, itertools.pairwise(self._phase_starts), strict=False):
            self._drawn_before.append(self._drawn_before[-1] + phase.counts(stop - start))

    def usage(self, rows: int) -> list[tuple[float, float]]:
        phase = bisect.bisect_right(self._phase_starts, rows) - 1
        drawn = self._drawn_before[phase] + self._phases[phase].counts(rows - self._phase_starts[phase])
        return list(zip(drawn / max(rows, 1), drawn / np.maximum(self.available, 1), strict=True))

    def rows(self, epoch: int, positions: np.ndarray) -> Rows:
        positions = positions + epoch * self._epoch_rows
        part_of, draws = self._locate(positions)
        sizes = np.array(self.available)[part_of]
        passes, chunks = np.divmod(draws, sizes)
        if self._order_seed is not None:
            chunks = permute(chunks, sizes, draw(draw(make_key(self._order_seed, _ORDER), part_of), passes))
        rotations = (draw(make_key(self._noise_seed, _ROTATION), passes) >> np.uint64(1)).astype(np.int64)
        return self._rows_of(part_of, chunks, rotations, draw(make_key(self._noise_seed, _NOISE), positions))

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        streams, draws = np.empty_like(positions), np.empty_like(positions)
        phase_of = np.searchsorted(self._phase_starts, positions, side="right") - 1
        for phase in np.unique(phase_of):
            own = phase_of == phase
            streams[own], earlier = self._phases[phase].locate(positions[own] - self._phase_starts[phase])
            draws[own] = self._drawn_before[phase][streams[own]] + earlier
        return streams, draws


def _divided_product(a: np.ndarray, b: np.ndarray, divisor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`divmod(a * b, divisor)`, exactly, although the product may not fit in 64 bits."""
    estimate = (a * (b / divisor)).astype(np.int64)
    # Both products wrap around, and their difference, which is small, comes out right.
    error, rest = np.divmod(a * b - estimate * divisor, divisor)
    return estimate + error, rest


def _whole(proportions: list[float]) -> list[int]:
    largest = max(proportions)
    return [round(share / largest * _RESOLUTION) for share in proportions]
