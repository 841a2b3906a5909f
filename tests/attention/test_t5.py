import pytest
import torch

from foundry_ext.attention.blockwise import LayerMask
from foundry_ext.attention.select import adapt_attention
from foundry_ext.attention.t5 import bias_by_offset
from tests.support.attention import assert_same_gradients, model_pair, random_tokens, summed_loss

TOLERANCE = 5e-6  # transformers takes softmax and norms in float32 even for a float64 model
INPUTS, TARGETS = 27, 11
every_family = pytest.mark.parametrize("family", ["t5", "mt5", "umt5"])


def t5_batch(rows=3):
    index = torch.arange(INPUTS)
    return {
        "input_ids": random_tokens(rows, INPUTS),
        "attention_mask": torch.stack([index >= 0, index < 9, index >= 12, index < 0])[:rows].long(),
        "decoder_input_ids": random_tokens(rows, TARGETS, seed=1),
        "decoder_attention_mask": (torch.arange(TARGETS) < torch.tensor([[11], [4], [8], [0]]))[:rows].long(),
    }


def loss_of(model, batch, **options):
    targets = random_tokens(4, TARGETS, seed=2)[: len(batch["input_ids"])]
    targets[3:] = -100
    return summed_loss(model(**batch, use_cache=False, **options).logits, targets)


@every_family
@pytest.mark.parametrize("masks", [(), ("attention_mask",), ("attention_mask", "decoder_attention_mask")])
def test_loss_and_all_gradients_match_eager(family, masks):
    plain, adapted = model_pair(family)
    batch = {name: value for name, value in t5_batch().items() if name in masks or "ids" in name}
    losses = loss_of(adapted, batch), loss_of(plain, batch)
    sum(losses).backward()
    torch.testing.assert_close(*losses, rtol=1e-7, atol=0)
    assert_same_gradients(adapted, plain, TOLERANCE)


def test_a_fully_padded_row_changes_nothing():
    plain, adapted = model_pair("t5")
    (loss_of(adapted, t5_batch(4)) + loss_of(plain, t5_batch(3))).backward()
    assert_same_gradients(adapted, plain, TOLERANCE)


def test_a_fully_padded_row_is_finite_under_autocast():
    _, adapted = model_pair("t5", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(adapted, t5_batch(4))
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in adapted.parameters())


@every_family
def test_attention_weights_can_still_be_asked_for(family):
    theirs, ours = (model(**t5_batch(), output_attentions=True) for model in model_pair(family))
    for kind in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        torch.testing.assert_close(ours[kind], theirs[kind])


@every_family
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_matches_eager(family, use_cache):
    batch = {name: value for name, value in t5_batch().items() if "decoder" not in name}
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    theirs, ours = (
        model.eval().generate(**batch, **options, use_cache=use_cache).logits for model in model_pair(family)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_blocks_hand_on_a_bias_without_a_batch_dimension():
    _, adapted = model_pair("t5")
    adapt_attention(adapted)
    first, second = adapted.encoder.block
    assert len(first._forward_pre_hooks) == 1
    mask = LayerMask(False, None, None, None)
    hidden, bias, _ = first(torch.randn(3, INPUTS, 32, dtype=torch.float64), mask, None, None, None, None)
    assert bias.shape == (4, 2 * INPUTS - 1)
    assert second(hidden, mask, bias, None, None, None)[1] is bias


def test_layers_given_half_of_the_heads_sum_to_the_whole():
    """What tensor parallelism does: each rank's projections and bias table hold only its own heads."""
    plain, _ = model_pair("t5")
    hidden = torch.randn(2, INPUTS, 32, dtype=torch.float64)
    total = 0
    for rank in range(2):
        layer = model_pair("t5")[1].encoder.block[0].layer[0].SelfAttention
        for module, dim in [
            (layer.q, 0),
            (layer.k, 0),
            (layer.v, 0),
            (layer.o, 1),
            (layer.relative_attention_bias, 1),
        ]:
            module.weight.data = module.weight.data.chunk(2, dim)[rank]
        bias = bias_by_offset(layer, INPUTS, hidden.device)
        total = total + layer(hidden, LayerMask(False, None, None, None), position_bias=bias)[0]
    expected = plain.encoder.block[0].layer[0].SelfAttention(hidden)[0]
    torch.testing.assert_close(total, expected, rtol=0, atol=1e-6)
