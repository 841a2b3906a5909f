"""When to save."""

import time

from composer.core import Event, State
from composer.utils import create_interval_scheduler

from foundry_ext.config.values import split_time


class SaveSchedule:
    """Follows `save_interval`, and remembers which step was saved last."""

    def __init__(self, interval: str | int) -> None:
        self._ends_interval = create_interval_scheduler(interval)
        self._saved_at: tuple[int, int] | None = None
        amount, unit = split_time(interval)
        self.saves_at_end = amount > 0  # as in Composer
        # By the clock, since Composer's seconds leave evaluations out.
        self._seconds = amount if unit == "sec" else 0
        self._since = time.monotonic()
        self.is_due = False

    def advance(self, state: State, event: Event) -> None:
        """Update `is_due`."""
        if not self._seconds:
            self.is_due |= self._ends_interval(state, event)
        else:
            self.is_due |= time.monotonic() - self._since >= self._seconds

    def may_save(self, state: State, event: Event) -> bool:
        """After an epoch's last batch a save waits for the epoch's end, and so for its evaluation."""
        ends_epoch = (
            state.dataloader_len is not None and state.timestamp.batch_in_epoch == state.dataloader_len
        )
        return event != Event.BATCH_CHECKPOINT or not ends_epoch

    def start_clock(self) -> None:
        self._since = time.monotonic()

    def is_saved(self, state: State) -> bool:
        return self._saved_at == (int(state.timestamp.epoch), int(state.timestamp.batch))

    def mark_changed(self, state: State, must_save: bool = False) -> None:
        """A callback's state has changed within this step, so a save that it has had is made again."""
        self.is_due |= must_save or self.is_saved(state)
        self._saved_at = None

    def mark_saved(self, state: State) -> None:
        self.is_due = False
        self._saved_at = int(state.timestamp.epoch), int(state.timestamp.batch)
        self.start_clock()
