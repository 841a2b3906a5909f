"""Turn generated tokens back into text."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from foundry_ext.models.sentinels import sentinel_ids


def special_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """`all_special_ids` lacks the added tokens that are only marked as special, such as Llama 3's."""
    marked = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    # ByT5's sentinels are also its last bytes, which most scripts need.
    named = (index for index in sentinel_ids(tokenizer) if len(tokenizer.convert_ids_to_tokens(index)) > 1)
    return {*tokenizer.all_special_ids, *marked, *named}


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """Special tokens are spelt out. A model's vocabulary may be padded beyond the tokenizer's."""
    size = len(tokenizer)
    return tokenizer.decode([token for token in tokens if token < size], clean_up_tokenization_spaces=False)


def decode_continuation(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """The text with the space that starts it, which some tokenizers drop at the start of a text."""
    before = tokenizer.encode("a", add_special_tokens=False)
    return decode(tokenizer, [*before, *tokens])[len(decode(tokenizer, before)) :]
