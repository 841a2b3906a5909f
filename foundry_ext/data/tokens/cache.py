"""The token cache: text is tokenised once per tokenizer, into pieces that loaders read in place.

`pieces/` has a folder for each encoder. `seen/` maps a source's file sizes and times to the ranges of pieces
that make it up, so that a known source is neither hashed nor looked up file by file. Format 1 kept a source
whole, as `tokens.bin` and `meta.json` in a folder named after its content; such entries are still read.
"""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from foundry_ext import storage
from foundry_ext.data.sources.documents import Source
from foundry_ext.data.tokens import building
from foundry_ext.data.tokens.building import (
    Builder,
    Catalog,
    digest_of,
    joined_digest,
    key_of,
    read_json,
    writing,
)
from foundry_ext.data.tokens.encoder import DocumentEncoder, Encoder, Format1Check
from foundry_ext.data.tokens.pieces import PAYLOAD, DamagedCache, Piece, Tokens
from foundry_ext.errors import DataError
from foundry_ext.files import cache_folder

_ATTEMPTS = 10  # each mends one damaged piece
_BLOCKS_AT_ONCE = 1024


class TokenCache:
    """In `configured` (`dataset.cache_dir`), else $FOUNDRY_EXT_CACHE, else a folder in the user's cache."""

    def __init__(self, configured: str | None = None) -> None:
        root = configured or os.environ.get("FOUNDRY_EXT_CACHE") or str(cache_folder("tokens"))
        if storage.is_remote(root) and not root.startswith(storage.SCHEMES):
            raise DataError(f"The token cache can be a folder, or under s3:// or gs://, but not {root}.")
        self.root = root.rstrip("/") if storage.is_remote(root) else str(Path(root).expanduser().absolute())
        is_writable = not storage.is_remote(root) and (
            os.access(self.root, os.W_OK) or not os.path.exists(self.root)
        )
        # Locks, downloads and `seen/` need a folder on this machine that can be written.
        self.local = Path(self.root) if is_writable else cache_folder("notes") / key_of(self.root)
        self._catalogs: dict[str, Catalog] = {}  # by folder; read once for all the streams of a mixture

    def find(self, source: Source, encoder: Encoder) -> Tokens | None:
        """The tokens of a source that this machine has seen as it is."""
        note = self._note_of(source, encoder)
        return self._open(listed, note) if (listed := read_json(note)) else None

    def tokens(self, source: Source, encoder: Encoder) -> Tokens:
        """Tokenises what is missing or damaged."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                tokens = self.find(source, encoder) or self._add(source, encoder)
                tokens.probe()
                break
            except DamagedCache:
                self._catalogs.clear()
                if attempt == _ATTEMPTS:
                    raise
                warnings.warn(
                    f"Some cached tokens of {source.name} are damaged, and are made anew.", stacklevel=2
                )
        return tokens

    def _note_of(self, source: Source, encoder: Encoder) -> str:
        key = key_of(building.FORMAT_VERSION, source.signature(), encoder.signature, False)
        return str(self.local / "seen" / key)

    def _open(self, listed: dict[str, Any], note: str) -> Tokens:
        sums = listed["sums"] and str(self.local / listed["sums"])
        segments = [
            (Piece(f"{self.root}/{name}", sums), start, stop) for name, start, stop in listed["segments"]
        ]
        return Tokens(segments, listed["dtype"], listed["digest"], listed["lost_share"], note)

    def _add(self, source: Source, encoder: Encoder) -> Tokens:
        # The last value of this key and the note's is always False, and stored caches are found by it.
        folder = f"pieces/{key_of(building.FORMAT_VERSION, encoder.fingerprint, False)}"
        if folder not in self._catalogs:
            self._catalogs[folder] = Catalog(f"{self.root}/{folder}")
        builder = Builder(source, encoder, self._catalogs[folder], self.local / "locks")
        note = self._note_of(source, encoder)
        listed = None
        if isinstance(encoder, DocumentEncoder) and not builder.is_begun and self._has_format_1():
            with writing(self.local):
                held = FileLock(f"{note}.lock").acquire()
            with held:  # The search hashes the whole source, so a miss is noted for the other ranks too.
                if (listed := read_json(note)) is None:
                    self._write(note, listed := self._from_format_1(source, encoder) or {})
        if not listed:
            listed = self._from_pieces(source, encoder, builder, folder)
            self._write(note, listed)
        return self._open(listed, note)

    def _write(self, note: str, listed: dict[str, Any]) -> None:
        with writing(self.local):
            storage.write(note, json.dumps(listed).encode())

    def _from_pieces(self, source: Source, encoder: Encoder, builder: Builder, folder: str) -> dict[str, Any]:
        if not (extents := [extent for extent in builder.build() if extent.stop > extent.start]):
            raise DataError(f"{source.name} holds no text: the corpus is empty.")
        segments: list[list[Any]] = []
        for extent in extents:
            name = f"{folder}/{extent.piece}"
            if segments and (segments[-1][0], segments[-1][2]) == (name, extent.start):
                segments[-1][2] = extent.stop
            else:
                segments.append([name, extent.start, extent.stop])
        size = encoder.dtype.itemsize
        digest = joined_digest((each.digest, (each.stop - each.start) * size) for each in extents)
        return {
            "segments": segments,
            "sums": None,
            "dtype": encoder.dtype.str,
            "digest": f"{sum(stop - start for _, start, stop in segments)}-{digest:x}",
            "lost_share": sum(each.lost for each in extents)
            / max(sum(each.characters for each in extents), 1),
        }

    def _has_format_1(self) -> bool:
        return not storage.is_remote(self.root) and any(Path(self.root).glob("*/meta.json"))

    def _from_format_1(self, source: Source, encoder: DocumentEncoder) -> dict[str, Any] | None:
        """An entry is left as it is. It is used if it is whole, and has the tokens that we would make."""
        entry = key_of(1, source.content_key(), encoder.fingerprint)
        meta, piece = read_json(f"{self.root}/{entry}/meta.json"), Piece(f"{self.root}/{entry}/tokens.bin")
        if not isinstance(meta, dict) or not os.path.isfile(piece.location):
            return None
        check = Format1Check(encoder.tokenizer)
        characters = check.count_characters(source.documents(lambda share: None))
        if not check.is_exact:
            return None
        sha256, sums, kept, unknown = hashlib.sha256(), bytearray(), 0, 0
        digests: list[tuple[int, int]] = []
        with open(piece.location, "rb") as file:
            while data := file.read(PAYLOAD * _BLOCKS_AT_ONCE):
                sha256.update(data)
                sums += b"".join(piece.checksums(data, len(digests) * _BLOCKS_AT_ONCE))
                digests.append((digest_of(data), len(data)))
                tokens = np.frombuffer(data, encoder.dtype, len(data) // encoder.dtype.itemsize)
                kept, unknown = kept + encoder.count_spelt(tokens), unknown + encoder.count_unknown(tokens)
        if sha256.hexdigest() != meta.get("sha256"):
            return None
        with writing(self.local):
            storage.write(str(self.local / "seen" / f"{entry}.sums"), bytes(sums))
        return {
            "segments": [[f"{entry}/tokens.bin", 0, meta["tokens"]]],
            "sums": f"seen/{entry}.sums",
            "dtype": meta["dtype"],
            "digest": f"{meta['tokens']}-{joined_digest(digests):x}",
            "lost_share": max(characters - kept, unknown) / characters if unknown and characters else 0,
        }


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Report an OSError as a source that can't be read."""
    try:
        yield
    except OSError as failure:
        raise DataError(
            f"{failure.filename or 'The data'} can't be read ({failure.strerror or failure}). "
            "Check that it exists and that you may read it."
        ) from failure
