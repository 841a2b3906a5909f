"""Tiny local stand-ins for the hub models and data sets that full-size configs name."""

import json

import numpy as np
import torch
from streaming import MDSWriter
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.support.tokenizers import tiny_tokenizer

TINY_SIZES = {
    "t5": {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2},
    "decoder": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


def saved_model(folder, model_type):
    """A folder like a hub model's, with random weights and a tokenizer."""
    tokenizer = tiny_tokenizer()
    sizes = {**TINY_SIZES["t5"], "decoder_start_token_id": 0} if model_type == "t5" else TINY_SIZES["decoder"]
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), eos_token_id=1, **sizes)
    torch.manual_seed(0)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder / model_type)
    tokenizer.save_pretrained(folder / model_type)
    return folder / model_type


def saved_pairs(folder):
    (folder / "pairs").mkdir()
    lines = [json.dumps({"prompt": f"{n} + 1 =", "response": str(n + 1)}) + "\n" for n in range(16)]
    for split in ("train", "validation"):
        (folder / "pairs" / f"{split}.jsonl").write_text("".join(lines))
    return folder / "pairs"


def saved_shards(folder, length):
    rows = np.random.default_rng(0).integers(3, 250, (16, length), dtype=np.int32)
    for split in ("train", "val"):
        with MDSWriter(out=str(folder / "mds" / split), columns={"tokens": "ndarray:int32"}) as writer:
            for row in rows:
                writer.write({"tokens": row})
    return folder / "mds"


def saved_questions(folder):
    """Foundry's `icl_tasks` for a task that reads logits, one that compares them and one that generates."""
    questions = {
        "language_modeling": {"context": "the red f", "continuation": "ox"},
        "multiple_choice": {"query": "the red", "choices": ["fox", "ship"], "gold": 0},
        "generation_task_with_answers": {"context": "the red", "answer": "fox", "aliases": ["a fox"]},
    }
    tasks = []
    for kind, question in questions.items():
        (folder / f"{kind}.jsonl").write_text((json.dumps(question) + "\n") * 4)
        uri = str(folder / f"{kind}.jsonl")
        tasks.append({"label": kind, "dataset_uri": uri, "icl_task_type": kind, "num_fewshot": [0]})
    return tasks
