"""Configs for runs that take a second."""

import json
import os
import random
from pathlib import Path

from tests.support.tokenizers import tiny_tokenizer

FAMILIES = ("t5", "llama", "gemma")
_WORDS = ["the", "a", "red", "old", "small", "fox", "ship", "river", "sees", "follows", "finds", "quietly"]


def tiny_config(family, tmp_path, **changes):
    """A run in `tmp_path`/run. Each change replaces the value at its key, where `__` is a dot."""
    tmp_path = Path(tmp_path)
    config = {
        "run_dir": str(tmp_path / "run"),
        "device": "cpu",
        "max_seq_len": 32,
        "max_duration": "4ba",
        "global_train_batch_size": 8,
        "model": {"name": f"hf_{family}", "flavor": "debug", "z_loss": 1e-3},
        "tokenizer": {"name": str(saved_tokenizer(tmp_path))},
        "train_loader": {
            "name": "text_denoising" if family == "t5" else "text",
            "dataset": {"path": str(saved_corpus(tmp_path)), "max_seq_len": 32},
        },
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-3},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
    }
    for key, value in changes.items():
        *parents, last = key.replace("__", ".").split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config


def saved_tokenizer(tmp_path):
    folder = Path(tmp_path) / "tokenizer"
    if not folder.exists():
        draft = Path(tmp_path) / f"tokenizer-{os.getpid()}"  # ranks may race to make it
        tiny_tokenizer().save_pretrained(draft)
        try:
            draft.rename(folder)
        except OSError:
            assert folder.exists()
    return folder


def saved_corpus(tmp_path, documents=120):
    path = Path(tmp_path) / "corpus.jsonl"
    if not path.exists():
        rng = random.Random(0)
        texts = (" ".join(rng.choices(_WORDS, k=rng.randint(3, 20))) + "." for _ in range(documents))
        draft = path.with_name(f"corpus-{os.getpid()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        draft.replace(path)
    return path


def read_metrics(run_dir):
    """Every line of metrics.jsonl."""
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def step_metrics(run_dir, key):
    """One figure for each training step."""
    return [record[key] for record in read_metrics(run_dir) if "loss" in record]
