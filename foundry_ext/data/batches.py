"""Deal an epoch's examples out to ranks and workers as batches, from any position."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from composer.core import Batch, DataSpec
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from foundry_ext.data.examples import Examples
from foundry_ext.data.schedule import Schedule
from foundry_ext.ops.loss.terms import IGNORE_INDEX, target_tokens

_TOKENS_AT_ONCE = 1 << 18  # several small batches are made together, to spread NumPy's cost per call
FINGERPRINT_MARK = "2:"


class Batches(IterableDataset):
    """This rank's slice of each global batch. The global batch is the same however many ranks share it."""

    def __init__(
        self, examples: Examples, batch_size: int, rank: int, ranks: int, *, drop_last: bool
    ) -> None:
        self.examples = examples
        self.batch_size = batch_size
        self.global_batch_size = batch_size * ranks
        self._rank = rank
        self._drop_last = drop_last
        # The epoch and first sample of the pass under way; a tensor, so that it can be shared with workers.
        self.position = torch.zeros(2, dtype=torch.int64, device="cpu")

    def __len__(self) -> int:
        return len(self._batch_starts(0))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        epoch, first_sample = self.position.tolist()
        starts = self._batch_starts(first_sample)
        if worker := get_worker_info():
            starts = starts[worker.id :: worker.num_workers]
        return self._batches(epoch, starts)

    def _batch_starts(self, first_sample: int) -> range:
        fewest = self.global_batch_size if self._drop_last else 1
        return range(first_sample, len(self.examples) - fewest + 1, self.global_batch_size)

    def _batches(self, epoch: int, starts: range) -> Iterator[dict[str, torch.Tensor]]:
        size, count = self.batch_size, len(self.examples)
        at_once = max(_TOKENS_AT_ONCE // (size * self.examples.row_tokens), 1)
        own_rows = self._rank * size + np.arange(size)
        for first in range(0, len(starts), at_once):
            positions = np.add.outer(np.array(starts[first : first + at_once]), own_rows).ravel()
            rows = self.examples.rows(epoch, positions % count)
            # Rows past the end keep real inputs, as a row with nothing to attend to can give NaN.
            for name in rows.keys() & {"labels", "rejected_labels"}:
                rows[name][positions >= count] = IGNORE_INDEX
            types = {name: np.float32 if rows[name].dtype == np.float32 else np.int64 for name in rows}
            for row in range(0, len(positions), size):
                yield {
                    name: torch.from_numpy(values[row : row + size].astype(types[name]))
                    for name, values in rows.items()
                }


class SeekableLoader(DataLoader):
    """Each pass of a training loader is the next epoch; every pass of an evaluation loader is the same."""

    dataset: Batches

    def __init__(self, batches: Batches, schedule: Schedule, *, is_train: bool, **settings: Any) -> None:
        # Without a generator of its own, a DataLoader draws from torch's at the start of each pass.
        super().__init__(batches, batch_size=None, collate_fn=dict, generator=torch.Generator(), **settings)
        if self.num_workers:
            batches.position.share_memory_()
        self.schedule, self._is_train = schedule, is_train
        self._next_position = (0, 0)

    @property
    def summary(self) -> list[str]:
        """A line for each stream, for the run's header."""
        return self.schedule.summary()

    @property
    def fingerprint(self) -> str:
        """Identifies the tokens, whatever the names, places and formats of the files that they came from."""
        digests = " ".join(part.tokens.digest for part in self.dataset.examples.parts)
        return FINGERPRINT_MARK + hashlib.sha256(digests.encode()).hexdigest()

    def has_fingerprint(self, saved: str) -> bool:
        """Whether a checkpoint with this fingerprint was trained on the same tokens."""
        if saved.startswith(FINGERPRINT_MARK):
            return saved == self.fingerprint
        digests = []  # The first release hashed each source's tokens whole.
        for part in self.dataset.examples.parts:
            digest = hashlib.sha256()
            for tokens in part.tokens.scan():
                digest.update(tokens.data)
            digests.append(digest.hexdigest())
        return saved == hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def seek(self, epoch: int, samples_into_epoch: int) -> None:
        """Start the next pass here. Samples are counted over all ranks."""
        self._next_position = (epoch, samples_into_epoch)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:  # type: ignore[override]
        epoch, first_sample = self._next_position
        self.dataset.position[0], self.dataset.position[1] = epoch, first_sample
        self._next_position = (epoch + 1 if self._is_train else 0, 0)
        return super().__iter__()


def labelled_rows(batch: Mapping[str, torch.Tensor], data: DataSpec) -> int:
    """How many rows come before those without labels, with which a loader fills its last batch."""
    rows = data.get_num_samples_in_batch(batch)
    if "labels" not in batch or len(batch["labels"]) != rows:
        return rows
    has_label = (batch["labels"] != IGNORE_INDEX).reshape(rows, -1).any(1)
    return max(has_label.nonzero().flatten().tolist(), default=-1) + 1


def without_filler(batch: Batch, data: DataSpec) -> Batch:
    """For a mean over rows. A batch of nothing but filler stays, since other ranks wait for its passes."""
    rows = labelled_rows(batch, data)
    return data.split_batch(batch, rows)[0] if 0 < rows < data.get_num_samples_in_batch(batch) else batch


def count_tokens(batch: Mapping[str, Any], is_encoder_decoder: bool) -> dict[str, int]:
    """The tokens that a model reads and those that it is scored on, under Composer's names.

    Foundry's counter takes every batch for a causal model's, and so loses the first of T5's labels.
    """
    mask = batch.get("attention_mask")
    total = batch["input_ids"].numel() if mask is None else int(mask.sum())
    if "rejected_attention_mask" in batch:
        total += int(batch["rejected_attention_mask"].sum())
    labels = int((target_tokens(batch, not is_encoder_decoder) != IGNORE_INDEX).sum())
    return {"total": total + labels if is_encoder_decoder else total, "loss_generating": labels}
