import contextlib

import pytest
import torch

from foundry_ext.attention.documents import attention_inputs
from foundry_ext.attention.select import adapt_attention
from foundry_ext.errors import ConfigError
from tests.support.attention import (
    DECODERS,
    assert_same_gradients,
    model_pair,
    random_tokens,
    summed_loss,
)

# Foundry numbers padding -1. Row 0's last document is longer than the windows; row 2 reuses a number.
SEQUENCE_ID = torch.tensor(
    [
        [0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 2, 2],
        [-1, -1, 0, 0, 0, 0, 1, 1, 1, -1, -1, -1],
        [7, 7, 7, 3, 3, 3, 3, 7, 7, 7, 7, 7],
        [-1] * 12,
    ]
)
DOCUMENTS = [(0, 0, 3), (0, 3, 4), (0, 4, 12), (1, 2, 6), (1, 6, 9), (2, 0, 3), (2, 3, 7), (2, 7, 12)]


def packed_batch():
    real = (SEQUENCE_ID >= 0).long()
    return {"input_ids": random_tokens(*real.shape), "sequence_id": SEQUENCE_ID, "attention_mask": real}


def assert_documents_are_apart(model, alone):
    batch, targets = packed_batch(), random_tokens(*SEQUENCE_ID.shape, seed=1)
    logits = model(batch["input_ids"], use_cache=False, **attention_inputs(model, batch)).logits
    assert logits.isfinite().all()
    summed_loss(logits, targets.masked_fill(SEQUENCE_ID < 0, -100)).backward()
    for row, start, stop in DOCUMENTS:
        expected = alone(batch["input_ids"][row, None, start:stop], use_cache=False).logits[0]
        summed_loss(expected, targets[row, start:stop]).backward()
        torch.testing.assert_close(logits[row, start:stop], expected, rtol=0, atol=2e-5)
    assert_same_gradients(model, alone, 5e-6)


@pytest.mark.parametrize("flash_attn", ["auto", "disabled", "sdpa"])
@pytest.mark.parametrize("family", DECODERS)
def test_each_document_gives_the_logits_and_gradients_it_gives_alone(family, flash_attn):
    loses_cap = (family, flash_attn) == ("gemma2", "sdpa")
    with pytest.warns(UserWarning) if loses_cap else contextlib.nullcontext():
        plain, model = model_pair(family, flash_attn)
    if loses_cap:
        plain, _ = model_pair(family, attn_logit_softcapping=None)
    assert_documents_are_apart(model, plain)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_documents_are_apart_under_flex_attention(family):
    plain, model = model_pair(family, "disabled")
    model.config._attn_implementation = "flex_attention"  # selecting it needs a GPU
    adapt_attention(model)
    assert_documents_are_apart(model, plain)


@pytest.mark.parametrize("flash_attn", ["auto", "disabled"])
def test_documents_are_apart_in_another_decoder(flash_attn):
    plain, model = model_pair("stablelm", flash_attn)
    assert_documents_are_apart(model, plain)


def test_flash_attention_gets_its_boundaries_as_positions():
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    _, model = model_pair("llama", "disabled")
    model.config._attn_implementation = "flash_attention_2"  # selecting it needs a GPU
    inputs = attention_inputs(model, packed_batch())
    assert "attention_mask" not in inputs
    boundaries = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])[0][0]
    assert boundaries.tolist() == [0, 3, 4, 12, 14, 18, 21, 24, 27, 31, 36, 48]


def test_hundreds_of_documents_stay_apart_in_bfloat16():
    """bfloat16 can't count past 256, and Gemma 3 casts its mask."""
    _, model = model_pair("gemma3_text", dtype=torch.bfloat16)
    batch = {"input_ids": random_tokens(1, 2).repeat(1, 300), "sequence_id": torch.arange(600)[None] // 2}
    logits = model(batch["input_ids"], use_cache=False, **attention_inputs(model, batch)).logits.view(
        300, 2, -1
    )
    torch.testing.assert_close(logits, logits[:1].expand_as(logits))


def test_a_batch_without_documents_keeps_its_own_mask_and_positions():
    _, model = model_pair("llama")
    batch = {"input_ids": random_tokens(1, 3), "labels": random_tokens(1, 3)}
    assert [each.numel() for each in attention_inputs(model, batch).values()] == [0]
    own = {"attention_mask": torch.ones(1, 3), "position_ids": torch.tensor([[4, 5, 6]])}
    assert attention_inputs(model, {**batch, **own}) == own


@pytest.mark.parametrize(
    ("family", "changes"),
    [("bloom", {}), ("mamba", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_a_model_that_cannot_mask_documents_is_refused(family, changes):
    _, model = model_pair(family, **changes)
    with pytest.raises(ConfigError, match="mask_documents"):
        attention_inputs(model, packed_batch())
