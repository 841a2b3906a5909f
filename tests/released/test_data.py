"""The batches that 0.1.0 gave, and the token cache that it wrote."""

import copy
import shutil
from pathlib import Path

import pytest
import yaml

from .cases import CACHED, LOADERS
from .harness import FROZEN, assert_same_training, command, recorded, train_and_watch

pytestmark = pytest.mark.usefixtures("folder")
# Less than any entry's tokens, and more than the notes that a cache keeps beside them.
NOTES_BYTES = 1000


def files_in(cache):
    stats = {path: path.stat() for path in Path(cache).rglob("*") if path.is_file()}
    return {(path, stat.st_ino, stat.st_mtime_ns): stat.st_size for path, stat in stats.items()}


def bytes_written(cache, before):
    return sum(size for file, size in files_in(cache).items() if file not in before)


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_same_batches_and_losses(name):
    assert_same_training(train_and_watch(copy.deepcopy(LOADERS[name])), recorded("loaders")[name])


@pytest.mark.parametrize("name", CACHED)
def test_a_stored_cache_is_trained_on_without_tokenising(name):
    before = files_in(shutil.copytree(FROZEN / "cache", "fresh-cache"))
    assert_same_training(train_and_watch(copy.deepcopy(LOADERS[name])), recorded("loaders")[name])
    assert bytes_written("fresh-cache", before) < NOTES_BYTES


@pytest.mark.parametrize("named_by", ["dataset.cache_dir", "FOUNDRY_EXT_CACHE", "XDG_CACHE_HOME"])
def test_the_cache_is_looked_for_in_the_same_place(named_by, folder, monkeypatch):
    cache = folder / "home/foundry_ext/tokens"
    words = ["prepare", "run.yaml"]
    Path("run.yaml").write_text(yaml.safe_dump(LOADERS["text"]))
    if named_by == "dataset.cache_dir":
        words.append(f"train_loader.dataset.cache_dir={cache}")
    else:
        monkeypatch.delenv("FOUNDRY_EXT_CACHE")
        monkeypatch.setenv(named_by, str(cache if named_by == "FOUNDRY_EXT_CACHE" else folder / "home"))

    # An empty cache is filled, so tokenising again would be seen.
    assert command(*words) == 0
    assert bytes_written(cache, {}) > NOTES_BYTES
    shutil.rmtree(cache)
    before = files_in(shutil.copytree(FROZEN / "cache", cache))
    assert command(*words) == 0
    assert bytes_written(cache, before) < NOTES_BYTES
