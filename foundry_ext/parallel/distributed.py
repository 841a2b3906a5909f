"""The runtime for several processes: pipeline × replicate × shard × context × tensor ranks."""

import datetime
import functools
import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from composer.core import Batch
from composer.models import ComposerModel
from composer.utils.dist import initialize_dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.config import RunConfig
from foundry_ext.config.layout import Layout
from foundry_ext.config.placement import Placement
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.optim.shards import local_gradient, sharded_dim
from foundry_ext.optim.whole_matrices import MatricesOverRanks, WholeMatrices
from foundry_ext.parallel import collectives, gloo
from foundry_ext.parallel.context import context_obstacle, split_context
from foundry_ext.parallel.failures import new_groups_time_out, operation_timeout
from foundry_ext.parallel.fsdp import DDP, FSDP, DataParallel
from foundry_ext.parallel.pipeline.schedule import Pipeline, StageStop
from foundry_ext.parallel.pipeline.stages import Stage
from foundry_ext.parallel.runtime import AUTOCAST_DTYPES, Microbatches, Runtime, squared_norms
from foundry_ext.parallel.sequence import SequenceSplit, can_split_norms
from foundry_ext.parallel.tensor import TensorParallel

# Tensor parallelism communicates most. As the last axis, its ranks are consecutive and so on one node.
_AXES = ("pipeline", "replicate", "shard", "tensor")


@functools.cache
def _make_groups(
    world: object, device_type: str, layout: Layout, timeout: float
) -> tuple[DeviceMesh, dist.ProcessGroup | None]:
    """The mesh, and this rank's context group. Later runs in `world` reuse them: NCCL's take device memory.

    Context ranks share the weights out as well, so they are neighbours along the mesh's `shard` axis.
    """
    sizes = (layout.pipeline, layout.replicate, layout.weight_shards, layout.tensor)
    with new_groups_time_out(timeout):
        mesh = init_device_mesh(device_type, sizes, mesh_dim_names=_AXES)
        if layout.context == 1:
            return mesh, None
        groups = mesh.mesh.reshape(-1, layout.context, layout.tensor).transpose(1, 2).flatten(0, 1)
        return mesh, dist.new_subgroups_by_enumeration(groups.tolist())[0]


