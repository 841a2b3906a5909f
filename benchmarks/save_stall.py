"""How long a save holds training up: ours beside Composer's CheckpointSaver, in one run of T5 v1.1 small.

docs/checkpoints.md has the command and the results. The run alternates between windows of steps that begin
with no save, with ours and with Composer's. "Blocked" is the time in the save's call. "Lost" is how much
longer the window takes than one without a save, which also counts what the background thread takes away.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from composer.callbacks import CheckpointSaver
from composer.core import Callback, State
from composer.loggers import Logger
from llmfoundry import registry

from foundry_ext import train
from foundry_ext.checkpoint.checkpointer import Checkpointer

KINDS = ("none", "ours", "Composer")
WARM_UP = 2


@registry.callbacks.register("save_timer")
class SaveTimer(Callback):
    def __init__(self, window: int, folder: str) -> None:
        self._window = window
        self._stock = CheckpointSaver(folder, remote_file_name=None, num_checkpoints_to_keep=1)
        self._open: tuple[str, float] | None = None
        self.blocked: dict[str, list[float]] = {kind: [] for kind in KINDS}
        self.windows: dict[str, list[float]] = {kind: [] for kind in KINDS}

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        number, steps_into_window = divmod(int(state.timestamp.batch) - WARM_UP, self._window)
        if number < 0 or steps_into_window:
            return
        ours = next(callback for callback in state.callbacks if isinstance(callback, Checkpointer))
        ours.saver.wait()  # A save that outlasts its window is charged to it.
        if self._open is not None:
            self.windows[self._open[0]].append(time.perf_counter() - self._open[1])
        os.sync()  # Composer leaves its file in the page cache; writing that out is charged to nobody.
        kind, start = KINDS[number % len(KINDS)], time.perf_counter()
        if kind == "ours":
            ours.save(state)
        elif kind == "Composer":
            self._stock._save_checkpoint(state, logger)
        self.blocked[kind].append(time.perf_counter() - start)
        self._open = (kind, start)


def config(folder: Path, rounds: int, window: int) -> dict[str, Any]:
    return {
        "run_dir": str(folder / "run"),
        "device": "cpu",
        "max_seq_len": 64,
        "global_train_batch_size": 2,
        "max_duration": f"{WARM_UP + rounds * len(KINDS) * window}ba",
        "model": {"name": "hf_t5", "flavor": "v1_1-small"},
        "tokenizer": {"name": "google-t5/t5-small"},
        "train_loader": {
            "name": "text_denoising",
            "dataset": {"path": "builtin:python-docs", "eval_fraction": 0},
        },
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-4},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "callbacks": {"save_timer": {"window": window, "folder": str(folder / "stock")}},
        "save_interval": "0ba",  # only the timer saves
        "save_num_checkpoints_to_keep": 1,
        "log_to_console": False,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="the first is reported apart")
    parser.add_argument("--window", type=int, default=6, help="steps after each save")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for training")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        trainer = train(config(Path(folder), args.rounds, args.window))
        size = sum(path.stat().st_size for path in Path(folder).glob("run/checkpoints/ep*/*.distcp"))
    timer = next(callback for callback in trainer.state.callbacks if isinstance(callback, SaveTimer))

    plain = statistics.median(timer.windows["none"])
    print(
        f"{size / 1e6:.0f} MB a save, {torch.get_num_threads()} thread(s), {plain / args.window:.2f} s a step"
    )
    for kind in KINDS[1:]:
        first, *blocked = timer.blocked[kind]
        lost = [window - plain for window in timer.windows[kind][1:]]
        print(
            f"{kind:9} blocked {spread(blocked)}, lost {spread(lost)}; the first save blocked {first:.2f} s"
        )


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    main()
