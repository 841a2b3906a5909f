"""Adapted blocks under the things that are applied from outside: compiling, checkpointing and autocast."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.ops.attention import chunked as attention_chunked
from foundry_ext.ops.attention import dispatch as attention
from foundry_ext.parallel.recompute import recompute_in_backward
from tests.support.attention import assert_same_gradients, model_pair, random_tokens, summed_loss

LENGTH = 20


def blocks_of(model):
    return [*model.encoder.block, *model.decoder.block] if hasattr(model, "encoder") else model.model.layers


def step(model, seed=0):
    """The masks differ from seed to seed."""
    index = torch.arange(LENGTH).expand(2, -1)
    tokens, real = random_tokens(2, LENGTH, seed=seed), (index < torch.tensor([[LENGTH], [9 + seed]])).long()
    if model.config.is_encoder_decoder:
        inputs = {"attention_mask": real, "decoder_input_ids": tokens.flip(1)}
    else:
        inputs = attention_inputs(model, {"attention_mask": real, "sequence_id": index // (7 + seed)})
    logits = model(tokens, use_cache=False, **inputs).logits
    loss = summed_loss(logits, tokens.masked_fill(real == 0, -100))
    loss.backward()
    return loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kinds_of_block", "has_cpu_kernel"),
    [("llama", 1, True), ("gemma2", 2, True), ("t5", 2, True), ("t5", 2, False)],
)
def test_one_graph_serves_all_blocks_of_a_kind(family, kinds_of_block, has_cpu_kernel, monkeypatch):
    if not has_cpu_kernel:  # what CUDA runs
        monkeypatch.setattr(attention, "cpu_kernel_is_available", lambda: False)
        monkeypatch.setattr(attention_chunked, "CPU_CHUNK", 12)
    torch.compiler.reset()
    depth = {"num_layers": 3} if family == "t5" else {"num_hidden_layers": 4}
    uncompiled, model = (model_pair(family, **depth)[1] for _ in range(2))
    counter = CompileCounterWithBackend("aot_eager")
    for block in blocks_of(model):
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    for seed in range(2):
        torch.testing.assert_close(step(model, seed), step(uncompiled, seed))
    assert counter.frame_count == kinds_of_block
    assert_same_gradients(model, uncompiled, 1e-6)


@pytest.mark.parametrize("by_transformers", [False, True])
@pytest.mark.parametrize(("family", "dropout"), [("gemma2", "attention_dropout"), ("t5", "dropout_rate")])
def test_checkpointing_changes_nothing_even_with_dropout(family, dropout, by_transformers):
    whole, checkpointed = (model_pair(family, **{dropout: 0.3})[1] for _ in range(2))
    if by_transformers:
        checkpointed.gradient_checkpointing_enable()
    else:
        for block in blocks_of(checkpointed):
            recompute_in_backward(block)
    losses = []
    for model in (whole, checkpointed):
        torch.manual_seed(1)
        losses.append(step(model))
    assert losses[0] == losses[1]
    assert_same_gradients(checkpointed, whole, 1e-12)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_attention_dropout_acts_in_training_only(family):
    plain, model = model_pair(family, attention_dropout=0.5)
    for module in model.modules():
        if hasattr(module, "relative_attention_num_buckets"):
            module.dropout = 0.5  # T5 has one setting for all dropout
    expected = step(plain.eval())
    assert abs(step(model.train()) - expected) > 0.01
    torch.testing.assert_close(step(model.eval()), expected, rtol=1e-7, atol=0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "t5"])
def test_autocast_is_as_close_to_float64_as_eager_attention_is(family):
    exact, _ = model_pair(family)
    step(exact)
    errors = []
    for model in model_pair(family, dtype=torch.float32):
        with torch.autocast("cpu", torch.bfloat16):
            step(model)
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(sum((ours.grad - theirs.grad).square().sum() for ours, theirs in pairs).sqrt())
    assert errors[1] < 1.5 * errors[0]