class DistributedRuntime(Runtime):
    """One rank of a torch.distributed job: gloo on CPUs, NCCL on GPUs."""

    def __init__(self, config: RunConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        layout = self.layout
        timeout = operation_timeout(config.dist_timeout)
        with gloo.connecting_quietly():
            initialize_dist(self.composer_device, timeout=timeout)
            self.mesh, self._context = _make_groups(dist.group.WORLD, self.device_type, layout, timeout)
        self._timeout = datetime.timedelta(seconds=timeout)

        self.stage_index, replica, weight_shard, tensor_rank = map(self.mesh.get_local_rank, _AXES)
        shard, context_rank = divmod(weight_shard, layout.context)
        self.data_size = layout.data_size
        self.data_rank = replica * layout.shard + shard
        slice_number = self.stage_index * self.data_size + self.data_rank
        self.random_stream = slice_number * layout.context + context_rank
        self.ranks_take_own_batches = layout.data_size == layout.devices
        self._reports_slice = tensor_rank == context_rank == 0 and self.stage_index == layout.pipeline - 1

        self._data = self._choose_data_parallelism()
        self._tensor = TensorParallel(self.mesh["tensor"]) if layout.tensor > 1 else None
        self._tokens: SequenceSplit | None = None
        self._pipeline: Pipeline | None = None
        # By name, each parameter that other pipeline stages hold too, and the group that sums its gradient.
        self._shared: dict[str, dist.ProcessGroup] = {}

    def _choose_data_parallelism(self) -> DataParallel:
        layout, options = self.layout, self.config.parallelism
        if not options.cpu_offload:
            if layout.data_size * layout.context == 1:
                return DataParallel()
            # DDP takes no DTensors, nor several forward passes before a backward pass.
            # On NCCL it regroups its buckets after a process's first step, which changes how sums round.
            regroups = self.config.deterministic and self.device_type == "cuda"
            if layout.replicate == layout.devices and not regroups:
                return DDP(self.mesh)
        return FSDP(
            self.mesh,
            self.device,
            block_dtype=AUTOCAST_DTYPES.get(self.precision),
            cpu_offload=options.cpu_offload,
            reshard_after_forward=options.reshard_after_forward,
        )

    def plan_token_split(self, model: nn.Module) -> SequenceSplit:
        """Which ranks hold different tokens of a row. The first call decides, from the still whole model."""
        if self._tokens is None:
            if self._context and (obstacle := context_obstacle(model)):
                raise ConfigError(f"parallelism.context can't split {type(model).__name__}: {obstacle}.")
            splits_norms = self._tensor is not None and can_split_norms(model)
            self._tokens = SequenceSplit(
                self._context, self.mesh.get_group("tensor") if splits_norms else None
            )
        return self._tokens

    @gloo.connecting_quietly()
    def adopt_stage(self, stage: Stage) -> None:
        """Take over a model that has been cut down to this rank's stage. All ranks must call this."""
        stop = StageStop(self.mesh.mesh.flatten(1), self._timeout)
        self._pipeline = Pipeline(stage, self.mesh.get_group("pipeline"), self, stop)
        pipelines = self.mesh.mesh.flatten(1).T
        groups = {
            stages: dist.new_subgroups_by_enumeration(pipelines[:, stages].tolist(), self._timeout)[0]
            for stages in sorted(set(stage.shared.values()))
        }
        self._shared = {
            name: groups[stages] for name, stages in stage.shared.items() if stage.index in stages
        }

    def materialise(self, model: nn.Module, module: nn.Module) -> None:
        weights = describe(model).weights
        if weights is None:
            super().materialise(model, module)
            # Each rank may have initialised such a model differently.
            for tensor in (*module.parameters(), *module.buffers()):
                if not isinstance(tensor, DTensor):
                    dist.broadcast(tensor.detach(), src=0)
        else:  # Pipeline stages fill different modules, so they can't take values from rank 0.
            weights.fill(module, self.device, local=self.layout.pipeline > 1, together=True)

    def split_block(self, model: nn.Module, block: nn.Module) -> None:
        tokens = self.plan_token_split(model)
        if self._tensor:
            self._tensor.split_block(model, block, tokens if tokens.tensor else None)

    def shard_block(self, model: nn.Module, block: nn.Module) -> None:
        self._data.apply_to_block(model, block)

    def shard_rest(self, model: nn.Module) -> None:
        if self.layout.pipeline > 1 and self._pipeline is None:
            raise ConfigError(
                "parallelism.pipeline is above 1, but the TrainSpec's pipelining_fn didn't cut the model "
                "into stages. Have it call foundry_ext.parallel.pipeline.split_into_stages."
            )
        tokens = self.plan_token_split(model)
        if tokens.tensor or tokens.context:
            tokens.attach(backbone_of(model.hf_model))
        if self._context:
            split_context(model, tokens, self._context)
        if self._tensor:
            self._tensor.split_vocabulary(model)
            if tokens.tensor:
                self._tensor.split_norms(backbone_of(model.hf_model).norm)
        self._data.apply_to_root(model)

    @gloo.connecting_quietly()
    def whole_matrices(self) -> WholeMatrices:
        stage = None  # all ranks
        if self.layout.pipeline > 1:
            stage = dist.new_subgroups_by_enumeration(self.mesh.mesh.flatten(1).tolist(), self._timeout)[0]
        return MatricesOverRanks(self.device, stage, self.matrix_dtype)

    def sum_over_data(self, counts: Sequence[float]) -> list[float]:
        values = torch.tensor(counts, dtype=torch.float64, device=self.device)
        return self._sum_once_per_slice(values).tolist()

    def forward_backward(self, model: nn.Module, microbatches: Microbatches) -> None:
        def before_stage_backward(is_last: bool) -> None:
            self._data.before_microbatch(model, is_last)
            self._data.gather_root(model)

        if self._pipeline:
            is_cut_short = self._pipeline.train(microbatches, before_stage_backward)
            self._data.release()  # A frozen first stage has had no backward pass.
            if self.early_stop:
                self.early_stop.after_passes(is_cut_short)
        else:
            count = len(microbatches.batches)
            for index in range(count):
                self._data.before_microbatch(model, is_last=index == count - 1)
                microbatches.run(index)
            self._data.after_passes()
        self.scale_gradients(model, self._data.divisor / self.layout.context)
        if self._tensor:
            self._add_up_gradients(self._tensor.partial_parameters(), self.mesh.get_group("tensor"))
        for name, group in self._shared.items():
            self._add_up_gradients([model.get_parameter(name)], group)

    def gradient_norm(self, model: nn.Module) -> Tensor:
        stage_ranks = self.layout.devices // self.layout.pipeline
        gradients, copies = [], []
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                holders = stage_ranks * (self._shared[name].size() if name in self._shared else 1)
                gradients.append(local_gradient(parameter))
                copies.append(holders // _piece_count(parameter))
        total = torch.zeros((), dtype=torch.float64)
        if gradients:
            squares = squared_norms(gradients)
            total = (squares / torch.tensor(copies).to(squares.device, non_blocking=True)).sum()
        total = total.to(self.device)
        dist.all_reduce(total)
        return total.sqrt()

    def global_totals(self, totals: Mapping[str, Tensor], norm: Tensor) -> tuple[dict[str, float], float]:
        names = [list(totals)]
        if self._pipeline:  # Only the last stage has seen the loss.
            dist.broadcast_object_list(names, src=self.layout.devices - 1)
        nothing = torch.zeros_like(norm)
        values = torch.stack([totals.get(name, nothing).to(norm).reshape(()) for name in names[0]])
        *sums, norm_value = torch.cat([self._sum_once_per_slice(values), norm.reshape(1)]).tolist()
        return dict(zip(names[0], sums, strict=True)), norm_value

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._data.release()  # Weights that a callback gathered before the update are stale now.

    def own_tokens(self, rows: Tensor) -> Tensor:
        if self._tokens is None:
            return rows
        part = self._tokens.own_part(rows)
        return collectives.own_columns(part, self._tokens.tensor) if self._tokens.tensor else part

    def evaluate(self, model: ComposerModel, batch: Batch) -> object:
        outputs = self._pipeline.evaluate(batch) if self._pipeline else super().evaluate(model, batch)
        self._data.release()
        return outputs

    def _sum_once_per_slice(self, values: Tensor) -> Tensor:
        """Add up over the slices of the batch, counting only one of the ranks that work on each."""
        if not self._reports_slice:
            values = torch.zeros_like(values)
        dist.all_reduce(values)
        return values

    def _add_up_gradients(self, parameters: Sequence[nn.Parameter], group: dist.ProcessGroup) -> None:
        """Sum the gradients of parameters that the group's ranks hold alike, in one message."""
        parts = []
        for parameter in parameters:
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                parts.append(local_gradient(parameter))
        if len(parts) == 1 and parts[0].device == self.device:
            dist.all_reduce(parts[0], group=group)  # An embedding's gradient is too large to copy.
        elif parts:
            message = torch.cat([part.reshape(-1) for part in parts]).to(self.device)
            dist.all_reduce(message, group=group)
            for part, total in zip(parts, message.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))


def _piece_count(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if sharded_dim(placement) is not None)
