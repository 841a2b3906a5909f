"""Measure T5Gemma 2's step beside plain transformers, and packed pairs beside padded ones.

    python benchmarks/encoder_decoder.py [--only step|packing] [--steps 2] [--targets 0.25]

Each figure comes from a new process with one thread, in CPU seconds after a first step that isn't counted.
Memory is that process's peak resident size, less what it held before it built the model.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from foundry_ext import BaseModelArgs, ComposerHFT5, ComposerHFT5Gemma
from foundry_ext.config.flavors import t5gemma_fields
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.training.built_ins import build_dataloader, build_optimizer

VOCABULARY, TOKENS, LENGTHS = 262_144, 2560, (256, 2560)  # a batch has as many tokens at both lengths
STACK = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
STACK |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64, "sliding_window": 512}
ROW, ROWS = 512, 4
ADAMW = {"name": "decoupled_adamw", "lr": 1e-4}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def seconds_a_step(
    loss: Callable[[int], torch.Tensor], optimizer: torch.optim.Optimizer, steps: int
) -> float:
    for step in range(steps + 1):
        if step == 1:
            start = time.process_time()
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (time.process_time() - start) / steps


def step(is_ours: bool, length: int, targets: float, steps: int) -> tuple[float, float]:
    """Seconds and megabytes. `targets` is their length as a share of the inputs'."""
    before, fields = peak_mb(), t5gemma_fields("t5gemma2", STACK)
    tokens = torch.randint(3, VOCABULARY, (TOKENS // length, length))
    batch = {"input_ids": tokens, "labels": tokens[:, : round(targets * length)].contiguous()}
    if is_ours:
        model = ComposerHFT5Gemma(flavor=BaseModelArgs(fields))
        optimizer = build_optimizer(model, ADAMW)
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**fields))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss(_: int) -> torch.Tensor:
        return model(batch).loss if is_ours else model(**batch, use_cache=False).loss

    with tuned_cpu() if is_ours else nullcontext():
        return seconds_a_step(loss, optimizer, steps), peak_mb() - before


def examples_a_second(packing: bool, steps: int) -> float:
    """Inputs have 32 to 96 bytes, an eighth of a row on average, and targets about as many as their input."""
    rng, tokenizer = random.Random(0), transformers.ByT5Tokenizer()
    sizes = [rng.randint(31, 95) for _ in range(2000)]
    pairs = [{"prompt": "a" * size, "response": "b" * round(size * rng.uniform(0.8, 1.2))} for size in sizes]
    overrides = {"d_model": 256, "d_ff": 1024, "d_kv": 64, "num_layers": 2, "vocab_size": 384}
    model = ComposerHFT5(flavor="debug", tokenizer=tokenizer, config_overrides=overrides)
    with tempfile.TemporaryDirectory() as folder, tuned_cpu():
        Path(folder, "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        dataset = {"path": f"{folder}/pairs.jsonl", "cache_dir": f"{folder}/cache", "packing": packing}
        context = LoaderContext(ROWS, is_encoder_decoder=True, max_seq_len=ROW)
        batches = list(
            build_dataloader({"name": "finetuning", "dataset": dataset}, tokenizer, context).dataloader
        )
        seconds = seconds_a_step(lambda step: model(batches[step]).loss, build_optimizer(model, ADAMW), steps)
    return len(pairs) / len(batches) / seconds


def in_new_process(function: Callable[..., object], *args: object):
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        return pool.apply(function, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("step", "packing"))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--targets", type=float, default=0.25, help="a quarter, as in span corruption")
    args = parser.parse_args()
    for length in LENGTHS if args.only != "packing" else ():
        ours, plain = (
            in_new_process(step, is_ours, length, args.targets, args.steps) for is_ours in (True, False)
        )
        print(
            f"{length} tokens: {ours[0]:.2f} s and {ours[1]:,.0f} MB; transformers {plain[0]:.2f} s and "
            f"{plain[1]:,.0f} MB: {plain[0] / ours[0]:.2f}× its speed, {ours[1] / plain[1]:.0%} of its memory"
        )
    if args.only != "step":
        packed, padded = (in_new_process(examples_a_second, each, 4 * args.steps) for each in (True, False))
        print(f"examples a second: {packed:.1f} packed, {padded:.1f} padded ({packed / padded:.1f}×)")


if __name__ == "__main__":
    main()
