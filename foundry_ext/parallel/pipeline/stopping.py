"""Cuts a pipeline's step short when the run is told to stop.

Stages are never at the same microbatch, so they can't meet to agree. A rank that gets the signal posts it in
the process group's store. Each stage then passes zeros along for its remaining microbatches, and the ranks
meet when the schedule has ended.
"""

import datetime
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_run_numbers = itertools.count()


class StageStop:
    """`stages` has a row of ranks for each stage. All ranks must make one."""

    def __init__(self, stages: Tensor, timeout: datetime.timedelta) -> None:
        self._store: Any = dist.distributed_c10d._get_default_store()
        self._key = f"foundry_ext/stop/{next(_run_numbers)}"
        self._group = dist.new_subgroups_by_enumeration(stages.tolist(), timeout, backend="gloo")[0]
        self._common = 0

    def is_due(self, index: int, count: int, is_requested: Callable[[], bool]) -> bool:
        """Whether to drop microbatches from `index` on. A stage's ranks share collectives, so they agree."""
        if index and index >= self._common:
            return False
        if is_posted := is_requested():
            self._store.set(self._key, "1")
        elif self._group.rank() == 0:
            is_posted = self._store.check([self._key])
        # A plugin's loader may give ranks different numbers of microbatches.
        votes = torch.tensor([is_posted, -count], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        self._common = -int(votes[1])
        return bool(votes[0])
