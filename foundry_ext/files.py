"""The cache folder, and writes that a kill can't leave half done."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def cache_folder(name: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return root.expanduser().absolute() / "foundry_ext" / name


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, even after a power cut. Its permissions are kept."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
