import io
import random
import tracemalloc

import pytest
import sentencepiece
from transformers import AutoTokenizer

from foundry_ext.cli import main
from foundry_ext.config.sections import TokenizerSection
from foundry_ext.data.tokenizer import load_tokenizer
from foundry_ext.data.tokenizer_training import sample_passages
from foundry_ext.models.sentinels import sentinel_ids
from tests.support.texts import prose, write_jsonl

UNSEEN = " Привет 🙂\n\n\tdef f(x):  {▁ <0x41>}\r\n  , n't ."


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """More distinct characters than the vocabulary has room for."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    rng = random.Random(0)
    words = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(2)) for _ in range(800)]
    texts = ["".join(rng.choices(words, k=100)) + "。" + prose(100, seed) for seed in range(40)]
    return write_jsonl(tmp_path / "a.jsonl", texts)


def trained(corpus, name, *flags):
    assert not main(["tokenizer", str(corpus), str(corpus.parent / name), *flags])
    return AutoTokenizer.from_pretrained(corpus.parent / name)


@pytest.mark.parametrize("style", ["t5", "llama"])
def test_it_has_the_size_and_the_special_tokens_and_loses_nothing(corpus, style):
    tokenizer = trained(corpus, "out", "--style", style, "--vocab_size", "800")
    assert len(tokenizer) == 800 and sentinel_ids(tokenizer) == list(range(799, 699, -1))
    assert [token.replace("▁", " ") for token in tokenizer.tokenize(" quick fox")] == [" quick", " fox"]
    ids = tokenizer(UNSEEN).input_ids
    assert tokenizer.decode(ids) == (f"{UNSEEN}</s>" if style == "t5" else f"<s>{UNSEEN}".replace("▁", " "))
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == ((0, 1) if style == "t5" else (3, 2))
    again = trained(corpus, "again", "--style", style, "--vocab_size", "800")
    assert again.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()


def test_llamas_style_has_the_same_ids_under_sentencepiece_whose_rules_llama_cpp_follows(corpus):
    tokenizer, text = (
        trained(corpus, "out", "--style", "llama", "--vocab_size", "800"),
        prose(300, 99) + UNSEEN,
    )
    model = sentencepiece.SentencePieceProcessor(str(corpus.parent / "out/tokenizer.model"))
    assert model.encode(text) == tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def test_the_sample_is_bounded_and_drawn_from_all_of_the_text():
    tracemalloc.start()
    sample = "".join(sample_passages((letter * 5000 for letter in "ab" for _ in range(2000)), 400_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 390_000 < len(sample) <= 400_000 and peak < 2_000_000
    assert sample.count("b") / len(sample) == pytest.approx(0.5, abs=0.1)


def test_mistakes_are_named_and_no_tokenizer_is_replaced(corpus, capsys):
    def message(*flags, status=1):
        assert main(["tokenizer", str(corpus), str(corpus.parent / "out"), "--style", "t5", *flags]) == status
        return capsys.readouterr().err

    assert "Give at least 375" in message("--vocab_size", "300")
    assert "no field 'body'" in message("--text_field", "body")
    assert "of the 100,000 tokens" in message("--vocab_size", "100000", status=0)
    assert "has a tokenizer" in message()


@pytest.mark.parametrize("name", ["", "spiece.model"])
def test_a_bare_sentencepiece_model_loads_as_t5s(tmp_path, name):
    model, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose(500).split("\n")),
        model_writer=model,
        vocab_size=50,
        minloglevel=2,
        **ids,
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    tokenizer = load_tokenizer(TokenizerSection({"name": str(tmp_path / name)}))
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the lazy fox")
    assert tokenizer("the lazy fox").input_ids == [*expected, 1]
    assert sentinel_ids(tokenizer) == list(range(149, 49, -1))
