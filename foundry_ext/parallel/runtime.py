"""Everything that a run asks about devices and ranks. This base class is one process on one device."""

import contextlib
import functools
import hashlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from composer.core import Batch
from composer.devices import Device
from composer.models import ComposerModel
from composer.utils import dist, reproducibility
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from foundry_ext.config import RunConfig
from foundry_ext.config.placement import Placement
from foundry_ext.models.description import describe
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.optim.muon import Muon
from foundry_ext.optim.shards import foreach_norms, has_foreach_kernels
from foundry_ext.optim.whole_matrices import WholeMatrices
from foundry_ext.parallel.devices import CudaDevice, HostDevice
from foundry_ext.parallel.failures import ending_together
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.recompute import recompute_in_backward

AUTOCAST_DTYPES = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16, "amp_fp8": torch.bfloat16}

Scalar = Tensor | float  # a tensor on XLA, where the device decides what the host can't wait for
Outputs = TypeVar("Outputs")


class Microbatches(Protocol):
    """This process's part of one training step."""

    batches: Sequence[Batch]  # still on the host

    def place(self, index: int) -> Batch:
        """The microbatch on the device."""

    def forward(self, index: int, call: Callable[[Batch], Outputs]) -> Outputs:
        """`call` on the placed microbatch, in the run's precision and between Composer's events."""

    def score(self, index: int, outputs: object) -> Tensor:
        """Record the latest forward pass's loss terms, and return its loss weighted by its share.

        Summing its gradient over all microbatches and data ranks gives the step's gradient.
        """

    def backward(self, call: Callable[[], None]) -> None:
        """`call` between Composer's events."""

    def run(self, index: int) -> None:
        """Forward, score and backward, for a process that holds the whole depth of the model."""


class EarlyStop(NamedTuple):
    """How a pipeline, which has no moment between microbatches that all ranks share, drops its step."""

    is_requested: Callable[[], bool]
    # Every rank says whether it dropped microbatches. If any did, the call saves and ends the run.
    after_passes: Callable[[bool], None]


