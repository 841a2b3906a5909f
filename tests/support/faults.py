"""Callbacks that make things happen to a run at a chosen step. Runs load this file through `code_paths`."""

import os
import resource
import signal
import time
from pathlib import Path

from composer.core import Callback, Event
from composer.utils import dist
from llmfoundry import registry

CODE_PATHS = [__file__]


@registry.callbacks.register("send_signal")
class SendSignal(Callback):
    """Signals in the middle of a step: this rank, or with `group` every process of its job."""

    def __init__(self, steps, name="SIGTERM", rank=0, group=False, after_forward=False):
        self.steps, self.number, self.rank, self.group = steps, signal.Signals[name], rank, group
        self.event = Event.AFTER_FORWARD if after_forward else Event.BEFORE_TRAIN_BATCH

    def run_event(self, event, state, logger):
        if event == self.event:
            self.send(state)

    def send(self, state):
        if int(state.timestamp.batch) + 1 in self.steps and dist.get_global_rank() == self.rank:
            os.kill(0 if self.group else os.getpid(), self.number)
            if self.group:
                time.sleep(0.5)  # long enough for a worker's death to be noticed


@registry.callbacks.register("signal_in_evaluation")
class SignalInEvaluation(Callback):
    """Writes to `path` which checkpoints exist when the interrupted evaluation ends."""

    def __init__(self, path):
        self.path = Path(path)

    def eval_start(self, state, logger):
        signal.raise_signal(signal.SIGTERM)

    def eval_end(self, state, logger):
        wait_for_saves(state)
        self.path.write_text(" ".join(path.name for path in self.path.parent.glob("run/checkpoints/ep*")))


@registry.callbacks.register("announce")
class Announce(Callback):
    """Writes this process's id to `path` once training is under way, and slows every later step."""

    def __init__(self, path):
        self.path = Path(path)

    def batch_end(self, state, logger):
        if dist.get_global_rank() == 0 and not self.path.exists():
            self.path.write_text(str(os.getpid()))
        time.sleep(0.05)


@registry.callbacks.register("poison")
class Poison(Callback):
    """Makes the loss, or only one gradient on one rank, NaN."""

    def __init__(self, steps, what="loss", rank=0):
        self.steps, self.what, self.rank = steps, what, rank

    def is_now(self, state):
        return int(state.timestamp.batch) + 1 in self.steps and dist.get_global_rank() == self.rank

    def before_forward(self, state, logger):
        if self.is_now(state):
            self.hook = state.model.block_lists()[-1][-1].register_forward_hook(self.spoil)

    def spoil(self, block, inputs, output):
        self.hook.remove()
        if self.what == "loss":
            return output * float("nan")
        output.register_hook(lambda gradient: gradient * float("nan"))
        return None


@registry.callbacks.register("fill_disk")
class FillDisk(Callback):
    """From `step` on, the kernel refuses to let this rank's files grow past `room` bytes."""

    def __init__(self, step, room=50_000, rank=0):
        self.step, self.room, self.rank = step, room, rank

    def batch_end(self, state, logger):
        if int(state.timestamp.batch) == self.step and dist.get_global_rank() == self.rank:
            wait_for_saves(state)
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, resource.RLIM_INFINITY))


@registry.callbacks.register("count_steps")
class CountSteps(Callback):
    def __init__(self, opaque_from=None, key="count"):
        self.count, self.opaque_from, self.key = 0, opaque_from, key

    def batch_end(self, state, logger):
        self.count += 1

    def state_dict(self):
        is_opaque = self.opaque_from is not None and self.count >= self.opaque_from
        return {self.key: object() if is_opaque else self.count}

    def load_state_dict(self, state):
        self.count = state[self.key]


def wait_for_saves(state):
    next(each for each in state.callbacks if type(each).__name__ == "Checkpointer").saver.wait()
