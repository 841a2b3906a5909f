import hashlib
import io
import json
import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import torch.distributed

from foundry_ext import train
from foundry_ext.cli import main
from foundry_ext.data.sources import files
from foundry_ext.data.sources.documents import TextField
from foundry_ext.data.sources.files import FileSource
from foundry_ext.data.tokens import building, encoder, pieces
from foundry_ext.data.tokens.cache import TokenCache
from foundry_ext.data.tokens.encoder import DocumentEncoder
from foundry_ext.errors import DataError
from tests.support.processes import run_ranks, start_process
from tests.support.runs import tiny_config
from tests.support.texts import (
    EOS,
    FIRST_WORD,
    WORD_COUNT,
    byte_tokenizer,
    loader_of,
    numbered,
    prefixing_tokenizer,
    prose,
    stacked,
    unigram_tokenizer,
    word_tokenizer,
)

BOOK_TOKENS = [*range(FIRST_WORD, FIRST_WORD + WORD_COUNT), EOS]


class Watched(DocumentEncoder):
    """Notes how many tokens it makes in a file, which other processes see too, and can act as it does."""

    def _encode_items(self, items, source_name):
        self.midway()
        tokens, texts = super()._encode_items(items, source_name)
        with self.log.open("a") as log:
            log.write(f"{len(tokens)}\n")
        return tokens, texts


def tokens_of(path, midway=lambda: None, tokenizer=None):
    watched = Watched(tokenizer or word_tokenizer())
    watched.log, watched.midway = path.parent / "made", midway
    return TokenCache().tokens(FileSource([str(path)], TextField("text"), None), watched)


def ids_of(path, **settings):
    return np.concatenate(list(tokens_of(path, **settings).scan())).tolist()


def made(path):
    """The tokens made since the last call."""
    log = path.parent / "made"
    log.touch()
    count = sum(map(int, log.read_text().split()))
    log.unlink()
    return count


def small_pieces(change=setattr):
    """The book becomes about thirteen."""
    change(building, "_PIECE_CHARACTERS", 10_000)
    change(encoder, "_TASK", 1000)


def test_text_is_tokenised_once_even_when_it_is_touched_or_moved(book):
    assert ids_of(book) == BOOK_TOKENS and made(book) == len(BOOK_TOKENS)
    book.touch()
    assert ids_of(book) == ids_of(shutil.copy(book, book.with_name("moved.txt"))) == BOOK_TOKENS
    assert not made(book)


def test_a_known_source_is_not_even_hashed_and_no_encoder_is_built(book, monkeypatch):
    first = tokens_of(book)
    monkeypatch.setattr(encoder, "plain_text_encoder", lambda _: pytest.fail("built an encoder"))
    monkeypatch.setattr(files, "file_digest", lambda _: pytest.fail("read the text again"))
    assert tokens_of(book).digest == first.digest


def test_other_text_another_tokenizer_or_another_version_is_tokenised_anew(book, monkeypatch):
    tokenizer = byte_tokenizer()
    entries = [tokens_of(book), tokens_of(book, tokenizer=tokenizer)]
    tokenizer.add_tokens(["w19"])
    entries.append(tokens_of(book, tokenizer=tokenizer))
    before = book.stat()
    book.write_text(book.read_text().replace("w0", "w7", 1))
    os.utime(book, ns=(before.st_atime_ns, before.st_mtime_ns))
    entries.append(tokens_of(book))
    assert entries[-1].read(0, 1) == FIRST_WORD + 7 and len({entry.digest for entry in entries}) == 4
    made(book)
    monkeypatch.setattr(building, "FORMAT_VERSION", building.FORMAT_VERSION + 1)
    assert tokens_of(book).count == made(book)


