"""Copy a rank's shards to host memory, then write them in the format of torch's distributed checkpoint.

That format is each shard's `torch.save`, end to end in a file, and a pickled index. Torch's `async_save`
isn't used: it copies replicas on every rank, allocates anew for each save and can't stage XLA's shards.
"""

import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo  # private, but every index names it
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, MetadataIndex, TensorProperties
from xxhash import xxh128

from foundry_ext.checkpoint.state_tree import TreePath, tensor_key
from foundry_ext.checkpoint.storage.manifest import FileRecord
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel import local_shards
from foundry_ext.parallel.local_shards import Box
from foundry_ext.parallel.ranks import Ranks

Buffers = dict[tuple[TreePath, Box, torch.dtype], torch.Tensor]  # in host memory


class Shard(NamedTuple):
    """The part of a tensor that this rank saves."""

    path: TreePath
    shape: torch.Size  # of the whole tensor
    box: Box
    data: torch.Tensor
    is_replicated: bool = False  # a whole tensor that other ranks hold too


class IndexEntry(NamedTuple):
    """Where a shard was written."""

    path: TreePath
    shape: torch.Size
    box: Box
    dtype: torch.dtype
    location: _StorageInfo


def stage(tensors: Mapping[TreePath, torch.Tensor], buffers: Buffers, ranks: Ranks) -> list[Shard]:
    """This rank's share of `tensors`, copied into `buffers`, where later steps can't change it.

    The last call's shards are overwritten, since touching fresh pages costs more than the copy.
    """
    local_shards.finish_pending_work(tensors.values())
    shards, spare = [], dict(buffers)
    buffers.clear()
    for path, boxes in assign_boxes(tensors, ranks).items():
        values, shape = local_shards.local_data(tensors[path]), tensors[path].shape
        for box, holders in boxes.items():
            data = values[box]
            if not local_shards.is_host_copy(tensors[path]):
                key = (path, box, data.dtype)
                data = buffers[key] = local_shards.copy_to_host(data, spare.get(key))
            shards.append(Shard(path, shape, box, data, holders > 1 and box == Box.whole(shape)))
    local_shards.wait_for_copies(tensors.values())
    return shards


def assign_boxes(tensors: Mapping[TreePath, torch.Tensor], ranks: Ranks) -> dict[TreePath, dict[Box, int]]:
    """The boxes that this rank saves, and how many ranks hold each. The least loaded of those takes it."""
    held = {path: (tensor.numel(), local_shards.local_boxes(tensor)) for path, tensor in tensors.items()}
    holders: dict[tuple[TreePath, Box], list[int]] = {}
    uncovered = {}
    for rank, theirs in enumerate(ranks.gather(held)):
        for path, (volume, boxes) in theirs.items():
            uncovered[path] = volume
            for box in boxes:
                holders.setdefault((path, box), []).append(rank)

    load = [0] * ranks.size
    own: dict[TreePath, dict[Box, int]] = {}
    for (path, box), candidates in holders.items():
        rank = min(candidates, key=load.__getitem__)
        load[rank] += box.volume
        uncovered[path] -= box.volume
        if rank == ranks.rank:
            own.setdefault(path, {})[box] = len(candidates)
    if wrong := [tensor_key(path) for path, volume in uncovered.items() if volume]:
        raise CheckpointError(f"The ranks' shards of {wrong[0]} overlap or leave gaps, so it can't be saved.")
    return own


def write_shards(
    folder: Path, rank: int, shards: list[Shard]
) -> tuple[dict[str, FileRecord], list[IndexEntry]]:
    """Replicated tensors get their own file, or each host would download every file for a few counters."""
    groups = [[shard for shard in shards if shard.is_replicated == kind] for kind in (False, True)]
    files, entries = {}, []
    for number, group in enumerate([group for group in groups if group] or [[]]):
        name = f"__{rank}_{number}.distcp"
        files[name], own = _write_file(folder / name, group)
        entries += own
    return files, entries


def _write_file(file: Path, shards: list[Shard]) -> tuple[FileRecord, list[IndexEntry]]:
    entries = []
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        digesting = _DigestingStream(stream)
        for path, shape, box, data, _ in shards:
            offset = stream.tell()
            is_view = data.untyped_storage().nbytes() != data.nbytes  # torch.save would write all its base
            try:
                torch.save(data.clone() if is_view else data, cast(IO[bytes], digesting))
            except RuntimeError as error:  # torch.save reports a full disk as "unexpected pos".
                raise digesting.failure or error from None
            location = _StorageInfo(file.name, offset, stream.tell() - offset)
            entries.append(IndexEntry(path, shape, box, data.dtype, location))
        stream.flush()
        os.fsync(stream.fileno())
        return FileRecord(stream.tell(), digesting.digest.hexdigest()), entries


def tensor_index(entries: Iterable[IndexEntry]) -> bytes:
    """The content of `.metadata`, from every rank's entries."""
    tensors: dict[str, STORAGE_TYPES] = {}
    chunks: dict[str, list[ChunkStorageMetadata]] = {}
    index = Metadata(tensors, planner_data={}, storage_data={})
    for path, shape, box, dtype, location in entries:
        key = tensor_key(path)
        if key not in tensors:
            chunks[key] = []
            tensors[key] = TensorStorageMetadata(TensorProperties(dtype=dtype), shape, chunks[key])
        chunks[key].append(ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)))
        index.planner_data[key] = path
        index.storage_data[MetadataIndex(key, box.offsets)] = location
    return pickle.dumps(index)


class _DigestingStream:
    """Digests what is written, which spares reading it back."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.flush = stream.flush
        self.digest = xxh128()
        self.failure: OSError | None = None

    def write(self, content: bytes) -> int:
        self.digest.update(content)
        try:
            return self._stream.write(content)
        except OSError as error:
            self.failure = self.failure or error
            raise
