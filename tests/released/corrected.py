"""Runs that 0.1.0 stored with a name, sentinels or a config that a new run would read otherwise.

They were recorded as record.py describes, with `python -m tests.released.corrected`.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, ByT5Tokenizer, PreTrainedTokenizerFast

from . import cases, harness

FROZEN = harness.HERE / "v0_1_0_corrected"
STOPPED_AT, STEPS = 2, 4


def _published(name, folder):
    return {"name": name, "pretrained_model_name_or_path": folder}, cases.text(), "tokenizer"


# By the name that is typed: the model, the loader and the tokenizer.
RUNS = {
    "1.10": (cases.T5, cases.DENOISING, "byt5"),
    "mt5": ({**cases.T5, "adapt_vocab_for_denoising": True}, cases.DENOISING, "mt5"),
    "gemma1": _published("hf_gemma", "gemma1"),
    "five": _published("hf_llama", "five"),
}


def write_inputs():
    ByT5Tokenizer().save_pretrained("byt5")
    pieces = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "▁<extra_id_0>"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>").save_pretrained("mt5")

    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
    for folder, kind, changes in [
        ("gemma1", "gemma", {"hidden_act": "gelu", "pad_token_id": None}),
        ("five", "llama", {"transformers_version": "5.1.0", "rope_parameters": rope, "pad_token_id": 9}),
    ]:
        sizes = {**cases.LLAMA["config_overrides"], "initializer_range": 0.6}
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, vocab_size=384, head_dim=4, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        file = Path(folder, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def train(name, steps, *overrides):
    model, loader, tokenizer = RUNS[name]
    settings = {"tokenizer": {"name": tokenizer}, "optimizer": {"name": "adafactor", "lr": 0.05}}
    config = cases.config(name, model, loader, **settings, run_dir=None)
    Path("run.yaml").write_text(yaml.safe_dump(config))
    return harness.command("train", "run.yaml", f"run_name={name}", f"max_duration={steps}ba", *overrides)


def main():
    FROZEN.mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        harness.copy_inputs(Path(folder))
        write_inputs()
        assert not any(train(name, STOPPED_AT) for name in RUNS)
        ignored = shutil.ignore_patterns("*.lock", "hf", "report.png")
        shutil.copytree("runs", FROZEN / "runs", symlinks=True, ignore=ignored)
        assert not any(train(name, STEPS) for name in RUNS)
        expected = {run.name: harness.metrics(run) for run in sorted(Path("runs").iterdir())}
        (FROZEN / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
