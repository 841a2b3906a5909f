"""Lay a dataset over the length of a run: where its phases start, and how much of each stream is read."""

from dataclasses import dataclass
from typing import Self

from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import CachedDataset, DatasetOptions
from foundry_ext.config.times import StepSize
from foundry_ext.config.values import split_time
from foundry_ext.data.examples import Examples
from foundry_ext.data.mixture import Mixture, Phase
from foundry_ext.errors import ConfigError


@dataclass(frozen=True)
class RunLength:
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


def plan_streams(examples: Examples, dataset: CachedDataset, length: RunLength) -> list[str]:
    """Set a mixture's phases, and return a line about each stream."""
    if isinstance(examples, Mixture) and isinstance(dataset, DatasetOptions):
        examples.schedule(length.epoch_rows, _phases(dataset, length))
    rows = length.rows_until(length.max_duration)
    lines = []
    for part, (share, passes) in zip(examples.parts, examples.usage(rows or length.epoch_rows), strict=True):
        of_mixture = f", {share:.1%} of the rows" if len(examples.parts) > 1 else ""
        times = f"{passes:,.0f}" if passes >= 100 else f"{passes:.2f}" if passes >= 0.1 else f"{passes:.2g}"
        lines.append(
            f"{part.summary}, {len(part):,} tokens{of_mixture}, {times} passes{'' if rows else ' an epoch'}"
        )
    return lines


def _phases(dataset: DatasetOptions, length: RunLength) -> list[Phase]:
    phases: list[Phase] = []
    for phase in dataset.phases or ():
        if (start := length.rows_until(phase.start)) is None:
            raise ConfigError(
                f"dataset.phases: {phase.start} needs a max_duration in batches, samples, tokens or epochs. "
                "Give the start in batches, such as 9000ba."
            )
        if phases and start < phases[-1].start:
            raise ConfigError(
                f"dataset.phases: {phase.start} is before the phase above it. List them in order."
            )
        phases.append(Phase(start, [phase.proportions.get(name, 0) for name in dataset.sources()]))
    return phases
