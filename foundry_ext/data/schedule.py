"""Lay a dataset over the length of a run: where its phases start, and how much of each stream is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import CachedDataset, DatasetOptions
from foundry_ext.config.times import StepSize
from foundry_ext.config.values import split_time
from foundry_ext.data.examples import Examples
from foundry_ext.data.mixture import Mixture, Phase
from foundry_ext.errors import ConfigError


@dataclass(frozen=True)
class RunLength:
    """What turns a time in a run, such as 0.8dur, into a number of rows."""

    batch_rows: int
    epoch_rows: int
    tokens_per_row: float
    max_duration: int | str | None

    @classmethod
    def of(
        cls,
        examples: Examples,
        batch_rows: int,
        drop_last: bool,
        epoch_batches: int,
        max_duration: int | str | None,
    ) -> Self:
        batches = len(examples) // batch_rows if drop_last else -(-len(examples) // batch_rows)
        rows = (min(batches, epoch_batches) if epoch_batches > 0 else batches) * batch_rows
        return cls(batch_rows, min(rows, len(examples)), examples.tokens_per_row, max_duration)

    @classmethod
    def of_run(cls, examples: Examples, config: RunConfig) -> Self:
        drop_last, batches = (
            config.train_loader.get("drop_last") is not False,
            config.train_subset_num_batches,
        )
        return cls.of(examples, config.global_train_batch_size, drop_last, batches, config.max_duration)

    def rows_until(self, time: int | str | None) -> int | None:
        """The rows of the steps before `time`. None if that can't be told, as for a time on the clock."""
        if time is None:
            return None
        amount, unit = split_time(time)
        if unit == "ep":
            return int(amount) * self.epoch_rows
        tokens, epochs = (
            self.batch_rows * max(self.tokens_per_row, 1),
            self.batch_rows / max(self.epoch_rows, 1),
        )
        steps = StepSize(self.batch_rows, tokens, self.max_duration, epochs).steps_until(time)
        return None if steps is None else steps * self.batch_rows


class Schedule:
    """Sets a mixture's phases. `phase_starts` has the first row of each, by its `start` as written."""

    def __init__(self, examples: Examples, dataset: CachedDataset, length: RunLength) -> None:
        self._examples, self._length = examples, length
        self._phases = (dataset.phases or []) if isinstance(dataset, DatasetOptions) else []
        self._streams = list(dataset.sources()) if isinstance(dataset, DatasetOptions) else []
        self._set({phase.start: _first_row(phase.start, length) for phase in self._phases})

    def resume(
        self, rows_done: int, saved_starts: Mapping[str, int] | None, config: Mapping[str, Any]
    ) -> None:
        """Go on from a checkpoint, which was trained with `config`, so that no stream repeats or skips rows.

        A phase that has begun stays where it began, and no other begins in the past.
        """
        if saved_starts is None:  # checkpoints from before release 0.2.0 don't hold them
            length = replace(self._length, max_duration=config.get("max_duration"))
            phases = config.get("train_loader", {}).get("dataset", {}).get("phases") or ()
            saved_starts = {phase["start"]: _first_row(phase["start"], length) for phase in phases}
        begun = {start: row for start, row in saved_starts.items() if row < rows_done}
        self._set({start: begun.get(start, max(row, rows_done)) for start, row in self.phase_starts.items()})

    def summary(self) -> list[str]:
        """A line about each stream."""
        rows, parts = self._length.rows_until(self._length.max_duration), self._examples.parts
        lines = []
        usage = self._examples.usage(rows or self._length.epoch_rows)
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
            self._examples.schedule(self._length.epoch_rows, phases)


def _first_row(start: str, length: RunLength) -> int:
    if (row := length.rows_until(start)) is None:
        raise ConfigError(
            f"dataset.phases: {start} needs a max_duration in batches, samples, tokens or epochs. "
            "Give the start in batches, such as 9000ba."
        )
    return row
