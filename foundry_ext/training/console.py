"""Keep a run going when its console fails: a full disk, a closed pipe or a terminal that has gone."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO


class _Forgiving:
    """Drops what can't be written, and tries again the next time, since a disk may be cleared."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextlib.contextmanager
def forgiving_console() -> Iterator[None]:
    streams = {name: stream for name in ("stdout", "stderr") if (stream := getattr(sys, name))}
    for name, stream in streams.items():
        setattr(sys, name, _Forgiving(stream))
    try:
        yield
    finally:
        for name, stream in streams.items():
            setattr(sys, name, stream)
            try:
                stream.flush()
            except OSError:  # Python flushes again as it exits, and would change the exit status to 120.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())
