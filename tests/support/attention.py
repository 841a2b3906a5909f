"""Tiny models in plain and adapted pairs, and attention written out as a reference."""

import copy
import random
from dataclasses import replace

import torch
import transformers

from foundry_ext.attention.select import adapt_attention, building_options, configure_attn_implementation
from foundry_ext.ops.attention.pattern import Pattern

VOCABULARY = 50
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
}
_T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_OPTIONS = {
    "llama": _DECODER,
    "gemma": _DECODER,
    "gemma2": {**_DECODER, "sliding_window": 5, "attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 6},
    "gemma3_text": {**_DECODER, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 6},
    "qwen2": _DECODER,
    "mistral": {**_DECODER, "sliding_window": 5},
    "t5": {**_T5, "dropout_rate": 0.0, "decoder_start_token_id": 0, "relative_attention_max_distance": 20},
}
DECODERS = [family for family in _OPTIONS if family != "t5"]
_OPTIONS["mt5"] = _OPTIONS["umt5"] = _OPTIONS["t5"]


def tiny_hf_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **{**_OPTIONS.get(family, _DECODER), **changes})


def build_model(config, **options):
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return auto.from_config(copy.deepcopy(config), **options)


def model_pair(family, flash_attn="auto", dtype=torch.float64, **changes):
    """Plain eager transformers, and the same weights on the chosen backend."""
    torch.manual_seed(0)
    plain = build_model(tiny_hf_config(family, **changes), attn_implementation="eager").to(dtype)
    config = tiny_hf_config(family, **changes)
    configure_attn_implementation(config, {"flash_attn": flash_attn}, is_trainable=True)
    adapted = build_model(config, **building_options(config)).to(dtype)
    adapted.load_state_dict(plain.state_dict())
    adapt_attention(adapted, flash_attn)
    return plain, adapted


def random_tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def summed_loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def assert_same_gradients(model, reference, tolerance):
    """Each gradient is within `tolerance` of the reference's largest entry."""
    expected = dict(reference.named_parameters())
    for name, parameter in model.named_parameters():
        want = expected[name].grad.double()
        error = (parameter.grad.cpu().double() - want).abs().max()
        assert error <= tolerance * want.abs().max().clamp(min=1e-2), f"{name}: {error}"


def reference_attention(query, key, value, pattern):
    """The definition in float64, and [batch, 1, queries, 1] marking the queries that see a key."""
    query, key, value = query.double(), key.double(), value.double()
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scores = query @ key.mT * pattern.scale
    i, j = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    if pattern.softcap is not None:
        scores = pattern.softcap * (scores / pattern.softcap).tanh()
    if pattern.bias is not None:
        scores = scores + pattern.bias.double()[:, j - i + len(i) - 1]
    hidden = torch.zeros(len(query), 1, len(i), len(j), dtype=torch.bool)
    if pattern.causal:
        hidden |= j > i
    if pattern.lookahead is not None:
        hidden |= j > i + pattern.lookahead
    if pattern.window is not None:
        hidden |= j <= i - pattern.window
    if pattern.shared_from is not None:
        hidden[..., pattern.shared_from :] = False
    if pattern.key_mask is not None:
        hidden |= ~pattern.key_mask[:, None, None]
    if pattern.documents is not None:
        of_query = pattern.documents if pattern.query_documents is None else pattern.query_documents
        hidden |= of_query[:, None, :, None] != pattern.documents[:, None, None]
    return (scores - 1e30 * hidden).softmax(-1) @ value, ~hidden.all(-1, keepdim=True)


def random_call(seed, dtype, length=None, causal=None, biased=None, width=None):
    """Queries, keys, values and a pattern, with lengths on and around the kernels' tile edges."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    lengths = [1, 2, 7, 63, 64, 65, 97, 128, 150, 200]
    causal = pick([True, True, False]) if causal is None else causal
    batch, key_heads, sharing, queries = (
        pick([1, 2, 3]),
        pick([1, 2]),
        pick([1, 2, 3]),
        length or pick(lengths),
    )
    keys = queries if causal or pick([True, False]) else pick(lengths)
    key_width = width or pick([3, 16, 40, 64, 80])
    shapes = [
        (key_heads * sharing, queries, key_width),
        (key_heads, keys, key_width),
        (key_heads, keys, width or pick([key_width, key_width, 24])),
    ]
    states = [torch.randn(batch, *shape, dtype=dtype, requires_grad=True) for shape in shapes]
    index = torch.arange(keys)
    paddings = [index >= 0, index < keys // 3, index >= keys * 2 // 3, index < 0, torch.rand(keys) < 0.7]
    bias = torch.randn(key_heads * sharing, queries + keys - 1, dtype=dtype, requires_grad=True)
    documents = (torch.rand(batch, keys) < pick([0.004, 0.02, 0.3])).cumsum(1)
    return states, Pattern(
        scale=key_width**-0.5 * pick([1, 2]),
        causal=causal,
        window=pick([None, 1, 5, 70]) if causal else None,
        softcap=pick([None, None, 0.8]),
        bias=bias if (pick([True, False]) if biased is None else biased) else None,
        key_mask=pick([None, torch.stack([pick(paddings) for _ in range(batch)])]),
        documents=pick([None, documents]) if queries == keys else None,
    )


def encoder_decoder_call(seed, dtype, kind, width=None):
    """As `random_call`, for an encoder's `window`, packed `cross` attention, or `merged` attention."""
    pick, is_merged = random.Random(seed).choice, kind == "merged"
    states, pattern = random_call(seed, dtype, causal=kind != "cross", biased=False, width=width)
    batch, _, queries, _ = states[0].shape
    if kind == "window":
        return states, replace(pattern, causal=False, window=pick([1, 5, 70]), lookahead=pick([0, 4, 71]))
    encoded = pick([1, 9, 100, 130])
    keys = encoded + queries * is_merged
    for index in (1, 2):
        shape = states[index].shape
        states[index] = torch.randn(*shape[:2], keys, shape[3], dtype=dtype, requires_grad=True)
    of_query, of_key = ((torch.rand(batch, length) < 0.03).cumsum(1) for length in (queries, encoded))
    documents = torch.cat([of_query, of_key], 1) if is_merged else of_key
    is_packed = not is_merged or pick([True, False])
    return states, replace(
        pattern,
        key_mask=pick([None, torch.rand(batch, keys) < 0.7, torch.arange(keys)[None] < keys - encoded // 2]),
        documents=documents if is_packed else None,
        query_documents=of_query if is_packed else None,
        shared_from=queries if is_merged else None,
    )


def assert_matches_reference(kernel, states, pattern, tolerance):
    """Outputs and all gradients. A query that sees no key only has to give something finite."""
    leaves = [*states, *([] if pattern.bias is None else [pattern.bias])]
    output, (expected, sees) = kernel(*states, pattern), reference_attention(*states, pattern)
    assert output.isfinite().all()
    grad = torch.randn(expected.shape, dtype=torch.float64) * sees
    ours, theirs = (
        [result * sees, *torch.autograd.grad(result, leaves, grad)] for result in (output.double(), expected)
    )
    for got, want in zip(ours, theirs, strict=True):
        assert (got - want).abs().max() <= tolerance * want.abs().max().clamp(min=1)
