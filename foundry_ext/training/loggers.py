"""A run's `loggers`: where they write, what they are sent, and closing them."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path

from composer import State, Trainer
from composer.loggers import InMemoryLogger, Logger, LoggerDestination, TensorboardLogger
from composer.utils import dist

from foundry_ext.config.keys import Block
from foundry_ext.config.sections import plain_copy
from foundry_ext.training import components
from foundry_ext.training.figures import labelled
from foundry_ext.training.progress import Progress
from foundry_ext.training.state import Record

log = logging.getLogger(__name__)


class Tensorboard(TensorboardLogger):
    """Composer's starts a file at each flush. Those of one second sort out of order, which loses steps."""

    def _flush(self, logger: Logger) -> None:
        if self.writer:
            self.writer.flush()

    def close(self, state: State, logger: Logger) -> None:
        super()._flush(logger)  # which closes the file

    def hide_from(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self.writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)


def build_loggers(section: Block | None, run_dir: Path) -> list[LoggerDestination]:
    loggers = {name: plain_copy(settings) or {} for name, settings in (section or {}).items()}
    if "wandb" in loggers:
        loggers["wandb"]["init_kwargs"] = {"dir": str(run_dir), **(loggers["wandb"].get("init_kwargs") or {})}
    if "mlflow" in loggers:  # It would leave out each value that equals the one before.
        loggers["mlflow"].setdefault("log_duplicated_metric_every_n_steps", 0)
    board = loggers.pop("tensorboard", None)
    built = components.build_all("logger", loggers)
    if board is not None and (dist.get_global_rank() == 0 or not board.get("rank_zero_only", True)):
        built.append(Tensorboard(**board | {"log_dir": board.get("log_dir") or str(run_dir / "tensorboard")}))
    return built


def send(logger: Logger, record: Record) -> None:
    """Log a line of metrics.jsonl. Loggers take only numbers, so a flag or a verdict becomes 1."""
    figures = {}
    for name, value in record.items():
        number = 1.0 if isinstance(value, str) else float(value)
        if name not in ("step", "label") and math.isfinite(number):
            figures[labelled(name, str(record.get("label", "eval")))] = number
    if figures.get("step_seconds"):
        figures["tokens_per_second"] = figures["tokens"] / figures["step_seconds"]
    for destination in logger.destinations:
        if not isinstance(destination, Progress):  # which has its own form for them
            destination.log_metrics(figures, int(record["step"]))


def rewind(logger: Logger, step: int | None) -> None:
    """Have TensorBoard hide what metrics.jsonl drops. The other loggers have no way to."""
    for destination in logger.destinations:
        if isinstance(destination, Tensorboard):
            destination.hide_from(0 if step is None else step + 1)


@contextlib.contextmanager
def closing_loggers(trainer: Trainer) -> Iterator[None]:
    """Composer closes them as Python exits, when the threads that send their last figures have ended.

    The Trainer stays open, for a caller that goes on using it.
    """
    try:
        yield
    finally:
        state, logger = trainer.state, trainer.logger
        kept: list[LoggerDestination] = []
        for destination in logger.destinations:
            if isinstance(destination, Progress | InMemoryLogger):
                kept.append(destination)
                continue
            try:
                destination.close(state, logger)
                destination.post_close()
            except Exception as error:  # It must not hide the run's own outcome.
                log.error("%s may lack its last figures: %s", type(destination).__name__, error)
            if destination in state.callbacks:
                state.callbacks.remove(destination)
        logger.destinations = tuple(kept)
