"""One SPMD program over a TPU's chips, a pod's, or XLA's CPU devices."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from composer.core import Batch
from composer.models import ComposerModel
from composer.utils import dist
from torch import Tensor, nn
from torch.utils import _pytree
from torch_xla._internal import tpu

from foundry_ext.attention.xla import mark_sharding
from foundry_ext.config import ParallelismConfig, RunConfig
from foundry_ext.config.layout import Layout
from foundry_ext.config.placement import Placement
from foundry_ext.errors import ConfigError
from foundry_ext.files import cache_folder
from foundry_ext.models.description import describe
from foundry_ext.models.experts import loop_over_experts
from foundry_ext.models.output import HeadOutput
from foundry_ext.models.weights import Weights
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.ops.loss.terms import Partition
from foundry_ext.optim.base import HostCountedOptimizer
from foundry_ext.optim.whole_matrices import WholeMatrices
from foundry_ext.parallel.devices import HostDevice
from foundry_ext.parallel.failures import operation_timeout
from foundry_ext.parallel.recompute import recompute_in_backward
from foundry_ext.parallel.runtime import Microbatches, Runtime, Scalar, local_gradients, step_seed
from foundry_ext.parallel.xla import attached_generation, has_tpu, libtpu_init_args
from foundry_ext.parallel.xla import sharding as xla_sharding
from foundry_ext.parallel.xla.hosts import check_host_batches, join_hosts
from foundry_ext.parallel.xla.precision import set_matmul_precision
from foundry_ext.parallel.xla.recompute import xla_checkpoint
from foundry_ext.parallel.xla.replay import place_scalars
from foundry_ext.parallel.xla.sharding import PartitionSpec
from foundry_ext.parallel.xla.topology import device_order
from foundry_ext.parallel.xla.update import step_where
from foundry_ext.parallel.xla.whole_matrices import MatricesOverMesh

log = logging.getLogger(__name__)


class XlaRuntime(Runtime):
    """Marks how parameters, gradients, optimizer state and inputs lie on the mesh; XLA does the rest."""

    ranks_take_own_batches = False
    reads_late = True
    traces = True

    def __init__(self, config: RunConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        count = self.layout.devices
        if not config.parallelism.reshard_after_forward:
            log.warning("parallelism.reshard_after_forward has no effect on XLA, whose compiler decides.")
        self.device = torch_xla.device()
        self.composer_device = HostDevice(self._place_batch)
        join_hosts(self.composer_device, operation_timeout(config.dist_timeout))
        self.data_size = xla_sharding.hosts_feeding_slices(self.layout, xr.process_count())
        self.data_rank = xr.process_index() % self.data_size
        shape = (self.layout.replicate, self.layout.shard, self.layout.tensor)
        order = device_order(_chips(), shape) if has_tpu() else range(count)
        self.mesh = xs.Mesh(np.array(order), shape, xla_sharding.AXES)
        xs.set_global_mesh(self.mesh)
        set_matmul_precision(self.precision == "fp32", for_tpu=has_tpu())
        self._specs: dict[Tensor, PartitionSpec] = {}
        self._state_is_sharded = False
        self.keeps_update_whole = False  # while it is being recorded

    def device_name(self) -> str:
        # xla_device_kind fails under SPMD, so the name comes from where torch_xla learns its own version.
        return xla_sharding.tpu_name(tpu.get_tpu_env()["ACCELERATOR_TYPE"]) if has_tpu() else "XLA CPU"

    def supervise(self) -> contextlib.AbstractContextManager[None]:
        if not has_tpu():
            log.info("No TPU found: running the same program on %d XLA CPU devices.", self.layout.devices)
        return super().supervise()

    def materialise(self, model: nn.Module, module: nn.Module) -> None:
        weights = describe(model).weights or Weights()
        weights.fill(module, self.device)  # `module.to` would untie shared parameters

    def recompute_block(self, block: nn.Module) -> None:
        recompute_in_backward(block, functools.partial(xla_checkpoint, block))

    def shard_block(self, model: nn.Module, block: nn.Module) -> None:
        plan = describe(model).tensor_plan
        for name, parameter in block.named_parameters():
            is_embedding = isinstance(block.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            self._shard(parameter, xla_sharding.tensor_dim(name, plan, is_embedding))
        for layer in block.modules():
            if type(layer) is nn.Linear:
                layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]
        block.register_forward_hook(self._shard_output)
        xs.xla_sharding.apply_backward_optimization_barrier(block)

    def shard_rest(self, model: nn.Module) -> None:
        loop_over_experts(model)  # XLA has no grouped matrix product
        for wrapper in model.modules():
            if isinstance(wrapper, HuggingFaceModelWithZLoss):
                wrapper.loss_partition = functools.partial(_partition_loss, self.mesh, self.layout)
        for parameter in model.parameters():
            self._shard(parameter, 0 if parameter.ndim > 1 else None)  # embeddings and heads, by vocabulary
        self.run_traced()

    def run_traced(self) -> None:
        torch_xla.sync()

    def _shard(self, parameter: nn.Parameter, split_dim: int | None) -> None:
        if parameter in self._specs:
            return
        spec = self._specs[parameter] = xla_sharding.parameter_spec(parameter.shape, split_dim, self.layout)
        self._mark(parameter, spec)
        if parameter.requires_grad:
            # Gradients would otherwise stay whole on every device, even under torch_xla's FSDP wrapper.
            parameter.register_post_accumulate_grad_hook(lambda owner: self._mark(owner.grad, spec))

    def _mark(self, tensor: Tensor | None, spec: PartitionSpec) -> None:
        if tensor is not None and any(spec):
            mark_sharding(tensor, self.mesh, spec)

    def _shard_output(self, block: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if self._splits_by_row(len(hidden)):
            spec = xla_sharding.batch_spec(hidden.ndim)
            self._mark(hidden, spec)
            if hidden.requires_grad:
                hidden.register_hook(lambda gradient: _marked(gradient, self.mesh, spec))

    def _splits_by_row(self, rows: int) -> bool:
        return self.layout.data_size > 1 and rows % self.layout.data_size == 0

    def whole_matrices(self) -> WholeMatrices:
        return MatricesOverMesh(
            lambda tensor, spec: _marked(tensor, self.mesh, spec),
            self._specs,
            self.layout.devices,
            self.matrix_dtype,
        )

    def shard_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            for value in state.values():
                if isinstance(value, Tensor) and value.device.type == "xla":
                    spec = self._specs[parameter]
                    self._mark(
                        value, xla_sharding.state_spec(value.shape, parameter.shape, spec, self.layout)
                    )
        self._state_is_sharded = bool(optimizer.state)

    def _place_batch(self, batch: Batch) -> Batch:
        def place(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0 or not self._splits_by_row(len(tensor) * self.data_size):
                return tensor.to(self.device)
            if tensor.ndim == 1:  # ShardingSpec fails on a vector, when the mesh has further axes.
                return place(tensor[:, None]).squeeze(1)
            spec = xs.ShardingSpec(
                self.mesh, xla_sharding.batch_spec(tensor.ndim), minibatch=self.data_size > 1
            )
            return xm.send_cpu_data_to_device(tensor.contiguous(), self.device, spec)[0]

        # Lists, such as an in-context task's answer positions, are for metrics and stay on the host.
        leaves, structure = _pytree.tree_flatten(
            batch, is_leaf=lambda node: node is not batch and isinstance(node, list)
        )
        self._check_hosts(leaves)
        placed = [place(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return _pytree.tree_unflatten(placed, structure)

    def _check_hosts(self, leaves: Sequence[object]) -> None:
        if self.data_size > 1:
            shapes = [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)]
            check_host_batches(shapes, self.devices_per_slice)

    def seed_step(self, seed: int, step: int) -> None:
        super().seed_step(seed, step)
        xm.set_rng_state(step_seed(seed, step, self.random_stream))

    def sum_over_data(self, counts: Sequence[float]) -> list[float]:
        if self.data_size == 1:
            return list(counts)
        total = torch.tensor(counts, dtype=torch.float64)
        dist.all_reduce(total)
        return total.tolist()

    def loss_sizes(self, sizes: Sequence[float]) -> Sequence[float]:
        return self.sum_over_data(sizes)  # on a pod, one program takes the rows that all the hosts loaded

    def scalar(self, value: float) -> Tensor:
        return place_scalars(torch.tensor([value], dtype=torch.float32))[0]

    def forward_backward(self, model: nn.Module, microbatches: Microbatches) -> None:
        seed = xm.get_rng_state()
        for index in range(len(microbatches.batches)):
            microbatches.run(index)  # ReplayedStep launches it
            seed = (7012063 * seed + 1012031) % 2**64  # as a sync would, which a replay does without
            xm.set_rng_state(seed)

    def gradient_norm(self, model: nn.Module) -> Tensor:
        squares = [gradient.float().square().sum() for gradient in local_gradients(model)]
        norm = torch.stack(squares).sum().sqrt()
        # The norm gets a program of its own. Left in the graph, it gives two clipped gradients of one shape
        # the same hash, and a callback that reads them one by one gets the first one's values for both.
        if not self.keeps_update_whole:
            self.run_traced()
        return norm

    def global_totals(
        self, totals: Mapping[str, Tensor], norm: Tensor
    ) -> tuple[Mapping[str, Tensor], Tensor]:
        return totals, norm  # One program has seen the global batch, and the device decides the update.

    def scale_gradients(self, model: nn.Module, factor: Scalar) -> None:
        on_device = factor if isinstance(factor, Tensor) else self.scalar(factor)
        for gradient in local_gradients(model):
            gradient.copy_(gradient * on_device)  # quicker to trace than mul_

    def update_if(
        self, accepted: Tensor | bool, prepare: Callable[[], None], optimizer: torch.optim.Optimizer
    ) -> Callable[[], None]:
        prepare()
        accepted = torch.as_tensor(accepted, device=self.device)
        if isinstance(optimizer, HostCountedOptimizer):
            undo_plan = self.plan_update(optimizer)
            step_where(accepted, optimizer)
            return undo_plan
        restore_host_state = step_where(accepted, optimizer)
        if not self._state_is_sharded:
            self.shard_optimizer_state(optimizer)

        def undo() -> None:
            restore_host_state()
            self._state_is_sharded = False  # If this was the first step, the next one makes the state anew.

        return undo

    def plan_update(self, optimizer: HostCountedOptimizer) -> Callable[[], None]:
        """Do the host's part of the optimizer's next step, and return what undoes it."""
        before = {parameter: dict(state) for parameter, state in optimizer.state.items() if state}
        optimizer.plan_step()
        new = [state for parameter, state in optimizer.state.items() if state and parameter not in before]
        if new:  # Made by a program of its own, it leaves the first update the same as all later ones.
            self.shard_optimizer_state(optimizer)
            moments = [value for state in new for value in state.values() if value.is_xla]
            torch_xla._XLAC._xla_sync_multi(moments, [], wait=False)

        def undo() -> None:
            optimizer.state.clear()
            optimizer.state.update(before)

        return undo

    def start_reading(self, values: Sequence[Scalar]) -> Callable[[], list[float]]:
        results = _run([torch.as_tensor(value, device=self.device) for value in values])
        return lambda: results.cpu().tolist()

    def read_rows(self, tensor: Tensor) -> Tensor:
        # Reading a sharded tensor compiles a program to gather it, every time.
        mark_sharding(tensor, self.mesh, (None,) * tensor.ndim)
        torch_xla.sync()
        if self.data_size == 1:
            return tensor.cpu()
        local = [_device_number(name) for name in torch_xla._XLAC._xla_get_runtime_devices()]
        return xla_sharding.rows_of_devices(tensor.cpu(), self.mesh.device_ids.tolist(), local)

    def evaluate(self, model: ComposerModel, batch: Batch) -> object:
        # Composer drops a DistributedSampler's repeated row from the placed batch, on some hosts only.
        self._check_hosts(_pytree.tree_leaves(batch))
        outputs = super().evaluate(model, batch)
        if isinstance(outputs, HeadOutput):
            names = [name for name, value in outputs.items() if value.ndim == 0]
            outputs.update(zip(names, _run([outputs[name] for name in names]).cpu(), strict=True))
            return outputs
        torch_xla.sync()
        return outputs.cpu() if isinstance(outputs, Tensor) else outputs


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """nn.Linear merges batch and time. On a TPU that is a copy, unless the length is a multiple of 16."""
    if inputs.ndim != 3:
        return nn.Linear.forward(layer, inputs)
    dtype = torch.get_autocast_dtype("xla") if torch.is_autocast_enabled("xla") else layer.weight.dtype
    outputs = torch.einsum("btd,fd->btf", inputs.to(dtype), layer.weight.to(dtype))
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


def _marked(tensor: Tensor, mesh: xs.Mesh, spec: PartitionSpec) -> Tensor:
    """A copy that lies as `spec` says. Marking `tensor` itself would move its data, if it has any yet."""
    return mark_sharding(tensor * 1, mesh, spec)


def _partition_loss(mesh: xs.Mesh, layout: Layout, rows: int, length: int, vocabulary: int) -> Partition:
    if layout.devices == 1:
        return Partition()
    axes = xla_sharding.loss_axes(rows, length, vocabulary, layout)
    return Partition(layout.devices, lambda tensor, dims: _marked(tensor, mesh, tuple(map(axes.get, dims))))


def _chips() -> list[tuple[int, Sequence[int]]]:
    """Each device's slice and coordinates, in the order of the devices' numbers."""
    devices = sorted(xr.global_runtime_device_attributes(), key=lambda each: _device_number(each["name"]))
    return [(device.get("slice_index", 0), device["coords"]) for device in devices]


def _device_number(name: str) -> int:
    return int(name.split(":")[1])


def slice_count() -> int:
    return len({slice_index for slice_index, _ in _chips()}) if has_tpu() else 1


def _run(scalars: Sequence[Tensor]) -> Tensor:
    """Start what has been traced, and return these results as one tensor: one transfer fetches them."""
    stacked = torch.stack([scalar.detach().float().reshape(()) for scalar in scalars])
    torch_xla.sync()
    return stacked


def start_spmd(parallelism: ParallelismConfig) -> int:
    """Start XLA in SPMD mode, and return the number of devices on all hosts."""
    if dist.get_local_world_size() > 1:
        raise ConfigError("On XLA one process drives all of a host's devices. Start it with `composer -n 1`.")
    if not torch_xla._XLAC._xla_runtime_is_initialized():
        # A step has more operations than the default holds, so each one's shape would be inferred every time.
        os.environ.setdefault("XLA_IR_SHAPE_CACHE_SIZE", str(2**18))
        if not has_tpu():
            sizes = [getattr(parallelism, axis) for axis in xla_sharding.AXES]
            xr.set_device_type("CPU")
            os.environ.setdefault("CPU_NUM_DEVICES", str(xla_sharding.cpu_device_count(sizes)))
            # torch_xla doesn't support the cache on CPUs: a sharded step that is read from it hangs.
            if os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None):
                log.warning("XLA_PERSISTENT_CACHE_PATH is not used: the cache works only on a TPU.")
        else:
            os.environ["LIBTPU_INIT_ARGS"] = libtpu_init_args(attached_generation())
            if "XLA_PERSISTENT_CACHE_PATH" not in os.environ:
                xr.use_spmd()  # before the runtime starts, which it does to give the host's number
                xr.initialize_cache(str(cache_folder("xla") / f"host-{xr.process_index()}"))
    if not xr.is_spmd():
        xr.use_spmd()
    return xr.global_runtime_device_count()
