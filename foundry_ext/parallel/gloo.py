"""What gloo, the backend on CPUs, does differently from NCCL."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil
import torch
import torch.distributed as dist
from torch import Tensor


def choose_interface() -> None:
    """Before a job on several nodes makes its groups: have gloo listen where the other nodes can reach it.

    It would take the hostname's address, which Debian and Ubuntu set to 127.0.1.1.
    """
    master = os.environ.get("MASTER_ADDR", "localhost")
    is_one_node = os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE")
    if "GLOO_SOCKET_IFNAME" in os.environ or is_one_node or master.startswith(("localhost", "127.", "::1")):
        return
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This sends nothing, and only looks the route up.
        own = probe.getsockname()[0]
    # The first node may know its own name as loopback. It then takes a network card, as NCCL does.
    takes_any = ipaddress.ip_address(own).is_loopback
    states = psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries if entry.family == family]
        is_card = (
            name in states and states[name].isup and not name.startswith(("lo", "docker", "virbr", "br-"))
        )
        if (is_card and addresses) if takes_any else own in addresses:
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


@contextlib.contextmanager
def connecting_quietly() -> Iterator[None]:
    """Surrounds the making of groups. From torch 2.8, gloo prints a line for each rank of each, from C++."""
    stdout = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def reduce_scatter_averages(device: torch.device) -> bool:
    """Whether the backend averages when FSDP2 asks it to. All ranks must call this.

    torch 2.7's gloo sums without saying so, which clipping and Adam would hide. Newer ones average.
    """
    result = torch.empty(1, device=device)
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    reduce_scatter(result, torch.ones(dist.get_world_size(), device=device), op=dist.ReduceOp.AVG)
    return result.item() < 1.5


def complete_sum(shards: int, replicas: dist.ProcessGroup, gradients: Tensor) -> None:
    """An FSDP2 all-reduce hook for a gloo that can't average. It leaves the sum over all data ranks."""
    if gradients.dtype not in (torch.float32, torch.bfloat16):
        gradients.mul_(shards)  # For other types FSDP2 divides by itself, and asks only for a sum.
    if replicas.size() > 1:
        dist.all_reduce(gradients, group=replicas)


def sum_each_gradient(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP communication hook whose sums don't depend on how the gradients are bucketed.

    The order in which ranks are added depends on a value's place in the message, and DDP regroups its
    buckets after a process's first step. A resumed run would round differently from an unbroken one.
    """
    sums = [dist.all_reduce(part, group=group, async_op=True).get_future() for part in bucket.gradients()]

    def finish(done: torch.futures.Future[list[torch.futures.Future[Tensor]]]) -> Tensor:
        done.wait()  # raises if a rank has gone
        return bucket.buffer()

    return torch.futures.collect_all(sums).then(finish)
