"""A resume notices what has changed under the same name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from foundry_ext import train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.checkpoint.fingerprints import changed_weights, weight_fingerprints
from foundry_ext.errors import ConfigError
from foundry_ext.parallel.ranks import Ranks
from tests.support.checkpoints import exit_code, names_in, opened
from tests.support.processes import run_ranks
from tests.support.runs import step_metrics, tiny_config
from tests.support.stand_ins import saved_model, saved_pairs, saved_shards

pytestmark = pytest.mark.slow


def fine_tuning(folder, steps):
    model = {"name": "hf_llama", "pretrained_model_name_or_path": "llama", "should_save_peft_only": True}
    model["peft_config"] = {"r": 2, "target_modules": ["q_proj"]}
    loader = {"name": "finetuning", "dataset": {"hf_name": "pairs", "split": "train"}}
    names = {"model": model, "train_loader": loader, "tokenizer__name": "llama", "run_dir": "run"}
    return tiny_config("llama", folder, max_duration=f"{steps}ba", **names)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    saved_model(folder, "llama"), saved_pairs(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(fine_tuning(folder, 1))
    return folder


@pytest.fixture
def copied(begun, tmp_path, monkeypatch):
    shutil.copytree(begun, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return fine_tuning(tmp_path, 2)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def swap_two_tokens(folder):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]

    edit_json(folder / "llama/tokenizer.json", swap)


def edit_one_answer(folder):
    (folder / "pairs/train.jsonl").write_text(
        (folder / "pairs/train.jsonl").read_text().replace('"7"', '"8"')
    )


def nudge_one_weight(folder):
    weights = load_file(folder / "llama/model.safetensors")
    weight = weights["model.layers.1.mlp.up_proj.weight"]
    weight += 0.01 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "llama/model.safetensors", {"format": "pt"})


def raise_rope_theta(folder):
    edit_json(folder / "llama/config.json", lambda config: config["rope_parameters"].update(rope_theta=5e5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_two_tokens, r"the tokenizer has changed \(its vocabulary\)"),
        (edit_one_answer, "the data in train_loader.dataset has changed"),
        (nudge_one_weight, r"weights have changed \(model.layers.1.mlp.up_proj.weight\)"),
        (raise_rope_theta, "rope_theta in the model's config.json was 10000.0 and is now 500000.0"),
    ],
)
def test_a_change_is_named_and_refused(copied, tmp_path, change, message):
    change(tmp_path)
    with pytest.raises(ConfigError, match=message):
        train(copied)
    assert step_metrics(tmp_path / "run", "step") == [1]


def test_the_same_inputs_saved_differently_continue_on_another_layout(copied, tmp_path):
    edit_json(tmp_path / "llama/tokenizer.json", lambda _: None)
    edit_json(tmp_path / "llama/config.json", lambda c: c.update(transformers_version="4.0", max_length=99))
    pairs = tmp_path / "pairs/train.jsonl"
    pairs.write_bytes(pairs.read_bytes().replace(b"\n", b"\r\n"))
    assert run_ranks(exit_code, 2, copied) == [0, 0]
    assert step_metrics(tmp_path / "run", "step") == [1, 2]


def test_a_base_from_load_path_is_still_saved_once_that_key_is_dropped(copied, tmp_path):
    train({**copied, "run_dir": "whole", "model": {**copied["model"], "should_save_peft_only": False}})
    nudge_one_weight(tmp_path)  # The base that was loaded now exists only in checkpoints.
    config = {**copied, "run_dir": "next", "save_num_checkpoints_to_keep": 1}
    train({**config, "max_duration": "1ba", "load_path": "whole", "load_weights_only": True})
    for steps in (2, 3):
        train({**config, "max_duration": f"{steps}ba"})
    name = "model.layers.1.mlp.up_proj.weight"
    assert not torch.equal(*(load_file(f"{at}/model.safetensors")[name] for at in ("next/hf/base", "llama")))


def test_reordered_weights_differ_and_rounded_ones_do_not():
    weight = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    others = {"rows": weight.flip(0), "columns": weight.flip(1), "rounded": weight * (1 + 2e-7)}
    before = weight_fingerprints(dict.fromkeys(others, weight), Ranks())
    assert changed_weights(before, weight_fingerprints(others, Ranks())) == ["rows", "columns"]


def refusal(config):
    with pytest.raises(ConfigError) as caught:
        train(config)
    return str(caught.value)


def test_other_shards_under_the_same_name_are_refused(tmp_path):
    loader = {"name": "text", "dataset": {"local": str(saved_shards(tmp_path, 32)), "split": "train"}}
    config = tiny_config("llama", tmp_path, train_loader=loader, max_duration="1ba")
    run_ranks(exit_code, 1, config)
    shutil.rmtree(tmp_path / "mds")
    saved_shards(tmp_path, 40)
    assert "the data in train_loader.dataset has changed" in run_ranks(refusal, 1, config)[0]


def test_a_run_follows_its_save_folder_and_file_names_as_they_change(tmp_path):
    def continued_from(steps, **saving):
        return train(tiny_config("llama", tmp_path, max_duration=f"{steps}ba", **saving)).state.load_path

    first, second = ({"save_folder": str(tmp_path / name)} for name in ("first", "second"))
    continued_from(1)
    assert continued_from(2, save_filename="ep{epoch}/ba{batch:03d}").endswith("checkpoints/ep0-ba1")
    assert continued_from(2, **first).endswith("checkpoints/ep0/ba002")  # finished, so it takes no step
    assert continued_from(3, **second, save_filename="a/b/{batch}").endswith("first/ep0-ba2")
    exported, trained = export(tmp_path / "run", tmp_path / "out"), tmp_path / "run/hf"
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (exported, trained)))
    assert continued_from(4).endswith("second/a/b/3")  # although its first folder has checkpoints too
    assert step_metrics(tmp_path / "run", "step") == [1, 2, 3, 4]

    elsewhere = {"save_folder": str(tmp_path / "third"), "load_path": str(tmp_path / "first")}
    assert continued_from(3, **elsewhere).endswith("first/ep0-ba2")
    assert names_in(tmp_path / "third") == ["ep0-ba3", "latest"]


def test_a_copied_run_folder_goes_by_its_own_checkpoints(tmp_path):
    def config(name, steps):
        folders = {"run_dir": str(tmp_path / name), "save_folder": str(tmp_path / name / "checkpoints")}
        return tiny_config("llama", tmp_path, max_duration=f"{steps}ba", **folders)

    train(config("original", 1))
    shutil.copytree(tmp_path / "original", tmp_path / "copy", symlinks=True)
    train(config("original", 2))
    assert opened(tmp_path / "copy").uri == f"{tmp_path}/copy/checkpoints/ep0-ba1"
    assert train(config("copy", 1)).state.load_path == f"{tmp_path}/copy/checkpoints/ep0-ba1"
