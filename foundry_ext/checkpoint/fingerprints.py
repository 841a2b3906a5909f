"""What a checkpoint records of the inputs that it doesn't hold: the training data and a LoRA's base."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow
import torch
from xxhash import xxh128

from foundry_ext.parallel import local_shards
from foundry_ext.parallel.local_shards import Box
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import squared_norm

WeightFingerprints = dict[str, list[float]]  # by name, a projection of the weight and its norm

_ROWS_AT_ONCE = 4096
# As a share of a weight's norm. Rounding differs between layouts and machines by a hundredth of this.
_TOLERANCE = 1e-4


def data_fingerprint(loader: Any) -> str | None:
    """Identifies what a loader reads, or is None for a kind of dataset that can't be known in advance."""
    if fingerprint := getattr(loader, "fingerprint", None):
        return fingerprint
    dataset: Any = getattr(loader, "dataset", None)
    digest = xxh128()
    if hasattr(dataset, "with_format") and hasattr(dataset, "num_rows"):  # Foundry's tokenised pairs
        for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            for name in sorted(table.column_names):
                for content in _leaves(table[name].combine_chunks()):
                    digest.update(content)
    elif hasattr(dataset, "samples_per_shard"):  # A streaming dataset's index is all that is at hand.
        files = [raw for shard in dataset.shards for raw, _ in shard.file_pairs]
        sizes = [(raw.bytes, sorted(raw.hashes.items())) for raw in files]
        digest.update(repr((dataset.samples_per_shard.tolist(), sizes)).encode())
    else:
        return None
    return digest.hexdigest()


def has_data_fingerprint(loader: Any, saved: str) -> bool:
    """Our own loader also knows the fingerprints of earlier releases."""
    if hasattr(loader, "has_fingerprint"):
        return loader.has_fingerprint(saved)
    return data_fingerprint(loader) == saved


def _leaves(array: pyarrow.Array) -> Iterator[bytes]:
    """An Arrow array's content, however it lies in memory."""
    if hasattr(array, "value_lengths"):
        yield from _leaves(array.value_lengths())
        yield from _leaves(array.flatten())
    elif array.type.num_fields:
        for field in array.flatten():
            yield from _leaves(field)
    else:
        values = array.to_numpy(zero_copy_only=False)
        yield repr(values.tolist()).encode() if values.dtype == object else values.astype("float64").tobytes()


@torch.no_grad()
def weight_fingerprints(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> WeightFingerprints:
    """Sums over each rank's shards, so they are the same on every layout. Every rank gets all of them."""
    local_shards.finish_pending_work(tensors.values())
    own = {
        (name, box): _project(data, box)
        for name, tensor in tensors.items()
        for box, data in local_shards.local_data(tensor).items()
    }
    sums: dict[str, tuple[float, float]] = {}
    distinct = {key: value for theirs in ranks.gather(own) for key, value in theirs.items()}
    for (name, _), (projection, squares) in distinct.items():
        so_far = sums.get(name, (0.0, 0.0))
        sums[name] = (so_far[0] + projection, so_far[1] + squares)
    return {name: [projection, math.sqrt(squares)] for name, (projection, squares) in sums.items()}


def _project(data: torch.Tensor, box: Box) -> tuple[float, float]:
    """A shard's dot product with a fixed direction, and its squared norm. Both add up over the shards."""
    values = data.float()
    squares = squared_norm(values.reshape(-1, values.shape[-1] if values.ndim else 1))
    for dim in reversed(range(values.ndim)):
        places = torch.arange(box.sizes[dim], dtype=torch.float64) + box.offsets[dim]
        values = (values * torch.cos(places * places + dim).to(values)).sum(-1)
    return float(values), float(squares)


def changed_weights(saved: WeightFingerprints, live: WeightFingerprints) -> list[str]:
    def is_same(before: list[float], after: list[float]) -> bool:
        return all(abs(old - new) <= _TOLERANCE * before[1] for old, new in zip(before, after, strict=True))

    return [name for name in saved if name in live and not is_same(saved[name], live[name])]
