"""Data parallelism: DDP for plain replicas, and FSDP2 for everything else."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard

from foundry_ext.errors import ConfigError
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.parallel import gloo
from foundry_ext.parallel.tensor_layers import VocabularyEmbedding

_DDP_OPTIONS = inspect.signature(nn.parallel.DistributedDataParallel).parameters  # torch 2.13 renamed one
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


class DataParallel:
    """Leaves the model alone, for a layout with one slice of the batch."""

    # What the reduction divides the sum of the ranks' gradients by.
    divisor = 1

    def apply_to_block(self, model: nn.Module, block: nn.Module) -> None:
        pass

    def apply_to_root(self, model: nn.Module) -> None:
        pass

    def before_microbatch(self, model: Any, is_last: bool) -> None:
        """Hold back whatever communication can wait for the step's last microbatch."""

    def gather_root(self, model: Any) -> None:
        """Gather the head again: in a pipeline, the previous backward pass has just resharded it."""

    def after_passes(self) -> None:
        """Reduce whatever gradients the backward passes haven't."""

    def release(self) -> None:
        """Reshard the parameters after a forward pass that no backward pass follows."""


class DDP(DataParallel):
    """DDP without its wrapper module, which would change the state-dict keys."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._group = mesh.get_group("replicate")
        self._on_gloo = dist.get_backend(self._group) == "gloo"
        self.divisor = 1 if self._on_gloo else self._group.size()

    def apply_to_root(self, model: Any) -> None:
        options: dict[str, Any] = {"gradient_as_bucket_view": True, "init_sync": False, _SYNC_BUFFERS: False}
        # DDP waits for every gradient, and a subclass's loss may leave the head unused.
        self._head: list[nn.Parameter] = []
        if isinstance(model, HuggingFaceModelWithZLoss) and model.has_own_loss:
            head = model.hf_model.get_output_embeddings()
            if not _shares_parameters(model, head):
                options["ignored_modules"], self._head = [head], list(head.parameters())
        replicate(model, process_group=self._group, **options)
        if self._on_gloo:
            model.register_comm_hook(self._group, gloo.sum_each_gradient)

    def before_microbatch(self, model: Any, is_last: bool) -> None:
        model.set_requires_gradient_sync(is_last)

    def after_passes(self) -> None:
        for parameter in self._head:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(self.divisor), group=self._group)


class FSDP(DataParallel):
    """FSDP2, with one unit for each block and one for the rest. With replicas this is HSDP.

    Args:
        mesh: Has the axes `replicate` and `shard`.
        device: This rank's.
        block_dtype: The type in which blocks are gathered. None keeps their own.
        cpu_offload: Whether the shards stay in host memory.
        reshard_after_forward: Whether a block is freed after its forward pass, and gathered again later.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        device: torch.device,
        *,
        block_dtype: torch.dtype | None,
        cpu_offload: bool,
        reshard_after_forward: bool,
    ) -> None:
        self._units: list[Any] = []  # modules that are also FSDPModules
        self._block_dtype = block_dtype
        self._shard_count = mesh["shard"].size()
        self._reshard_after_forward = reshard_after_forward and self._shard_count > 1
        self._on_cpu = device.type == "cpu"
        self._offload = CPUOffloadPolicy(pin_memory=not self._on_cpu) if cpu_offload else OffloadPolicy()

        averages = not self._on_cpu or gloo.reduce_scatter_averages(device)
        replicas = mesh.get_group("replicate")
        # FSDP2's own HSDP needs a backend that averages. With any other, a hook adds the replicas up.
        self._hook = None if averages else functools.partial(gloo.complete_sum, self._shard_count, replicas)
        self._mesh = mesh["replicate", "shard"] if replicas.size() > 1 and averages else mesh["shard"]
        self.divisor = self._mesh.size() if averages else 1

    def apply_to_block(self, model: nn.Module, block: nn.Module) -> None:
        if isinstance(block, nn.ModuleList | nn.ModuleDict) or _shares_parameters(model, block):
            return  # The root takes it: a unit needs a forward method, and would untie what it shares.
        # The CPU's layer norm takes no 16-bit weights with 32-bit activations, and autocast leaves it alone.
        needs_float32 = self._on_cpu and any(isinstance(part, nn.LayerNorm) for part in block.modules())
        self._make_unit(block, None if needs_float32 else self._block_dtype, self._reshard_after_forward)

    def apply_to_root(self, model: Any) -> None:
        # A CPU would add up an embedding's gradient in 16 bits, where a GPU does so in 32.
        dtype = None if self._on_cpu else _prepare_root_dtype(self._block_dtype, model, self._units)
        # The head stays gathered after the forward pass, since a loss may still ask it for logits.
        self._make_unit(model, dtype, reshard_after_forward=False)
        if hasattr(model, "eval_forward"):
            register_fsdp_forward_method(model, "eval_forward")
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
            model.generate = functools.partial(self._call_and_release, model.generate)

    def before_microbatch(self, model: Any, is_last: bool) -> None:
        model.set_requires_all_reduce(is_last)

    def gather_root(self, model: Any) -> None:
        model.unshard()  # A loss made from logits uses the head before FSDP2's own hook is reached.

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _call_and_release(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        finally:
            self.release()

    def _make_unit(self, module: Any, dtype: torch.dtype | None, reshard_after_forward: bool) -> None:
        fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=reshard_after_forward,
            shard_placement_fn=self._placement,
            # Inputs are left to autocast: a float32 mask's minimum becomes -inf in 16 bits.
            mp_policy=MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False),
            offload_policy=self._offload,
        )
        self._units.append(module)
        if self._shard_count == 1 and not self._on_cpu:
            _sum_on_one_rank(module)
        if self._hook:
            module.set_all_reduce_hook(self._hook)

    def _placement(self, parameter: nn.Parameter) -> Shard:
        """Shard the columns of a matrix whose rows tensor parallelism has split.

        FSDP2 splits rows twice only when they divide evenly, which few vocabularies do.
        """
        if not (isinstance(parameter, DTensor) and parameter.placements[0].is_shard(0)):
            return Shard(0)
        if parameter.ndim > 1 and parameter.shape[1] % self._shard_count == 0:
            return Shard(1)
        pieces = self._shard_count * parameter.device_mesh.size()
        if parameter.shape[0] % pieces:
            raise ConfigError(
                f"parallelism.shard ({self._shard_count}) together with parallelism.tensor can't split a "
                f"weight of shape {list(parameter.shape)} evenly. Choose a shard size that divides the "
                "model's width, and give the other devices to parallelism.replicate."
            )
        return Shard(0)


