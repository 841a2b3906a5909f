"""A whole model's weights, offered one tensor at a time, from a checkpoint or from a live run."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from foundry_ext.checkpoint.live_run import find_name, named_tensors, tied_names
from foundry_ext.checkpoint.load.reader import SavedState, read_box
from foundry_ext.checkpoint.save.writer import assign_boxes
from foundry_ext.parallel.local_shards import Box, finish_pending_work, local_data
from foundry_ext.parallel.ranks import Ranks


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that is fetched only when it is written."""

    shape: torch.Size
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]  # returns the whole tensor in fresh host memory

    @property
    def bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


Weights = dict[str, Weight]  # The names of a tied weight map to the same object, its main name first.


def saved_weights(saved: SavedState) -> Weights:
    stored = saved.state.get("model", {})
    weights = {name: Weight(each.shape, each.dtype, partial(read_box, each)) for name, each in stored.items()}
    return _tied(weights, saved.ties)


@contextlib.contextmanager
def live_weights(wrapper: nn.Module, ranks: Ranks) -> Iterator[Weights | None]:
    """All ranks enter. The first gets the weights; the others get None, having sent it their shards."""
    live = named_tensors(wrapper)
    finish_pending_work(live.values())
    own_boxes = assign_boxes({(name,): tensor for name, tensor in live.items()}, ranks)
    boxes_by_rank = ranks.gather_on_first(own_boxes)
    listings = ranks.gather({name: (tensor.shape, tensor.dtype) for name, tensor in live.items()})
    ties = tied_names(live, ranks)

    def own_parts(name: str) -> list[tuple[Box, torch.Tensor]]:
        boxes = own_boxes.get((name,), {})
        values = local_data(live[name]) if boxes else {}
        return [(box, values[box]) for box in boxes]

    def load(name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(shape, dtype=dtype, device="cpu")
        for box, value in own_parts(ranks.broadcast(name)):
            whole[box.slices] = value
        # One by one: a collective gather would take room for the largest part from every rank.
        for sender in range(1, ranks.size):
            for box in boxes_by_rank[sender].get((name,), {}):
                ranks.receive(whole[box.slices], sender)
        return whole

    if ranks.is_first:
        specs = {name: spec for listing in listings for name, spec in listing.items()}
        try:
            yield _tied(
                {name: Weight(*spec, partial(load, name, *spec)) for name, spec in specs.items()}, ties
            )
        finally:
            ranks.broadcast("")
    else:
        while name := ranks.broadcast(""):
            for _, value in own_parts(name):
                ranks.send_to_first(value)
        yield None


def distinct(weights: Weights) -> Weights:
    """Each weight once, under its main name."""
    first_names = {weight: name for name, weight in reversed(weights.items())}
    return {name: weight for name, weight in weights.items() if first_names[weight] == name}


def _tied(weights: Weights, ties: list[list[str]]) -> Weights:
    """The weights under all their names."""
    shared: Weights = {}
    for group in ties:
        if (held := find_name(group, [], weights)) is not None:
            shared.update(dict.fromkeys(group, weights[held]))
    return shared | {name: weight for name, weight in weights.items() if name not in shared}
