"""A pod's hosts: they agree on batches, checkpoints and stopping over gloo, away from the XLA program."""

import os
import zlib
from collections.abc import Mapping, Sequence

import torch
import torch_xla.runtime as xr
from composer.devices import Device
from composer.utils import dist
from torch_xla._internal import tpu

from foundry_ext.errors import ConfigError, DataError
from foundry_ext.parallel import gloo

_PORT = "29500"


def pod_environment(tpu_env: Mapping[str, str], addresses: Sequence[str]) -> dict[str, str]:
    """What a launcher would set, from the TPU's own settings and the addresses of this slice's hosts."""
    slices, slice_id = int(tpu_env.get("MEGASCALE_NUM_SLICES", 1)), int(tpu_env.get("MEGASCALE_SLICE_ID", 0))
    rank = str(slice_id * len(addresses) + int(tpu_env["WORKER_ID"]))
    first = tpu_env["MEGASCALE_COORDINATOR_ADDRESS"].partition(":")[0] if slices > 1 else addresses[0]
    return {
        "WORLD_SIZE": str(slices * len(addresses)),
        "RANK": rank,
        "NODE_RANK": rank,
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": first,
        "MASTER_PORT": _PORT,
    }


def join_hosts(host: Device, timeout: float) -> None:
    if xr.process_count() > 1 and dist.get_world_size() == 1:
        multislice = {name: value for name, value in os.environ.items() if name.startswith("MEGASCALE_")}
        os.environ.update(pod_environment({**tpu.get_tpu_env(), **multislice}, tpu.get_worker_ips()))
    if dist.get_world_size() != xr.process_count():
        raise ConfigError(
            f"XLA sees {xr.process_count()} host(s) and the launcher {dist.get_world_size()}. Run "
            "`foundry-ext train` once on each host of the pod, with no launcher."
        )
    if dist.get_world_size() > 1:
        gloo.choose_interface()
        with gloo.connecting_quietly():
            dist.initialize_dist(host, timeout)


def check_host_batches(shapes: Sequence[Sequence[int]], local_devices: int) -> None:
    """Hosts that load different rows must trace the same program, and give each of their chips a share."""
    digest = zlib.crc32(repr([tuple(shape) for shape in shapes]).encode())
    extremes = torch.tensor([digest, -digest])
    dist.all_reduce(extremes, "MAX")
    remedy = "Have the loader pad every batch to max_seq_len and set drop_last: true, or use one of ours."
    if extremes.sum():
        raise DataError(f"The pod's hosts have batches of different shapes (here {list(shapes)}). {remedy}")
    for rows in (shape[0] for shape in shapes if shape and shape[0] % local_devices):
        raise DataError(
            f"A batch of {rows} rows can't be split between a host's {local_devices} chips. {remedy}"
        )
