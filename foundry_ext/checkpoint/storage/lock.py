"""Keep a second live process away from a run's folders."""

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

from foundry_ext.checkpoint.storage.stores import RemoteStore
from foundry_ext.errors import CheckpointError

log = logging.getLogger(__name__)

LOCK = ".lock"
_held: set[int] = set()


def _let_go_in_child() -> None:
    """A forked data worker would otherwise keep the lock after the run was killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_child)


class FolderLock:
    """The kernel's lock on a local folder. It ends with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        self.token = uuid.uuid4().hex
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            _held.add(self._descriptor)
            try:
                self._lock(folder)
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, _note(token=self.token))
                os.fsync(self._descriptor)
            except BaseException:
                self.release()
                raise
        except OSError as error:
            raise CheckpointError(
                f"Can't write to {folder}: {error.strerror}. "
                "Fix that, or choose another run_dir or save_folder."
            ) from error

    def _lock(self, folder: Path) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(str(folder), _parse(os.read(self._descriptor, 1000))) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            warnings.warn(
                f"{folder} can't be locked, so take care to start only one run on it.", stacklevel=2
            )

    def release(self) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            os.close(self._descriptor)


def sees_lock(folder: Path, token: str) -> bool:
    """Whether this process's `folder` is the one that was locked with `token`, perhaps on another machine."""
    deadline = time.monotonic() + 5  # A network file system may show a new file late.
    while True:
        try:
            os.listdir(folder)
            if _parse((folder / LOCK).read_bytes()).get("token") == token:
                return True
        except OSError:
            pass
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)


class Lease:
    """An object store has no locks, so the holder keeps rewriting a note, and a newcomer watches it.

    No clocks are compared: a note that stays the same for three beats is a dead process's.
    """

    BEAT_SECONDS = 10.0

    def __init__(self, store: RemoteStore) -> None:
        self._store = store
        self._token = uuid.uuid4().hex
        self._usurper: dict[str, Any] | None = None
        self._stop = threading.Event()
        self._wait_for_silence()
        self._store.write(LOCK, _note(token=self._token, beat=0))
        self._thread = threading.Thread(target=self._keep_beating, name="checkpoint-lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if another process has taken over, as one may when this one was frozen or cut off."""
        if self._usurper is not None:
            raise _in_use(self._store.uri(), self._usurper)

    def release(self) -> None:
        self._stop.set()
        self._thread.join()
        try:
            if self._read().get("token") == self._token:
                self._store.write(LOCK, b"{}")
        except CheckpointError as error:
            log.info("The next run will wait for this one's lease to lapse: %s", error)

    def _wait_for_silence(self) -> None:
        note = self._read()
        if note:
            log.info("%s was not released. Watching whether its last user is alive.", self._store.uri())
        deadline = time.monotonic() + 3 * self.BEAT_SECONDS
        while note and time.monotonic() < deadline:
            time.sleep(self.BEAT_SECONDS / 5)
            note, earlier = self._read(), note
            if note and note != earlier:
                raise _in_use(self._store.uri(), note)

    def _keep_beating(self) -> None:
        beat = 0
        while not self._stop.wait(self.BEAT_SECONDS):
            beat += 1
            try:
                note = self._read()
                if note and note.get("token") != self._token:
                    self._usurper = note
                    return
                self._store.write(LOCK, _note(token=self._token, beat=beat))
            except (CheckpointError, OSError) as error:
                log.info("Could not renew the lease: %s", error)

    def _read(self) -> dict[str, Any]:
        try:
            return _parse(self._store.read(LOCK))
        except FileNotFoundError:
            return {}


def _note(**fields: Any) -> bytes:
    return json.dumps({"pid": os.getpid(), "host": socket.gethostname(), **fields}).encode()


def _parse(content: bytes) -> dict[str, Any]:
    try:
        note = json.loads(content)
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}


def _in_use(where: str, note: dict[str, Any]) -> CheckpointError:
    holder = f" (process {note['pid']} on {note.get('host')})" if "pid" in note else ""
    return CheckpointError(
        f"Another run is using {where}{holder}. "
        "Stop it first, or choose another run_name, run_dir or save_folder."
    )
