"""Ends every rank soon after one fails or stops answering, and says which.

Composer's launcher stops the ranks of its own node only, and a rank that waits in an NCCL operation
notices nothing until the timeout. So the first error is posted in the process group's store, where each
rank also counts heartbeats, which the rank before it watches.
"""

import contextlib
import datetime
import itertools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import torch.distributed as dist

from foundry_ext.errors import FoundryExtError, TrainingError

_POLL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 4 * _POLL_SECONDS
# A rank that is about to meet the same fault gets this long to raise it in the ordinary way.
GRACE_SECONDS = 10.0
# Silence counts as a hang after this share of the timeout, since NCCL then aborts without naming a rank.
_SHARE_OF_TIMEOUT = 0.8
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", re.IGNORECASE)
_TIMED_OUT = re.compile(r"Timed out|timeout", re.IGNORECASE)
_RESTART = "Start the run again to continue it."
_ENDED = (
    "{} ended without reporting an error: it crashed or was killed. The launcher on its node has its exit "
    f"code; -9 comes from a scheduler, or from running out of memory. {_RESTART}"
)
_SILENT = (
    f"{{}} has stopped responding, and dist_timeout is {{:g}} s. Its process or machine is frozen. {_RESTART}"
)
_ABSENT = (
    f"{{}} did not reach an operation that the others wait at, within dist_timeout ({{:g}} s). {_RESTART}"
)
_run_numbers = itertools.count()


def operation_timeout(dist_timeout: float) -> float:
    """How long a collective may wait, so that the absent rank is found and named within `dist_timeout`."""
    return max(dist_timeout - _ROLL_CALL_SECONDS - 1, dist_timeout / 2)


@contextlib.contextmanager
def new_groups_time_out(seconds: float) -> Iterator[None]:
    """A mesh's groups get torch's default timeout, and gloo ignores any that is set afterwards."""
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    defaults.update(dict.fromkeys(before, datetime.timedelta(seconds=seconds)))
    try:
        yield
    finally:
        defaults.update(before)


@contextlib.contextmanager
def ending_together(timeout: float) -> Iterator[None]:
    """Share this rank's exception with the others, and end this process if it hangs because of theirs."""
    watch = _Watch(timeout)
    try:
        yield
        dist.barrier()  # Rank 0 hosts the store, so its leaving early would look like a failure.
    except Exception as error:
        absence = watch.explain_absence(error)
        detail = f" {error}" if isinstance(error, FoundryExtError) else f"\n{traceback.format_exc().rstrip()}"
        own = absence or f"Rank {dist.get_rank()} failed:{detail}"
        first = watch.post(own)
        if isinstance(error, FoundryExtError) or (first == own and not absence):
            raise
        raise TrainingError(first) from None
    finally:
        watch.left.set()


class _Watch:
    """Time is counted in polls, so that a job which was suspended as a whole doesn't blame a rank."""

    def __init__(self, timeout: float) -> None:
        store = dist.distributed_c10d._get_default_store()
        self._store = dist.PrefixStore(f"foundry_ext/{next(_run_numbers)}", store)
        self._rank, self._size, self._timeout = dist.get_rank(), dist.get_world_size(), timeout
        self._patience = max(timeout * _SHARE_OF_TIMEOUT, _ROLL_CALL_SECONDS) / _POLL_SECONDS
        self._unanswered = 0
        self.left = threading.Event()
        threading.Thread(target=self._watch_next_rank, name="watch-ranks", daemon=True).start()
        if self._rank:
            threading.Thread(target=self._watch_store, name="watch-store", daemon=True).start()

    def post(self, report: str) -> str:
        """The first report of any rank."""
        try:
            return self._store.compare_set("failure", "", report).decode()
        except dist.DistError:
            return report

    def explain_absence(self, error: Exception) -> str | None:
        """If the error only shows that other ranks are missing, say which."""
        from_backend = isinstance(error, dist.DistError) or "gloo" in str(error)
        is_gone, is_late = (bool(pattern.search(str(error))) for pattern in (_PEER_GONE, _TIMED_OUT))
        if isinstance(error, FoundryExtError) or not from_backend or not (is_gone or is_late):
            return None
        try:
            self._store.set(f"waiting/{self._rank}", "1")
            if self._store.check(["failure"]):
                return self._store.get("failure").decode()
            before = self._beats()
            time.sleep(_ROLL_CALL_SECONDS)
            absent = [rank for rank in range(self._size) if not self._store.check([f"waiting/{rank}"])]
            after = self._beats()
        except dist.DistError:
            return _ENDED.format("Rank 0")
        if silent := [rank for rank in absent if before[rank] == after[rank]]:
            return (_ENDED if is_gone else _SILENT).format(_named(silent), self._timeout)
        return _ABSENT.format(_named(absent), self._timeout) if absent else None

    def _beats(self) -> list[int]:
        return [self._store.add(f"beats/{rank}", 0) for rank in range(self._size)]

    def _watch_next_rank(self) -> None:
        following, last, unchanged = (self._rank + 1) % self._size, -1, 0
        silent = _SILENT.format(_named([following]), self._timeout)
        report, reported_for = None, 0.0
        while not self.left.wait(_POLL_SECONDS):
            try:
                self._store.add(f"beats/{self._rank}", 1)
                beats = self._store.add(f"beats/{following}", 0)
                last, unchanged = beats, (unchanged + 1) * (beats == last)
                if unchanged >= self._patience:
                    self.post(silent)
                if self._store.check(["failure"]):
                    report = self._store.get("failure").decode()
            except dist.DistError:
                report = report or _ENDED.format("Rank 0")
            self._unanswered = 0
            if report is not None:
                # No operation fails for a frozen rank. The others need only a moment to read the report.
                is_frozen = "has stopped responding" in report.partition("\n")[0]
                if reported_for >= (2 * _POLL_SECONDS if is_frozen else GRACE_SECONDS):
                    _exit(report)
                reported_for += _POLL_SECONDS

    def _watch_store(self) -> None:
        """If the store's host is frozen, the other thread is stuck in a call to it."""
        while not self.left.wait(_POLL_SECONDS):
            self._unanswered += 1
            if self._unanswered > self._patience:
                _exit(_SILENT.format("Rank 0", self._timeout))


def _named(ranks: list[int]) -> str:
    return f"Rank {ranks[0]}" + (f" (and {', '.join(map(str, ranks[1:]))})" if ranks[1:] else "")


def _exit(report: str) -> NoReturn:
    print(f"error: {report}", file=sys.stderr, flush=True)
    os._exit(1)  # The main thread is stuck in a collective, where no exception can reach it.
