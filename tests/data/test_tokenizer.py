import http.server
import io
import json

import pytest
import sentencepiece
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from foundry_ext import adapt_tokenizer_for_denoising
from foundry_ext.data.tokenizer_saving import portable_tokenizer_files, save_tokenizer
from foundry_ext.errors import ConfigError
from foundry_ext.models.sentinels import sentinel_ids
from foundry_ext.training.built_ins import build_tokenizer
from tests.support.hub import serving
from tests.support.texts import SENTINELS, byte_tokenizer, prefixing_tokenizer, prose, unigram_tokenizer


def test_sentinels_are_found_by_name_after_tokens_are_added():
    tokenizer = unigram_tokenizer(size=32100)
    tokenizer.add_tokens(["zebra", "yak"])
    adapt_tokenizer_for_denoising(tokenizer)
    assert len(tokenizer) == 32102
    assert sentinel_ids(tokenizer) == tokenizer.sentinel_token_ids == list(range(32099, 31999, -1))


def test_adapting_adds_what_is_missing_once_and_survives_saving(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<chat>", "<extra_id_5>"]})
    before = tokenizer.get_vocab()
    adapt_tokenizer_for_denoising(tokenizer)
    adapted = tokenizer.get_vocab()
    adapt_tokenizer_for_denoising(tokenizer)
    assert tokenizer.get_vocab() == adapted
    assert adapted.keys() - before.keys() == {*SENTINELS, "<pad>"} - {"<extra_id_5>"}
    assert before.items() <= adapted.items()
    assert "<chat>" in tokenizer.extra_special_tokens

    tokenizer.save_pretrained(tmp_path)
    loaded = build_tokenizer({"name": str(tmp_path), "kwargs": {"model_max_length": 77}})
    assert sentinel_ids(loaded) == tokenizer.sentinel_token_ids
    assert (loaded.pad_token, loaded.model_max_length) == ("<pad>", 77)


def published(folder, tokenizer, **settings):
    tokenizer.save_pretrained(folder)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return str(folder)


def test_ids_are_those_of_tokenizer_json_here_and_in_an_export(tmp_path):
    original, text = byte_tokenizer(), "says 12 things"
    original.add_special_tokens({"extra_special_tokens": ["<end>"]})
    original.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    name, expected = published(tmp_path, original, tokenizer_class="GPT2Tokenizer"), original.encode(text)
    assert AutoTokenizer.from_pretrained(name).encode(text) != expected
    save_tokenizer(loaded := build_tokenizer({"name": name}), tmp_path / "out")
    assert loaded.encode(text) == AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected
    # What transformers 4.51 needs.
    saved = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert saved["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in saved
    assert saved["additional_special_tokens"] == ["<end>"]


def test_asking_for_an_eos_keeps_the_bos(tmp_path):
    name = published(tmp_path, prefixing_tokenizer())
    ids = build_tokenizer({"name": name, "kwargs": {"add_eos_token": True}}).encode("fox")
    assert (ids[0], ids[-1]) == (1, 2)


@pytest.mark.parametrize("kind", [{}, {"model_type": "bpe"}, {"byte_fallback": True, "vocab_size": 305}])
def test_a_sentencepiece_model_keeps_its_ids_and_is_exported(tmp_path, kind):
    model, text = io.BytesIO(), "the lazy fox Ж"
    lines = iter(prose(500).split("\n"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, **{"vocab_size": 50, **kind}
    )
    (tmp_path / "mine.model").write_bytes(model.getvalue())
    save_tokenizer(build_tokenizer({"name": str(tmp_path / "mine.model")}), tmp_path / "out")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text, add_eos=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == expected
    assert (tmp_path / "out/spiece.model").read_bytes() == model.getvalue()


@pytest.mark.parametrize("key", ["hf_token", "token", "use_auth_token", "api_key"])
def test_a_secret_is_never_saved_nor_taken_for_a_token(tmp_path, key):
    original, secret = byte_tokenizer(), {key: "hf_hunter2"}
    for name, stored, given in (("given", {}, secret), ("stored", secret, {})):
        tokenizer = build_tokenizer({"name": published(tmp_path / name, original, **stored), "kwargs": given})
        save_tokenizer(tokenizer, tmp_path / "out")
        assert len(tokenizer) == len(original)
        assert not any("hunter2" in path.read_text() for path in (tmp_path / "out").iterdir())
    files = portable_tokenizer_files({"tokenizer_config.json": json.dumps(secret).encode()})
    assert b"hunter2" not in files["tokenizer_config.json"]


def test_no_path_or_link_leads_outside_the_folder(tmp_path):
    (private := tmp_path / "private.model").write_text("private")
    byte_tokenizer().backend_tokenizer.save(str(other := tmp_path / "tokenizer.4.0.json"))
    for settings in (
        {"vocab_file": str(private)},
        {"merges": "../private.model"},
        {"init_inputs": [str(private)]},
        {"fast_tokenizer_files": [str(other)]},
    ):
        assert "outside the tokenizer's" in refusal(published(tmp_path / "a", byte_tokenizer(), **settings))
    name = published(
        tmp_path / "b", byte_tokenizer(), tokenizer_file=str(private), vocab_file="/gone/a.model"
    )
    save_tokenizer(build_tokenizer({"name": name}), tmp_path / "out")
    assert not any("private" in path.read_text() for path in (tmp_path / "out").iterdir())
    (tmp_path / "b/chat_template.jinja").symlink_to(private)
    assert "outside its folder" in refusal(name)


def refusal(name):
    with pytest.raises(ConfigError) as caught:
        build_tokenizer({"name": str(name)})
    assert len(str(caught.value)) < 400 + len(str(name)) and "\n" not in str(caught.value)
    return str(caught.value)


def test_a_missing_or_damaged_folder_gets_a_short_message(tmp_path, no_network):
    assert "is not a folder here" in refusal(tmp_path / "absent")
    assert "holds no tokenizer files" in refusal(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert "is a file" in refusal(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer.json").write_text("{")
    assert "Check its files" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "GatedRepo", "is gated"), (404, "RepoNotFound", "Check the name"), (None, "", "be reached")],
)
def test_a_hub_that_refuses_or_is_down_gets_a_short_message(local_hub, status, code, message):
    local_hub.answer = (status, code)
    assert message in refusal("someone/some-model")
    assert local_hub.requests


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        status, code = self.server.answer
        if status:  # otherwise hang up
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()


@pytest.fixture
def local_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between retries
    with serving(Hub, monkeypatch) as server:
        server.requests = 0
        yield server
