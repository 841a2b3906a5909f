"""What a model is asked to predict from a chunk of tokens, and the simplest case: the next token."""

from abc import ABC, abstractmethod

import numpy as np

from foundry_ext.ops.loss.terms import IGNORE_INDEX

Rows = dict[str, np.ndarray]


class Objective(ABC):
    """One or more tasks, each of which turns chunks of its own length into rows of one common shape."""

    chunk_lengths: list[int]
    weights: list[float]
    tokens_per_row: float  # on average, as the run counts them

    @abstractmethod
    def rows(self, task: int, chunks: np.ndarray, keys: np.ndarray) -> Rows:
        """An example per chunk. Its noise depends on its key alone."""


class NextToken(Objective):
    """Labels are the inputs, unshifted, as Hugging Face's causal models take them."""

    def __init__(self, max_seq_len: int, separator: int | None) -> None:
        """With a `separator`, rows say which document each token is from."""
        self.chunk_lengths = [max_seq_len]
        self.weights = [1.0]
        self.tokens_per_row = max_seq_len
        self._separator = separator

    def rows(self, task: int, chunks: np.ndarray, keys: np.ndarray) -> Rows:
        rows = {"input_ids": chunks, "labels": chunks.copy()}
        if self._separator is not None:
            starts_document = np.zeros(chunks.shape, bool)
            starts_document[:, 1:] = chunks[:, :-1] == self._separator
            rows["sequence_id"] = starts_document.cumsum(axis=1, dtype=np.int64)
            rows["labels"][starts_document] = IGNORE_INDEX
        return rows
