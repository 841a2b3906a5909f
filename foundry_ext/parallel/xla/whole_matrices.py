"""Share whole matrices out among XLA's devices, by sharding their stack along its first dimension."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from foundry_ext.optim.whole_matrices import BatchFunction, PartOf, Results, WholeMatrices
from foundry_ext.parallel.xla.sharding import AXES, PartitionSpec


class MatricesOverMesh(WholeMatrices):
    """Left alone, XLA would split each product and communicate in every one, or repeat it on replicas."""

    def __init__(
        self,
        marked: Callable[[Tensor, PartitionSpec], Tensor],
        specs: Mapping[Tensor, PartitionSpec],
        devices: int,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(dtype)
        self._marked, self._specs, self._devices = marked, specs, devices

    def apply(self, function: BatchFunction, parameters: Sequence[Tensor], part_of: PartOf) -> Results:
        for spec in dict.fromkeys(self._specs[parameter] for parameter in parameters):
            alike = [parameter for parameter in parameters if self._specs[parameter] == spec]
            route = _route(spec)
            for batch in self._batches(alike, self._devices):
                parts = [self._cast(part_of(parameter)) for parameter in batch]
                parts += [torch.zeros_like(parts[0])] * (-len(parts) % self._devices)
                stack = functools.reduce(self._marked, route, torch.stack(parts))
                results = functools.reduce(self._marked, reversed(route), function(stack))
                yield from zip(batch, results.unbind(), strict=False)


def _route(spec: PartitionSpec) -> list[PartitionSpec]:
    """From a stack that lies like its matrices to one that is split by matrix, one mesh axis at a time.

    XLA moves one axis with an all-to-all. Given two at once, it gathers the whole stack on every device.
    """
    moved = (AXES[:count] for count in range(1, len(AXES) + 1))
    steps = [(axes, *(None if axis in axes else axis for axis in spec)) for axes in moved]
    return [(None, *spec), *steps]
