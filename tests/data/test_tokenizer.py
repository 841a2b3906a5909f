import http.server

import pytest

from foundry_ext import adapt_tokenizer_for_denoising
from foundry_ext.errors import ConfigError
from foundry_ext.models.sentinels import sentinel_ids
from foundry_ext.training.built_ins import build_tokenizer
from tests.support.hub import serving
from tests.support.texts import SENTINELS, byte_tokenizer, unigram_tokenizer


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
    assert "<chat>" in tokenizer.additional_special_tokens

    tokenizer.save_pretrained(tmp_path)
    loaded = build_tokenizer({"name": str(tmp_path), "kwargs": {"model_max_length": 77}})
    assert sentinel_ids(loaded) == tokenizer.sentinel_token_ids
    assert (loaded.pad_token, loaded.model_max_length) == ("<pad>", 77)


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
    assert "couldn't be loaded" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "GatedRepo", "is gated"), (404, "RepoNotFound", "Check the spelling"), (None, "", "be reached")],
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
    with serving(Hub, monkeypatch) as server:
        server.requests = 0
        yield server
