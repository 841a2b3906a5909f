"""Turn documents into one stream of token ids, on all cores and in bounded memory."""

import collections
import hashlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.data.sources.documents import Document
from foundry_ext.data.tokenizer import leading_ids
from foundry_ext.data.tokens.plain_text import Encode, plain_text_encoder, tokenizer_signature
from foundry_ext.errors import ConfigError, DataError

_PIECE = 1 << 12  # characters; tokenizers slow down on long strings
_LONGEST_PIECE = 1 << 18
_TASK = 1 << 17  # characters or ready tokens handed to a thread at once
# Places where cutting a text doesn't change its tokens, safest first.
_CUTS = (re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=\S\n)(?=\S)"))


class _Piece(NamedTuple):
    text: str
    is_first: bool
    is_last: bool


class Encoder(ABC):
    """Turns a source's documents into the tokens that are cached."""

    _settings: str  # what the tokens depend on, besides the tokenizer

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer needs an eos_token to end each document with.")
        # We run our own threads: the pool in `tokenizers` would hang in a forked loader worker.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._tokenizer = tokenizer
        self.eos_id: int = tokenizer.eos_token_id

    @property
    @abstractmethod
    def dtype(self) -> np.dtype: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the encoding. It takes about a second, which a run with cached tokens is spared."""

    @cached_property
    def signature(self) -> str:
        """Quick to get, and changes whenever `fingerprint` may have."""
        return tokenizer_signature(self._tokenizer, self._settings) or self.fingerprint

    def encode(self, documents: Iterable[Any], source_name: str) -> Iterator[np.ndarray]:
        """Runs of tokens, in the order of the documents."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        running: collections.deque[Future[np.ndarray]] = collections.deque()
        with ThreadPoolExecutor(cores) as pool:
            for task in self._tasks(documents):
                running.append(pool.submit(lambda items: self._encode_items(items, source_name)[0], task))
                if len(running) > 4 * cores:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _tasks(self, documents: Iterable[Any]) -> Iterator[list[Any]]:
        task, size = [], 0
        for item, length in self._items(documents):
            task.append(item)
            if (size := size + length) >= _TASK:
                yield task
                task, size = [], 0
        if task:
            yield task

    @abstractmethod
    def _items(self, documents: Iterable[Any]) -> Iterator[tuple[Any, int]]:
        """Parts that can be encoded by themselves, each with its size in characters."""

    @abstractmethod
    def _encode_items(self, items: list[Any], source_name: str) -> tuple[np.ndarray, list[str]]:
        """Their tokens, and the texts that those stand for."""


class DocumentEncoder(Encoder):
    """Each document becomes its tokens and an EOS, after a BOS if the tokenizer adds one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self._start = leading_ids(tokenizer)
        self._pad_id = tokenizer.pad_token_id
        self._settings = json.dumps([self._start, self.eos_id, self._pad_id])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256((self._settings + self._plain_text[1]).encode()).hexdigest()

    @cached_property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self._id_limit <= 1 << 16 else "<u4")

    @cached_property
    def _id_limit(self) -> int:
        return max(self._tokenizer.get_vocab().values()) + 1

    @cached_property
    def _plain_text(self) -> tuple[Encode, str]:
        return plain_text_encoder(self._tokenizer)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._plain_text[0](texts)

    @cached_property
    def _drops_space(self) -> bool:
        """Some tokenizers put a space before every text, and would double the one at a cut."""
        whole, left, right = self._encode(["one two", "one", " two"])
        return whole != left + right and whole == left + self._encode(["two"])[0]

    def _items(self, documents: Iterable[Document]) -> Iterator[tuple[_Piece | np.ndarray, int]]:
        for document in documents:
            if isinstance(document, np.ndarray):
                yield document, len(document)
            else:
                for piece in self._cut([document] if isinstance(document, str) else document):
                    yield piece, len(piece.text)

    def _cut(self, blocks: Iterable[str]) -> Iterator[_Piece]:
        """Pieces that depend on the text alone, and not on the blocks that it came in."""
        text, start, is_first = "", 0, True
        for block in itertools.chain(blocks, [None]):
            if block is not None:
                text, start = text[start:] + block, 0
            while len(text) - start > (_PIECE if block is None else _LONGEST_PIECE):
                end = _next_cut(text, start)
                if end >= len(text):
                    break
                yield _Piece(text[start:end], is_first, False)
                start, is_first = end + (self._drops_space and text[end] == " "), False
        if text:
            yield _Piece(text[start:], is_first, True)

    def _encode_items(
        self, items: list[_Piece | np.ndarray], source_name: str
    ) -> tuple[np.ndarray, list[str]]:
        texts = [piece.text for piece in items if isinstance(piece, _Piece)]
        encoded = iter(self._encode(texts))
        runs = [
            np.array(self._start * piece.is_first + next(encoded) + [self.eos_id] * piece.is_last, self.dtype)
            if isinstance(piece, _Piece)
            else self._checked(piece, source_name)
            for piece in items
        ]
        return np.concatenate(runs), texts

    def _checked(self, tokens: np.ndarray, source_name: str) -> np.ndarray:
        """A row that was tokenised elsewhere. It keeps its own separators, and loses its padding."""
        if len(tokens) and (tokens.min() < 0 or tokens.max() >= self._id_limit or tokens.dtype.kind == "f"):
            raise DataError(
                f"{source_name} has token ids from {tokens.min()} to {tokens.max()}, and the tokenizer has "
                f"{self._id_limit}. Use the tokenizer that wrote it, and check dataset.token_encoding_type."
            )
        if self._pad_id not in (None, self.eos_id, *self._start) and self._pad_id in tokens[-1:]:
            kept = np.flatnonzero(tokens != self._pad_id)
            tokens = tokens[: kept[-1] + 1 if len(kept) else 0]
        return tokens.astype(self.dtype)


def _next_cut(text: str, start: int) -> int:
    for cut in _CUTS:
        if found := cut.search(text, start + _PIECE, start + _LONGEST_PIECE):
            return found.start()
    return start + _LONGEST_PIECE
