"""Two nodes, each in a network namespace of its own, where the hostname leads to no other node."""

import ctypes
import datetime
import os
import shutil
import subprocess
import time

import pytest
import torch

from foundry_ext.parallel import gloo
from foundry_ext.parallel.ranks import Ranks
from tests.support.processes import run_ranks

CLONE_NEWNET = 0x40000000


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)
    return path


def join(folder):
    rank = int(os.environ["RANK"])
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        return None
    if rank == 1:
        (folder / "peer").symlink_to(f"/proc/{os.getpid()}")
        wait_for(folder / "wired")
        ip("link add decoy type veth peer name other", "addr add 10.8.0.1/24 dev decoy", "link set decoy up")
    else:
        ip(f"link add wire0 type veth peer name wire1 netns {wait_for(folder / 'peer').resolve().name}")
        (folder / "wired").touch()
    ip("link set lo up", f"addr add 10.9.0.{rank + 1}/24 dev wire{rank}", f"link set wire{rank} up")
    (folder / f"up{rank}").touch()
    wait_for(folder / f"up{1 - rank}")
    timeout = datetime.timedelta(seconds=60)
    store = torch.distributed.FileStore(str(folder / "store"), 2)

    # To the first node its own name means 127.0.1.1, as on Debian. This spelling needs no name server.
    os.environ.update(MASTER_ADDR="10.9.0.1" if rank else "0x7f000101", LOCAL_WORLD_SIZE="1")
    del os.environ["GLOO_SOCKET_IFNAME"]
    gloo.choose_interface()
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    return Ranks(timeout=60).gather(os.environ["GLOO_SOCKET_IFNAME"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip"), reason="needs iproute2")
def test_gloo_listens_on_the_interface_that_reaches_the_first_node(tmp_path):
    results = run_ranks(join, 2, tmp_path, timeout=120)
    if results == [None, None]:
        pytest.skip("may not make a network namespace")
    assert results == [["wire0", "wire1"]] * 2
