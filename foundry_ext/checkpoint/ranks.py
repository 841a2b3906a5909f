"""Agreement between a run's processes. It stays on the host, so it never waits for a device."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from foundry_ext.errors import CheckpointError, FoundryExtError

T = TypeVar("T")

# One rank may write or upload for long after the others. A dead rank is noticed at once regardless.
_TIMEOUT = datetime.timedelta(hours=2)


class Ranks:
    """A private gloo group. Each thread needs its own, and every process must make them in one order."""

    def __init__(self, alone: bool = False) -> None:
        together = not alone and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if together else 0
        self.size = dist.get_world_size() if together else 1
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if together else None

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

    def largest(self, *values: int) -> list[int]:
        if self._group is None:
            return list(values)
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` everywhere and return all results. If it fails on one rank, all ranks raise."""
        if self._group is None:
            return [action()]
        result: Any = None
        failure: Exception | None = None
        try:
            result = action()
        except Exception as error:
            failure = error
        outcomes = self.gather((result, self._portable(failure)))
        if failure is not None:
            raise failure
        for _, other_failure in outcomes:
            if other_failure is not None:
                raise other_failure
        return [result for result, _ in outcomes]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank only; all ranks get its result or its error."""
        results: list[Any] = self.each(action if self.is_first else lambda: None)
        return results[0]

    def _portable(self, error: Exception | None) -> Exception | None:
        """Libraries' exceptions don't all survive pickling."""
        if error is None or isinstance(error, FoundryExtError):
            return error
        return CheckpointError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
