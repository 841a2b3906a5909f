"""What comparing gradients without dropout can't show, and what tensor parallelism refuses."""

from typing import ClassVar

import pytest
import torch

from foundry_ext import ComposerHFLlama
from tests.support.layouts import (
    VOCABULARY,
    Case,
    SharedRanks,
    assert_matches_plain,
    error_of,
    lay_out,
    one_step,
    slope_along_gradient,
    train_on_layout,
)

pytestmark = pytest.mark.slow
ranks = SharedRanks(2)

TENSOR = {"tensor": 2}
# The odd width makes the ranks draw different amounts of randomness.
DROPPING = {"dropout_rate": 0.3, "d_ff": 41}
DROPPING_LORA = {"peft_config": {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.3}}


@ranks
def steps_with_dropout():
    cases = [
        Case("t5_v1_1", TENSOR, sizes=DROPPING),
        Case("t5_v1_1", TENSOR, sizes=DROPPING, run={"activation_checkpointing": True}),
        Case("gemma3", TENSOR, DROPPING_LORA, sizes={"attention_dropout": 0.3}),
    ]
    return [slope_along_gradient(case) for case in cases]


def test_the_gradient_under_dropout_is_that_of_the_loss():
    for step in ranks[steps_with_dropout][0]:
        assert step["slope"] == pytest.approx(step["norm"], rel=1e-3)


def test_ranks_agree_bit_for_bit_under_dropout():
    for first, second in zip(*ranks[steps_with_dropout], strict=True):
        torch.testing.assert_close(first["gradients"], second["gradients"], rtol=0, atol=0)


def test_recomputation_draws_the_same_dropout():
    stored, recomputed, _ = ranks[steps_with_dropout][0]
    torch.testing.assert_close(stored["gradients"], recomputed["gradients"], rtol=1e-6, atol=1e-8)


@ranks
def dropped_positions():
    wrapper, runtime = lay_out(Case("t5_v1_1", TENSOR, sizes={"dropout_rate": 0.5}))
    layer, dropped = wrapper.hf_model.encoder.block[1].layer[1], {}
    for name, dropout in (("split", layer.DenseReluDense.dropout), ("whole", layer.dropout)):
        dropout.register_forward_hook(lambda _, __, output, name=name: dropped.update({name: output == 0}))
    one_step(wrapper, runtime, 0)
    return dropped


def test_ranks_drop_alike_only_where_they_hold_the_same_activations():
    first, second = ranks[dropped_positions]
    assert torch.equal(first["whole"], second["whole"]) and first["whole"].any()
    assert (first["split"] == second["split"]).float().mean() == pytest.approx(0.5, abs=0.1)


class LossFromLogits(ComposerHFLlama):
    def _head_is_plain(self):
        return False


@ranks
def trained_through_whole_logits():
    return train_on_layout(Case("llama", TENSOR), LossFromLogits)


def test_the_head_can_be_called():
    assert_matches_plain(ranks[trained_through_whole_logits], Case("llama", TENSOR))


@ranks
def lookups_outside_the_vocabulary():
    wrapper, _ = lay_out(Case("llama", TENSOR))
    failures = []
    for token in (-1, VOCABULARY):
        with pytest.raises(IndexError) as caught:
            wrapper.hf_model.get_input_embeddings()(torch.tensor([token]))
        failures.append(str(caught.value))
    return failures


def test_a_token_outside_the_vocabulary_fails_on_every_rank():
    assert ranks[lookups_outside_the_vocabulary] == [["index out of range in self"] * 2] * 2


class NoPlan(ComposerHFLlama):
    tensor_plan: ClassVar = {"no_such_layer": "colwise"}


class HalfAPlan(ComposerHFLlama):
    tensor_plan: ClassVar = {"mlp.up_proj": "colwise"}


class MisspeltPlan(ComposerHFLlama):
    tensor_plan: ClassVar = {"mlp.up_proj": "columnwise"}


@ranks
def refusals():
    dora = {"init_device": "cpu", "peft_config": {"r": 2, "use_dora": True}}
    plans = [error_of(lay_out, Case("llama", TENSOR), cls) for cls in (NoPlan, HalfAPlan, MisspeltPlan)]
    return [*plans, error_of(lay_out, Case("llama", TENSOR, dora))]


def test_what_cannot_be_split_is_refused():
    no_plan, half_a_plan, misspelt, dora = ranks[refusals][0]
    assert "NoPlan has none" in no_plan
    assert "'mlp' both colwise layers and the rowwise" in half_a_plan
    assert "Use colwise or rowwise" in misspelt
    assert "self_attn.q_proj" in dora and "no DoRA" in dora
