"""What a run will write, and what a kill can cost."""

import re
import shutil

import pytest

from foundry_ext import train
from foundry_ext.commands.check.command import check
from foundry_ext.commands.listing import shipped_yaml
from foundry_ext.config import load_config
from foundry_ext.errors import CheckpointError
from tests.support.runs import tiny_config


@pytest.fixture
def set_free(monkeypatch):
    usage = shutil.disk_usage("/")
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(size)))


def test_a_run_compares_what_it_really_writes_with_the_free_space(tmp_path, set_free):
    def config(name):
        return tiny_config("llama", tmp_path, run_dir=str(tmp_path / name), max_duration="1ba")

    train(config("measured"))
    one = sum(path.stat().st_size for path in tmp_path.glob("measured/checkpoints/latest/*.distcp"))
    set_free(0.85 * one)
    with pytest.raises(CheckpointError, match=r"A checkpoint takes .* Free some space"):
        train(config("none"))
    assert not (tmp_path / "none/metrics.jsonl").exists()
    train(config("measured"))  # A finished run has nothing more to save.
    set_free(one)
    train(config("enough"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*The plan goes on without it")
def test_check_sees_that_gemmas_checkpoints_overflow_a_boot_disk(set_free, capsys):
    set_free(100e9)
    saving = ["save_num_checkpoints_to_keep=3", "save_interval=30min", "save_folder=saves"]
    check(load_config(shipped_yaml("gemma_2_2b"), ["tokenizer.name=./not-granted", *saving]), 8, "v5e")
    printed = capsys.readouterr().out
    assert re.search(rf"Disk +{2_614_341_888 * 12 / 2**30:.2f} GiB .* room for 3: NOT ENOUGH", printed)
    assert re.search(r"A kill costs +up to [\d,]+ steps, 30m", printed)
