"""Moves microbatches through the stages: torch's GPipe or 1F1B for training, and a relay for evaluation."""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from composer.core import Batch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils import _pytree as pytree

from foundry_ext.errors import TrainingError
from foundry_ext.models.output import HeadOutput
from foundry_ext.parallel.pipeline.stages import Carry, FunctionModule, Stage
from foundry_ext.parallel.runtime import AUTOCAST_DTYPES, Microbatches, Runtime

T = TypeVar("T")
_SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}
_run_numbers = itertools.count()


@dataclass(frozen=True)
class _Packing:
    """How a Carry lies in one flat message.

    torch's stages take one fixed shape, and want a gradient for every tensor. One padded message lets
    microbatches differ in size, and gives zeros for whatever the next stage doesn't differentiate.
    """

    template: Carry  # with meta tensors
    dtype: torch.dtype = torch.bool

    @classmethod
    def of(cls, carry: Carry, compute_type: torch.dtype | None) -> "_Packing":
        types = [tensor.dtype for tensor in _tensors(carry)]
        dtype = functools.reduce(torch.promote_types, types)
        # Not float16, which a residual stream can overflow, and not whole numbers, which must stay exact.
        if compute_type == torch.bfloat16 and dtype == torch.float32:
            dtype = compute_type if all(each.is_floating_point for each in types) else dtype
        return cls(pytree.tree_map_only(Tensor, lambda t: torch.empty_like(t, device="meta"), carry), dtype)

    def blank(self, device: torch.device | str) -> Tensor:
        size = sum(tensor.numel() for tensor in _tensors(self.template))
        return torch.empty(size, dtype=self.dtype, device=device)

    def pack(self, carry: Carry, like: Tensor) -> Tensor:
        # A float32 mask's minimum would become -inf in 16 bits, and a wholly masked row's softmax NaN.
        lowest = torch.finfo(like.dtype).min
        parts = [tensor.reshape(-1).to(like.dtype).clamp(min=lowest) for tensor in _tensors(carry)]
        return torch.cat([*parts, parts[0].new_zeros(len(like) - sum(map(len, parts)))])

    def unpack(self, message: Tensor) -> Carry:
        sizes = [tensor.numel() for tensor in _tensors(self.template)]
        parts = iter(message.split([*sizes, len(message) - sum(sizes)]))
        return pytree.tree_map_only(Tensor, lambda t: next(parts).view(t.shape).to(t.dtype), self.template)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class StageStop:
    """Lets the ranks of each stage agree on the microbatch at which they stop. All ranks must make one.

    Stages are never at the same microbatch, so they can't meet to agree. A rank that gets the signal posts it
    in the process group's store. Each stage then passes zeros along for its remaining microbatches, and the
    ranks meet when the schedule has ended.

    Args:
        stages: A row of ranks for each stage.
        timeout: How long a rank waits for the others of its stage.
    """

    def __init__(self, stages: Tensor, timeout: datetime.timedelta) -> None:
        self._store: dist.Store = dist.distributed_c10d._get_default_store()
        self._key = f"foundry_ext/stop/{next(_run_numbers)}"
        self._group = dist.new_subgroups_by_enumeration(stages.tolist(), timeout, backend="gloo")[0]
        self._common = 0  # how many of this step's microbatches every rank of the stage has

    def is_due(self, index: int, count: int, is_requested: Callable[[], bool]) -> bool:
        """Whether to drop microbatches from `index` on. A stage's ranks share collectives, so they agree."""
        if index and index >= self._common:
            return False
        is_posted = is_requested()
        if is_posted:
            self._store.set(self._key, "1")
        elif self._group.rank() == 0:
            is_posted = self._store.check([self._key])
        # A plugin's loader may give ranks different numbers of microbatches.
        votes = torch.tensor([is_posted, -count], device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
        self._common = -int(votes[1])
        return bool(votes[0])


class Pipeline:
    """Runs this rank's stage.

    Args:
        stage: This rank's part of the model.
        group: One rank for each stage, in order.
        runtime: Gives the device, the precision and the schedule.
        stop: Says when to drop a step's remaining microbatches.
    """

    def __init__(self, stage: Stage, group: dist.ProcessGroup, runtime: Runtime, stop: StageStop) -> None:
        self.stage = stage
        self._stop = stop
        self._group = group
        self._runtime = runtime
        self._device = runtime.device
        self._schedule = _SCHEDULES[runtime.config.parallelism.pipeline_schedule]
        self._packings: dict[str, tuple[_Packing, _Packing]] = {}
        # NCCL needs all ranks in a group's first operation, and a batch of sends involves only two.
        dist.all_reduce(torch.zeros(1, device=self._device), group=group)

    def evaluate(self, batch: Batch) -> object:
        """The last stage's `eval_forward`, on every stage."""
        if isinstance(batch, Mapping) and batch.get("mode") == "generate":
            raise TrainingError(
                "Evaluation by generating text doesn't work under parallelism.pipeline. Remove that task "
                "and run it on the exported model, or set parallelism.pipeline to 1."
            )
        output, _, _ = self._relay(batch)
        if self.stage.is_last:
            with self._runtime.autocast():
                output = self.stage.model.with_terms(output, batch)
        # Fetching the logits is a collective, which is safe because every stage updates the same metrics.
        shared = HeadOutput(
            self._from_last_stage(lambda: dict(output)),
            lambda hidden: self._from_last_stage(lambda: output["logits"]),
            lambda part: self._from_last_stage(lambda: output["hidden"]),
        )
        with self._runtime.autocast():
            return self.stage.model.eval_forward(batch, shared)

    def train(self, microbatches: Microbatches, before_backward: Callable[[bool], None]) -> bool:
        """Accumulate this stage's gradients, and return whether a stop cut that short.

        `before_backward` is told whether the pass is the last.
        """
        real_count = kept_count = len(microbatches.batches)
        packings = [self._packings_for(microbatches, index) for index in range(real_count)]
        message_in, message_out = (
            max((packing.blank("meta") for packing in side), key=len) for side in zip(*packings, strict=True)
        )
        if self.stage.is_last:
            message_out = torch.empty(1, dtype=torch.float64, device="meta")

        def forward(*messages: Tensor, position: Tensor) -> Tensor:
            nonlocal kept_count
            index, stop = int(position), self._runtime.early_stop
            if stop and index < kept_count and self._stop.is_due(index, real_count, stop.is_requested):
                kept_count = index
            if index >= kept_count:
                # Zeros stand in for a dropped microbatch. They also make up the number in an epoch's short
                # last batch, since the schedules refuse fewer microbatches than stages.
                nothing = torch.zeros_like(message_out, device=self._device, requires_grad=True)
                return nothing + sum(message[:0].sum() for message in messages)
            incoming, outgoing = packings[index]
            received = incoming.unpack(*messages) if messages else {}
            output = microbatches.forward(index, functools.partial(self.stage.run, received=received))
            if self.stage.is_last:
                return microbatches.score(index, output).reshape(1).double()
            return outgoing.pack(output, message_out)

        def backward(index: int, call: Callable[[], None]) -> None:
            if index >= kept_count:
                return call()
            before_backward(index == real_count - 1)
            microbatches.backward(call)

        torch_stage = _TorchStage(
            # Given the model itself, torch's stage would keep FSDP2's whole gradients unsharded.
            FunctionModule(forward),
            self.stage.index,
            self.stage.count,
            self._device,
            # Newer torch sends a gradient back only for the examples that require one.
            input_args=() if self.stage.is_first else (message_in.requires_grad_(),),
            output_args=(message_out.requires_grad_(),),
            group=self._group,
        )
        torch_stage.around_backward, torch_stage.sends = backward, []
        positions = torch.arange(max(real_count, self.stage.count))
        schedule = self._schedule(torch_stage, len(positions), lambda loss, _: loss, scale_grads=False)
        schedule.step(target=positions, position=positions)
        for send in torch_stage.sends:
            send.wait()
        return kept_count < real_count

    def _from_last_stage(self, compute: Callable[[], T]) -> T:
        box = [pytree.tree_map_only(Tensor, Tensor.cpu, compute()) if self.stage.is_last else None]
        dist.broadcast_object_list(box, group=self._group, group_src=self.stage.count - 1)
        return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self._device), box[0])

    def _packings_for(self, microbatches: Microbatches, index: int) -> tuple[_Packing, _Packing]:
        """What this stage receives and sends, found by one extra forward pass for each new batch shape."""
        shapes = str([(tensor.shape, tensor.dtype) for tensor in _tensors(dict(microbatches.batches[index]))])
        if shapes not in self._packings:
            # A resumed run makes this pass at another step, so it must not use up dropout's randomness.
            with (
                torch.no_grad(),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            ):
                _, incoming, outgoing = self._relay(microbatches.place(index), needs_output=False)
            self._packings[shapes] = (incoming, outgoing)
        return self._packings[shapes]

    def _relay(self, batch: Batch, needs_output: bool = True) -> tuple[Any, _Packing, _Packing]:
        """One forward pass from stage to stage, with each message's packing sent ahead of it."""
        previous, following = self.stage.index - 1, self.stage.index + 1
        incoming = outgoing = _Packing({})
        received: Carry = {}
        if not self.stage.is_first:
            box: list[Any] = [None]
            dist.recv_object_list(box, group=self._group, group_src=previous)
            incoming = box[0]
            message = incoming.blank(self._device)
            dist.recv(message, group=self._group, group_src=previous)
            received = incoming.unpack(message)
        if self.stage.is_last and not needs_output:
            return None, incoming, outgoing
        with self._runtime.autocast():
            output = self.stage.run(batch, received)
        if not self.stage.is_last:
            outgoing = _Packing.of(output, AUTOCAST_DTYPES.get(self._runtime.precision))
            dist.send_object_list([outgoing], group=self._group, group_dst=following)
            dist.send(outgoing.pack(output, outgoing.blank("meta")), group=self._group, group_dst=following)
        return output, incoming, outgoing


