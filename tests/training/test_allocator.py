import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc only")

# In a new process, since the tuning is for good. Prints what stays resident of a freed 64 MB block.
PROGRAM = """
import resource, sys
from foundry_ext.training.allocator import tune_allocator

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_AS, (2**40, 2**40))
start = resident()
tuned = tune_allocator()
reserved = resident() - start
block = b"x" * 2**26
del block
huge = any(line.startswith("VmFlags") and " hg" in line for line in open("/proc/self/smaps"))
print(tuned, reserved < 2**24, resident() - start >= 2**25, huge)
"""


def run(*arguments, **environment):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    output = subprocess.check_output(command, env={**os.environ, **environment}, text=True)
    return dict(
        zip(["tuned", "costs_nothing", "kept", "huge"], map("True".__eq__, output.split()), strict=True)
    )


def test_freed_memory_is_kept_and_the_reserve_takes_none():
    result = run()
    assert result["tuned"] and result["costs_nothing"] and result["kept"]


def test_no_address_space_is_reserved_under_a_limit():
    result = run("limited")
    assert result["kept"] and not result["huge"]


def test_the_users_own_malloc_settings_win():
    result = run(MALLOC_MMAP_THRESHOLD_="131072")
    assert not result["tuned"] and not result["kept"]
