"""The documents in Foundry's MDS shards, raw or tokenised."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from streaming import Stream
from streaming.base.world import World

from foundry_ext.config.loaders import DatasetOptions, ShardOptions
from foundry_ext.config.redaction import hide_in_text
from foundry_ext.data.sources.documents import Record, find_field, same_name, texts_of
from foundry_ext.data.sources.source import Document, ReportProgress, Source, file_digest, file_signatures
from foundry_ext.errors import DataError

_FETCH_DEFAULTS = {
    "split": None,
    "download_retry": 2,
    "download_timeout": 60,
    "validate_hash": None,
    "keep_zip": False,
}


class ShardSource(Source):
    """One stream. A StreamingDataset would need shared memory and all ranks; this needs neither."""

    def __init__(self, place: ShardOptions, dataset: DatasetOptions, cache_root: Path) -> None:
        self._options = dataset
        settings = dict(_FETCH_DEFAULTS)
        for level in (dataset, place):
            settings |= {key: value for key in settings if (value := getattr(level, key)) is not None}
        self._remote = place.remote and os.path.expanduser(place.remote)
        remote_key = hashlib.sha256(str(self._remote).encode()).hexdigest()[:32]
        self._is_scratch = place.local is None
        local = os.path.expanduser(place.local) if place.local else str(cache_root / "shards" / remote_key)
        self._folder = Path(local, str(settings["split"] or ""))
        self._is_local = self._remote in (None, local)
        self.name = hide_in_text(
            os.path.join(self._remote or local, str(settings["split"] or "")).rstrip("/")
        )
        if self._is_local and not (self._folder / "index.json").is_file():
            raise DataError(
                f"{self._folder} has no index.json, so it holds no MDS shards. "
                "Check dataset.local and dataset.split, or use dataset.path for ordinary files."
            )
        with self._explained("its index"), self._index_lock():
            if self._is_scratch:  # our copy of the index may be out of date
                (self._folder / "index.json").unlink(missing_ok=True)
            self._stream = Stream(remote=self._remote, local=local)
            self._stream.apply_default(settings)
            self._shards = self._stream.get_shards(World(1, 1, 1, 0), dataset.allow_unsafe_types)
            self._index_digest = file_digest(self._folder / "index.json")
        self.row_count = sum(map(len, self._shards))

    def signature(self) -> Any:
        return [*self._settings(), file_signatures(self._stored_files())]

    def content_key(self) -> Any:
        return [*self._settings(), list(map(file_digest, self._stored_files()))]

    def documents(self, report: ReportProgress) -> Iterator[Document]:
        for number, shard in enumerate(self._shards, 1):
            name = shard.file_pairs[0][0].basename
            with self._explained(name):
                self._stream.prepare_shard(shard)
                yield from self._read(shard, f"{self.name}/{name}")
            if self._is_scratch:
                shard.evict()
            report(number / len(self._shards))

    def _read(self, shard: Any, where: str) -> Iterator[Document]:
        for raw, _ in shard.file_pairs:
            if (size := (self._folder / raw.basename).stat().st_size) != raw.bytes:
                raise DataError(f"{where} has {size} bytes and the index says {raw.bytes}. Fetch it again.")
        if not len(shard):
            return
        field, columns = self._options.text_field, list(shard[0])
        has_text = any(same_name(column, field) for column in columns)
        if "tokens" in columns and (field == "tokens" or (field == "text" and not has_text)):
            for row in shard:
                tokens = row["tokens"]
                is_array = isinstance(tokens, np.ndarray)
                yield tokens.ravel() if is_array else np.frombuffer(tokens, self._options.token_encoding_type)
        else:
            column = find_field(columns, field, where)
            records = (Record(number, row[column]) for number, row in enumerate(shard, 1))
            yield from texts_of(records, f"{where}, row")

    def _settings(self) -> list[Any]:
        origin = None if self._is_local else self.name
        return [origin, self._index_digest, self._options.text_field, self._options.token_encoding_type]

    def _stored_files(self) -> list[Path]:
        """The shards of a local stream. Remote ones come and go, and are known by their address and index."""
        if not self._is_local:
            return []
        pairs = (pair for shard in self._shards for pair in shard.file_pairs)
        return [
            self._folder / (packed if packed and (self._folder / packed.basename).exists() else raw).basename
            for raw, packed in pairs
        ]

    def _index_lock(self) -> contextlib.AbstractContextManager[Any]:
        if self._is_local:
            return contextlib.nullcontext()
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder / "index.lock")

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
