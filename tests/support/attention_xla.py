"""Checks that need a process in which XLA starts first."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.ops import FailedTrial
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
            batch = {
                "input_ids": tokens,
                "attention_mask": real,
                "sequence_id": documents if packed else None,
            }
            inputs = attention_inputs(model, batch)
        model.zero_grad()
        (model(tokens, use_cache=False, **inputs).logits.sin() * real[..., None]).sum().backward()

    cases = [
        ("t5", "auto", False),
        ("llama", "sdpa", False),
        ("gemma2", "auto", True),
        ("gemma2", "disabled", True),
    ]
    for family, flash_attn, packed in cases:
        plain, model = model_pair(family, flash_attn, torch.float32)
        model.to(torch_xla.device()).tie_weights()  # moving to XLA makes a parameter for each name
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
    """The TPU's kernels themselves, interpreted, with one row and two heads on each device."""
    from foundry_ext.attention import xla

    mesh, place = start_mesh()
    xla.kernels_without_tpu = "interpret"
    torch.manual_seed(0)

    def real(length):
        return torch.arange(length) < torch.tensor([[length], [length // 2]])

    def bias(length):
        return torch.randn(4, 2 * length - 1, requires_grad=True)

    packed = {"key_mask": real(530), "documents": torch.arange(530).expand(2, -1) // 200}
    for kernel, rows, queries, keys, key_heads, width, pattern in [
        ("short", 4, 100, 100, 4, 64, Pattern(0.2, bias=bias(100), key_mask=real(100).repeat(2, 1))),
        ("short", 2, 300, 300, 4, 64, Pattern(0.2, causal=True, bias=bias(300))),  # three blocks of queries
        ("short", 2, 70, 200, 4, 128, Pattern(0.1, key_mask=real(200))),
        ("splash", 2, 530, 530, 2, 16, Pattern(0.5, causal=True, window=150, softcap=2.0, **packed)),
        ("splash", 2, 128, 128, 4, 128, Pattern(0.1, causal=True)),
    ]:
        shapes = [(4, queries), (key_heads, keys), (key_heads, keys)]
        states = [torch.randn(rows, *shape, width, requires_grad=True) for shape in shapes]
        xla.traced_flops.clear()
        assert_matches_reference(through_xla(xla.xla_attention, place), states, pattern, 5e-5)
        assert set(xla.traced_flops) == {f"{kernel} attention, forward", f"{kernel} attention, backward"}

    assert xla.choose_kernel(*states, replace(pattern, dropout=0.1), mesh) is None
    assert xla.choose_kernel(*(each[:1] for each in states), pattern, mesh) is None  # one row, two devices

    # The trial passes a kernel that is right, and no other.
    sample = ("short", (4, 128, 64), (4, 128, 64), torch.bfloat16, Pattern(1.0), ("bias", "key_mask"))
    xla.compare_with_definition(*sample)
    run_kernel = xla._run_kernel
    xla._run_kernel = lambda *call: run_kernel(*call[:4], replace(call[4], key_mask=None))
    with pytest.raises(ArithmeticError):
        xla.compare_with_definition(*sample)


def check_fallback():
    """Lowered for a TPU as on its VM, a kernel gets as far as the compiler, which refuses the program."""
    from jax._src import cloud_tpu_init
    from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

    from foundry_ext.attention import xla

    _, place = start_mesh()
    cloud_tpu_init.running_in_cloud_tpu_vm, xla._has_pallas = True, lambda: True
    run_kernel = xla._run_kernel

    def refused(kernel, query, key, value, pattern):
        # The TPU's own call is lowered and then dropped, since it would crash the CPU's runtime.
        torch.autograd.grad(run_kernel(kernel, query, key, value, pattern).sum(), query)
        unknown = stablehlo_custom_call((query.detach(),), "unknown", [query.shape], [query.dtype])
        return query + key + value + unknown

    xla._run_kernel = refused
    for kernel, pattern in [("short", Pattern(0.1)), ("splash", Pattern(0.1, causal=True))]:
        states = [torch.randn(2, 2, 64, 128, requires_grad=True) for _ in range(3)]
        with pytest.warns(FailedTrial, match=f"{kernel} attention kernel failed its trial.*custom-call"):
            assert_matches_reference(through_xla(xla.xla_attention, place), states, pattern, 2e-5)