def test_a_new_file_costs_only_itself_and_the_digest_knows_no_pieces(tmp_path, monkeypatch):
    (folder := tmp_path / "texts").mkdir()
    for number in (0, 2, 3):
        (folder / f"{number}.txt").write_text(numbered(number * 3000, number * 3000 + 3000))
    tokens_of(folder), made(folder)
    (folder / "1.txt").write_text("w1 w2")
    hashed, file_digest = [], files.file_digest
    monkeypatch.setattr(files, "file_digest", lambda file: hashed.append(file.size) or file_digest(file))
    grown = tokens_of(folder), ids_of(folder)
    assert made(folder) == 3 and hashed == [5]
    monkeypatch.setenv("FOUNDRY_EXT_CACHE", str(tmp_path / "fresh"))
    small_pieces(monkeypatch.setattr)
    assert (tokens_of(folder).digest, ids_of(folder)) == (grown[0].digest, grown[1])


def test_a_mixtures_streams_read_each_index_once(tmp_path, monkeypatch):
    streams = {f"s{number}": {"path": str(tmp_path / f"{number}.txt")} for number in range(12)}
    for number in range(12):
        (tmp_path / f"{number}.txt").write_text(numbered(number, number + 20))
    reads, read_json = [], building.read_json
    monkeypatch.setattr(building, "read_json", lambda name: reads.append(name) or read_json(name))
    loader_of({"streams": streams, "max_seq_len": 4})
    assert sum(name.endswith(".index") for name in reads) == 12


def zero_the_tail(path):
    path.write_bytes(path.read_bytes()[:-500] + bytes(500))


