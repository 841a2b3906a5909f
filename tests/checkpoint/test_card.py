"""The model card that comes with an export."""

import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from foundry_ext import train
from foundry_ext.checkpoint.export.card import model_card
from foundry_ext.checkpoint.export.hf_folder import export, write_hf_folder
from foundry_ext.checkpoint.storage.catalog import locate
from foundry_ext.parallel.ranks import Ranks
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.stand_ins import saved_model

pytestmark = pytest.mark.slow

BATCH = dict.fromkeys(("input_ids", "labels"), torch.arange(5, 21).view(2, 8))
LORA = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}


def check_loading_lines(folder, trainer, monkeypatch):
    names = {}
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names)
    expected = trainer.state.model.model.eval()(**BATCH).logits
    torch.testing.assert_close(names["model"](**BATCH).logits, expected, atol=1e-4, rtol=1e-4)
    assert names["tokenizer"].encode("a fox") == trainer.state.model.tokenizer.encode("a fox")


def test_a_card_describes_the_weights_beside_it(tmp_path, monkeypatch):
    changes = {"eval_interval": "2ba", "save_interval": "2ba", "train_loader__dataset__eval_fraction": 0.05}
    trainer, run = train(tiny_config("t5", tmp_path, **changes)), tmp_path / "run"
    held_out = {each["step"]: each["eval_cross_entropy"] for each in read_metrics(run) if "lr" not in each}
    earlier = export(run / "checkpoints/ep0-ba2", tmp_path / "earlier")
    for folder, step in ((run / "hf", 4), (earlier, 2)):
        card = ModelCard.load(folder / "README.md")
        assert card.data.to_dict() == {"library_name": "transformers"}
        for line in (
            "Base model: none, trained from scratch",
            "Data: corpus.jsonl",
            "Objective: denoising",
            f"Steps: {step}",
            f"Tokens: {sum(step_metrics(run, 'tokens')[:step]):,}",
            f"`eval_cross_entropy`: {held_out[step]:.4f}, at step {step}",
            "max_seq_len: 32",
        ):
            assert line + "\n" in card.text
        assert [file.name for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()] == []
    check_loading_lines(run / "hf", trainer, monkeypatch)

    # No figure was measured on a mean of checkpoints, and a checkpoint by itself has none.
    alone = shutil.copytree(run / "checkpoints/ep0-ba4", tmp_path / "a/b/alone")
    (run / "metrics.jsonl").rename(tmp_path / "metrics")
    texts = [(export(alone, tmp_path / "c") / "README.md").read_text()]
    (tmp_path / "metrics").rename(run / "metrics.jsonl")
    texts.append((export(run, tmp_path / "mean", average=2) / "README.md").read_text())
    for text in texts:
        assert f"Tokens: {sum(step_metrics(run, 'tokens')):,}" in text and "at step" not in text
    assert "mean of 2 checkpoints" in texts[1]

    best = locate(str(run / "checkpoints/ep0-ba2"), tmp_path, Ranks())  # as under keep_best
    write_hf_folder(trainer.state.model, trainer.runtime, run / "hf", best)
    assert (run / "hf/README.md").read_text() == (earlier / "README.md").read_text()
    assert not list(run.glob("hf.earlier-*"))
    (run / "hf/README.md").write_text("My own words")
    write_hf_folder(trainer.state.model, trainer.runtime, run / "hf")
    assert [file.read_text() for file in run.glob("hf.earlier-*/README.md")] == ["My own words"]


@pytest.mark.parametrize("has_own_base", [False, True])
def test_an_adapters_card_loads_it(tmp_path, monkeypatch, has_own_base):
    base = {"pretrained_model_name_or_path": str(saved_model(tmp_path, "llama"))}
    model = {"name": "hf_llama", "peft_config": LORA, **({"flavor": "debug"} if has_own_base else base)}
    trainer = train(tiny_config("llama", tmp_path, model=model, max_duration="1ba"))
    moved = (tmp_path / "run/hf").rename(tmp_path / "moved")
    assert str(tmp_path) not in (moved / "README.md").read_text()
    check_loading_lines(moved, trainer, monkeypatch)


def test_a_card_keeps_hub_names_and_no_secret_or_place(tmp_path):
    streams = {
        "web": {"hf_name": "allenai/c4", "hf_kwargs": {"token": "opensesame"}},
        "own": {"path": ["/home/ada/notes.txt", "https://ada:opensesame@host/ada/b.jsonl?sig=opensesame"]},
        "shards": {"remote": "s3://adas-bucket/mds/", "local": "~/ada/cache"},
    }
    run = {
        "model": {"name": "hf_t5", "pretrained_model_name_or_path": "google-t5/t5-small"},
        "tokenizer": {"name": "/home/ada/tokenizer"},
        "train_loader": {"name": "text_denoising", "dataset": {"streams": streams}},
        "loggers": {"wandb": {"entity": "ada"}},
    }
    card = ModelCard(model_card(tmp_path, {}, run, {}).decode())
    assert card.data.base_model == "google-t5/t5-small"
    assert "- Data: allenai/c4, notes.txt, b.jsonl, mds, cache\n" in card.text
    assert "ada" not in card.content and "opensesame" not in card.content
