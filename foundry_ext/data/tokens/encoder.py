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
from foundry_ext.data.tokens.plain_text import Encode, plain_text_encoder, tokenizer_signature
from foundry_ext.errors import ConfigError, DataError

_PIECE = 1 << 12  # characters; tokenizers slow down on long strings
_LONGEST_PIECE = 1 << 18
_TASK = 1 << 17  # characters or ready tokens handed to a thread at once
# A single space is a place where cutting a text doesn't change its tokens; between words is safest.
_SPACES = (re.compile(r" (?<=\w )(?=\w)"), re.compile(r" (?<=\S )(?=\S)"))
_LINE_START = re.compile(r"(?<=\S\n)(?=\S)")
_CONTEXT = 64  # characters on each side of any other cut, with which it is tried out
ID_BITS = (1 << 29) - 1  # an encoder may mark tokens in the bits above

Tag = TypeVar("Tag")


class _Piece(NamedTuple):
    text: str
    is_first: bool
    is_last: bool
    lead: str = ""  # the text before it, if its first tokens depend on that
    is_blind: bool = False  # whether the cut before it may have changed the tokens


class Encoded(NamedTuple):
    tokens: np.ndarray
    characters: int  # other than white space
    lost: int  # those of them that became <unk>


class Encoder(ABC):
    """Turns a source's documents into the tokens that are cached."""

    _settings: str  # what the tokens depend on, besides the tokenizer
    legacy = False  # whether it gives the tokens of 0.1.0, for a run that began there

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token_id is None:
            raise ConfigError("The tokenizer needs an eos_token to end each document with.")
        # We run our own threads: the pool in `tokenizers` would hang in a forked loader worker.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._tokenizer = tokenizer
        self.eos_id: int = tokenizer.eos_token_id
        # Byte-level tokenizers lose nothing, and give the name to one of their other special tokens.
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
        return tokenizer_signature(self._tokenizer, self._settings) or self.fingerprint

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
        def encode(tag: Tag, items: list[Any]) -> tuple[Tag, Encoded]:
            tokens, texts = self._encode_items(items, source_name)
            characters, unknown = _visible_length("".join(texts)), self.unknown_in(tokens)
            lost = min(max(characters - self.characters_in(tokens), unknown), characters) if unknown else 0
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

    def unknown_in(self, tokens: np.ndarray) -> int:
        return 0 if self._unk_id is None else int(np.count_nonzero(self._ids(tokens) == self._unk_id))

    def characters_in(self, tokens: np.ndarray) -> int:
        """How much text the tokens spell. One <unk> can stand for pages, so counting those isn't enough."""
        return int(self._token_lengths.take(self._ids(tokens), mode="clip").sum())

    def _ids(self, tokens: np.ndarray) -> np.ndarray:
        return tokens & ID_BITS if tokens.itemsize > 2 else tokens

    @cached_property
    def _token_lengths(self) -> np.ndarray:
        vocabulary = self._tokenizer.get_vocab()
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

    def __init__(self, tokenizer: PreTrainedTokenizerBase, legacy: bool = False) -> None:
        super().__init__(tokenizer)
        self.legacy = legacy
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
                for piece in self._cut([document] if isinstance(document, str) else document, self.legacy):
                    yield piece, len(piece.text)

    def measure_if_as_released(self, documents: Iterable[Document]) -> int | None:
        """The characters in the documents, or None if the way that 0.1.0 cut them changed their tokens."""
        characters, before = 0, ""
        for document in documents:
            if isinstance(document, np.ndarray):
                continue
            for piece in self._cut([document] if isinstance(document, str) else document, legacy=True):
                if piece.is_blind:
                    left, right = before[-_CONTEXT:], piece.text[:_CONTEXT]
                    whole, *parts = self._encode([left + right, left, right])
                    if whole != parts[0] + parts[1]:
                        return None
                characters, before = characters + _visible_length(piece.text), piece.text
        return characters

    def _cut(self, blocks: Iterable[str], legacy: bool = False) -> Iterator[_Piece]:
        """Pieces that depend on the text alone, and not on the blocks that it came in."""
        text, start, is_first, lead, is_blind = "", 0, True, "", False
        for block in itertools.chain(blocks, [None]):
            if block is not None:
                text, start = text[start:] + block, 0
            while len(text) - start > (_PIECE if block is None else _LONGEST_PIECE):
                first, limit = start + _PIECE, start + (_LONGEST_PIECE if legacy else 4 * _PIECE)
                space = _SPACES[0].search(text, first, limit) or _SPACES[1].search(text, first, limit)
                found = space or (_LINE_START.search(text, first, limit) if legacy else None)
                tried = None if space or legacy else self._tried_cut(text, first, limit)
                if (end := found.start() if found else tried or limit) >= len(text):
                    break
                yield _Piece(text[start:end], is_first, False, lead, is_blind)
                lead, is_blind = text[max(end - _CONTEXT, start) : end] if tried else "", not (space or tried)
                start, is_first = end + (not tried and text[end] == " " and self._drops_space), False
        if text:
            yield _Piece(text[start:], is_first, True, lead, is_blind)

    def _tried_cut(self, text: str, first: int, limit: int) -> int | None:
        """A place where a token ends whatever follows: by a line break if possible, else anywhere."""
        line_break = text.find("\n", first, limit)
        for end in [line_break, line_break + 1] * (line_break >= 0) + list(range(first, first + _CONTEXT)):
            left = text[max(end - _CONTEXT, first - _PIECE) : end]
            whole, before = self._encode([left + text[end : end + _CONTEXT], left])
            if whole[: len(before)] == before:
                return end
        return None

    def _encode_items(
        self, items: list[_Piece | np.ndarray], source_name: str
    ) -> tuple[np.ndarray, list[str]]:
        pieces = [piece for piece in items if isinstance(piece, _Piece)]
        encoded = (
            ids[len(self._encode([piece.lead])[0]) :] if piece.lead else ids
            for piece, ids in zip(
                pieces, self._encode([each.lead + each.text for each in pieces]), strict=True
            )
        )
        runs = [
            np.array(self._start * piece.is_first + next(encoded) + [self.eos_id] * piece.is_last, self.dtype)
            if isinstance(piece, _Piece)
            else self._checked(piece, source_name)
            for piece in items
        ]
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


def _visible_length(text: str) -> int:
    return len(text) - text.count(" ") - text.count("\n") - text.count("\t")
