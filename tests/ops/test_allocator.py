"""Each case has a process of its own, since the allocator stays installed."""

import multiprocessing
import random
import resource
import sys
from pathlib import Path

import pytest
import torch

from foundry_ext.ops.allocator import keeping_freed_memory
from tests.support.processes import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="used only on Linux")]

MB = 2**20


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def growth(address_limit):
    """Resident memory beyond the start: at first, after a large tensor has gone, and at the end."""
    if address_limit:
        resource.setrlimit(resource.RLIMIT_AS, (address_limit, address_limit))
    torch.ones(MB)
    with keeping_freed_memory():
        start = resident()
        torch.ones(128 * MB, dtype=torch.uint8)
        kept = resident() - start
    return kept, resident() - start


def test_freed_memory_is_kept_until_the_end():
    ((kept, at_the_end),) = run_ranks(growth, 1, None)
    assert kept > 120 * MB and at_the_end < 16 * MB


def test_no_address_space_is_reserved_under_a_limit():
    ((kept, _),) = run_ranks(growth, 1, 2**40)
    assert kept < 16 * MB


def churn():
    """Whether live tensors ever overlap or change, and the span of memory that they used."""
    rng, live, addresses = random.Random(0), {}, []
    with keeping_freed_memory():
        for number in range(2000):
            live[number] = torch.full((rng.randint(2**15, 2**18),), number, dtype=torch.int32)
            addresses.append(live[number].data_ptr())
            if len(live) > 20:
                value = rng.choice(list(live))
                assert (live.pop(value) == value).all()
    assert all((tensor == value).all() for value, tensor in live.items())  # released pages held none
    assert all(address % 64 == 0 for address in addresses)
    return max(addresses) - min(addresses)


def test_tensors_keep_their_values_and_holes_are_reused():
    assert run_ranks(churn, 1)[0] < 30 * MB


def sum_in_a_forked_worker():
    with keeping_freed_memory():
        tensor = torch.ones(MB)
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(int((tensor + tensor).sum()) // MB)
        )
        worker.start()
        worker.join()
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**50)
    return worker.exitcode


def test_a_loader_can_fork_and_an_impossible_size_is_still_an_error():
    assert run_ranks(sum_in_a_forked_worker, 1) == [2]
