"""Apply a function that needs whole matrices to sharded or replicated ones, once for each matrix."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from foundry_ext.optim.shards import Box, local_box

BatchFunction = Callable[[Tensor], Tensor]  # takes and gives [matrices, rows, columns]
PartOf = Callable[[Tensor], Tensor]  # from a parameter, this rank's part of a tensor that is laid out alike
Results = Iterator[tuple[Tensor, Tensor]]


class WholeMatrices:
    """For one device. Subclasses share the matrices out among several."""

    BATCH_ELEMENTS = 2**25  # bounds what a device works on at once, unless one matrix is larger

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self._dtype = dtype  # in which to compute and communicate; by default the parameters' own

    def apply(self, function: BatchFunction, parameters: Sequence[Tensor], part_of: PartOf) -> Results:
        """Yield each parameter with this rank's part of its result. `part_of` is called once for each."""
        for batch in self._batches(parameters):
            results = function(torch.stack([self._cast(part_of(parameter)) for parameter in batch]))
            yield from zip(batch, results, strict=True)

    def apply_here(self, function: BatchFunction, matrices: Tensor) -> Tensor:
        """For a batch of matrices that this rank holds whole."""
        count = max(self.BATCH_ELEMENTS // matrices.shape[1:].numel(), 1)
        return torch.cat([function(self._cast(batch)) for batch in matrices.split(count)])

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype or tensor.dtype)

    def _batches(self, parameters: Sequence[Tensor], devices: int = 1) -> Iterator[list[Tensor]]:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for alike in by_shape.values():
            count = devices * max(self.BATCH_ELEMENTS // alike[0].numel(), 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))


@dataclass(frozen=True)
class _Route:
    """Where a matrix lies and who works on it."""

    parameter: Tensor
    owner: int
    boxes: Sequence[Box]  # by rank
    senders: frozenset[int]  # one of the ranks that hold each distinct box


class MatricesOverRanks(WholeMatrices):
    """Each matrix goes to one rank of `group`, and its result back to all: two all-to-alls for a round.

    All the ranks must hold the same parameters, in any mix of shards and replicas.
    """

    def __init__(
        self, device: torch.device, group: dist.ProcessGroup | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(dtype)
        self._device, self._group = device, group
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._plans: dict[tuple[int, ...], list[list[_Route]]] = {}

    def apply(self, function: BatchFunction, parameters: Sequence[Tensor], part_of: PartOf) -> Results:
        key = tuple(map(id, parameters))
        if key not in self._plans:
            self._plans[key] = self._plan(parameters)
        for routes in self._plans[key]:
            # Offloaded parameters are on the host, but the work and the messages belong on the device.
            parts = [self._cast(part_of(route.parameter).to(self._device)) for route in routes]
            nothing = parts[0].new_empty(0)
            wholes = self._gather(routes, parts, nothing)
            del parts
            results = dict(super().apply(function, list(wholes), wholes.pop))
            yield from self._scatter(routes, results, nothing)

    def _plan(self, parameters: Sequence[Tensor]) -> list[list[_Route]]:
        """Rounds in which the ranks take turns, costliest matrix first, so that they finish together."""
        ordered = sorted(parameters, key=lambda each: (each.numel() * min(each.shape), each.shape))[::-1]
        boxes_by_rank: list[list[Box]] = [[]] * self._size
        dist.all_gather_object(boxes_by_rank, [local_box(each) for each in ordered], self._group)
        rounds: list[list[_Route]] = []
        load = 0
        for index, boxes in enumerate(zip(*boxes_by_rank, strict=True)):
            parameter, owner = ordered[index], index % self._size
            if owner == 0:
                load += parameter.numel()
                if not rounds or load > self.BATCH_ELEMENTS:
                    rounds.append([])
                    load = parameter.numel()
            # Of a box's holders, the nearest sends it: the owner itself, or likely a rank of its node.
            farthest_first = sorted(range(self._size), key=lambda rank: -(rank ^ owner))
            senders = {boxes[rank]: rank for rank in farthest_first}
            rounds[-1].append(_Route(parameter, owner, boxes, frozenset(senders.values())))
        return rounds

    def _gather(self, routes: list[_Route], parts: list[Tensor], nothing: Tensor) -> dict[Tensor, Tensor]:
        """The whole of each matrix that this rank owns, by its parameter."""
        own = [route for route in routes if route.owner == self._rank]
        outgoing: list[list[Tensor]] = [[] for _ in range(self._size)]
        for route, part in zip(routes, parts, strict=True):
            if self._rank in route.senders:
                outgoing[route.owner].append(part)
        if all(route.senders == {route.owner} for route in routes):  # replicas have them whole already
            return {route.parameter: part for route, part in zip(own, outgoing[self._rank], strict=True)}
        wholes = {route.parameter: nothing.new_empty(route.parameter.shape) for route in own}
        incoming = [[route for route in own if rank in route.senders] for rank in range(self._size)]
        boxes = [[route.boxes[rank] for route in each] for rank, each in enumerate(incoming)]
        pieces = self._exchange(outgoing, boxes, nothing)
        for route, box, piece in zip(
            itertools.chain(*incoming), itertools.chain(*boxes), pieces, strict=True
        ):
            wholes[route.parameter][box.slices] = piece
        return wholes

    def _scatter(self, routes: list[_Route], results: dict[Tensor, Tensor], nothing: Tensor) -> Results:
        by_owner = [[route for route in routes if route.owner == rank] for rank in range(self._size)]
        outgoing = [
            [results[route.parameter][route.boxes[rank].slices] for route in by_owner[self._rank]]
            for rank in range(self._size)
        ]
        boxes = [[route.boxes[self._rank] for route in each] for each in by_owner]
        parameters = (route.parameter for route in itertools.chain(*by_owner))
        return zip(parameters, self._exchange(outgoing, boxes, nothing), strict=True)

    def _exchange(
        self, outgoing: list[list[Tensor]], incoming: list[list[Box]], nothing: Tensor
    ) -> list[Tensor]:
        """Send each rank its tensors, and return those from all ranks in order, shaped as `incoming` says."""
        message = torch.cat([nothing, *(tensor.flatten() for tensor in itertools.chain(*outgoing))])
        sent = [sum(tensor.numel() for tensor in tensors) for tensors in outgoing]
        expected = [sum(box.volume for box in boxes) for boxes in incoming]
        received = nothing.new_empty(sum(expected))
        dist.all_to_all_single(received, message, expected, sent, self._group)
        boxes = list(itertools.chain(*incoming))
        pieces = received.split([box.volume for box in boxes])
        return [piece.view(box.sizes) for piece, box in zip(pieces, boxes, strict=True)]
