"""Share whole matrices out among XLA's devices, by sharding their stack along its first dimension."""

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
            for batch in self._batches(alike, self._devices):
                parts = [self._cast(part_of(parameter)) for parameter in batch]
                parts += [torch.zeros_like(parts[0])] * (-len(parts) % self._devices)
                # Marked on both sides of each move, which then takes one all-to-all for the whole stack.
                as_stored, by_matrix = (None, *spec), (AXES, None, None)
                stack = self._marked(self._marked(torch.stack(parts), as_stored), by_matrix)
                results = self._marked(self._marked(function(stack), by_matrix), as_stored)
                yield from zip(batch, results.unbind(), strict=False)
