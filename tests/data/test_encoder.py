import numpy as np
import pytest
from transformers import ByT5Tokenizer

from foundry_ext.data.tokens import encoder
from foundry_ext.data.tokens.encoder import DocumentEncoder
from tests.support.texts import (
    EOS,
    byte_tokenizer,
    prefixing_tokenizer,
    prose,
    unigram_tokenizer,
    word_tokenizer,
)

KINDS = [byte_tokenizer, unigram_tokenizer, prefixing_tokenizer]


def encode(tokenizer, *documents):
    return np.concatenate(list(DocumentEncoder(tokenizer).encode(documents, "test"))).tolist()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(encoder, "_PIECE", 20)
    monkeypatch.setattr(encoder, "_LONGEST_PIECE", 200)
    monkeypatch.setattr(encoder, "_TASK", 100)


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_cut_into_pieces_gives_the_tokens_that_it_gives_whole(kind, small_pieces):
    tokenizer = kind()
    texts = [prose(words, words).replace("<", "") for words in (3000, 1, 10)]
    expected = [index for text in texts for index in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]
    assert encode(tokenizer, *texts) == expected
    in_blocks = [iter([text[start : start + 37] for start in range(0, len(text), 37)]) for text in texts]
    assert encode(tokenizer, *in_blocks) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("separator", ["\n", ""])
def test_text_without_spaces_gives_the_tokens_that_it_gives_whole(kind, separator, small_pieces):
    tokenizer, text = kind(), separator.join(prose(600).replace("<", "").split())
    assert len(list(DocumentEncoder(tokenizer)._cut([text]))) > 20
    assert encode(tokenizer, text) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]


def test_text_without_spaces_is_cut_too_and_nothing_is_lost(small_pieces):
    tokenizer, text = byte_tokenizer(), "漢字🙂" * 500 + "\nline" * 100
    pieces = list(DocumentEncoder(tokenizer)._cut([text]))
    assert max(len(piece.text) for piece in pieces) <= 200
    assert tokenizer.decode(encode(tokenizer, text)) == text + "</s>"


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_special_token_stays_text(kind):
    tokenizer, text = kind(), "the </s> fox <extra_id_0> dog<s></s>"
    assert tokenizer.eos_token_id in tokenizer(text).input_ids
    *ids, last = encode(tokenizer, text)[bool(tokenizer.bos_token) :]
    assert last == tokenizer.eos_token_id
    assert not set(ids) & set(tokenizer.all_special_ids)
    spelt = "".join(tokenizer.convert_ids_to_tokens(ids))
    assert spelt.replace("▁", " ").replace("Ġ", " ").strip() == text
    assert tokenizer.eos_token_id in tokenizer(text).input_ids, "the caller's tokenizer is as it was"


def test_a_slow_tokenizer_works_and_keeps_special_spellings_as_text():
    text = "the </s> fox <extra_id_0>"
    assert encode(ByT5Tokenizer(), text) == [*(byte + 3 for byte in text.encode()), EOS]


def test_an_earlier_truncating_call_changes_neither_the_tokens_nor_the_cache_key():
    tokenizer = byte_tokenizer()
    before = encode(tokenizer, prose(50)), DocumentEncoder(tokenizer).fingerprint
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert (encode(tokenizer, prose(50)), DocumentEncoder(tokenizer).fingerprint) == before


def test_ids_past_16_bits_and_added_words_survive():
    tokenizer = unigram_tokenizer(size=1 << 16)
    tokenizer.add_tokens(["zebra"])
    assert encode(tokenizer, "zebra") == [1 << 16, EOS]
    assert DocumentEncoder(word_tokenizer()).dtype.itemsize == 2
