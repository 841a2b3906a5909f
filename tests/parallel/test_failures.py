"""When one rank of a real run fails, the others end too, and say why."""

import os
import signal
import sys
import time

import pytest
from composer.core import Callback
from composer.utils.dist import get_global_rank

from foundry_ext import train
from foundry_ext.errors import TrainingError
from foundry_ext.parallel import failures
from tests.support.processes import rank_environments, start_process
from tests.support.runs import tiny_config

pytestmark = pytest.mark.slow


class Fault(Callback):
    def __init__(self, kind, rank=1):
        self.kind, self.rank = kind, rank

    def before_forward(self, state, logger):
        if self.kind == "asleep in a step":
            self.hang(state)

    def batch_end(self, state, logger):
        if self.kind in ("frozen", "asleep between steps"):
            self.hang(state)

    def hang(self, state):
        if state.timestamp.batch == 1 and get_global_rank() == self.rank:
            os.kill(os.getpid(), signal.SIGSTOP) if self.kind == "frozen" else time.sleep(3600)

    def batch_start(self, state, logger):
        if (
            state.timestamp.batch == 1
            and get_global_rank() == 1
            and self.kind in ("raises", "stuck", "killed")
        ):
            if self.kind == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("the fault of rank 1")
        if state.timestamp.batch == 1 and self.kind == "stuck":
            time.sleep(3600)  # as a rank does that waits in an NCCL operation


def train_with_fault(config, log):
    from llmfoundry import registry

    registry.callbacks.register("fault", func=Fault)
    failures.GRACE_SECONDS = 0.5 if config["callbacks"]["fault"]["kind"] == "stuck" else 60
    with open(log, "w") as sys.stderr:
        try:
            train(config)
        except TrainingError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)
        except ZeroDivisionError:
            sys.exit(2)


@pytest.mark.parametrize(
    ("kind", "parallelism", "status_of_rank_1", "message"),
    [
        ("raises", {"pipeline": 2}, 2, "ZeroDivisionError: the fault of rank 1"),
        ("stuck", {"shard": 2}, 2, "ZeroDivisionError: the fault of rank 1"),
        ("killed", {"replicate": 2}, -signal.SIGKILL, "Rank 1 ended without reporting an error"),
    ],
)
def test_the_first_rank_ends_with_the_failing_ranks_error(
    tmp_path, kind, parallelism, status_of_rank_1, message
):
    config = tiny_config(
        "llama", tmp_path, parallelism=parallelism, dist_timeout=3600, callbacks={"fault": {"kind": kind}}
    )
    processes = [
        start_process(train_with_fault, config, tmp_path / f"{rank}.log", env=environment)
        for rank, environment in enumerate(rank_environments(2))
    ]
    try:
        for process in processes:
            process.join(300)
        assert [process.exitcode for process in processes] == [1, status_of_rank_1]
    finally:
        for process in processes:
            process.kill()
    assert message in (tmp_path / "0.log").read_text()


@pytest.mark.parametrize(
    ("kind", "rank", "message"),
    [
        ("frozen", 1, "Rank 1 has stopped responding"),
        ("frozen", 0, "Rank 0 has stopped responding"),
        ("asleep in a step", 1, "Rank 1 did not reach an operation"),
        ("asleep between steps", 1, "Rank 1 did not reach an operation"),
    ],
)
def test_a_rank_that_hangs_is_named(tmp_path, kind, rank, message):
    config = tiny_config(
        "llama", tmp_path, dist_timeout=10, callbacks={"fault": {"kind": kind, "rank": rank}}
    )
    processes = [
        start_process(train_with_fault, config, tmp_path / f"{index}.log", env=environment)
        for index, environment in enumerate(rank_environments(2))
    ]
    try:
        processes[1 - rank].join(120)  # Torch's own timeout is half an hour.
        assert processes[1 - rank].exitcode == 1
    finally:
        for process in processes:
            process.kill()
    assert message in (tmp_path / f"{1 - rank}.log").read_text()