def _prepare_root_dtype(
    dtype: torch.dtype | None, model: Any, blocks: Sequence[nn.Module]
) -> torch.dtype | None:
    """The type in which to gather the embedding, the last norm and the head: `dtype`, or None for their own.

    Hooks cast their results back, so that the residual stream stays in full precision as on one device.
    """
    if dtype is None or not isinstance(model, HuggingFaceModelWithZLoss):
        return None
    in_blocks = {part for block in blocks for part in block.modules()}
    in_root = {part for part in model.modules() if part not in in_blocks and list(part.parameters(False))}
    if not in_root <= set(model.hf_model.modules()):  # A subclass's own weights may be used in any way.
        return None
    # A module may cast its buffers to its weight's type, and so round them.
    if any(part._buffers and not _is_scaled_embedding(part) for part in in_root):
        return None
    for part in in_root:
        own_dtype = next(part.parameters()).dtype
        if _is_scaled_embedding(part):
            part.forward = functools.partial(_widen_then_scale, own_dtype, part)  # type: ignore[method-assign]
        elif not isinstance(part, nn.Linear):
            part.register_forward_hook(functools.partial(_widen, own_dtype))
    return dtype


def _widen(dtype: torch.dtype, module: nn.Module, args: object, output: object) -> object:
    return output.to(dtype) if isinstance(output, torch.Tensor) else output


def _is_scaled_embedding(module: nn.Module) -> TypeGuard[nn.Embedding]:
    """Whether it is Gemma's kind, which only multiplies the vectors by `embed_scale`."""
    names = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return type(module).__name__.endswith("ScaledWordEmbedding") and names == {"weight", "embed_scale"}


def _widen_then_scale(dtype: torch.dtype, embedding: nn.Embedding, input_ids: torch.Tensor) -> torch.Tensor:
    """transformers' own method would round the scale to the gathered weight's 16 bits."""
    if isinstance(embedding, VocabularyEmbedding):
        vectors = VocabularyEmbedding.forward(embedding, input_ids)
    else:
        vectors = nn.Embedding.forward(embedding, input_ids)
    return vectors.to(dtype) * embedding.get_buffer("embed_scale").to(dtype)


def _sum_on_one_rank(unit: Any) -> None:
    """Averaging over one rank, NCCL drops the buffer's tail (pytorch#144045). A sum there is the same."""
    if hasattr(unit, "set_force_sum_reduction_for_comms"):  # from torch 2.8, which then divides by itself
        unit.set_force_sum_reduction_for_comms(True)
    elif group := unit._get_fsdp_state()._fsdp_param_group:
        group.reduce_scatter_reduce_op = dist.ReduceOp.SUM


def _shares_parameters(model: nn.Module, block: nn.Module) -> bool:
    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    in_model = uses(model)
    return any(in_model[parameter] > count for parameter, count in uses(block).items())
