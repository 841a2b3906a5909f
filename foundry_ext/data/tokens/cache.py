"""The token cache: each source is tokenised once per tokenizer, into a flat file that loaders map.

An entry is a folder named after the content of its source and tokenizer, holding `tokens.bin` and
`meta.json`. It is written under another name and renamed, so it is whole or absent. `seen/` maps a source's
file sizes and times to its entry, so that an unchanged source isn't hashed again.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import AcquireReturnProxy, FileLock, Timeout
from tqdm import tqdm

from foundry_ext.data.sources.documents import Source
from foundry_ext.data.tokens.encoder import Encoder
from foundry_ext.errors import DataError
from foundry_ext.files import cache_folder, write_atomically

FORMAT_VERSION = 1  # raise it if an entry's layout changes, or a source would give other tokens
_BAR_FORMAT = "Tokenising {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenFile:
    """A finished entry."""

    path: Path
    dtype: str
    count: int
    digest: str  # of the tokens, so the same however the text was saved

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.open()[start:stop]

    def open(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, mode="r"))


def cache_root(configured: str | None) -> Path:
    """`dataset.cache_dir`, else $FOUNDRY_EXT_CACHE, else a folder in the user's cache."""
    default = cache_folder("tokens")
    return Path(configured or os.environ.get("FOUNDRY_EXT_CACHE") or default).expanduser().absolute()


def cached_tokens(source: Source, encoder: Encoder, root: Path) -> TokenFile:
    """The source's tokens. Of several processes that ask at once, one does the work and the others wait."""
    signature = source.signature()
    pointer = root / "seen" / _key(signature, encoder.signature)
    if found := _follow(pointer, root):
        return found
    with _locked(pointer, source):
        if found := _follow(pointer, root):
            return found
        entry = root / _key(source.content_key(), encoder.fingerprint)
        if not (found := _open(entry)):
            with _locked(entry, source):
                found = _open(entry) or _build(source, signature, encoder, entry)
        with _writing(root):
            write_atomically(pointer, entry.name.encode())
    return found


def _key(data: object, encoder: str) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, data, encoder]).encode()).hexdigest()[:32]


def _follow(pointer: Path, root: Path) -> TokenFile | None:
    try:
        return _open(root / pointer.read_text())
    except (OSError, ValueError):
        return None


def _open(entry: Path) -> TokenFile | None:
    """None for an entry that is absent, damaged or of another version, all of which are built anew."""
    try:
        meta = json.loads((entry / "meta.json").read_text())
        tokens = TokenFile(entry / "tokens.bin", meta["dtype"], meta["tokens"], meta["sha256"])
        is_whole = tokens.path.stat().st_size == tokens.count * np.dtype(tokens.dtype).itemsize
        return tokens if is_whole and meta["version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _locked(path: Path, source: Source) -> AcquireReturnProxy:
    """Held until the `with` block ends. The system frees it if its holder is killed."""
    lock = FileLock(path.with_suffix(".lock"))
    with _writing(path.parent):
        try:
            return lock.acquire(timeout=5)
        except Timeout:
            log.info("Waiting for another process to tokenise %s", source.name)
            return lock.acquire()


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise DataError(
            f"The token cache in {folder} can't be written ({failure.strerror}). "
            "Make room there, or move it with dataset.cache_dir or FOUNDRY_EXT_CACHE."
        ) from failure


def _build(source: Source, signature: object, encoder: Encoder, entry: Path) -> TokenFile:
    partial = entry.with_suffix(".partial")
    log.info("Tokenising %s into %s", source.name, entry)
    with _writing(entry.parent):
        shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
        partial.mkdir()
        try:
            count, digest = _write_tokens(source, encoder, partial / "tokens.bin")
            if not count:
                raise DataError(f"{source.name} holds no text: the corpus is empty.")
            with reading():
                if source.signature() != signature:
                    raise DataError(f"{source.name} changed while it was being read. Run again later.")
            meta = {"version": FORMAT_VERSION, "dtype": encoder.dtype.str, "tokens": count, "sha256": digest}
            (partial / "meta.json").write_text(json.dumps({**meta, "source": source.name}))
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return TokenFile(entry / "tokens.bin", encoder.dtype.str, count, digest)


def _write_tokens(source: Source, encoder: Encoder, path: Path) -> tuple[int, str]:
    count, digest = 0, hashlib.sha256()
    # `disable=None` draws only on a terminal.
    bar = tqdm(total=1.0, bar_format=_BAR_FORMAT, disable=None, leave=False, miniters=0)

    def report(share: float) -> None:
        bar.n = share

    with path.open("wb") as file, bar:
        with reading():
            for tokens in encoder.encode(source.documents(report), source.name):
                with _writing(path.parent.parent):
                    file.write(tokens.data)
                digest.update(tokens.data)
                count += len(tokens)
                bar.set_postfix_str(f"{count:,} tokens", refresh=False)
                bar.update(0)
        file.flush()
        os.fsync(file.fileno())
    return count, digest.hexdigest()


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
