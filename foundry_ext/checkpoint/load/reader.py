"""Read tensors, or parts of them, from a distributed checkpoint without running code from it."""

import io
import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from foundry_ext.checkpoint.live_run import find_name
from foundry_ext.checkpoint.state_tree import decode
from foundry_ext.checkpoint.storage.catalog import Checkpoint
from foundry_ext.checkpoint.storage.manifest import METADATA, STATE, DamagedCheckpoint, is_inside
from foundry_ext.errors import CheckpointError
from foundry_ext.models.pickles import ForeignObject, UnreadablePickle, load_pickled, needs_trust
from foundry_ext.parallel.local_shards import Box

_INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that stays on disk until `read` is asked for a part of it."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Box], torch.Tensor]


@dataclass
class SavedState:
    """An opened checkpoint, shaped like Composer's `state` but with transformers' parameter names."""

    uri: str
    state: dict[str, Any]  # its tensors are torch tensors or StoredTensors
    ties: list[list[str]] = field(default_factory=list)


def read_state(entry: Checkpoint, trust_pickle: bool) -> SavedState:
    """One of our checkpoints, as its release saved it. No tensor is read yet."""
    files = TensorFiles(entry.uri, entry.open, trust_pickle)
    state = decode(json.loads(entry.read(STATE)), files.tensor)
    saved = SavedState(entry.uri, state, state.pop("tied"))
    for by_name in [
        state.get("model", {}),
        *(each.get("state", {}) for each in state.get("optimizers", {}).values()),
    ]:
        for group in saved.ties:  # A tied weight is stored once, and offered under each of its names.
            if (stored := find_name(group, [], by_name)) is not None:
                by_name.update({alias: by_name[stored] for alias in group if alias not in by_name})
    return saved


class TensorFiles:
    """The `.metadata` and `.distcp` files of one checkpoint."""

    def __init__(self, uri: str, open_file: Callable[[str], BinaryIO], trust_pickle: bool) -> None:
        self._uri = uri
        self._open = open_file
        with open_file(METADATA) as file:
            content = io.BytesIO(file.read())
        try:
            self.metadata = (pickle.Unpickler if trust_pickle else _IndexUnpickler)(content).load()
            files = {location.relative_path for location in self.metadata.storage_data.values()}
        except ForeignObject as name:
            raise CheckpointError(needs_trust(f"{uri}/{METADATA}", str(name))) from None
        except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"{uri}/{METADATA} can't be read: {error}") from error
        if not all(map(is_inside, files)):
            raise DamagedCheckpoint(f"{uri}/{METADATA} names a file outside the checkpoint")

    def tensor(self, key: str) -> StoredTensor:
        stored = self.metadata.state_dict_metadata.get(key)
        if not isinstance(stored, TensorStorageMetadata):
            raise DamagedCheckpoint(f"{self._uri} lacks {key}")
        return StoredTensor(stored.size, stored.properties.dtype, partial(self.read, key))

    def read(self, key: str, box: Box) -> torch.Tensor:
        stored = self.metadata.state_dict_metadata[key]
        wanted = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        items = create_read_items_for_chunk_list(key, stored, [wanted])
        if sum(item.lengths.numel() for item in items) != box.volume:
            raise DamagedCheckpoint(f"{self._uri} lacks a part of {key}")
        target = torch.empty(box.sizes, dtype=stored.properties.dtype, device="cpu")
        for item in items:
            lengths = tuple(item.lengths)
            try:
                shard = load_pickled(self.stored(item.storage_index))
                if not isinstance(shard, torch.Tensor) or shard.dtype != target.dtype:
                    raise UnreadablePickle
                part = shard[Box(tuple(item.storage_offsets), lengths).slices].view(lengths)
            except (UnreadablePickle, IndexError, RuntimeError) as error:
                file = self.metadata.storage_data[item.storage_index].relative_path
                raise DamagedCheckpoint(f"{self._uri}: {key} in {file} is not a plain tensor") from error
            target[Box(tuple(item.dest_offsets), lengths).slices] = part
        return target

    def stored(self, index: MetadataIndex) -> io.BytesIO:
        location = self.metadata.storage_data[index]
        with self._open(location.relative_path) as file:
            file.seek(location.offset)
            return io.BytesIO(file.read(location.length))


def read_box(saved: StoredTensor | torch.Tensor, box: Box | None = None) -> torch.Tensor:
    """A part of a saved tensor; by default all of it."""
    box = box or Box.whole(saved.shape)
    return saved.read(box) if isinstance(saved, StoredTensor) else saved[box.slices].clone()


class _IndexUnpickler(pickle.Unpickler):
    """Torch reads `.metadata` with plain pickle; this builds only the records that an index consists of."""

    def find_class(self, module: str, name: str) -> object:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":  # the second is Python 3.13's
            return PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in _INDEX_CLASSES.get(module, ()):
            return super().find_class(module, name)
        raise ForeignObject(f"{module}.{name}")