@contextlib.contextmanager
def _original_errors() -> Iterator[None]:
    """torch's stage replaces any error, running out of memory included, with a list of tensor shapes."""
    try:
        yield
    except RuntimeError as error:
        raise error.__cause__ or error from None


class _TorchStage(PipelineStage):
    """torch's stage, with a hook around each backward pass, and messages that work on gloo."""

    around_backward: Callable[[int, Callable[[], None]], None]
    sends: list[dist.Work]  # those that `_start` has started, which the caller must wait for

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with _original_errors():
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(super().backward_one_chunk, bwd_chunk_id, *args, **kwargs)
        with _original_errors():
            self.around_backward(bwd_chunk_id, call)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.9 greets the neighbours with a message that overflows their buffer, and gloo aborts.

        The greeting only serves to start NCCL's communicator, which `Pipeline` has done.
        """
        return []

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._start(super().get_fwd_recv_ops(fwd_chunk_id))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._start(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._start(super().get_bwd_recv_ops(bwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._start(super().get_bwd_send_ops(bwd_chunk_id))

    def _start(self, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        """On gloo, start the sends and complete the receives, and leave nothing for the schedule to do.

        In torch 2.7 the schedule batches a send with a receive and keeps only the last handle. gloo gives a
        handle for each, and abandons the send whose handle is dropped, so 1F1B deadlocks.
        """
        if dist.get_backend(self.group) != "gloo":
            return operations
        for operation in operations:
            (work,) = dist.batch_isend_irecv([operation])
            if operation.op is dist.isend:
                self.sends.append(work)
            else:
                work.wait()
        return []
