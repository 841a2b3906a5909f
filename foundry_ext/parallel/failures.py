"""Ends every rank soon after one fails, with that rank's error.

Composer's launcher stops the ranks of its own node only, and a rank that waits in an NCCL operation
notices nothing until the timeout. So the first error is posted in the process group's store.
"""

import contextlib
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from foundry_ext.errors import FoundryExtError, TrainingError

_POLL_SECONDS = 0.5
# A rank that is about to meet the same fault gets this long to raise it in the ordinary way.
GRACE_SECONDS = 10.0
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", re.IGNORECASE)
_LOST_CONTACT = (
    "Another rank ended without reporting an error. The launcher on its node names it; exit code -9 "
    "usually means that the machine ran out of memory. Start the run again to continue it."
)
_run_numbers = itertools.count()


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Share this rank's exception with the others, and end this process if it hangs after theirs."""
    store = dist.distributed_c10d._get_default_store()
    key = f"foundry_ext/failure/{next(_run_numbers)}"
    left = threading.Event()
    threading.Thread(target=_watch, args=(store, key, left), name="watch-ranks", daemon=True).start()
    try:
        yield
        dist.barrier()  # Rank 0 hosts the store, so its leaving early would look like a failure.
    except Exception as error:
        own = _report(error)
        first = _post(store, key, own)
        if isinstance(error, FoundryExtError) or first == own != _LOST_CONTACT:
            raise
        raise TrainingError(first) from None
    finally:
        left.set()


def _report(error: Exception) -> str:
    if isinstance(error, FoundryExtError):
        return f"Rank {dist.get_rank()} failed: {error}"
    from_backend = isinstance(error, dist.DistError) or "gloo" in str(error)
    if from_backend and _PEER_GONE.search(str(error)):
        return _LOST_CONTACT
    return f"Rank {dist.get_rank()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"


def _post(store: dist.Store, key: str, report: str) -> str:
    """The first report of any rank."""
    try:
        return store.compare_set(key, "", report).decode()
    except dist.DistError:
        return report


def _watch(store: Any, key: str, left: threading.Event) -> None:
    report = None
    while report is None and not left.wait(_POLL_SECONDS):
        try:
            report = store.get(key).decode() if store.check([key]) else None
        except dist.DistError:
            report = _LOST_CONTACT
    if not left.wait(GRACE_SECONDS):
        print(f"error: {report}", file=sys.stderr, flush=True)
        os._exit(1)  # The main thread is stuck in a collective, where no exception can reach it.
