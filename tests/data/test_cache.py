import io
import json
import os
import re
import shutil
import signal
import sys
import time

import pytest
import torch.distributed

from foundry_ext import train
from foundry_ext.cli import main
from foundry_ext.data.sources.documents import TextField
from foundry_ext.data.sources.files import FileSource
from foundry_ext.data.tokens import cache
from foundry_ext.data.tokens.cache import cache_root, cached_tokens
from foundry_ext.data.tokens.encoder import DocumentEncoder
from foundry_ext.errors import DataError
from tests.support.processes import run_ranks, start_process
from tests.support.runs import tiny_config
from tests.support.texts import EOS, FIRST_WORD, WORD_COUNT, byte_tokenizer, loader_of, word_tokenizer

BOOK_TOKENS = [*range(FIRST_WORD, FIRST_WORD + WORD_COUNT), EOS]


class Watched(FileSource):
    """Notes each reading in a file, which other processes see too, and can act part-way through one."""

    def __init__(self, path, midway=None):
        super().__init__([str(path)], TextField("text"), None)
        self.log, self.midway = path.parent / "readings", midway

    def documents(self, report):
        with self.log.open("a") as log:
            log.write("x")
        yield from super().documents(report)
        if self.midway:
            self.midway()


def tokens_of(path, midway=None, tokenizer=None):
    encoder = DocumentEncoder(tokenizer or word_tokenizer())
    return cached_tokens(Watched(path, midway), encoder, cache_root(None))


def readings(path):
    return len((path.parent / "readings").read_text())


def test_text_is_tokenised_once_even_when_it_is_touched_or_moved(book):
    first = tokens_of(book)
    assert first.open().tolist() == BOOK_TOKENS
    assert tokens_of(book) == first
    book.touch()
    assert tokens_of(book) == tokens_of(shutil.copy(book, book.with_name("moved.txt"))) == first
    assert readings(book) == 1


def test_a_known_source_is_not_even_hashed_and_no_encoder_is_built(book, monkeypatch):
    first = tokens_of(book)
    monkeypatch.setattr("foundry_ext.data.tokens.encoder.plain_text_encoder", lambda _: pytest.fail("built"))
    monkeypatch.setattr(FileSource, "content_key", lambda self: pytest.fail("read the text again"))
    assert tokens_of(book) == first


def test_other_text_another_tokenizer_or_another_version_gets_its_own_entry(book, monkeypatch):
    tokenizer = byte_tokenizer()
    entries = [tokens_of(book), tokens_of(book, tokenizer=tokenizer)]
    tokenizer.add_tokens(["w19"])
    entries.append(tokens_of(book, tokenizer=tokenizer))
    before = book.stat()
    book.write_text(book.read_text().replace("w0", "w7", 1))
    os.utime(book, ns=(before.st_atime_ns, before.st_mtime_ns))
    entries.append(tokens_of(book))
    assert entries[-1].open()[0] == FIRST_WORD + 7
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    entries.append(tokens_of(book))
    assert len({entry.path for entry in entries}) == readings(book) == 5


@pytest.mark.parametrize("name", ["tokens.bin", "meta.json"])
def test_a_damaged_entry_is_built_again(book, name):
    os.truncate(tokens_of(book).path.with_name(name), 10)
    assert tokens_of(book).open().tolist() == BOOK_TOKENS


def test_text_that_changes_while_it_is_read_is_not_cached(book, token_cache):
    with pytest.raises(DataError, match="changed while"):
        tokens_of(book, midway=lambda: book.write_text("w1"))
    assert not list(token_cache.glob("*/tokens.bin"))


def die_midway(book):
    tokens_of(book, midway=lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
def test_a_kill_leaves_neither_a_lock_nor_half_an_entry(book, token_cache):
    process = start_process(die_midway, book)
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(token_cache.glob("*.partial"))
    assert tokens_of(book).open().tolist() == BOOK_TOKENS
    assert not list(token_cache.glob("*.partial"))


def race(book):
    tokenizer = word_tokenizer()
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    return tokens_of(book, tokenizer=tokenizer).open().tolist()


@pytest.mark.slow
def test_of_ranks_that_race_one_tokenises_and_all_get_the_tokens(book):
    assert run_ranks(race, 3, book) == [BOOK_TOKENS] * 3
    assert readings(book) == 1


def test_a_terminal_gets_a_progress_bar(book, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    tokens_of(book, midway=lambda: time.sleep(0.15))  # the bar is redrawn at most ten times a second
    assert re.search(r"Tokenising 100%.*20,001 tokens", sys.stderr.getvalue())


def test_the_cache_can_be_moved(book, tmp_path, token_cache, monkeypatch):
    loader_of({"path": book, "max_seq_len": 8, "cache_dir": tmp_path / "mine"})
    assert list(tmp_path.glob("mine/*/tokens.bin")) and not token_cache.exists()
    with pytest.raises(DataError, match=r"can't be written.*dataset\.cache_dir"):
        loader_of({"path": book, "max_seq_len": 8, "cache_dir": book / "under-a-file"})
    monkeypatch.delenv("FOUNDRY_EXT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root(None) == tmp_path / "foundry_ext" / "tokens"


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "gone.txt").symlink_to(tmp_path / "absent")
    with pytest.raises(DataError, match=r"gone\.txt can't be read"):
        loader_of({"path": tmp_path / "texts", "max_seq_len": 8})


@pytest.mark.slow
def test_prepare_leaves_a_run_nothing_to_tokenise(tmp_path, book, capsys, monkeypatch):
    config = tiny_config("llama", tmp_path, max_duration="1ba", model__adapt_vocab_for_denoising=True)
    byte_tokenizer().save_pretrained(tmp_path / "plain")
    config["tokenizer"]["name"] = str(tmp_path / "plain")
    config["eval_loader"] = {"name": "text", "dataset": {"path": str(book)}}
    config["eval_subset_num_batches"] = 1
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert not main(["prepare", str(tmp_path / "run.yaml")])
    assert capsys.readouterr().out.count(" tokens in ") == 2
    monkeypatch.setattr(cache, "_build", lambda *_: pytest.fail("tokenised again"))
    assert train(config).state.timestamp.batch == 1