@pytest.mark.parametrize("damage", [zero_the_tail, os.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_piece_is_never_read_and_only_it_is_made_again(book, token_cache, monkeypatch, damage):
    small_pieces(monkeypatch.setattr)
    tokens = tokens_of(book)
    made(book)
    (piece,) = token_cache.glob("pieces/*/*-3.bin")
    damage(piece)
    with pytest.warns(UserWarning, match="made anew"):
        assert ids_of(book) == BOOK_TOKENS
    assert 0 < made(book) < 3000
    damage(piece)  # during a run
    pieces.storage.close_files()
    with pytest.raises(DataError, match=f"damaged.*{piece.name}"):
        tokens.read(0, tokens.count)
    assert ids_of(book) == BOOK_TOKENS


def test_text_that_changes_while_it_is_read_is_not_cached(book, token_cache):
    with pytest.raises(DataError, match="changed while"):
        tokens_of(book, midway=lambda: book.write_text("w1"))
    assert not list(token_cache.glob("**/*.bin"))


def die_midway(book, cache):
    small_pieces()
    tokens_of(book, lambda: any(cache.glob("**/*-7.bin.json")) and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.slow
def test_a_kill_loses_only_the_piece_in_progress(book, token_cache, monkeypatch):
    process = start_process(die_midway, book, token_cache)
    process.join()
    before = made(book)
    small_pieces(monkeypatch.setattr)
    assert process.exitcode == -signal.SIGKILL and ids_of(book) == BOOK_TOKENS
    assert before > 10_000 and before + made(book) == len(BOOK_TOKENS)


def race(book):
    small_pieces()
    tokenizer, calls = word_tokenizer(), []
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    return ids_of(book, midway=lambda: calls.append(time.sleep(0.2)), tokenizer=tokenizer), len(calls)


@pytest.mark.slow
def test_ranks_share_the_pieces_and_all_get_the_tokens(book):
    assert all(ids == BOOK_TOKENS and calls for ids, calls in run_ranks(race, 3, book))
    assert made(book) == len(BOOK_TOKENS)


def write_format_1(path, tokenizer, root):
    """As 0.1.0 did; tests/released has entries that it really wrote."""
    source, old = FileSource([str(path)], TextField("text"), None), encoder.Format1Check(tokenizer)
    data = np.concatenate(list(old.encode(source.documents(lambda _: None), "")))
    (entry := root / building.key_of(1, source.content_key(), old.fingerprint)).mkdir(parents=True)
    (entry / "tokens.bin").write_bytes(data)
    meta = {"version": 1, "dtype": "<u2", "tokens": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (entry / "meta.json").write_text(json.dumps(meta))
    return entry, meta


def test_an_entry_of_format_1_is_used_while_it_is_sound(book, token_cache):
    entry, _ = write_format_1(book, word_tokenizer(), token_cache)
    digest = tokens_of(book).digest
    assert ids_of(book) == BOOK_TOKENS and not made(book)
    zero_the_tail(entry / "tokens.bin")
    with pytest.warns(UserWarning, match="made anew"):
        assert ids_of(book) == BOOK_TOKENS and tokens_of(book).digest == digest


def test_a_source_that_format_1_lacks_is_looked_for_there_once(book, token_cache, monkeypatch):
    write_format_1(book, byte_tokenizer(), token_cache)
    with pytest.raises(ZeroDivisionError):  # as if this rank were still at work
        tokens_of(book, midway=lambda: 1 / 0)
    monkeypatch.setattr(FileSource, "content_key", lambda _: pytest.fail("hashed the corpus again"))
    assert ids_of(book) == BOOK_TOKENS


def test_an_entry_with_stray_tokens_at_format_1s_cuts_is_not_used(book, token_cache):
    tokenizer, text = prefixing_tokenizer(), "\n".join(prose(3000).replace("<", "").split())
    book.write_text(text)
    _, meta = write_format_1(book, tokenizer, token_cache)
    right = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert ids_of(book, tokenizer=tokenizer) == right and meta["tokens"] > len(right)


def test_text_that_is_lost_to_unk_is_reported_or_refused(book):
    dataset, tokenizer = {"path": book, "max_seq_len": 4}, unigram_tokenizer()
    book.write_text(("fox " + "漢" * 97 + " ") * 50)
    with pytest.raises(
        DataError, match=r"97\.0% of the text is lost.*foundry-ext tokenizer.*max_unknown_share"
    ):
        loader_of(dataset, tokenizer=tokenizer)
    with pytest.warns(UserWarning, match=r"97\.0%"):
        assert stacked(loader_of({**dataset, "max_unknown_share": 1}, tokenizer=tokenizer))
    book.write_text("the quick { fox jumps over dog " * 50)
    with pytest.raises(DataError, match=r"4\.2% of the text is lost"):
        loader_of(dataset, tokenizer=tokenizer)
    book.write_text(("{ " + "the quick fox jumps over dog " * 3) * 50)
    with pytest.warns(UserWarning, match=r"1\.4% of the text is lost"):
        loader_of(dataset, tokenizer=tokenizer)


def test_a_terminal_gets_a_progress_bar(book, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    tokens_of(book, midway=lambda: time.sleep(0.15))  # the bar is redrawn at most ten times a second
    assert re.search(r"Tokenising 100%.*20,001 tokens", sys.stderr.getvalue())


def test_the_cache_can_be_moved(book, tmp_path, token_cache, monkeypatch):
    loader_of({"path": book, "max_seq_len": 8, "cache_dir": tmp_path / "mine"})
    assert list(tmp_path.glob("mine/pieces/*/*.bin")) and not token_cache.exists()
    with pytest.raises(DataError, match=r"can't be written.*dataset\.cache_dir"):
        loader_of({"path": book, "max_seq_len": 8, "cache_dir": book / "under-a-file"})
    monkeypatch.delenv("FOUNDRY_EXT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert TokenCache().root == str(tmp_path / "foundry_ext" / "tokens")


@pytest.mark.parametrize("target", ["absent", "texts/gone.txt"])
def test_a_link_to_nothing_or_to_itself_is_named(tmp_path, target):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "gone.txt").symlink_to(tmp_path / target)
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
    monkeypatch.setattr(building.Builder, "build", lambda *_: pytest.fail("tokenised again"))
    assert train(config).state.timestamp.batch == 1
