"""Cuts a pipeline's step short when the run is told to stop.

Stages are never at the same microbatch, so they can't meet to agree. A rank that gets the signal posts it in
the process group's store. Each stage then passes zeros along for its remaining microbatches, and the ranks
meet when the schedule has ended.
"""

import datetime
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

_run_numbers = itertools.count()


class StageStop:
    """Lets the ranks of each stage agree on the microbatch at which they stop. All ranks must make one.

    Args:
        stages: A row of ranks for each stage.
        timeout: How long a rank waits for the others of its stage.
    """

    def __init__(self, stages: Tensor, timeout: datetime.timedelta) -> None:
        self._store: dist.Store = dist.distributed_c10d._get_default_store()
        self._key = f"foundry_ext/stop/{next(_run_numbers)}"
        self._group = dist.new_subgroups_by_enumeration(stages.tolist(), timeout, backend="gloo")[0]
        self._common = 0  # how many of this step's microbatches every rank of the stage has

    def is_due(self, index: int, count: int, is_requested: Callable[[], bool]) -> bool:
        """Whether to drop microbatches from `index` on. A stage's ranks share collectives, so they agree."""
        if index and index >= self._common:
            return False
        is_posted = is_requested()
        if is_posted:
            self._store.set(self._key, "1")
        elif self._group.rank() == 0:
            is_posted = self._store.check([self._key])
        # A plugin's loader may give ranks different numbers of microbatches.
        votes = torch.tensor([is_posted, -count], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        self._common = -int(votes[1])
        return bool(votes[0])
