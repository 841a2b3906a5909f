"""Progress through an evaluation, on standard error, so that standard output holds only results."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from composer.utils import dist
from tqdm import tqdm

from foundry_ext import quantities

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10


def with_progress(batches: Iterable[Item], count: int, activity: str) -> Iterator[Item]:
    """A bar on a terminal, and an occasional line elsewhere. Only the first rank prints."""
    if dist.get_global_rank() != 0:
        yield from batches
    elif sys.stderr.isatty():
        yield from tqdm(batches, desc=activity, total=count, unit="batch", leave=False)
    else:
        start = last_line = time.monotonic()
        for done, batch in enumerate(batches, start=1):
            yield batch
            now = time.monotonic()
            if now - last_line >= _SECONDS_BETWEEN_LINES and done < count:
                left = quantities.duration((now - start) / done * (count - done))
                print(f"{activity}: batch {done}/{count}  {left} left", file=sys.stderr, flush=True)
                last_line = now
