"""Resume Foundry's packing collator, which carries the examples that didn't fit over to later batches."""

import itertools
from typing import Any

from llmfoundry.data.packing import BinPackCollator
from torch.utils.data import DistributedSampler


def carries_examples_over(loader: Any) -> bool:
    collator = getattr(loader, "collate_fn", None)
    while collator is not None and not isinstance(collator, BinPackCollator):
        collator = getattr(collator, "base_collator", None)
    return collator is not None and collator.max_leftover_bins_to_keep != 0


def replay_epochs(loader: Any, epochs: int, batches_per_epoch: int | None) -> None:
    """The carried examples are in no checkpoint, so the collator has to see the same batches again."""
    for epoch in range(epochs):
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for _ in itertools.islice(loader, batches_per_epoch):
            pass
