"""The run folder's name, its config.yaml and its metrics.jsonl."""

import contextlib
import datetime
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist

from foundry_ext.config import RunConfig, without_secrets
from foundry_ext.errors import TrainingError
from foundry_ext.files import write_atomically
from foundry_ext.training import loggers
from foundry_ext.training.figures import evaluation_figures
from foundry_ext.training.state import Record, RunState

_BLOCK_BYTES = 1 << 14


def with_run_name(config: RunConfig) -> RunConfig:
    """A run without a name gets one, which its config.yaml keeps, so that it can be continued."""
    name = config.run_name or os.environ.get("COMPOSER_RUN_NAME") or os.environ.get("RUN_NAME")
    if name is None and config.run_dir:
        name = Path(config.run_dir).resolve().name
    names = [name or f"{config.model.name}-{datetime.datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]]
    dist.broadcast_object_list(names)
    return config.model_copy(update={"run_name": names[0]})


def run_dir_of(config: RunConfig) -> Path:
    return Path(config.run_dir or f"runs/{config.run_name}").expanduser()


def write_config(config: RunConfig, run_dir: Path) -> None:
    replace_file(
        run_dir / "config.yaml", yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True)
    )


def write_sizes(parameters: int, run_dir: Path) -> None:
    replace_file(run_dir / "sizes.json", json.dumps({"parameters": parameters}) + "\n")


class MetricsFile(Callback):
    """Appends a line to metrics.jsonl for every training step and every evaluation, and logs it."""

    def __init__(self, run_dir: Path, is_writer: bool) -> None:
        self._path = run_dir / "metrics.jsonl"
        self._is_writer = is_writer
        self._evaluated: set[tuple[int, str]] = set()

    def rewind(self, step: int | None) -> None:
        """Drop what was logged after the step that the run resumes from, or set an earlier run's aside."""
        if not self._is_writer or not self._path.exists():
            return
        if step is None:
            self._path.replace(self._path.with_suffix(".previous.jsonl"))
            return
        self._evaluated = set()
        with _writing(self._path), self._path.open("r+b") as file:
            kept = 0
            for end, record in _records_from_the_end(file):
                if record["step"] <= step:
                    kept = kept or end
                if record["step"] < step:
                    break
                if record["step"] == step and "lr" not in record:
                    self._evaluated.add((step, record.get("label", "eval")))
            file.truncate(kept)
            file.seek(max(kept - 1, 0))
            if file.read() not in (b"", b"\n"):
                file.write(b"\n")

    def batch_end(self, state: RunState, logger: Logger) -> None:
        state.when_read(lambda: self._append(state.step_record, logger))

    def eval_end(self, state: State, logger: Logger) -> None:
        step, label = int(state.timestamp.batch), state.dataloader_label
        if (step, label) in self._evaluated:
            return
        self._evaluated.add((step, label))
        record: Record = {"step": step} if label == "eval" else {"step": step, "label": label}
        self._append(record | evaluation_figures(state), logger)

    def _append(self, record: Record, logger: Logger) -> None:
        if self._is_writer:
            with _writing(self._path), self._path.open("a", encoding="utf-8") as stream:
                stream.write(_line(record))
        loggers.send(logger, record)


def _line(record: Mapping[str, object]) -> str:
    # JSON has no NaN.
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(finite) + "\n"


def _records_from_the_end(file: BinaryIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole record and where its line ends. Only as much of the file is read as is asked for."""
    start = end = file.seek(0, os.SEEK_END)
    unread = b""  # from `start` to `end`
    while end:
        cut = unread.rfind(b"\n", 0, -1) + 1
        if not cut and start:
            size = min(start, _BLOCK_BYTES)
            start = file.seek(start - size)
            unread = file.read(size) + unread
            continue
        unread, line = unread[:cut], unread[cut:]
        with contextlib.suppress(ValueError):  # a kill can leave half a line
            if isinstance(record := json.loads(line), dict) and "step" in record:
                yield end, record
        end -= len(line)


def replace_file(path: Path, text: str) -> None:
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Can't write {path}: {error.strerror}. Free some space or choose another run_dir; "
            "the same command then continues from the last checkpoint."
        ) from None
