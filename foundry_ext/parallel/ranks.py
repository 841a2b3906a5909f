"""Agreement between a run's processes. It stays on the host, so it never waits for a device."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from foundry_ext.errors import CheckpointError, FoundryExtError
from foundry_ext.parallel import gloo

T = TypeVar("T")

# One rank may write or upload for long after the others. One that is dead or frozen is noticed regardless.
_SECONDS_FOR_TRANSFERS = 2 * 3600


class Ranks:
    """A private gloo group. Each thread needs its own, and every process must make them in one order."""

    def __init__(self, alone: bool = False, timeout: float = _SECONDS_FOR_TRANSFERS) -> None:
        together = not alone and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if together else 0
        self.size = dist.get_world_size() if together else 1
        limit = datetime.timedelta(seconds=timeout)
        self._group = None
        if together:
            with gloo.connecting_quietly():
                self._group = dist.new_group(backend="gloo", timeout=limit)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list elsewhere."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def send_to_first(self, tensor: torch.Tensor) -> None:
        dist.send(tensor.cpu().contiguous(), dst=0, group=self._group)

    def receive(self, target: torch.Tensor, sender: int) -> None:
        """Fill `target` with what `sender` sends to the first rank."""
        buffer = target.contiguous()
        dist.recv(buffer, src=sender, group=self._group)
        if buffer is not target:
            target.copy_(buffer)

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self._group is not None:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def all_max(self, *values: int) -> list[int]:
        if self._group is None:
            return list(values)
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on one, all of them raise."""
        try:
            result = action()
        except Exception as error:
            # Libraries' exceptions don't all survive pickling, so the other ranks get their text.
            text = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
            self.gather(error if isinstance(error, FoundryExtError) else CheckpointError(text))
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank only; all ranks get its result or its error."""
        return self.broadcast(cast(T, self.each(action if self.is_first else lambda: None)))
