"""Encode text so that whatever it spells, it never becomes a special token."""

import json
import re
from collections.abc import Callable
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerBase

from foundry_ext.models.sentinels import sentinel_ids

Encode = Callable[[list[str]], list[list[int]]]

_PROBE = "The 12,345 naïve Cats  said:\n\t“don't” 漢字 🙂"


def plain_text_encoder(tokenizer: PreTrainedTokenizerBase) -> tuple[Encode, str]:
    """A function that is safe to call from several threads, and a description that changes when it does."""
    ids = {*tokenizer.all_special_ids, *sentinel_ids(tokenizer)}
    ids |= {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    # A single character that doubles as a special token has no other spelling.
    special = {
        name: index for index in sorted(ids) if len(name := tokenizer.convert_ids_to_tokens(index)) > 1
    }
    return _fast_encoder(tokenizer, special) if tokenizer.is_fast else _slow_encoder(tokenizer, special)


def _fast_encoder(tokenizer: PreTrainedTokenizerBase, special: dict[str, int]) -> tuple[Encode, str]:
    # `split_special_tokens` is not enough: T5's `</s>` and sentinels are also pieces of its ordinary
    # vocabulary, which goes on matching them. So in a copy they get names that no text spells.
    renamed = {name: f"\ufdd0special\ufdd1{index}\ufdd0" for name, index in special.items()}
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    # Transformers leaves the settings of its last call in these.
    state.update(truncation=None, padding=None, post_processor=None)
    for token in state["added_tokens"]:
        if token["content"] in renamed:
            token.update(content=renamed[token["content"]], special=True, normalized=False)
    _rename_pieces(state["model"], renamed)
    description = json.dumps(state, sort_keys=True)
    backend = tokenizers.Tokenizer.from_str(description)
    backend.encode_special_tokens = True

    def encode(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    return encode, description


def _rename_pieces(model: dict[str, Any], renamed: dict[str, str]) -> None:
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(piece, piece): index for piece, index in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in renamed:
        model["unk_token"] = renamed[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if renamed.keys().isdisjoint([*pair, "".join(pair)])
        ]


def _slow_encoder(tokenizer: PreTrainedTokenizerBase, special: dict[str, int]) -> tuple[Encode, str]:
    spelling = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode_one(text: str) -> list[int]:
        # Cut inside each spelling, since these tokenizers can't all be told to overlook one.
        cuts = [found.start() + 1 for found in spelling.finditer(text)]
        parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        return [
            index for part in parts for index in tokenizer.convert_tokens_to_ids(tokenizer.tokenize(part))
        ]

    # Their rules live in code, so the vocabulary and a sample of their work stand in for them.
    description = [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), encode_one(_PROBE)]
    return lambda texts: [encode_one(text) for text in texts], json.dumps(description)
