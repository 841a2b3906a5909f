"""The host's part of the forward and backward passes: split a batch, count it, and place its parts."""

from collections.abc import Callable, Sequence

from composer.core import Batch, DataSpec
from torch import Tensor

from foundry_ext.data.batches import labelled_rows, without_filler
from foundry_ext.errors import DataError
from foundry_ext.models.description import describe
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.parallel.runtime import Outputs, Runtime, Scalar
from foundry_ext.training.device_step import DeviceStep, Totals
from foundry_ext.training.state import RunState


class StepMicrobatches:
    """This process's microbatches, each weighted by its share of the global batch.

    Args:
        state: Its `batch` is the one to split.
        runtime: Adds the counts up over the ranks.
        device_step: Does the work on each microbatch.
        data: Splits, counts and transforms the loader's batches.
        weighs_by_tokens: Whether shares go by label tokens, and not by rows.
    """

    def __init__(
        self,
        state: RunState,
        runtime: Runtime,
        device_step: DeviceStep,
        data: DataSpec,
        weighs_by_tokens: bool,
    ) -> None:
        self._state = state
        self._runtime = runtime
        self._device_step = device_step
        self._data = data
        self._weighs_by_tokens = weighs_by_tokens
        self.loss_scale: float = state.scaler.get_scale()
        self.totals: Totals = {}

        batch, self._model = state.batch, describe(state.model)
        rows = state.device_train_microbatch_size * runtime.devices_per_slice
        self.batches: Sequence[Batch] = data.split_batch(
            batch, min(rows, data.get_num_samples_in_batch(batch))
        )
        if self._model.mean_over == "rows":
            self.batches = [without_filler(microbatch, data) for microbatch in self.batches]
        sizes = [self._size(microbatch) for microbatch in self.batches]
        flops = self._model.flops_per_batch(batch) if self._model.flops_per_batch else 0
        counts = [sum(sizes), data.get_num_tokens_in_batch(batch), flops]
        global_size, self.tokens, self.flops = runtime.sum_over_data(counts)
        self.shares = [size / max(global_size, 1) for size in runtime.loss_sizes(sizes)]
        if not global_size and self._model.mean_over == "rows":
            raise DataError("No row of this batch has a label, so none counts. Give some, or drop `labels`.")

    def shares_of(self, batches: Sequence[Batch]) -> list[float]:
        """The shares that these would have, as the microbatches of a step. All ranks must call this."""
        sizes = [self._size(batch) for batch in batches]
        (global_size,) = self._runtime.sum_over_data([sum(sizes)])
        return [size / max(global_size, 1) for size in self._runtime.loss_sizes(sizes)]

    def _size(self, batch: Batch) -> int:
        if self._model.mean_over == "rows" and not self._weighs_by_tokens:
            return labelled_rows(batch, self._data)
        if not self._weighs_by_tokens:
            return self._data.get_num_samples_in_batch(batch)
        # A wrapper knows which labels it counts; Foundry's loaders miscount T5's.
        if self._model.targets:
            return int((self._model.targets(batch) != IGNORE_INDEX).sum())
        return self._data.get_num_tokens_in_batch(batch, token_type="loss_generating")

    def _share(self, index: int) -> Scalar:
        return self._runtime.scalar(self.shares[index])

    def place(self, index: int) -> Batch:
        return self._data.microbatch_transforms(self._state.device.batch_to_device(self.batches[index]))

    def run(self, index: int) -> None:
        self._state.microbatch = (index, len(self.batches))
        batch, share = self.place(index), self._share(index)
        self.totals = self._device_step.microbatch(batch, share, self.loss_scale, self.totals)

    def forward(self, index: int, call: Callable[[Batch], Outputs]) -> Outputs:
        return self._device_step.forward(self.place(index), call)

    def score(self, index: int, outputs: object) -> Tensor:
        loss, self.totals = self._device_step.score(outputs, self._share(index), self.loss_scale, self.totals)
        return loss

    def backward(self, call: Callable[[], None]) -> None:
        self._device_step.backward(call)
