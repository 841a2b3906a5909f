"""Runs that the second release stored, under transformers 4.51, with what it added to the first.

They were recorded as record.py describes, with `python -m tests.released.second`. Never change the cases.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import foundry_ext

from . import cases, harness
from .record import Stop

FROZEN = harness.HERE / "v0_1_0_second"

_SIZES = {**cases.LLAMA["config_overrides"], "vocab_size": 384, "pad_token_id": 0, "eos_token_id": 1}
_TWO_OF_THREE = {"num_local_experts": 3, "num_experts_per_tok": 2}
# config.json of each model that starts from a folder. transformers 5 stores all but the T5 differently.
CONFIGS = {
    "t5": {
        **cases.T5["config_overrides"],
        "vocab_size": 384,
        "decoder_start_token_id": 0,
        "tie_word_embeddings": True,
    },
    "mixtral": {**_SIZES, **_TWO_OF_THREE},
    "granitemoe": {**_SIZES, **_TWO_OF_THREE},
    "qwen2_moe": {
        **_SIZES,
        "num_experts": 11,  # so that expert 10 sorts before expert 2
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 4,
        "shared_expert_intermediate_size": 8,
    },
    "gpt_neox": {**{key: _SIZES[key] for key in _SIZES if key != "num_key_value_heads"}, "rotary_pct": 0.5},
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_MIXTURE = {
    "streams": {
        "files": {"path": "corpus.jsonl", "proportion": 0.75},
        "shards": {"local": "shards", "proportion": 0.25},
    },
    "phases": [
        {"start": "2ba", "proportions": {"files": 0.5, "shards": 0.5}},
        {"start": "0.7dur", "proportions": {"shards": 1}},
    ],
}
_CHATS = {"name": "finetuning", "dataset": {"path": "chats.jsonl", "packing": True}}
_CHAT_TOKENIZER = {"name": "tokenizer", "kwargs": {"chat_template": _TEMPLATE}}
_ADAMW = {"name": "decoupled_adamw", "lr": 0.02}
_MUON = {"name": "muon", "lr": 0.02, "weight_decay": 0.1}


def _run(name, model, loader, optimizer, **changes):
    if isinstance(model, str):
        family = "hf_t5" if model == "t5" else "hf_decoder"
        model = {"name": family, "pretrained_model_name_or_path": f"models/{model}"}
    settings = {
        "max_duration": "7ba",
        "optimizer": optimizer,
        "scheduler": {"name": "wsd", "t_warmup": "1ba"},
    }
    return name, cases.config(name, model, loader, **settings | changes)


RUNS = dict(
    [
        _run("llama-muon", cases.LLAMA, cases.text(), _MUON),
        _run("gemma-mixture", cases.GEMMA, {"name": "text", "dataset": _MIXTURE}, _ADAMW),
        _run("llama-chats", cases.LLAMA, _CHATS, _ADAMW, max_seq_len=128, tokenizer=_CHAT_TOKENIZER),
        _run("t5-tied", "t5", cases.DENOISING, {**_MUON, "scale_parameter": True}),
        _run("mixtral-adamw", "mixtral", cases.text(), _ADAMW),
        _run("mixtral-lion", "mixtral", cases.text(), {"name": "decoupled_lionw", "lr": 0.01}),
        _run("mixtral-scaled", "mixtral", cases.text(), {"name": "adamw_scaled", "lr": 0.05}),
        _run("mixtral-adafactor", "mixtral", cases.text(), {"name": "adafactor", "lr": 0.05}),
        _run("mixtral-muon", "mixtral", cases.text(), _MUON),
        _run("qwen2_moe-adamw", "qwen2_moe", cases.text(), _ADAMW),
        _run("granitemoe-adamw", "granitemoe", cases.text(), _ADAMW),
        _run("gpt_neox-adamw", "gpt_neox", cases.text(), _ADAMW),
    ]
)


def copy_inputs(folder):
    """Beside those of the first release."""
    shutil.copytree(FROZEN / "inputs", folder, dirs_exist_ok=True)


def write_inputs(folder):
    for kind, settings in CONFIGS.items():
        torch.manual_seed(0)
        auto = AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM
        auto.from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(folder / "models" / kind)
    lines = []
    pairs = [json.loads(line) for line in (harness.FROZEN / "inputs/pairs/train.jsonl").open()]
    for index, pair in enumerate(pairs * 3):
        turns = [("user", pair["prompt"]), ("assistant", pair["response"])] * (1 + index % 3 // 2)
        lines.append(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    (folder / "chats.jsonl").write_text("\n".join(lines) + "\n")


def exported_logits(folder):
    """What plain transformers computes with an export. Unlike the weights' names, no version changes it."""
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    tokens = torch.arange(5, 17)[None]
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    return auto.from_pretrained(folder)(tokens, **inputs).logits[0, -1, :16].tolist()


def main():
    assert Path(foundry_ext.__file__).parents[1] == Path.cwd(), "This is not the checkout's foundry_ext."
    write_inputs(FROZEN / "inputs")
    expected = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        harness.copy_inputs(Path(folder))
        copy_inputs(Path(folder))
        for name, config in RUNS.items():
            run_dir = config["run_dir"]
            foundry_ext.train(config)
            expected[name] = {"metrics": harness.metrics(run_dir)}
            shutil.rmtree(run_dir)
            stop = harness.specs_with(build_metrics_processor_fn=lambda _: Stop())
            with stop, contextlib.suppress(SystemExit):
                foundry_ext.train(config)
            assert harness.metrics(run_dir)[-1]["step"] == cases.STOPPED_AT
            shutil.copytree(run_dir, FROZEN / run_dir, symlinks=True, ignore=shutil.ignore_patterns("*.lock"))
            assert harness.command("export", run_dir, f"exports/{name}", "--dtype", "float32") == 0
            expected[name]["logits"] = exported_logits(f"exports/{name}")
    (FROZEN / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
