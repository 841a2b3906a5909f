"""Checks that need a process in which XLA starts first."""

from dataclasses import replace

import numpy as np
import torch

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.ops.attention import chunked as attention_chunked
from foundry_ext.ops.attention.pattern import Pattern
from tests.support.attention import (
    assert_matches_reference,
    assert_same_gradients,
    model_pair,
    random_tokens,
)

ROWS = ("replicate", "shard")


def start_mesh():
    import torch_xla
    import torch_xla.distributed.spmd as xs

    torch_xla.runtime.use_spmd()
    mesh = xs.Mesh(np.arange(4), (1, 2, 2), (*ROWS, "tensor"))
    xs.set_global_mesh(mesh)

    def place(tensor, *spec):
        if tensor is None:
            return None
        moved = tensor.to(torch_xla.device())
        xs.mark_sharding(moved, mesh, (*spec, *[None] * (tensor.dim() - len(spec))))
        return moved

    return mesh, place


def check_models():
    import torch_xla
    from torch_xla.debug import metrics

    _, place = start_mesh()

    def step(model, packed, seed, move):
        index = torch.arange(12).expand(2, -1)
        real = (index < torch.tensor([[12], [7 + seed]])).long()
        tokens, real, documents = map(move, (random_tokens(2, 12, seed=seed), real, index // (4 + seed)))
        if model.config.is_encoder_decoder:
            inputs = {"attention_mask": real, "decoder_input_ids": tokens}
        else:
            inputs = attention_inputs(
                model, {"attention_mask": real, "sequence_id": documents if packed else None}
            )
        model.zero_grad()
        (model(tokens, use_cache=False, **inputs).logits.sin() * real[..., None]).sum().backward()

    cases = [
        ("t5", "auto", False),
        ("llama", "sdpa", False),
        ("gemma2", "auto", True),
        ("gemma2", "disabled", True),
    ]
    for family, flash_attn, packed in cases:
        plain, model = model_pair(family, flash_attn, torch.float32, tie_word_embeddings=False)
        model.to(torch_xla.device())
        for seed in range(2):
            metrics.clear_all()
            step(model, packed, seed, lambda tensor: place(tensor, ROWS))
            torch_xla.sync(wait=True)
            assert metrics.metric_data("TransferFromDeviceTime") is None, (family, flash_attn)
            assert not metrics.executed_fallback_ops()
            assert bool(metrics.counter_value("UncachedCompile")) == (seed == 0), (family, flash_attn)
        step(plain, packed, 1, lambda tensor: tensor)
        assert_same_gradients(model, plain, 1e-4)
        assert metrics.metric_data("TransferFromDeviceTime")  # the comparison did read, and that is counted


def sharded_calls(length):
    """T5's encoder and cross-attention, then packed causal rows with grouped keys."""
    torch.manual_seed(0)
    index = torch.arange(length).expand(2, -1)
    real = index < torch.tensor([[length], [length // 2]])
    bias = torch.randn(4, 2 * length - 1, requires_grad=True)
    for queries, key_heads, pattern in [
        (length, 4, Pattern(0.5, bias=bias, key_mask=real)),
        (length - 3, 4, Pattern(0.5)),
        (length, 2, Pattern(0.5, causal=True, key_mask=real, documents=index // 11)),
    ]:
        shapes = [(4, queries), (key_heads, length), (key_heads, length)]
        yield [torch.randn(2, *shape, 8, requires_grad=True) for shape in shapes], pattern


def through_xla(kernel, place):
    """`kernel` as a function of CPU tensors."""

    class OnXla(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pattern, *tensors):
            leaves = [place(tensor.detach(), ROWS, "tensor") for tensor in tensors[:3]]
            leaves += [place(tensor.detach(), "tensor") for tensor in tensors[3:]]
            ctx.leaves = [leaf.requires_grad_() for leaf in leaves]
            masks = {name: place(getattr(pattern, name), ROWS) for name in ("key_mask", "documents")}
            with torch.enable_grad():
                ctx.output = kernel(*leaves[:3], replace(pattern, bias=[*leaves, None][3], **masks))
            return ctx.output.detach().cpu()

        @staticmethod
        def backward(ctx, grad):
            import torch_xla

            ctx.output.backward(place(grad, ROWS, "tensor"))
            torch_xla.sync()
            return None, *(leaf.grad.cpu() for leaf in ctx.leaves)

    def call(query, key, value, pattern):
        return OnXla.apply(pattern, query, key, value, *([] if pattern.bias is None else [pattern.bias]))

    return call


def check_chunks():
    from foundry_ext.attention.xla import xla_attention

    _, place = start_mesh()
    attention_chunked.CHUNK = 16

    for states, pattern in sharded_calls(30):
        if pattern.causal:
            pattern = replace(pattern, softcap=0.8, window=5)
        assert_matches_reference(through_xla(xla_attention, place), states, pattern, 2e-5)

    # The output is linear in the values, so this holds only if the recomputed chunks drop the same weights.
    query, key, value = (place(torch.randn(2, 4, 30, 8), ROWS).requires_grad_() for _ in range(3))
    output = xla_attention(query, key, value, Pattern(0.5, dropout=0.5))
    output.sum().backward()
    torch.testing.assert_close((value.grad * value).sum().cpu(), output.sum().cpu(), rtol=0, atol=1e-3)


def check_pallas():
    """torch_xla's own wrapper and sharding run. Only the two TPU kernels are replaced, by their formulas."""
    from torch_xla.experimental import custom_kernel

    from foundry_ext.attention import xla

    _, place = start_mesh()
    blocks = custom_kernel.FlashAttention.DEFAULT_BLOCK_SIZES
    for length in range(1, 5000, 7):
        padded = xla.padded_length(length)
        assert length <= padded < length + 1024 and padded % 128 == 0
        assert all(padded % min(size, padded) == 0 for size in blocks.values())

    calls = []

    def weights(q, k, causal, q_segments, k_segments, scale, ab):
        calls.append(q.shape)
        assert ab is None or ab.shape == (*q.shape[:3], k.shape[2])
        scores = (q @ k.mT + (0 if ab is None else ab)) * scale
        hidden = torch.ones_like(scores).triu(1) * causal
        if q_segments is not None:
            hidden = hidden + (q_segments[:, None, :, None] != k_segments[:, None, None]).float()
        return (scores - 1e30 * hidden).softmax(-1)

    def forward(q, k, v, causal, q_segments, k_segments, scale, ab, needs_grad):
        output = weights(q, k, causal, q_segments, k_segments, scale, ab) @ v
        return output, output.sum(-1), output.sum(-1)

    def backward(grad, q, k, v, output, total, peak, q_segments, k_segments, ab, causal, scale, *rest):
        p = weights(q, k, causal, q_segments, k_segments, scale, ab)
        slope = p * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * scale
        return slope @ k, slope.mT @ q, p.mT @ grad, None if ab is None else slope

    custom_kernel._fa_custom_forward_single_device = forward
    custom_kernel._fa_custom_backward_single_device = backward
    xla._has_pallas = lambda: True
    kernel = through_xla(xla.xla_attention, place)
    for states, pattern in sharded_calls(140):
        assert_matches_reference(kernel, states, pattern, 2e-5)
    assert calls == [(1, 2, 256, 8)] * 6  # one row and two heads on each device

    assert xla.suits_pallas(states[0], states[2], pattern)
    for inexact in ({"softcap": 1.0}, {"window": 5}, {"dropout": 0.1}):
        assert not xla.suits_pallas(states[0], states[2], replace(pattern, **inexact))
    assert_matches_reference(
        through_xla(xla.xla_attention, lambda t, *_: place(t)), [s[:1] for s in states], Pattern(0.5), 2e-5
    )
    assert len(calls) == 6  # one row can't be shared between two devices
