"""Turn pairs and conversations into one stream of token ids, whose top bits mark the examples in it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from foundry_ext.data.finetuning.chat import ChatTemplate, Example
from foundry_ext.data.finetuning.messages import Conversation
from foundry_ext.data.finetuning.records import Pair, Sample
from foundry_ext.data.sources.documents import checked_text
from foundry_ext.data.tokenizer import leading_ids
from foundry_ext.data.tokens.encoder import ID_BITS, DocumentEncoder, Encoder
from foundry_ext.errors import ConfigError, DataError

SCORED, STARTS_EXAMPLE, STARTS_RECORD = 1 << 31, 1 << 30, 1 << 29
# A rejected example follows its chosen one, and its first token has STARTS_RECORD without STARTS_EXAMPLE.
# An example ends with its `keep_fields`: each half of a float32, above any token's id.
NUMBER = 1 << 28
_RULES_VERSION = 2  # raise it when a record would give other tokens, so that none are served from the cache


def prompt_ids(tokenizer: PreTrainedTokenizerBase, prompt: str, is_encoder_decoder: bool) -> list[int]:
    """What a model reads of a pair's prompt, in training and so also when it generates."""
    if is_encoder_decoder:
        return tokenizer(prompt, verbose=False)["input_ids"] or [tokenizer.eos_token_id]
    return leading_ids(tokenizer) + tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]


class ExampleEncoder(Encoder):
    """An encoder-decoder's example is its input and then its target, so a conversation gives one a turn."""

    dtype = np.dtype("<u4")

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, is_encoder_decoder: bool, variables: Mapping[str, object]
    ) -> None:
        super().__init__(tokenizer)
        self._is_encoder_decoder = is_encoder_decoder
        self._template = ChatTemplate(tokenizer, variables)
        framing = [is_encoder_decoder, prompt_ids(tokenizer, "a", is_encoder_decoder)]
        self._settings = json.dumps(
            [_RULES_VERSION, framing, tokenizer.chat_template, variables], default=str
        )

    @cached_property
    def fingerprint(self) -> str:
        plain = DocumentEncoder(self.tokenizer).fingerprint
        return hashlib.sha256(
            f"{self._settings} {self.tokenizer.special_tokens_map} {plain}".encode()
        ).hexdigest()

    def _items(self, documents: Iterable[Sample]) -> Iterator[tuple[Sample, int]]:
        for sample in documents:
            sizes = (
                len(str(each[1:] if isinstance(each, Conversation) else each)) for each in sample.examples
            )
            yield sample, sum(sizes)

    def _encode_items(self, items: list[Sample], source_name: str) -> tuple[np.ndarray, list[str]]:
        records, texts = [], []
        for sample in items:
            numbers = np.array(sample.numbers, "<f4").view("<u2").astype(self.dtype) | NUMBER
            for is_rejected, item in enumerate(sample.examples):
                if isinstance(item, Pair):
                    examples, text = [self._pair(item)], item.prompt + item.response
                else:
                    rendered = self._template.examples(item, by_turn=self._is_encoder_decoder)
                    text = "".join(each.text for each in rendered)
                    checked_text(text, item.place)
                    examples = list(map(self._conversation, rendered))
                    if len(examples) > 1 and len(sample.examples) > 1:
                        raise DataError(
                            f"{item.place}: this response needs a row for each turn. Keep one turn."
                        )
                for example in examples:
                    example[0] &= ID_BITS  # nothing predicts a first token
                    example[0] |= 0 if is_rejected else STARTS_EXAMPLE
                    records += [example, numbers]
                examples[0][0] |= STARTS_RECORD
                texts.append(text)
        return np.concatenate(records), texts

    def _ids(self, tokens: np.ndarray) -> np.ndarray:
        return tokens[tokens & NUMBER == 0] & ID_BITS

    def _pair(self, pair: Pair) -> np.ndarray:
        prompt = prompt_ids(self.tokenizer, pair.prompt, self._is_encoder_decoder)
        continues = pair.prompt and not self._is_encoder_decoder and self._adds_space
        response = self._continuation(pair.response) if continues else self._ids_of(pair.response)
        tokens = np.array(prompt + response + [self.eos_id] * (response[-1:] != [self.eos_id]), self.dtype)
        tokens[len(prompt) :] |= SCORED
        return tokens

    def _ids_of(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece's do."""
        return self._continuation("a") != self._ids_of("a")

    def _continuation(self, text: str) -> list[int]:
        """The text's tokens where it follows another: behind a character that doesn't merge with it."""
        for lead in "\n0":
            before, whole = self._ids_of(lead), self._ids_of(lead + text)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return self._ids_of(text)

    def _conversation(self, example: Example) -> np.ndarray:
        if not self.tokenizer.is_fast:
            raise ConfigError(
                "Conversations need a tokenizer that has a tokenizer.json. Use pairs with this one."
            )
        encoded = self.tokenizer(
            example.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(encoded["input_ids"], self.dtype)
        starts, ends = np.array(encoded["offset_mapping"]).T
        for start, end in example.scored:
            tokens[(ends > start) & (starts < end)] |= SCORED
        return tokens
