"""Composer's State, with the latest step's figures and the queue of work that waits for them.

On XLA the host prepares step N + 1 while the device still runs step N, so it reads a step's results one step
late. Until then the step's bookkeeping, and whatever else needs its figures, waits in `RunState.unread`.
Everywhere else the queue is emptied within the step.
"""

import inspect
import math
from collections.abc import Callable

from composer.callbacks import EarlyStopper
from composer.core import Algorithm, Callback, State
from composer.loggers import Logger

Record = dict[str, float | str]  # a line of metrics.jsonl
_KNOWN_PACKAGES = ("composer", "llmfoundry", "foundry_ext")


class RunState(State):
    """The state of a `RuntimeTrainer`. Reading an attribute never waits for the device.

    Attributes:
        step_record: The line of metrics.jsonl of the latest step that has been read.
        step_flops: That step's FLOPs, over all devices.
        skipped_steps: How many steps were left out for not being finite.
        update_limits: The next update is left out unless its loss and its gradient norm are below these.
        microbatch: The current microbatch's index, and their number. None in a pipeline, whose ranks are
            never at the same one.
        stop_reason: Why the run ends before the `max_duration` that it was given, if it does.
        unread: The calls that wait for the latest step's results, in order. Empty once it has been read.
    """

    step_record: Record
    step_flops: float
    skipped_steps: int
    update_limits: tuple[float, float]
    microbatch: tuple[int, int] | None
    stop_reason: str | None
    unread: list[Callable[[], None]]

    @classmethod
    def adopt(cls, state: State) -> "RunState":
        """Turn `state` into one of these in place, since Composer's Trainer makes its own."""
        state.__class__ = cls
        state.step_record = {}
        state.step_flops = 0
        state.skipped_steps = 0
        state.update_limits = (math.inf, math.inf)
        state.microbatch = None
        state.stop_reason = None
        state.unread = []
        return state

    def stop_training(self, reason: str | None = None) -> None:
        """End the run after this step. Composer's callbacks give no `reason`, so the caller is named."""
        if reason is None:
            caller = inspect.stack(0)[1].frame.f_locals.get("self")
            if isinstance(caller, EarlyStopper):
                reason = f"early_stopper saw no improvement for more than {caller.patience}"
            else:
                reason = f"{type(caller).__name__ if caller else 'a callback'} asked for it"
        self.stop_reason = self.stop_reason or reason
        super().stop_training()

    def when_read(self, call: Callable[[], None]) -> None:
        """Make `call` now if the latest step has been read, and otherwise as soon as it is.

        A late call comes before the next update, and sees the same timestamp as one made at `batch_end`.
        """
        if self.unread:
            self.unread.append(call)
        else:
            call()

    def read_step(self) -> None:
        """Wait for the latest step, and empty the queue. Only then is the optimizer fit to be saved."""
        calls, self.unread = self.unread, []
        for call in calls:
            call()


class ReadBeforePause(Callback):
    """Reads the latest step wherever no further step follows at once. It goes first among the callbacks."""

    def eval_before_all(self, state: RunState, logger: Logger) -> None:
        state.read_step()

    epoch_end = fit_end = eval_before_all


def accepts_late_steps(part: Callback | Algorithm) -> bool:
    """Whether `part` can do without a step's figures at that step's `batch_end`.

    Nothing is known of a user's class, so it can't unless it sets `accepts_late_steps = True`.
    """
    if type(part).__module__.partition(".")[0] not in _KNOWN_PACKAGES:
        return getattr(part, "accepts_late_steps", False)
    # The libraries' early stoppers and `fdiff_metrics` can be set to watch the training metrics.
    settings = vars(part)
    return settings.get("dataloader_label") != "train" and not settings.get("diff_train_metrics")
