"""Lay a dataset over the length of a run: where its phases start, and how much of each stream is read."""

import math
from collections.abc import Mapping
from typing import Any

from foundry_ext.config.datasets import CachedDataset, DatasetOptions
from foundry_ext.config.times import StepSize
from foundry_ext.config.values import split_time
from foundry_ext.data.examples import Examples
from foundry_ext.data.mixture import Mixture, Phase
from foundry_ext.errors import ConfigError


class Schedule:
    """Sets a mixture's phases. `phase_starts` has the first row of each, by its `start` as written.

    `batch_rows` is the global batch's, and `epoch_batches` is the run's `train_subset_num_batches`.
    """

    def __init__(
        self,
        examples: Examples,
        dataset: CachedDataset,
        batch_rows: int,
        drop_last: bool,
        epoch_batches: int,
        max_duration: int | str | None,
    ) -> None:
        batches = len(examples) // batch_rows if drop_last else math.ceil(len(examples) / batch_rows)
        if epoch_batches > 0:
            batches = min(batches, epoch_batches)
        self._examples, self._batch_rows, self._max_duration = examples, batch_rows, max_duration
        self._epoch_rows = min(batches * batch_rows, len(examples))
        self._phases = (dataset.phases or []) if isinstance(dataset, DatasetOptions) else []
        self._streams = list(dataset.sources()) if isinstance(dataset, DatasetOptions) else []
        self._set(self._first_rows([phase.start for phase in self._phases], max_duration))

    def resume(
        self, rows_done: int, saved_starts: Mapping[str, int] | None, config: Mapping[str, Any]
    ) -> None:
        """Go on from a checkpoint, which was trained with `config`, so that no stream repeats or skips rows.

        A phase that has begun stays where it began, and no other begins in the past.
        """
        if saved_starts is None:  # checkpoints from before release 0.2.0 don't hold them
            phases = config.get("train_loader", {}).get("dataset", {}).get("phases") or ()
            saved_starts = self._first_rows([phase["start"] for phase in phases], config.get("max_duration"))
        begun = {start: row for start, row in saved_starts.items() if row < rows_done}
        self._set({start: begun.get(start, max(row, rows_done)) for start, row in self.phase_starts.items()})

    def summary(self) -> list[str]:
        """A line about each stream."""
        rows, parts = self._rows_until(self._max_duration, self._max_duration), self._examples.parts
        lines = []
        usage = self._examples.usage(rows or self._epoch_rows)
        for part, (share, passes) in zip(parts, usage, strict=True):
            of_mixture = f", {share:.1%} of the rows" if len(parts) > 1 else ""
            times = format(passes, ",.0f" if passes >= 100 else ".2f" if passes >= 0.1 else ".2g")
            period = "" if rows else " an epoch"
            lines.append(f"{part.summary}, {len(part):,} tokens{of_mixture}, {times} passes{period}")
        return lines

    def _set(self, starts: dict[str, int]) -> None:
        self.phase_starts = starts
        phases: list[Phase] = []
        for phase in self._phases:
            if phases and starts[phase.start] < phases[-1].start:
                raise ConfigError(
                    f"dataset.phases: {phase.start} is before the phase above it. List them in order."
                )
            phases.append(
                Phase(starts[phase.start], [phase.proportions.get(name, 0) for name in self._streams])
            )
        if isinstance(self._examples, Mixture):
            self._examples.schedule(self._epoch_rows, phases)

    def _first_rows(self, starts: list[str], max_duration: int | str | None) -> dict[str, int]:
        first_rows = {}
        for start in starts:
            if (row := self._rows_until(start, max_duration)) is None:
                raise ConfigError(
                    f"dataset.phases: {start} needs a max_duration in batches, samples, tokens or epochs. "
                    "Give the start in batches, such as 9000ba."
                )
            first_rows[start] = row
        return first_rows

    def _rows_until(self, time: int | str | None, max_duration: int | str | None) -> int | None:
        """The rows of the steps before `time`. None if that can't be told, as for a time on the clock."""
        if time is None:
            return None
        amount, unit = split_time(time)
        if unit == "ep":
            return int(amount) * self._epoch_rows
        rows = self._batch_rows
        tokens, epochs = rows * max(self._examples.tokens_per_row, 1), rows / max(self._epoch_rows, 1)
        steps = StepSize(rows, tokens, max_duration, epochs).steps_until(time)
        return None if steps is None else steps * rows
