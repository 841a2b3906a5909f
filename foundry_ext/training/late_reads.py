"""Reading a step's results a step late, so that the device has work while the host prepares the next."""

from collections.abc import Callable
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger


class _ReadFirst:
    """An attribute that depends on the latest step's results. Asking for it waits for them."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, state: "RunState", owner: type) -> Any:
        state.read_step()
        return vars(state)[self._name]

    def __set__(self, state: "RunState", value: Any) -> None:
        state.__dict__[self._name] = value


class RunState(State):
    """Composer's State, where the latest step's results may still be on the device."""

    step_record = _ReadFirst()
    skipped_steps = _ReadFirst()
    total_loss_dict = _ReadFirst()
    train_metric_values = _ReadFirst()
    # Empty once the latest step is read. Until then, its read and the calls that wait for it.
    unread: tuple[Callable[[], None], ...] = ()
    # The latest microbatch's index and their number, where all ranks take them in step: not in a pipeline.
    microbatch: tuple[int, int] | None = None

    def read_step(self) -> None:
        """Wait for the latest step. Only then are the optimizer's step counts right, and fit to be saved."""
        calls, self.unread = self.unread, ()
        for call in calls:
            call()


def when_read(state: State, call: Callable[[], None]) -> None:
    """Call now if the latest step's results are known, or else once they are, without waiting for them.

    A late call comes before the next update, and sees the same timestamp as one made now.
    """
    if getattr(state, "unread", ()):
        state.unread += (call,)
    else:
        call()


class ReadInTime(Callback):
    """Reads the latest step wherever no further step follows at once."""

    def eval_before_all(self, state: State, logger: Logger) -> None:
        state.read_step()

    epoch_end = fit_end = eval_before_all
