"""What is tried: small models with their families' real head widths, and the ways to run them."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from foundry_ext.attention.select import configure_attn_implementation
from foundry_ext.config.flavors import t5gemma_fields
from foundry_ext.config.hardware import DEVICE_TYPES, Devices
from foundry_ext.config.layout import Layout
from foundry_ext.training.specs import get_train_spec

VOCABULARY = 384  # ByT5's, the tokenizer that needs no files
LENGTH = 256  # several of an attention kernel's tiles
LONG_LENGTH = 1024  # the shortest rows that take cuDNN's kernel

_DECODER = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES: dict[str, dict[str, object]] = {
    "t5": {
        "model_type": "t5",
        "d_model": 128,
        "d_ff": 256,
        "d_kv": 64,
        "num_heads": 4,
        "feed_forward_proj": "gated-gelu",
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    # Weights are drawn wide, and the caps are low, so that a wrong mask or a lost cap shows.
    "llama": {**_DECODER, "model_type": "llama", "head_dim": 128, "initializer_range": 0.08},
    "gemma": {
        **_DECODER,
        "model_type": "gemma2",
        "head_dim": 256,
        "initializer_range": 0.08,
        "sliding_window": 100,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "t5gemma": {**_DECODER, "head_dim": 256, "sliding_window": 100, "sliding_window_pattern": 2},
}
# What an accelerator is timed on. With the models above it would only wait for the host.
_LARGE_DECODER = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "vocab_size": 32128}
LARGE_SIZES = {
    "t5": {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 4, "vocab_size": 32128},
    "llama": {**_LARGE_DECODER, "num_attention_heads": 16, "num_key_value_heads": 4},
    "gemma": {**_LARGE_DECODER, "num_attention_heads": 8, "num_key_value_heads": 4},
    "t5gemma": {**_LARGE_DECODER, "num_attention_heads": 8, "num_key_value_heads": 4},
}
# The most that a gradient may differ from float64's, as a share of its norm.
LIMITS = {"fp32": 1e-4, "amp_fp16": 0.02, "amp_bf16": 0.1, "amp_fp8": 0.5}
# Further keys of a run.
VARIANTS: dict[str, dict[str, Any]] = {
    "recomputed": {"activation_checkpointing": True},
    "compiled": {"compile_config": {}, "activation_checkpointing": "selective"},
    "offloaded": {"parallelism": {"cpu_offload": True}},
    "deterministic": {"deterministic": True},
}


def hf_config(family: str, **sizes: int) -> transformers.PretrainedConfig:
    depth = "num_layers" if family == "t5" else "num_hidden_layers"
    fields: dict[str, Any] = {"vocab_size": VOCABULARY, depth: 2, **FAMILIES[family], **sizes}
    if family == "t5gemma":  # whose settings above are those of each stack
        fields = t5gemma_fields("t5gemma2", fields)
    return transformers.AutoConfig.for_model(**fields)


@dataclass(frozen=True)
class Case:
    check: str  # gradients, resume or speed
    family: str
    precision: str
    layout: Layout
    rows: str = "full"  # or long, padded or packed
    flash_attn: str = "auto"
    variant: str = ""  # of VARIANTS

    @property
    def cells(self) -> list[str]:
        attention = f"{self.flash_attn}, {self.rows}"
        layout = ", ".join(filter(None, (str(self.layout), self.variant)))
        return [self.check, self.family, attention, self.precision, layout]

    def matches(self, word: str) -> bool:
        """Whether its line holds this word. A family's name must be whole, as `t5gemma` holds two others."""
        return word == self.family if word in FAMILIES else word in " ".join(self.cells)


def all_cases(devices: Devices, precisions: list[str]) -> Iterator[Case]:
    """Each factor is varied on its own: all their combinations would take an hour."""
    sharded = Layout(shard=devices.count)
    fast = "amp_bf16" if "amp_bf16" in precisions else precisions[-1]
    on_gpu = devices.type == "cuda"
    for family in FAMILIES:
        overflows = getattr(get_train_spec(f"hf_{family}").cls, "overflows_in_fp16", False)
        usable = [each for each in precisions if not (overflows and each == "amp_fp16")]
        usual = fast if fast in usable else "fp32"
        kinds = ["full", "padded"] if hf_config(family).is_encoder_decoder else ["full", "padded", "packed"]
        for precision in usable:
            for rows in kinds if precision in ("fp32", usual) else kinds[-1:]:
                yield Case("gradients", family, precision, sharded, rows)
        for backend in _exact_backends(family):
            yield Case(
                "gradients", family, "fp32" if backend == "eager" else usual, sharded, "padded", backend
            )
        yield Case("gradients", family, "fp32", sharded, kinds[-1], variant="recomputed")
        # XLA always compiles, and a CPU takes minutes to.
        for variant in ("compiled", "offloaded") if on_gpu else ():
            yield Case("gradients", family, usual, sharded, kinds[-1], variant=variant)
        layouts = list(_layouts(devices, splits_context="packed" in kinds))
        if family == "t5gemma":
            layouts = [layout for layout in layouts if layout.pipeline == 1]
        if on_gpu and "packed" in kinds:
            for layout in (sharded, *(each for each in layouts if each.context > 1)):
                yield Case("gradients", family, usual, layout, "long")
        for layout in layouts:
            yield Case("gradients", family, "fp32", layout, kinds[-1])
            if usual != "fp32" and layout.data_size < devices.count:  # 16-bit activations take other code
                yield Case("gradients", family, usual, layout, kinds[-1])
        yield Case("resume", family, "fp32", sharded)
        if on_gpu:
            yield Case("resume", family, usual, sharded, variant="deterministic")
        yield Case("speed", family, usual if devices.has_bf16 else "fp32", Layout(replicate=devices.count))


def usable_precisions(devices: Devices) -> list[str]:
    """Those that the device computes in natively. A CPU gets bf16 regardless, to try that code."""
    if devices.type != "cuda":
        return ["fp32", "amp_bf16"]
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9) and transformers.utils.is_torchao_available()
    offered = {"fp32": True, "amp_fp16": True, "amp_bf16": devices.has_bf16, "amp_fp8": has_fp8}
    return [precision for precision in offered if offered[precision]]


def _exact_backends(family: str) -> Iterator[str]:
    """The other settings of `flash_attn` that draw no warning for this model on this machine."""
    for backend in ("eager", "sdpa", "fa2", "flex_attention"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            configure_attn_implementation(hf_config(family), {"flash_attn": backend})
        if not caught:
            yield backend


def _layouts(devices: Devices, splits_context: bool) -> Iterator[Layout]:
    count, has_ranks = devices.count, not DEVICE_TYPES[devices.type].is_spmd
    if count > 1:
        yield Layout(replicate=count)
    if count % 2:
        return
    # With `tensor`, shards must divide the model's width, so any odd factor replicates.
    shard = math.gcd(count // 2, 32)
    yield Layout(replicate=count // 2 // shard, shard=shard, tensor=2)
    if count > 2:
        yield Layout(replicate=2, shard=count // 2)
    if has_ranks:
        yield Layout(shard=count // 2, pipeline=2)
    if has_ranks and splits_context:
        yield Layout(shard=count // 2, context=2)
        if count % 4 == 0:
            yield Layout(replicate=count // 4, context=2, tensor=2)
