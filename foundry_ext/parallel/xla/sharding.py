"""Which mesh axes each tensor is split over on XLA. Pure functions: nothing here touches a device."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foundry_ext.config.layout import BATCH_AXES, Layout
from foundry_ext.models.structure import split_style

AXES = (*BATCH_AXES, "tensor")
PartitionSpec = tuple[str | tuple[str, ...] | None, ...]


def batch_spec(ndim: int) -> PartitionSpec:
    return (BATCH_AXES, *[None] * (ndim - 1))


def tensor_dim(name: str, plan: Mapping[str, str], is_embedding: bool = False) -> int | None:
    """The dimension of a block's parameter that tensor parallelism splits, if any."""
    module, _, kind = name.replace(".base_layer", "").rpartition(".")
    style = split_style(module, plan)
    if style == "colwise":
        return 1 if is_embedding else 0
    return 1 if style == "rowwise" and kind == "weight" else None


def parameter_spec(shape: Sequence[int], split_dim: int | None, layout: Layout) -> PartitionSpec:
    """`tensor` takes `split_dim`, and `shard` the first of the other dimensions that it divides."""
    spec: list[str | None] = [None] * len(shape)
    if split_dim is not None and layout.tensor > 1 and shape[split_dim] % layout.tensor == 0:
        spec[split_dim] = "tensor"
    free = (dim for dim, size in enumerate(shape) if spec[dim] is None and size % layout.shard == 0)
    if layout.shard > 1 and (dim := next(free, None)) is not None:
        spec[dim] = "shard"
    return tuple(spec)


def state_spec(
    shape: Sequence[int], parameter_shape: Sequence[int], spec: PartitionSpec, layout: Layout
) -> PartitionSpec:
    """Optimizer state is sharded like its parameter; a factored moment is sharded by itself."""
    return spec if tuple(shape) == tuple(parameter_shape) else parameter_spec(shape, None, layout)


def loss_axes(rows: int, length: int, vocabulary: int, layout: Layout) -> dict[str, tuple[str, ...] | None]:
    """The axes that split the loss's batch (b) and vocabulary (v).

    The devices along `shard` must gather either the head or each other's hidden states, and then reduce
    its gradient. Both are as wide as the model, so the one with fewer rows is sent.
    """
    tokens = rows * length // layout.replicate
    by_vocabulary = tokens < vocabulary // layout.tensor and vocabulary % (layout.shard * layout.tensor) == 0
    if by_vocabulary:
        return {"b": ("replicate",) if rows % layout.replicate == 0 else None, "v": ("tensor", "shard")}
    return {
        "b": BATCH_AXES if rows % layout.data_size == 0 else None,
        "v": ("tensor",) if vocabulary % layout.tensor == 0 else None,
    }


def hosts_feeding_slices(layout: Layout, hosts: int) -> int:
    """How many different slices of the batch the hosts load.

    torch_xla takes a host's slice only when every device gets different rows. Under tensor parallelism
    each host therefore loads the whole batch, and sends its own devices their part.
    """
    return hosts if layout.tensor == 1 else 1


def rows_of_devices(rows: Tensor, mesh_order: Sequence[int], devices: Sequence[int]) -> Tensor:
    """From the whole batch's rows, those of the host that has `devices`, in the order that it loaded them.

    A host deals its rows out to its devices in turn. The mesh follows the wiring, so they aren't adjacent.
    """
    by_device = dict(zip(mesh_order, rows.chunk(len(mesh_order)), strict=True))
    return torch.cat([by_device[device] for device in devices])


def cpu_device_count(sizes: Sequence[int]) -> int:
    """How many CPU devices stand in for a TPU: four, unless the layout needs another number."""
    fixed = math.prod(max(size, 1) for size in sizes)
    return 4 if -1 in sizes and 4 % fixed == 0 else fixed


def tpu_name(accelerator_type: str) -> str:
    """From Cloud TPU's name for a slice, such as v5litepod-8."""
    return "TPU " + accelerator_type.rpartition("-")[0].replace("litepod", "e")
