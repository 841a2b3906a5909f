"""What a stage holds, when it works, and what it refuses. test_distributed.py compares its gradients."""

from unittest import mock

import pytest
import torch

from foundry_ext.parallel.pipeline.schedule import _TorchStage
from foundry_ext.parallel.pipeline.stages import stages_of_blocks
from tests.support.layouts import (
    Case,
    SharedRanks,
    build_wrapper,
    error_of,
    global_batch,
    lay_out,
    one_step,
    slope_along_gradient,
    train_plainly,
)

ranks = SharedRanks(2)
STAGES = {"pipeline": 2}


@pytest.mark.parametrize(
    ("blocks", "stages", "expected"),
    [(4, 2, [0, 0, 1, 1]), (3, 3, [0, 1, 2]), (5, 2, [0, 0, 0, 1, 1]), (6, 4, [0, 0, 1, 2, 2, 3])],
)
def test_blocks_are_dealt_evenly_and_in_order(blocks, stages, expected):
    assert stages_of_blocks(blocks, stages) == expected


@ranks
def parameter_names():
    return {
        family: [name for name, _ in lay_out(Case(family, STAGES))[0].model.named_parameters()]
        for family in ("llama", "llama_biased")
    }


@pytest.mark.slow
def test_a_stage_holds_only_its_part_under_the_whole_models_names():
    def outline(names):
        return {".".join(name.split(".")[:3]).removesuffix(".weight") for name in names}

    first, last = ranks[parameter_names]
    early, late = {"model.layers.0", "model.layers.1"}, {"model.layers.2", "model.layers.3"}
    assert outline(first["llama_biased"]) == {"model.embed_tokens", *early, "model.norm"}
    assert outline(last["llama_biased"]) == {*late, "model.norm", "lm_head"}
    # A tied head goes by the embedding's name, as it does in one process.
    assert outline(last["llama"]) == {"model.embed_tokens", *late, "model.norm"}


@ranks
def orders_of_passes():
    orders = {}
    for schedule in ("gpipe", "1f1b"):
        wrapper, runtime = lay_out(Case("llama", {**STAGES, "pipeline_schedule": schedule}))
        order = orders[schedule] = []
        layer = wrapper.hf_model.model.layers[2 * runtime.stage_index].mlp.down_proj
        layer.register_forward_hook(lambda *_, order=order: order.append("F" * torch.is_grad_enabled()))
        layer.weight.register_hook(lambda _, order=order: order.append("B"))
        one_step(wrapper, runtime, 0, microbatch_size=3)
    return {schedule: "".join(order) for schedule, order in orders.items()}


@pytest.mark.slow
def test_the_schedule_sets_the_order_of_passes():
    assert ranks[orders_of_passes] == [
        {"gpipe": "FFFFBBBB", "1f1b": "FFBFBFBB"},
        {"gpipe": "FFFFBBBB", "1f1b": "FBFBFBFB"},
    ]


@ranks
def step_with_dropout():
    case = Case("t5_v1_1", STAGES, sizes={"dropout_rate": 0.3, "num_decoder_layers": 4}, microbatch_size=6)
    return slope_along_gradient(case)


@pytest.mark.slow
def test_the_gradient_under_dropout_is_that_of_the_loss():
    """Only the first of its passes looks for the messages' shapes, which must not move the random stream."""
    step = ranks[step_with_dropout][0]
    assert step["slope"] == pytest.approx(step["norm"], rel=1e-3)


@ranks
def step_with_a_frozen_first_stage():
    wrapper, runtime = lay_out(Case("llama_biased", {**STAGES, "cpu_offload": True}))  # offloading uses FSDP2
    for name, parameter in wrapper.named_parameters():
        parameter.requires_grad = "layers.3" in name or name.endswith("model.norm.weight")
    norm = wrapper.hf_model.model.norm.weight
    return one_step(wrapper, runtime, 0)["gradients"], norm.grad is not None


@pytest.mark.slow
def test_a_frozen_stage_still_gets_the_gradient_of_what_it_shares():
    expected = train_plainly(Case("llama_biased", {}))["steps"][0]["gradients"]
    for gradients, stored_parameter_has_it in ranks[step_with_a_frozen_first_stage]:
        assert stored_parameter_has_it
        for name, gradient in gradients.items():
            torch.testing.assert_close(gradient, expected[name].float(), atol=1e-5, rtol=1e-4)


@ranks
def error_in_a_stage():
    def fail(*_):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError("no room")

    wrapper, runtime = lay_out(Case("llama", STAGES))
    wrapper.register_forward_pre_hook(fail)
    with mock.patch.object(_TorchStage, "_start", return_value=[]), pytest.raises(RuntimeError) as caught:
        one_step(wrapper, runtime, 0)
    return repr(caught.value)


@pytest.mark.slow
def test_an_error_in_a_stage_keeps_its_type():
    assert ranks[error_in_a_stage] == ["OutOfMemoryError('no room')"] * 2


def in_context_batch():
    return {**global_batch(0, is_t5=False), "mode": "icl_task"}


@ranks
def in_context_evaluation():
    wrapper, runtime = lay_out(Case("llama_biased", STAGES))
    with torch.no_grad():
        return runtime.evaluate(wrapper.eval(), in_context_batch()), wrapper.labels


@pytest.mark.slow
def test_every_stage_gets_the_logits_of_an_in_context_task():
    whole = build_wrapper(Case("llama_biased", {}), "cpu").eval()
    expected = whole.eval_forward(in_context_batch()).detach(), whole.labels
    for seen in ranks[in_context_evaluation]:
        torch.testing.assert_close(seen, expected)


@ranks
def refusals():
    wrapper, runtime = lay_out(Case("llama", STAGES))
    batch = global_batch(0, is_t5=False)
    early_lora = {"peft_config": {"r": 2, "target_modules": ["q_proj"], "layers_to_transform": [0]}}
    return [
        error_of(wrapper, batch),
        error_of(runtime.evaluate, wrapper, {**batch, "mode": "generate"}),
        error_of(lay_out, Case("llama", STAGES, early_lora)),
        error_of(lay_out, Case("llama", STAGES), wrapper=torch.nn.Linear(2, 2)),
    ]


@pytest.mark.slow
def test_what_a_stage_cannot_do_is_refused():
    for called, generated, frozen, foreign in ranks[refusals]:
        assert "holds only part of the model" in called
        assert "generating text" in generated
        assert "stage 1 (of 0 to 1) would have nothing to train" in frozen
        assert "Linear is not one" in foreign
