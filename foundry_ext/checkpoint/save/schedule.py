"""When to save."""

from composer.core import Event, State, Time, TimeUnit
from composer.utils import create_interval_scheduler


class SaveSchedule:
    def __init__(self, interval: str | int) -> None:
        self._ends_interval = create_interval_scheduler(interval)
        self._saved_at: tuple[int, int] | None = None
        self.saves_at_end = Time.from_input(interval, TimeUnit.EPOCH).value > 0  # as in Composer
        self.is_due = False

    def advance(self, state: State, event: Event) -> bool:
        """Update `is_due`, and return whether the run may save at this event."""
        self.is_due |= self._ends_interval(state, event)
        # After an epoch's last batch the save waits for the epoch's end, and so for its evaluation.
        ends_epoch = (
            state.dataloader_len is not None and state.timestamp.batch_in_epoch == state.dataloader_len
        )
        return event != Event.BATCH_CHECKPOINT or not ends_epoch

    def is_saved(self, state: State) -> bool:
        return self._saved_at == (int(state.timestamp.epoch), int(state.timestamp.batch))

    def mark_saved(self, state: State) -> None:
        self._saved_at = int(state.timestamp.epoch), int(state.timestamp.batch)
