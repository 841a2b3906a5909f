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
from typing import Any, NamedTuple, TypeVar

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.data.sources.documents import Document
from foundry_ext.data.tokenizer import leading_ids
from foundry_ext.data.tokens.plain_text import Encode, plain_text_encoder
from foundry_ext.errors import ConfigError, DataError

_PIECE = 1 << 12  # characters; tokenizers slow down on long strings
_LONGEST_PIECE = 1 << 18
_TASK = 1 << 17  # characters or ready tokens handed to a thread at once
# A single space is a place where cutting a text doesn't change its tokens; between words is safest.
_SPACES = (re.compile(r" (?<=\w )(?=\w)"), re.compile(r" (?<=\S )(?=\S)"))
_CONTEXT = 64  # characters on each side of any other cut, with which it is tried out
ID_BITS = (1 << 29) - 1  # an encoder may mark tokens in the bits above

Tag = TypeVar("Tag")


class _Piece(NamedTuple):
    text: str
    is_first: bool
    is_last: bool
    lead: str = ""  # the text before it, if its first tokens depend on that


class Encoded(NamedTuple):
    tokens: np.ndarray
    characters: int  # other than white space
    lost: int  # those of them that became <unk>


class Encoder(ABC):
    """Turns a source's documents into the tokens that are cached."""

    _settings: str  # what the tokens depend on, besides the tokenizer

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer needs an eos_token to end each document with.")
        # We run our own threads: the pool in `tokenizers` would hang in a forked loader worker.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self.tokenizer = tokenizer
        self.eos_id: int = tokenizer.eos_token_id
        # Byte-level tokenizers lose nothing, and often name their EOS or BOS as their <unk>.
        others = (self.eos_id, tokenizer.bos_token_id)
        self._unk_id = None if tokenizer.unk_token_id in others else tokenizer.unk_token_id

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
        tokenizer = self.tokenizer
        if not tokenizer.is_fast:
            return self.fingerprint
        state = [self._settings, str(tokenizer.special_tokens_map), tokenizer.backend_tokenizer.to_str()]
        return hashlib.sha256("\0".join(state).encode()).hexdigest()

    def encode(self, documents: Iterable[Any], source_name: str) -> Iterator[np.ndarray]:
        """Runs of tokens, in the order of the documents."""
        tasks = ((None, items) for items, _ in self.tasks(documents))
        return (encoded.tokens for _, encoded in self.encode_tasks(tasks, source_name))

    def tasks(self, documents: Iterable[Any]) -> Iterator[tuple[list[Any], int]]:
        """Work for one thread at a time, with its size in characters."""
        task, size = [], 0
        for item, length in self._items(documents):
            task.append(item)
            if (size := size + length) >= _TASK:
                yield task, size
                task, size = [], 0
        if task:
            yield task, size

    def encode_tasks(
        self, tasks: Iterable[tuple[Tag, list[Any]]], source_name: str
    ) -> Iterator[tuple[Tag, Encoded]]:
        """Each task's tokens with its tag, in order. The machine's ranks share its cores."""

        def encode(tag: Tag, items: list[Any]) -> tuple[Tag, Encoded]:
            tokens, texts = self._encode_items(items, source_name)
            characters, unknown = _visible_length("".join(texts)), self.count_unknown(tokens)
            lost = min(max(characters - self.count_spelt(tokens), unknown), characters) if unknown else 0
            return tag, Encoded(tokens, characters, lost)

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = -(-cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        running: collections.deque[Future[tuple[Tag, Encoded]]] = collections.deque()
        with ThreadPoolExecutor(threads) as pool:
            for task in tasks:
                running.append(pool.submit(encode, *task))
                if len(running) > 4 * threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def count_unknown(self, tokens: np.ndarray) -> int:
        return 0 if self._unk_id is None else int(np.count_nonzero(self._ids(tokens) == self._unk_id))

    def count_spelt(self, tokens: np.ndarray) -> int:
        """How much text the tokens spell. One <unk> can stand for pages, so counting those isn't enough."""
        return int(self._token_lengths.take(self._ids(tokens), mode="clip").sum())

    def _ids(self, tokens: np.ndarray) -> np.ndarray:
        return tokens & ID_BITS if tokens.itemsize > 2 else tokens

    @cached_property
    def _token_lengths(self) -> np.ndarray:
        vocabulary = self.tokenizer.get_vocab()
        lengths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        lengths[list(vocabulary.values())] = [_visible_length(token.replace("▁", "")) for token in vocabulary]
        lengths[[index for index in (self._unk_id, self.eos_id) if index is not None]] = 0
        return lengths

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
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def _plain_text(self) -> tuple[Encode, str]:
        return plain_text_encoder(self.tokenizer)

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
        text, start, is_first, lead = "", 0, True, ""
        for block in itertools.chain(blocks, [None]):
            if block is not None:
                text, start = text[start:] + block, 0
            while len(text) - start > (_PIECE if block is None else _LONGEST_PIECE):
                end, needs_lead = self._next_cut(text, start)
                if end >= len(text):
                    break
                yield _Piece(text[start:end], is_first, False, lead)
                lead = text[max(end - _CONTEXT, start) : end] if needs_lead else ""
                skips_space = not needs_lead and text[end] == " " and self._drops_space
                start, is_first = end + skips_space, False
        if text:
            yield _Piece(text[start:], is_first, True, lead)

    def _next_cut(self, text: str, start: int) -> tuple[int, bool]:
        """Where the piece from `start` ends, and whether the next must be encoded behind this one's end."""
        first, limit = start + _PIECE, start + 4 * _PIECE
        if space := _find_space(text, first, limit):
            return space.start(), False
        # Look for a place where a token ends whatever follows: by a line break if possible, else anywhere.
        line_break = text.find("\n", first, limit)
        candidates = [line_break, line_break + 1] if line_break >= 0 else []
        for end in [*candidates, *range(first, first + _CONTEXT)]:
            left = text[max(end - _CONTEXT, start) : end]
            whole, before = self._encode([left + text[end : end + _CONTEXT], left])
            if whole[: len(before)] == before:
                return end, True
        return limit, False

    def _encode_items(
        self, items: list[_Piece | np.ndarray], source_name: str
    ) -> tuple[np.ndarray, list[str]]:
        pieces = [piece for piece in items if isinstance(piece, _Piece)]
        encoded = iter(self._encode([piece.lead + piece.text for piece in pieces]))
        runs = []
        for item in items:
            if not isinstance(item, _Piece):
                runs.append(self._checked(item, source_name))
                continue
            ids = next(encoded)
            if item.lead:
                ids = ids[len(self._encode([item.lead])[0]) :]
            runs.append(
                np.array(self._start * item.is_first + ids + [self.eos_id] * item.is_last, self.dtype)
            )
        return np.concatenate(runs), [piece.text for piece in pieces]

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


class Format1Check(DocumentEncoder):
    """Goes through a text's cuts as the cache's format 1 made them, to see whether its entry is right.

    Where it found no space it cut at a line's start or anywhere, which changes some tokenizers' tokens.
    """

    is_exact = True

    def count_characters(self, documents: Iterable[Document]) -> int:
        """Those other than white space. Afterwards `is_exact` says whether every cut was harmless."""
        pieces = (item for item, _ in self._items(documents) if isinstance(item, _Piece))
        return sum(_visible_length(piece.text) for piece in pieces)

    def _next_cut(self, text: str, start: int) -> tuple[int, bool]:
        first, limit = start + _PIECE, start + _LONGEST_PIECE
        if space := _find_space(text, first, limit):
            return space.start(), False
        line_start = re.compile(r"(?<=\S\n)(?=\S)").search(text, first, limit)
        end = line_start.start() if line_start else limit
        left, right = text[end - _CONTEXT : end], text[end : end + _CONTEXT]
        whole, before, after = self._encode([left + right, left, right])
        self.is_exact &= whole == before + after
        return end, False


def _find_space(text: str, first: int, limit: int) -> re.Match[str] | None:
    return _SPACES[0].search(text, first, limit) or _SPACES[1].search(text, first, limit)


def _visible_length(text: str) -> int:
    return len(text) - text.count(" ") - text.count("\n") - text.count("\t")
