"""The mean of a run's last checkpoints, one tensor at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.storage.catalog import Checkpoint, lineage, scan
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint
from foundry_ext.checkpoint.storage.stores import LocalStore, Store, open_store
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.ranks import Ranks


def last_checkpoints(last: Checkpoint, count: int, scratch: Path) -> list[Checkpoint]:
    """`count` verified checkpoints of one run, at different steps, from `last` backwards."""
    folder = _save_folder(last, scratch)
    catalog = scan(folder)
    own = [
        entry
        for entry in catalog.checkpoints(folder)
        if entry.manifest.run_id == last.manifest.run_id and entry.manifest.sequence < last.manifest.sequence
    ]
    by_step = {entry.manifest.step: entry for entry in reversed(lineage([last, *own]))}
    chosen = list(by_step.values())[::-1][:count]
    if len(chosen) < count:
        raise CheckpointError(
            f"--average {count} needs that many checkpoints of one run, but up to step {last.manifest.step} "
            f"{folder.uri()} has {len(chosen)}. Average fewer, or train with a shorter save_interval and a "
            "save_num_checkpoints_to_keep that keeps them."
        )
    try:
        if catalog.unreadable:  # Nothing tells whether it is one of the last.
            raise DamagedCheckpoint(catalog.unreadable[0])
        for entry in chosen[1:]:
            entry.verify(Ranks(alone=True))
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(f"{damage}. Move that checkpoint away to average the others.") from None
    return chosen


def mean_weights(weights: Weights, others: Mapping[str, Weights]) -> Weights:
    """Average with the weights of other checkpoints, by their URIs. Nothing is read yet, and ties stay."""
    means: dict[int, Weight] = {}
    for name, weight in weights.items():
        for uri, other in others.items():
            if name not in other or other[name].shape != weight.shape:
                raise CheckpointError(f"{uri} has no {name} like the last checkpoint's. Average fewer.")
        terms = [weight, *(other[name] for other in others.values())]
        mean = Weight(weight.shape, weight.dtype, partial(_mean, terms))
        means.setdefault(id(weight), mean if weight.dtype.is_floating_point else weight)
    return {name: means[id(weight)] for name, weight in weights.items()}


def _mean(terms: Sequence[Weight]) -> torch.Tensor:
    total = terms[0].load().double()  # so that a frozen weight comes out as it went in
    for term in terms[1:]:
        total += term.load()
    return total.div_(len(terms)).to(terms[0].dtype)


def _save_folder(entry: Checkpoint, scratch: Path) -> Store:
    if entry.name:
        return entry.store
    # It was named directly, perhaps through the link `latest`.
    uri = str(entry.store.root.resolve()) if isinstance(entry.store, LocalStore) else entry.uri.rstrip("/")
    return open_store(uri.rsplit("/", entry.manifest.name.count("/") + 1)[0], scratch)
