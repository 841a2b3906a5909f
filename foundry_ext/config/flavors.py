"""Named model sizes, so that nobody needs access to a gated config to pretrain. Imports no torch."""

from collections.abc import Mapping

from foundry_ext.spec import BaseModelArgs


def _t5_v1_1(d_model: int, d_ff: int, layers: int, heads: int, **extra: object) -> BaseModelArgs:
    return BaseModelArgs(
        {
            "model_type": "t5",
            "vocab_size": 32128,
            "d_model": d_model,
            "d_ff": d_ff,
            "d_kv": 64,
            "num_layers": layers,
            "num_heads": heads,
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "decoder_start_token_id": 0,
            **extra,
        }
    )


def _decoder(
    model_type: str, width: int, mlp: int, layers: int, heads: int, kv_heads: int, **extra: object
) -> BaseModelArgs:
    return BaseModelArgs(
        {
            "model_type": model_type,
            "hidden_size": width,
            "intermediate_size": mlp,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            **extra,
        }
    )


def _llama_3(rope_factor: float, tied: bool) -> dict[str, object]:
    return {
        "vocab_size": 128256,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


def t5gemma_fields(model_type: str, stack: Mapping[str, object]) -> dict[str, object]:
    """The config of a T5Gemma for text whose encoder and decoder both have the settings in `stack`."""
    fields = {"model_type": model_type, "vocab_size": stack.get("vocab_size"), "decoder": dict(stack)}
    if model_type == "t5gemma":
        return fields | {"encoder": dict(stack)}
    # transformers builds no T5Gemma 2 without a vision tower, so it gets a tiny one, and no image tokens.
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tower |= {"image_size": 2, "patch_size": 2, "vision_use_head": False}
    images = {"vision_config": tower, "mm_tokens_per_image": 1, "eoi_token_index": -1}
    return fields | {"encoder": {"text_config": dict(stack), **images}}


def _t5gemma(model_type: str, decoder: BaseModelArgs) -> BaseModelArgs:
    stack = {name: value for name, value in decoder.hf_config.items() if name != "model_type"}
    return BaseModelArgs(t5gemma_fields(model_type, stack))


T5_FLAVORS = {
    "debug": _t5_v1_1(64, 128, 2, 4, d_kv=16, vocab_size=None, dropout_rate=0.0),
    "v1_1-small": _t5_v1_1(512, 1024, 8, 6),
    "v1_1-base": _t5_v1_1(768, 2048, 12, 12),
    "v1_1-large": _t5_v1_1(1024, 2816, 24, 16),
    "v1_1-xl": _t5_v1_1(2048, 5120, 24, 32),
    "v1_1-xxl": _t5_v1_1(4096, 10240, 24, 64),
}

LLAMA_FLAVORS = {
    "debug": _decoder("llama", 64, 128, 2, 4, 2, tie_word_embeddings=True),
    "3.2-1b": _decoder("llama", 2048, 8192, 16, 32, 8, **_llama_3(32.0, tied=True)),
    "3.1-8b": _decoder("llama", 4096, 14336, 32, 32, 8, **_llama_3(8.0, tied=False)),
    "3.1-70b": _decoder("llama", 8192, 28672, 80, 64, 8, **_llama_3(8.0, tied=False)),
}

_SMALL_GEMMA_3 = {"vocab_size": 262144, "sliding_window": 512, "max_position_embeddings": 32768}
_GEMMA_4_E2B = {
    "vocab_size": 262144,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
GEMMA_FLAVORS = {
    "debug": _decoder("gemma2", 64, 128, 2, 4, 2, head_dim=16, query_pre_attn_scalar=16),
    "1-2b": _decoder("gemma", 2048, 16384, 18, 8, 1, vocab_size=256000),
    "2-2b": _decoder("gemma2", 2304, 9216, 26, 8, 4, vocab_size=256000),
    "3-270m": _decoder("gemma3_text", 640, 2048, 18, 4, 1, **_SMALL_GEMMA_3),
    "3-1b": _decoder("gemma3_text", 1152, 6912, 26, 4, 1, **_SMALL_GEMMA_3),
    "4-e2b": _decoder("gemma4_text", 1536, 6144, 35, 8, 1, **_GEMMA_4_E2B),
}

T5GEMMA_FLAVORS = {
    "debug": _t5gemma("t5gemma2", GEMMA_FLAVORS["debug"]),
    "1-2b-2b": _t5gemma("t5gemma", GEMMA_FLAVORS["2-2b"]),
    "2-270m-270m": _t5gemma("t5gemma2", GEMMA_FLAVORS["3-270m"]),
    "2-1b-1b": _t5gemma("t5gemma2", GEMMA_FLAVORS["3-1b"]),
}

FLAVORS = {
    "hf_t5": T5_FLAVORS,
    "hf_llama": LLAMA_FLAVORS,
    "hf_gemma": GEMMA_FLAVORS,
    "hf_t5gemma": T5GEMMA_FLAVORS,
}
