"""What the user sees during a run: a header, then a bar on a terminal and plain lines elsewhere."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, SupportsFloat

from composer import Event, Logger, TimeUnit
from composer.loggers import LoggerDestination
from composer.utils import create_interval_scheduler, dist
from tqdm import tqdm

from foundry_ext import quantities
from foundry_ext.training.figures import evaluation_figures
from foundry_ext.training.state import RunState

_STEPS_AVERAGED = 20
_SECONDS_BETWEEN_LINES = 10
# Composer logs these for every run. The step's own line covers them.
_ROUTINE_METRICS = ("time/", "trainer/", "metrics/train/")


class _Step(NamedTuple):
    ended: float
    share_done: float
    seconds: float
    tokens: float
    flops: float


class Progress(LoggerDestination):
    """Reads each step from `state.step_record` and `state.step_flops`. Only the first rank prints.

    It is a logger as well as a callback, so that evaluations and what other callbacks log reach the console.

    Args:
        header: The lines to print before training, by title.
        peak_flops: That of all the run's devices together, if it is known.
        progress_bar: Whether a terminal gets a bar.
        log_to_console: Whether plain lines are printed where there is no bar.
        console_log_interval: How often. By default every ten seconds.
    """

    def __init__(
        self,
        header: Mapping[str, str],
        peak_flops: float | None,
        progress_bar: bool = True,
        log_to_console: bool = True,
        console_log_interval: int | str | None = None,
    ) -> None:
        is_main = dist.get_global_rank() == 0
        self._header = dict(header)
        self._peak_flops = peak_flops
        self._wants_bar = is_main and progress_bar and sys.stdout.isatty()
        self._wants_lines = is_main and log_to_console and not self._wants_bar
        interval = console_log_interval
        self._at_interval = None if interval is None else create_interval_scheduler(interval)
        self._bar: tqdm | None = None
        self._steps: deque[_Step] = deque(maxlen=_STEPS_AVERAGED)
        self._steps_seen = 0
        self._last_line_at = -math.inf
        self._last_line_step = -1
        self._logged: dict[str, object] = {}

    def init(self, state: RunState, logger: Logger) -> None:
        if self not in logger.destinations:
            logger.destinations = (*logger.destinations, self)
        for name, text in self._header.items():
            self.print_header_line(name, text)

    def print_header_line(self, name: str, text: str) -> None:
        width = max(map(len, self._header), default=0)
        self._print(f"{name:<{width}}  " + text.replace("\n", "\n" + " " * (width + 2)))

    def fit_start(self, state: RunState, logger: Logger) -> None:
        self.close(state, logger)  # After a rollback, training starts a second time.
        self._steps.clear()
        if self._wants_bar:
            self._bar = tqdm(
                total=1.0,
                initial=_share_done(state),
                file=sys.stdout,
                dynamic_ncols=True,
                miniters=0,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
                desc="starting",
            )

    def batch_end(self, state: RunState, logger: Logger) -> None:
        state.when_read(lambda: self._add_step(state))

    def _add_step(self, state: RunState) -> None:
        record = state.step_record
        # The first step includes compilation, and would spoil the rates of those after it.
        if self._steps_seen == 1:
            self._steps.clear()
        self._steps_seen += 1
        seconds, tokens = float(record["step_seconds"]), float(record["tokens"])
        self._steps.append(_Step(time.monotonic(), _share_done(state), seconds, tokens, state.step_flops))
        if self._bar is not None:
            self._bar.set_description_str(self._status(state), refresh=False)
            self._bar.update(self._steps[-1].share_done - self._bar.n)

    def batch_checkpoint(self, state: RunState, logger: Logger) -> None:
        """Comes after every callback's batch_end, so their metrics belong to this step."""
        state.when_read(lambda: self._print_line_if_due(state, Event.BATCH_CHECKPOINT))

    def epoch_checkpoint(self, state: RunState, logger: Logger) -> None:
        self._print_line_if_due(state, Event.EPOCH_CHECKPOINT)

    def eval_before_all(self, state: RunState, logger: Logger) -> None:
        """A step's line goes above its evaluation."""
        self._print_line_if_due(state, Event.BATCH_CHECKPOINT)

    def eval_end(self, state: RunState, logger: Logger) -> None:
        prefix = f"metrics/{state.dataloader_label}/"
        self._logged |= {prefix + name: value for name, value in evaluation_figures(state).items()}
        self._last_line_at = time.monotonic()  # or its step's line could come after it
        results = self._take_logged(prefix)
        if results:
            self._print(f"{state.dataloader_label} at step {int(state.timestamp.batch)}: {results}")

    def fit_end(self, state: RunState, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: RunState, logger: Logger) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        self._logged.update(
            {name: metrics[name] for name in metrics if not name.startswith(_ROUTINE_METRICS)}
        )

    def log_table(
        self, columns: list[str], rows: list[list[object]], name: str = "Table", step: int | None = None
    ) -> None:
        self._print(f"{name}:")
        for row in rows:
            self._print(
                "  " + "  ".join(f"{column} {cell!r}" for column, cell in zip(columns, row, strict=True))
            )

    def _print_line_if_due(self, state: RunState, event: Event) -> None:
        step = int(state.timestamp.batch)
        if not self._wants_lines or not self._steps or step == self._last_line_step:
            return
        if self._at_interval is None:
            due = time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES or _share_done(state) >= 1
        else:
            due = self._at_interval(state, event)
        if due or self._steps_seen == 1:
            self._last_line_at, self._last_line_step = time.monotonic(), step
            self._print(self._status(state))
            if others := self._take_logged(""):
                self._print(f"  {others}")

    def _status(self, state: RunState) -> str:
        total = f"/{state.max_duration.value}" if state.max_duration.unit == TimeUnit.BATCH else ""
        parts = [f"step {int(state.timestamp.batch)}{total}", f"loss {state.step_record['loss']:.4f}"]
        # The median, since a step that waited for a compilation says nothing of the others.
        usual = sorted(self._steps, key=lambda step: step.tokens / max(step.seconds, 1e-9))[
            len(self._steps) // 2
        ]
        seconds = max(usual.seconds, 1e-9)
        parts.append(f"{quantities.count(usual.tokens / seconds)} tokens/s")
        flop_rate = usual.flops / seconds
        if flop_rate and self._peak_flops:
            parts.append(f"{flop_rate / self._peak_flops:.1%} of peak")
        elif flop_rate:
            parts.append(quantities.flop_rate(flop_rate))
        first, last = self._steps[0], self._steps[-1]
        if first.share_done < last.share_done < 1:
            pace = (last.ended - first.ended) / (last.share_done - first.share_done)
            parts.append(f"{quantities.duration(pace * (1 - last.share_done))} left")
        return "  ".join(parts)

    def _take_logged(self, prefix: str) -> str:
        names = [name for name in self._logged if name.startswith(prefix)]
        values = {name.removeprefix(prefix): self._logged.pop(name) for name in names}
        if not (self._wants_bar or self._wants_lines):
            return ""  # formatting would read from the device
        return "  ".join(f"{name} {_format(value)}" for name, value in values.items())

    def _print(self, line: str) -> None:
        if self._wants_bar or self._wants_lines:
            tqdm.write(line, file=sys.stdout)
            sys.stdout.flush()


def _share_done(state: RunState) -> float:
    """Composer's own figure counts whole epochs only, which would hold a one-epoch run at zero."""
    limit, now = state.max_duration, state.timestamp
    done = float(now.get(limit.unit).value)
    if limit.unit == TimeUnit.EPOCH and state.dataloader_len:
        done += int(now.batch_in_epoch) / int(state.dataloader_len)
    return min(done / limit.value, 1.0)


def _format(value: object) -> str:
    if isinstance(value, SupportsFloat):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # an array of several numbers
            return f"{float(value):.5g}"
    return str(value)
