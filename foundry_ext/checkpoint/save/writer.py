"""Copy a rank's tensors aside, then write them in the layout of torch's distributed checkpoint.

`torch.distributed.checkpoint.async_save` isn't used because it copies replicas on every rank, allocates
anew for each save and can't stage XLA's shards. Its writer and its index are.
"""

import contextlib
import dataclasses
import io
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem, _StoragePrefix
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from xxhash import xxh128

from foundry_ext.checkpoint.encoding import TreePath, tensor_key
from foundry_ext.checkpoint.ranks import Ranks
from foundry_ext.checkpoint.shards import Box, finish_pending_work, is_host_copy, local_boxes, local_data
from foundry_ext.checkpoint.storage.manifest import FileRecord
from foundry_ext.errors import CheckpointError

# Torch's writer calls torch's own deprecated API. `catch_warnings` can't be used from a thread.
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")


@dataclasses.dataclass(frozen=True)
class Piece:
    path: TreePath
    shape: torch.Size  # of the whole tensor
    box: Box
    data: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Receipt:
    """What one rank wrote."""

    plan: SavePlan
    paths: dict[str, TreePath]
    results: list[WriteResult]
    files: dict[str, FileRecord]


class Stage:
    """Host memory for a snapshot. It is reused, since touching fresh pages costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[TreePath, Box, torch.dtype], torch.Tensor] = {}

    def copy(self, tensors: Mapping[TreePath, torch.Tensor], ranks: Ranks) -> list[Piece]:
        """This rank's share of `tensors`, safe from later steps. The last call's pieces are overwritten."""
        finish_pending_work(list(tensors.values()))
        pieces = []
        spare, self._buffers = self._buffers, {}
        for path, boxes in assign_boxes(tensors, ranks).items():
            tensor = tensors[path]
            values = local_data(tensor)
            for box in boxes:
                data = values[box]
                if not is_host_copy(tensor):
                    key = (path, box, data.dtype)
                    buffer = spare.get(key)
                    if buffer is None:
                        buffer = torch.empty(
                            box.sizes, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda
                        )
                    data = self._buffers[key] = buffer.copy_(data, non_blocking=data.is_cuda)
                pieces.append(Piece(path, tensor.shape, box, data))
        if any(tensor.is_cuda for tensor in tensors.values()):
            torch.cuda.synchronize()
        return pieces


def assign_boxes(tensors: Mapping[TreePath, torch.Tensor], ranks: Ranks) -> dict[TreePath, list[Box]]:
    """The boxes that this rank answers for. One that several ranks hold goes to the least loaded."""
    held = {path: (tensor.numel(), local_boxes(tensor)) for path, tensor in tensors.items()}
    holders: dict[tuple[TreePath, Box], list[int]] = {}
    uncovered = {}
    for rank, theirs in enumerate(ranks.gather(held)):
        for path, (volume, boxes) in theirs.items():
            uncovered[path] = volume
            for box in boxes:
                holders.setdefault((path, box), []).append(rank)

    load = [0] * ranks.size
    own: dict[TreePath, list[Box]] = {}
    for (path, box), candidates in holders.items():
        rank = min(candidates, key=load.__getitem__)
        load[rank] += box.volume
        uncovered[path] -= box.volume
        if rank == ranks.rank:
            own.setdefault(path, []).append(box)
    if wrong := [tensor_key(path) for path, volume in uncovered.items() if volume]:
        raise CheckpointError(f"The ranks' shards of {wrong[0]} overlap or leave gaps, so it can't be saved.")
    return own


def first_non_finite(pieces: list[Piece]) -> str | None:
    for piece in pieces:
        if piece.data.is_floating_point() and piece.data.numel():
            low, high = piece.data.aminmax()
            if not (low.isfinite() and high.isfinite()):
                return tensor_key(piece.path)
    return None


def write_pieces(folder: Path, pieces: list[Piece], rank: int) -> Receipt:
    data = {MetadataIndex(tensor_key(piece.path), piece.box.offsets): piece for piece in pieces}
    items = [_write_item(index, piece) for index, piece in data.items()]
    plan = SavePlan(items, storage_data=_StoragePrefix(f"__{rank}_"))
    # Copying ahead is for tensors on a GPU, and would start CUDA in this thread.
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.fs = file_system = _DigestingFileSystem()
    folder.mkdir(parents=True, exist_ok=True)
    results = writer.write_data(plan, _StagedPlanner(data)).wait()
    return Receipt(
        plan, {index.fqn: piece.path for index, piece in data.items()}, results, file_system.records
    )


def tensor_index(receipts: list[Receipt]) -> bytes:
    """The content of torch's `.metadata`. Torch's own `finish` would record this machine's path in it."""
    _, metadata = create_default_global_save_plan([receipt.plan for receipt in receipts])
    metadata.planner_data = {key: path for receipt in receipts for key, path in receipt.paths.items()}
    metadata.storage_data = {
        result.index: result.storage_data for receipt in receipts for result in receipt.results
    }
    return pickle.dumps(metadata)


def _write_item(index: MetadataIndex, piece: Piece) -> WriteItem:
    chunk = ChunkStorageMetadata(torch.Size(piece.box.offsets), torch.Size(piece.box.sizes))
    properties = TensorProperties(dtype=piece.data.dtype)
    return WriteItem(index, WriteItemType.SHARD, TensorWriteData(chunk, properties, piece.shape))


class _StagedPlanner(DefaultSavePlanner):
    def __init__(self, pieces: dict[MetadataIndex, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index].data


class _DigestingFile:
    """Digests what is written, which spares reading it back."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file
        self.digest = xxh128()
        self.failure: OSError | None = None

    def write(self, content: Any) -> int:
        self.digest.update(content)
        try:
            return self._file.write(content)
        except OSError as error:
            self.failure = self.failure or error
            raise

    def flush(self) -> None:
        if not self._file.closed:  # torch's stream adapter flushes again when it is collected
            self._file.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _DigestingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.records: dict[str, FileRecord] = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[io.IOBase]:
        with open(path, "wb") as file:
            stream = _DigestingFile(file)
            try:
                yield cast(io.IOBase, stream)
            except RuntimeError:
                if stream.failure is None:
                    raise
                # torch.save reports a full disk as "unexpected pos".
                raise stream.failure from None
        self.records[Path(path).name] = FileRecord(os.path.getsize(path), stream.digest.hexdigest())
