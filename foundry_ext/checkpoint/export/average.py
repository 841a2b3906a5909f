"""The mean of a run's last checkpoints, one tensor at a time."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from foundry_ext.checkpoint.export.weights import Weight, Weights
from foundry_ext.checkpoint.storage.catalog import Checkpoint, lineage, scan
from foundry_ext.checkpoint.storage.manifest import DamagedCheckpoint
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)


def last_checkpoints(last: Checkpoint, count: int) -> list[Checkpoint]:
    """`count` verified checkpoints of one run, at different steps, from `last` backwards."""
    folder = last.store
    if not last.name:  # It was named directly, perhaps through the link `latest`.
        folder = folder.at(folder.real_uri().rsplit("/", last.manifest.name.count("/") + 1)[0])
    catalog = scan(folder)
    own = [entry for entry in catalog.checkpoints(folder) if entry.manifest.sequence < last.manifest.sequence]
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
    log.info("Averaging steps %s", ", ".join(str(each.manifest.step) for each in reversed(chosen)))
    return chosen


def mean_weights(models: Mapping[str, Weights]) -> Weights:
    """Of the checkpoints' weights, by their URIs and the last first. Nothing is read yet, and ties stay."""
    last = next(iter(models.values()))
    means: dict[Weight, Weight] = {}
    for name, weight in last.items():
        for uri, model in models.items():
            if name not in model or model[name].shape != weight.shape:
                raise CheckpointError(f"{uri} has no {name} like the last checkpoint's. Average fewer.")
        mean = Weight(weight.shape, weight.dtype, partial(_mean, [model[name] for model in models.values()]))
        means.setdefault(weight, mean if weight.dtype.is_floating_point else weight)
    return {name: means[weight] for name, weight in last.items()}


def _mean(terms: Sequence[Weight]) -> torch.Tensor:
    total = terms[0].load().double()  # so that a frozen weight comes out as it went in
    for term in terms[1:]:
        total += term.load()
    return total.div_(len(terms)).to(terms[0].dtype)
