"""Keep a second live process away from a run's folders."""

import contextlib
import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from foundry_ext import storage
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.parallel.ranks import Ranks

log = logging.getLogger(__name__)

LOCK = ".lock"
Holder = dict[str, str | int]  # what the file says of the process that has it


@contextlib.contextmanager
def locked(run_dir: Path, store: Store, must_be_shared: bool, ranks: Ranks) -> Iterator["Lease | None"]:
    """Every rank enters. The first holds the run folder and the save folder, and gets a bucket's lease."""
    token = ranks.broadcast(uuid.uuid4().hex)

    def take() -> Lease | None:
        held.callback(lock_folder(run_dir, token).release)
        if store.is_remote:
            lease = Lease(store)
            held.callback(lease.release)
            return lease
        if store.root.resolve() != run_dir.resolve():
            held.callback(lock_folder(store.root, token).release)
        return None

    with contextlib.ExitStack() as held:
        lease = ranks.each(take if ranks.is_first else lambda: None)
        if must_be_shared and not store.is_remote:
            seen = ranks.gather(ranks.is_first or _sees_lock(store.root, token))
            if not all(seen):
                raise ConfigError(
                    f"Rank {seen.index(False)} doesn't share the folder {store.uri()} with rank 0, so no "
                    "checkpoint there would be whole. Set save_folder to a shared disk, or to s3:// or gs://."
                )
        yield lease


def lock_folder(folder: Path, token: str) -> FileLock:
    """The kernel's lock, which ends with the process. filelock keeps it from forked loader workers."""
    path, holder = folder / LOCK, _holder(token=token)

    def record_holder(descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, holder)
        os.fsync(descriptor)

    lock = FileLock(path, thread_local=False, fallback_to_soft=False, on_acquired=record_holder)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise _in_use(str(folder), _parse(path.read_bytes())) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise CheckpointError(
                f"Can't write to {folder}: {error.strerror}. "
                "Fix that, or choose another run_dir or save_folder."
            ) from error
        warnings.warn(f"{folder} can't be locked, so take care to start only one run on it.", stacklevel=2)
        path.write_bytes(holder)
    return lock


def _sees_lock(folder: Path, token: str) -> bool:
    """Whether this process's `folder` is the one that was locked with `token`, perhaps on another machine."""
    deadline = time.monotonic() + 5  # A network file system may show a new file late.
    while True:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # refreshes NFS's cache of the folder
            if _parse((folder / LOCK).read_bytes()).get("token") == token:
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)


class Lease:
    """An object store has no locks, so the holder rewrites `.lock` as a heartbeat, which others watch.

    No clocks are compared: if the file stays the same for three heartbeats, its holder is dead. Each
    write names the version that it replaces, so of two processes that start together only one succeeds.
    """

    HEARTBEAT_SECONDS = 10.0

    def __init__(self, store: Store) -> None:
        self._store, self._file = store, store.uri(LOCK)
        self._token = uuid.uuid4().hex
        self._new_holder: Holder | None = None
        self._stop = threading.Event()
        if not storage.replace(self._file, _holder(token=self._token, beat=0), self._wait_for_expiry()):
            holder, _ = self._read()
            if holder.get("token") != self._token:  # It is ours if the client retried a write that arrived.
                raise _in_use(store.uri(), holder)
        self._thread = threading.Thread(target=self._renew, name="checkpoint-lease", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if another process has taken over, as one may when this one was frozen or cut off."""
        if self._new_holder is not None:
            raise _in_use(self._store.uri(), self._new_holder)

    def release(self) -> None:
        self._stop.set()
        self._thread.join()
        try:
            holder, version = self._read(patient=False)
            if holder.get("token") == self._token:
                storage.replace(self._file, b"{}", version, patient=False)
        except CheckpointError as error:
            log.info("The next run will wait for this one's lease to lapse: %s", error)

    def _wait_for_expiry(self) -> str | None:
        """The version of the file, once it is free."""
        holder, version = self._read()
        if holder:
            log.info("%s was not released. Watching whether its last user is alive.", self._store.uri())
        deadline = time.monotonic() + 3 * self.HEARTBEAT_SECONDS
        while holder and time.monotonic() < deadline:
            time.sleep(self.HEARTBEAT_SECONDS / 5)
            earlier, (holder, version) = holder, self._read()
            if holder and holder != earlier:
                raise _in_use(self._store.uri(), holder)
        return version

    def _renew(self) -> None:
        beat = 0
        while not self._stop.wait(self.HEARTBEAT_SECONDS):
            beat += 1
            try:  # An outage isn't waited out here, since the next beat tries again.
                holder, version = self._read(patient=False)
                if holder and holder.get("token") != self._token:
                    self._new_holder = holder
                    return
                storage.replace(self._file, _holder(token=self._token, beat=beat), version, patient=False)
            except (CheckpointError, OSError) as error:
                log.info("Could not renew the lease: %s", error)

    def _read(self, patient: bool = True) -> tuple[Holder, str | None]:
        try:
            content, version = storage.read_versioned(self._file, patient)
        except FileNotFoundError:
            return {}, None
        return _parse(content), version


def _holder(**fields: str | int) -> bytes:
    return json.dumps({"pid": os.getpid(), "host": socket.gethostname(), **fields}).encode()


def _parse(content: bytes) -> Holder:
    try:
        holder = json.loads(content)
    except ValueError:
        return {}
    return holder if isinstance(holder, dict) else {}


def _in_use(where: str, holder: Holder) -> CheckpointError:
    who = f" (process {holder['pid']} on {holder.get('host')})" if "pid" in holder else ""
    return CheckpointError(
        f"Another run is using {where}{who}. "
        "Stop it first, or choose another run_name, run_dir or save_folder."
    )