class Runtime:
    """One process on one CPU or GPU. Subclasses spread the same run over several devices.

    Args:
        config: The run's settings.
        placement: Its device type, layout and precision.
    """

    # Whether each process can work on a batch of its own, with no regard to the others.
    ranks_take_own_batches = True
    # Whether the host gains by reading a step's results only after it has started the next step.
    reads_late = False
    # Whether the host traces a step into programs, which can be recorded and replayed.
    traces = False
    early_stop: EarlyStop | None = None

    def __init__(self, config: RunConfig, placement: Placement) -> None:
        self.config = config
        self.layout, self.precision = placement.layout, placement.precision
        self.device_type = device_type = placement.device_type
        self.composer_device: Device = (
            CudaDevice(allow_tf32=self.precision != "fp32") if device_type == "cuda" else HostDevice()
        )
        self.device: torch.device = self.composer_device._device
        # Which of how many distinct slices of the global batch this process loads.
        self.data_rank = 0
        self.data_size = 1
        # Processes that hold the same activations must draw the same dropout, so they share a stream.
        self.random_stream = 0

    @functools.cached_property
    def ranks(self) -> Ranks:
        """For the main thread's messages between processes. All ranks must first ask for it together."""
        return Ranks()

    @property
    def is_main(self) -> bool:
        """Whether this process writes the run folder and talks to the user."""
        return dist.get_global_rank() == 0

    @property
    def devices_per_slice(self) -> int:
        """How many data-parallel devices share the rows that this process loads."""
        return self.layout.data_size // self.data_size

    @property
    def generates_with_cache(self) -> bool:
        """Whether transformers' `generate` works, which calls the whole model on shapes that grow."""
        return self.ranks_take_own_batches and self.layout.data_size == self.layout.devices

    @property
    def composer_precision(self) -> str:
        """Composer's amp_fp8 is Transformer Engine's context, which only that library's layers heed."""
        has_engine = importlib.util.find_spec("transformer_engine") is not None
        return "amp_bf16" if self.precision == "amp_fp8" and not has_engine else self.precision

    @property
    def retries_smaller(self) -> bool:
        """Whether a step that ran out of memory may start again. FSDP2 and other ranks could not."""
        is_auto = not isinstance(self.config.device_train_microbatch_size, int)
        return is_auto and self.layout.devices == 1 and not self.config.parallelism.cpu_offload

    def device_memory(self) -> int | None:
        """The bytes of the run's smallest GPU, on which all ranks agree; None on other devices."""
        if self.device_type != "cuda":
            return None
        return self.least_over_ranks(torch.cuda.get_device_properties(self.device).total_memory)

    def least_over_ranks(self, value: int) -> int:
        return -self.max_over_ranks(-value)

    def max_over_ranks(self, value: int) -> int:
        """Over the devices' own network, which is quick enough for every step."""
        if dist.get_world_size() == 1:
            return value
        highest = torch.tensor(value, device=self.composer_device._device)
        dist.all_reduce(highest, reduce_operation="MAX")
        return int(highest)

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device_type == "cuda" else "CPU"

    def describe(self) -> str:
        return f"{self.layout.devices} × {self.device_name()}"

    def supervise(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the run, so that all ranks end when one of them fails."""
        is_alone = dist.get_world_size() == 1
        return contextlib.nullcontext() if is_alone else ending_together(self.config.dist_timeout)

    def tuned(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the run, with the process's settings that suit this device."""
        return tuned_cpu() if self.device_type == "cpu" else contextlib.nullcontext()

    @contextlib.contextmanager
    def determinism(self) -> Iterator[None]:
        """Surrounds the run. Under `deterministic`, torch takes kernels that always add in one order."""
        before = torch.are_deterministic_algorithms_enabled()
        if self.config.deterministic and not before:
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            if self.config.deterministic and not before:
                torch.use_deterministic_algorithms(False)

    # Laying the model out. Blocks come one at a time, so that no rank need hold the whole model.

    def materialise(self, model: nn.Module, module: nn.Module) -> None:
        """Give `module`, which is `model` or a part of it, whole tensors on this device."""
        weights = describe(model).weights
        if weights is None:
            module.to(self.device)
        else:
            weights.fill(module, self.device)

    def split_block(self, model: nn.Module, block: nn.Module) -> None:
        """Apply tensor parallelism to a materialised block, before recomputation and compilation."""

    def recompute_block(self, block: nn.Module) -> None:
        recompute_in_backward(block)

    def shard_block(self, model: nn.Module, block: nn.Module) -> None:
        """Apply data parallelism to a block, last of all."""

    def shard_rest(self, model: nn.Module) -> None:
        """Lay out what lies outside the blocks. It has just been materialised."""

    def adopt_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is built from the model alone, so it learns here how the devices share its work."""
        if isinstance(optimizer, Muon):
            optimizer.whole_matrices = self.whole_matrices()

    def whole_matrices(self) -> WholeMatrices:
        """How an optimizer that needs whole matrices, as Muon does, shares them out among the devices."""
        return WholeMatrices(self.matrix_dtype)

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        """For an optimizer's matrix products. Not fp16, which is for GPUs that lack bf16 and has no range."""
        return torch.bfloat16 if self.precision in ("amp_bf16", "amp_fp8") else None

    def shard_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Lay optimizer state out like its parameters, where that doesn't happen by itself."""

    # One training step, in the order of the calls.

    def seed_step(self, seed: int, step: int) -> None:
        """Make the step's randomness a function of its number, so that a resumed run repeats it."""
        reproducibility.seed_all(step_seed(seed, step, self.random_stream))

    def sum_over_data(self, counts: Sequence[float]) -> list[float]:
        """Add up host numbers over the distinct slices of the global batch."""
        return list(counts)

    def loss_sizes(self, sizes: Sequence[float]) -> Sequence[float]:
        """From the sizes of this process's microbatches, those over which each one's loss is a mean."""
        return sizes

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        dtype = AUTOCAST_DTYPES.get(self.precision)
        return torch.autocast(self.device_type, dtype=dtype) if dtype else contextlib.nullcontext()

    def scalar(self, value: float) -> Scalar:
        """A factor that may change at every step without causing a compilation."""
        return value

    def forward_backward(self, model: nn.Module, microbatches: Microbatches) -> None:
        """Leave the gradient of the whole global batch in each parameter's `grad`."""
        for index in range(len(microbatches.batches)):
            microbatches.run(index)

    def gradient_norm(self, model: nn.Module) -> Tensor:
        """The L2 norm of the whole model's gradient, the same on every rank."""
        gradients = local_gradients(model)
        return squared_norms(gradients).sum().sqrt() if gradients else torch.zeros((), device=self.device)

    def global_totals(
        self, totals: Mapping[str, Tensor], norm: Tensor
    ) -> tuple[Mapping[str, Scalar], Scalar]:
        """`totals` summed over the global batch, and `norm`, wherever the update is decided.

        That is the host here, and this is the step's one read of the device.
        """
        values = torch.stack([value.float().reshape(()) for value in (*totals.values(), norm)]).cpu().tolist()
        return dict(zip(totals, values[:-1], strict=True)), values[-1]

    def scale_gradients(self, model: nn.Module, factor: Scalar) -> None:
        gradients = local_gradients(model) if factor != 1.0 else []
        if gradients:
            torch._foreach_mul_(gradients, factor)

    def update_if(
        self, accepted: Tensor | bool, prepare: Callable[[], None], optimizer: torch.optim.Optimizer
    ) -> Callable[[], None]:
        """Call `prepare` and step the optimizer, but keep the weights and its state unless `accepted`.

        If it turns out not to be, call the result before the optimizer is next stepped or saved.
        """
        if accepted:
            prepare()
            optimizer.step()
        self.end_step(optimizer)
        return lambda: None

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Called after the optimizer's step, or in place of a skipped one."""

    def start_reading(self, values: Sequence[Scalar]) -> Callable[[], list[float]]:
        """Have the device compute `values`, without waiting for it. The result waits, and returns them."""
        return lambda: [float(value) for value in values]

    def own_tokens(self, rows: Tensor) -> Tensor:
        """The columns of [rows, length] that this process has between one block and the next."""
        return rows

    def read_rows(self, tensor: Tensor) -> Tensor:
        """A result for each row of a placed batch, on the host: the rows that this process loaded."""
        return tensor.cpu()

    def evaluate(self, model: ComposerModel, batch: Batch) -> object:
        """`model.eval_forward` for a placed batch. Metrics then add the result up over all ranks."""
        with self.autocast():
            return model.eval_forward(batch)


def step_seed(seed: int, step: int, stream: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{step}/{stream}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def local_gradients(model: nn.Module) -> list[Tensor]:
    """The gradient tensors that this process holds; changing them in place changes the gradient."""
    gradients = (parameter.grad for parameter in model.parameters() if parameter.grad is not None)
    return [gradient._local_tensor if isinstance(gradient, DTensor) else gradient for gradient in gradients]


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares, as a float64 vector."""
    if has_foreach_kernels(tensors[0]):
        return torch.stack(list(foreach_norms(tensors))).double().square()
    return torch.stack([squared_norm(tensor) for tensor in tensors])


def squared_norm(tensor: Tensor) -> Tensor:
    """The sum of squares, in float64.

    Rows are reduced first: over millions of values at once, torch's float32 CPU kernel loses digits.
    """
    rows = torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return rows.double().square().sum()
