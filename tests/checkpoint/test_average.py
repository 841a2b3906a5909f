import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.checkpoint.load.reader import TensorFiles, read_box
from foundry_ext.cli import main
from foundry_ext.errors import CheckpointError, ConfigError
from tests.support.checkpoints import opened, save_step
from tests.support.runs import tiny_config


def save(folder, *steps, **options):
    for step in steps:
        save_step(folder, step, assets={"config.json": b'{"model_type": "llama"}'}, **options)


def mean_step(location, count, out):
    return load_file(export(location, out, average=count) / "model.safetensors")["w"].unique().item()


@pytest.mark.slow
def test_the_mean_of_a_runs_last_checkpoints(tmp_path):
    train(tiny_config("llama", tmp_path, save_interval="1ba"))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--average", "3"]) == 0
    saved = [opened(tmp_path / f"run/checkpoints/ep0-ba{step}").state["model"] for step in (2, 3, 4)]
    names = load_file(tmp_path / "run/hf/model.safetensors")  # with the tied head once
    expected = {name: (sum(read_box(each[name]).double() for each in saved) / 3).float() for name in names}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_merged_average_is_the_mean_of_the_merged_models(tmp_path):
    adapter = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
    settings = {"save_interval": "1ba", "max_duration": "3ba", "optimizer__lr": 0.1}
    train(tiny_config("llama", tmp_path, model__peft_config=adapter, **settings))

    def merged(step, count):
        checkpoint, out = tmp_path / f"run/checkpoints/ep0-ba{step}", tmp_path / f"{step}-{count}"
        return load_file(export(checkpoint, out, merge_lora=True, average=count) / "model.safetensors")

    last, before = merged(3, 1), merged(2, 1)
    expected = {name: (last[name] + before[name]) / 2 for name in last}
    torch.testing.assert_close(merged(3, 2), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("where", "count", "expected"),
    [("", 2, 24), ("", 1, 32), ("latest", 2, 24), ("ba16", 2, 12), ("ba8/", 2, 6)],
)
def test_it_counts_back_from_the_checkpoint_that_is_named(where, count, expected, tmp_path):
    save(tmp_path / "saves", 4, 8, 16, 32)
    shutil.copytree(tmp_path / "saves/ba16", tmp_path / "saves/a-copy")  # which must not count twice
    assert mean_step(f"{tmp_path}/saves/{where}", count, tmp_path / "out") == expected


def test_other_runs_and_abandoned_steps_are_left_out(tmp_path):
    save(tmp_path / "saves", 3, run_id="other")
    save(tmp_path / "saves", 2, 9, 4, 12)  # The run went back from step 9.
    assert mean_step(tmp_path / "saves", 3, tmp_path / "out") == 6
    with pytest.raises(CheckpointError, match=r"up to step 12 .* has 3. Average fewer"):
        export(tmp_path / "saves", tmp_path / "more", average=4)
    with pytest.raises(ConfigError, match="1 or more"):
        export(tmp_path / "saves", tmp_path / "more", average=0)


@pytest.mark.filterwarnings("ignore:Skipping a damaged")
@pytest.mark.parametrize("file", ["manifest.json", "__0_0.distcp"])
def test_a_damaged_checkpoint_is_not_passed_over(file, tmp_path):
    save(tmp_path / "saves", 1, 2, 3)
    (tmp_path / "saves/ba2" / file).write_text("cut")
    with pytest.raises(CheckpointError, match=f"ba2/{file}.*Move that"):
        export(tmp_path / "saves", tmp_path / "out", average=2)
    assert not (tmp_path / "out").exists()


def test_memory_does_not_grow_with_the_count(tmp_path, monkeypatch):
    save(tmp_path / "saves", *range(1, 8))
    read, alive, counts = TensorFiles.read, weakref.WeakSet(), []

    def counted(*args):
        alive.add(tensor := read(*args))
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(TensorFiles, "read", counted)
    assert mean_step(tmp_path / "saves", 7, tmp_path / "out") == 4
    assert len(counts) == 7 and max(counts) <= 2
