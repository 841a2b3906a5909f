"""Time attention on the CPU, and measure how a model's memory grows with the sequence length.

    python benchmarks/attention.py [--only speed|memory]

Speed is one layer's forward and backward pass at the sizes of benchmarks/step.py; the sides take turns.
Memory is the rise in peak resident memory over a training pass of a two-layer model, each in a new process.
"""

import argparse
import multiprocessing
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import transformers
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.attention.select import adapt_attention, configure_attn_implementation
from foundry_ext.ops.attention.dispatch import attention
from foundry_ext.ops.attention.pattern import Pattern, additive_mask, expand_bias, repeat_heads, visible_keys
from foundry_ext.ops.cpu import tuned_cpu
from foundry_ext.ops.cpu_build import cpu_library

ROUNDS, WIDTH, LENGTHS = 7, 64, (512, 5120)
_DECODER = {"vocab_size": 256, "num_hidden_layers": 2, "head_dim": WIDTH}
MODELS = {
    "T5": transformers.T5Config(
        256, 512, WIDTH, 1024, 2, num_heads=6, dropout_rate=0.0, feed_forward_proj="gated-gelu"
    ),
    "Llama, packed": transformers.LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3, **_DECODER
    ),
    "Gemma-2": transformers.Gemma2Config(
        hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2, **_DECODER
    ),
}


def layers() -> dict[str, tuple[int, int, int, int, int, Pattern]]:
    """Batch, heads, key heads, queries, keys and pattern."""
    encoder = Pattern(1.0, bias=torch.randn(6, 1023, requires_grad=True))
    decoder = Pattern(1.0, causal=True, bias=torch.randn(6, 227, requires_grad=True))
    causal = Pattern(WIDTH**-0.5, causal=True)
    documents = (torch.arange(1024) // 200).repeat(2, 1)
    return {
        "T5 encoder": (4, 6, 6, 512, 512, encoder),
        "T5 encoder, dropout 0.1": (4, 6, 6, 512, 512, replace(encoder, dropout=0.1)),
        "T5 decoder": (4, 6, 6, 114, 114, decoder),
        "T5 cross-attention": (4, 6, 6, 114, 512, Pattern(1.0)),
        "Llama": (2, 9, 3, 1024, 1024, causal),
        "Llama, documents of 200": (2, 9, 3, 1024, 1024, replace(causal, documents=documents)),
        "Gemma-2": (2, 4, 2, 512, 512, replace(causal, softcap=50.0)),
    }


def whole_mask(pattern: Pattern, queries: int, keys: int) -> Tensor | None:
    """What transformers builds once for all layers, so it is made before the clock starts."""
    visible = visible_keys(pattern, range(queries), range(keys), torch.device("cpu"))
    mask = None if visible is None else additive_mask(visible, torch.float32)
    if pattern.bias is None:
        return mask
    bias = expand_bias(pattern.bias.detach(), range(queries), range(keys), queries)[None]
    return (bias.contiguous() if mask is None else bias + mask).requires_grad_()


def eager(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mask: Tensor | None) -> Tensor:
    scores = query @ repeat_heads(key, query.shape[1]).mT
    if pattern.scale != 1:
        scores = scores * pattern.scale
    if pattern.softcap is not None:
        scores = torch.tanh(scores / pattern.softcap) * pattern.softcap
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return torch.nn.functional.dropout(weights, pattern.dropout) @ repeat_heads(value, query.shape[1])


def sdpa(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mask: Tensor | None) -> Tensor:
    causal = pattern.causal and pattern.bias is None and pattern.documents is None
    key, value = (repeat_heads(states, query.shape[1]) for states in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, None if causal else mask, pattern.dropout, causal, scale=pattern.scale
    )


def blockwise(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, mask: Tensor | None) -> Tensor:
    return attention(query, key, value, pattern)


def report_speed() -> None:
    print(f"Milliseconds, median of {ROUNDS}, {torch.get_num_threads()} threads")
    print("| Layer | Eager | SDPA | Blockwise |\n|---|---|---|---|")
    for name, (batch, heads, key_heads, queries, keys, pattern) in layers().items():
        shapes = [(queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)]
        *states, grad = (
            (torch.randn(batch, *shape, WIDTH) * 0.35).transpose(1, 2).requires_grad_() for shape in shapes
        )
        mask = whole_mask(pattern, queries, keys)
        sides = [eager, blockwise] if pattern.softcap else [eager, sdpa, blockwise]
        seconds: dict[object, list[float]] = {side: [] for side in sides}
        for _ in range(1 + ROUNDS):
            outputs = []
            for side in sides:
                bias = [] if pattern.bias is None else [pattern.bias if side is blockwise else mask]
                started = time.perf_counter()
                outputs.append(side(*states, pattern, mask))
                torch.autograd.grad(outputs[-1], [*states, *bias], grad)
                seconds[side].append(time.perf_counter() - started)
        if not pattern.dropout:
            torch.testing.assert_close(outputs[-1], outputs[0], rtol=0, atol=1e-5)
        cells = [
            f"{1e3 * median(seconds[side][1:]):.0f}" if side in sides else "inexact"
            for side in (eager, sdpa, blockwise)
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def peak_megabytes(name: str, flash_attn: str, length: int) -> float:
    config = MODELS[name]
    configure_attn_implementation(config, {"flash_attn": flash_attn}, is_trainable=True)
    model = transformers.AutoModel.from_config(config).train()
    adapt_attention(model, flash_attn)

    def train(length: int) -> None:
        tokens = torch.randint(256, (1, length))
        if config.is_encoder_decoder:
            inputs = {"decoder_input_ids": tokens[:, : length * 114 // 512]}
        else:
            packing = {"sequence_id": torch.arange(length)[None] // 200} if "packed" in name else {}
            inputs = attention_inputs(model, packing)
        model(tokens, use_cache=False, **inputs).last_hidden_state.sum().backward()

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    train(16)  # allocates the gradients and loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    train(length)
    return (status("VmHWM") - before) / 1024


def report_memory() -> None:
    print(f"MiB for one row\n| Model | flash_attn | {LENGTHS[0]} tokens | {LENGTHS[1]} tokens | Growth |")
    print("|---|---|---|---|---|")
    for name in MODELS:
        for flash_attn in ("disabled", "auto"):
            with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                short, long = (pool.apply(peak_megabytes, (name, flash_attn, length)) for length in LENGTHS)
            print(f"| {name} | {flash_attn} | {short:.0f} | {long:.0f} | {long / short:.0f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["speed", "memory"])
    only = parser.parse_args().only
    cpu_library()
    if only != "speed":  # first, because forking is unsafe once OpenMP has started its threads
        report_memory()
    if only != "memory":
        with tuned_cpu():  # as in a run; it helps the other sides most
            report_speed()


if __name__ == "__main__":
    main()
