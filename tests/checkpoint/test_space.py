"""What a run will write, and what a kill can cost."""

import re
import shutil

import pytest

from foundry_ext import train
from foundry_ext.checkpoint.save import space
from foundry_ext.commands.check.command import check
from foundry_ext.commands.listing import shipped_yaml
from foundry_ext.config import load_config, parse_config
from foundry_ext.errors import CheckpointError
from tests.support.runs import tiny_config


@pytest.fixture
def set_free(monkeypatch):
    usage = shutil.disk_usage("/")
    return lambda size: monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(size)))


def test_a_run_compares_what_it_really_writes_with_the_free_space(tmp_path, set_free, recwarn):
    def config(name):
        saving = {"save_interval": "1ba", "save_num_checkpoints_to_keep": 2}
        return tiny_config("llama", tmp_path, run_dir=str(tmp_path / name), **saving)

    def warned():
        return any("The disk will fill up" in str(each.message) for each in recwarn)

    train(config("measured"))
    one, export = (
        sum(path.stat().st_size for path in (tmp_path / "measured").glob(pattern))
        for pattern in ("checkpoints/latest/*.distcp", "hf/*.safetensors")
    )
    set_free(0.85 * one)
    with pytest.raises(CheckpointError, match="Not even one checkpoint would fit"):
        train(config("none"))
    assert not (tmp_path / "none/metrics.jsonl").exists()
    set_free(3 * one + export)
    train(config("enough"))
    set_free(one + export)
    train({**config("enough"), "max_duration": "7ba"})  # Two of the three are there already.
    assert not warned()
    set_free(0.85 * (3 * one + export))
    train(config("short"))
    assert warned()


@pytest.mark.parametrize(
    ("changes", "saves", "hosts", "needed"),
    [
        ({}, 7, 1, 7 * 300 + 100),
        ({"save_num_checkpoints_to_keep": 2}, None, 1, 3 * 300 + 100),
        ({"save_num_checkpoints_to_keep": 9}, 1, 1, 300 + 100),
        ({"save_num_checkpoints_to_keep": 0}, 7, 1, 100),
        ({"save_weights_only": True}, 2, 1, 2 * 100 + 100),
        ({"save_folder": "gs://bucket/run"}, 7, 4, 300 // 4 + 100),
    ],
)
def test_the_fullest_moment(tmp_path, changes, saves, hosts, needed):
    config, sizes = parse_config(tiny_config("llama", tmp_path, **changes)), space.Sizes(100, 100, 200, False)
    [disk] = space.disk_use(config, tmp_path / "run", sizes, saves, hosts)
    assert disk.needed == needed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*The plan goes on without it")
def test_check_sees_that_gemmas_checkpoints_overflow_a_boot_disk(set_free, capsys):
    set_free(100e9)
    saving = ["save_num_checkpoints_to_keep=3", "save_interval=30min", "save_folder=saves"]
    check(load_config(shipped_yaml("gemma_2_2b"), ["tokenizer.name=./not-granted", *saving]), 8, "v5e")
    printed = capsys.readouterr().out
    assert re.search(
        rf"Disk +4 × {2_614_341_888 * 12 / 2**30:.2f} GiB .* 93.13 GiB free: NOT ENOUGH", printed
    )
    assert re.search(r"A kill costs +up to [\d,]+ steps, 30m", printed)
