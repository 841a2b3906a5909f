"""The documents in Foundry's MDS shards, raw or tokenised."""

import contextlib
import copy
import hashlib
import os
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from streaming import Stream
from streaming.base.world import World

from foundry_ext.config.datasets import DatasetOptions
from foundry_ext.config.redaction import hide_in_text
from foundry_ext.data.sources import documents
from foundry_ext.data.sources.documents import Document, ReportProgress, Source, file_digest
from foundry_ext.errors import DataError
from foundry_ext.storage import File, describe

_FETCH_DEFAULTS = {
    "split": None,
    "download_retry": 2,
    "download_timeout": 60,
    "validate_hash": None,
    "keep_zip": False,
}


class ShardSource(Source):
    """One stream. A StreamingDataset would need shared memory and all ranks; this needs neither."""

    def __init__(self, dataset: DatasetOptions, cache_root: Path) -> None:
        self._options, self._locks = dataset, cache_root / "locks"
        settings = _FETCH_DEFAULTS | dataset.model_dump(include=set(_FETCH_DEFAULTS), exclude_none=True)
        split = dataset.split or ""
        self._remote = dataset.remote and os.path.expanduser(dataset.remote)
        remote_key = hashlib.sha256(str(self._remote).encode()).hexdigest()[:32]
        self._is_temporary = dataset.local is None
        local = os.path.expanduser(dataset.local or cache_root / "shards" / remote_key)
        self._folder = Path(local, split)
        self._is_local = self._remote in (None, local)
        self.name = hide_in_text(os.path.join(self._remote or local, split).rstrip("/"))
        if self._is_local and not (self._folder / "index.json").is_file():
            raise DataError(
                f"{self._folder} has no index.json, so it holds no MDS shards. "
                "Check dataset.local and dataset.split, or use dataset.path for ordinary files."
            )
        lock = contextlib.nullcontext() if self._is_local else FileLock(self._folder / "index.lock")
        with self._explained("its index"), lock:
            if self._is_temporary:  # our copy of the index may be out of date
                (self._folder / "index.json").unlink(missing_ok=True)
            self._stream = Stream(remote=self._remote, local=local)
            self._stream.apply_default(settings)
            self._shards = self._stream.get_shards(World(1, 1, 1, 0), dataset.allow_unsafe_types)
            index_digest = file_digest(describe(str(self._folder / "index.json")))
        origin = None if self._is_local else self.name
        self._identity: list[object] = [origin, index_digest, dataset.text_field, dataset.token_encoding_type]
        self.row_count = sum(map(len, self._shards))

    def signature(self) -> object:
        return [*self._identity, [astuple(file) for file in self._stored_files()]]

    def content_key(self) -> object:
        return [*self._identity, list(map(file_digest, self._stored_files()))]

    def units(self) -> list[Source]:
        """Each shard as a stream by itself, so that a new shard costs only itself."""
        units = []
        for shard in self._shards:
            unit = copy.copy(self)
            described = [len(shard), [raw.basename for raw, _ in shard.file_pairs]]
            # Unless its files or their hashes are at hand, only the index tells that a shard is the same.
            hashes = [raw.hashes for raw, _ in shard.file_pairs]
            index = hashes if self._is_local or all(hashes) else self._identity[1]
            unit._identity = [self._identity[0], index, *self._identity[2:], described]
            unit._shards, unit.size = [shard], shard.get_raw_size()
            units.append(unit)
        return list(units) or [self]

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        for number, shard in enumerate(self._shards, 1):
            name = shard.file_pairs[0][0].basename
            # Another process must not unpack or delete the shard while this one reads it.
            lock = self._locks / f"{hashlib.sha256(str(self._folder / name).encode()).hexdigest()[:32]}.lock"
            is_in_place = self._is_local and not shard.compression
            with self._explained(name), contextlib.nullcontext() if is_in_place else FileLock(lock):
                self._stream.prepare_shard(shard)
                yield from self._read(shard, f"{self.name}/{name}")
                if self._is_temporary:
                    shard.evict()
            report(number / len(self._shards))

    def _read(self, shard: Any, where: str) -> Iterator[Document]:
        for raw, _ in shard.file_pairs:
            if (size := (self._folder / raw.basename).stat().st_size) != raw.bytes:
                raise DataError(f"{where} has {size} bytes and the index says {raw.bytes}. Fetch it again.")
        if not len(shard):
            return
        field, columns = self._options.text_field, list(shard[0])
        has_text = any(documents.same_name(column, field) for column in columns)
        if "tokens" in columns and (field == "tokens" or (field == "text" and not has_text)):
            for row in shard:
                tokens = row["tokens"]
                is_array = isinstance(tokens, np.ndarray)
                yield tokens.ravel() if is_array else np.frombuffer(tokens, self._options.token_encoding_type)
        else:
            yield from documents.TextField(field).documents(enumerate(shard, 1), f"{where}, row")

    def _stored_files(self) -> list[File]:
        """A local stream's shard files. A remote stream is identified by its address and index alone."""
        if not self._is_local:
            return []
        pairs = (pair for shard in self._shards for pair in shard.file_pairs)
        stored = (
            packed if packed and (self._folder / packed.basename).exists() else raw for raw, packed in pairs
        )
        return [describe(os.path.realpath(self._folder / file.basename)) for file in stored]

    @contextlib.contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except Exception as failure:  # each object store's client raises its own kinds
            raise DataError(
                f"{self.name}: {part} couldn't be read ({type(failure).__name__}: "
                f"{hide_in_text(str(failure))[:300]}). Check the address, the split and your access to it."
            ) from failure
