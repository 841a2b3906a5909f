"""Every layout against plain transformers in float64 in one process: loss and unclipped gradients."""

import pytest

from tests.support.layouts import PIPELINED, Case, SharedRanks, assert_matches_plain, train_on_layout

pytestmark = pytest.mark.slow

MAIN = ("t5", "t5_v1_1", "llama", "gemma2")
GPIPE = {"pipeline_schedule": "gpipe"}
RECOMPUTED = {"activation_checkpointing": True}
COMPILED = {"compile_config": {"backend": "aot_eager"}}
LORA = {"peft_config": {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}}
ADAPTED_ENDS = {
    "peft_config": {"r": 2, "target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
}

TWO_RANKS = [
    *(Case(family, {axis: 2}) for axis in ("replicate", "shard") for family in MAIN),
    *(Case(family, {axis: 2}) for axis in ("tensor", "pipeline") for family in PIPELINED),
    Case("t5gemma", {"shard": 2}, {"init_device": "mixed"}),
    Case("t5gemma", {"tensor": 2}, packed=True),
    Case("t5gemma2", {"replicate": 2}),
    Case("t5gemma2", {"shard": 2}, run=RECOMPUTED, packed=True),
    Case("t5gemma2", {"tensor": 2}),
    Case("t5gemma2", {"tensor": 2}, LORA),
    Case("t5", {"pipeline": 2}, packed=True),
    Case("t5_v1_1", {"tensor": 2}, packed=True),
    Case("gemma4", {"shard": 2}, run=RECOMPUTED, packed=True),
    Case("gemma4", {"tensor": 2}, run={"activation_checkpointing": "selective"}),
    Case("gemma4", {"context": 2}),
    Case("gemma4_experts", {"tensor": 2}),
    Case("gemma4_experts", {"pipeline": 2}),
    *(Case(family, {"pipeline": 2, **GPIPE}, microbatch_size=5) for family in MAIN),
    *(Case("t5", {axis: 2}, {"flash_attn": "disabled"}) for axis in ("shard", "tensor", "pipeline")),
    *(Case("llama", {axis: 2}, LORA) for axis in ("replicate", "shard", "tensor", "pipeline")),
    *(Case("llama_biased", {axis: 2}, ADAPTED_ENDS) for axis in ("shard", "tensor", "pipeline")),
    *(Case("t5_v1_1", {axis: 2}, {"init_device": "mixed"}) for axis in ("shard", "tensor", "pipeline")),
    *(Case("t5_v1_1", {axis: 2}, {"mimetic_init": True}) for axis in ("shard", "tensor", "pipeline")),
    Case("llama", {"pipeline": 2}, {"init_device": "cpu"}),
    Case("gemma3", {"shard": 2, "reshard_after_forward": False}, run={"activation_checkpointing": 2}),
    Case("t5", {"shard": 2, "cpu_offload": True}, run=RECOMPUTED),
    Case("llama", {"replicate": 2, "cpu_offload": True}),
    Case("gemma", {"replicate": 2}, run=RECOMPUTED),
    Case(
        "llama",
        {"tensor": 2},
        sizes={"num_hidden_layers": 2},
        run={**RECOMPUTED, **COMPILED},
        microbatch_size=12,
    ),
]
FOUR_RANKS = [
    *(
        Case(family, parallelism)
        for parallelism in (
            {"shard": 4},
            {"replicate": 2, "shard": 2},
            {"tensor": 4},
            {"pipeline": 4},
            {"shard": 2, "tensor": 2},
            {"shard": 2, "pipeline": 2},
            {"tensor": 2, "pipeline": 2},
        )
        for family in ("t5", "llama", "gemma3")
    ),
    Case("llama", {"replicate": 4}),
    Case("t5_v1_1", {"pipeline": 4, **GPIPE}, run=RECOMPUTED),
    Case("t5_v1_1", {"shard": 2, "pipeline": 2, **GPIPE}, {"flash_attn": "disabled"}, run=RECOMPUTED),
    Case("t5_v1_1", {"replicate": 2, "tensor": 2}, run=RECOMPUTED),
    Case("gemma2", {"replicate": 2, "pipeline": 2}),
    Case("llama_biased", {"shard": 2, "tensor": 2}, run=RECOMPUTED),
    Case("t5", {"shard": 2, "tensor": 2}, LORA),
    Case("t5", {"shard": 2, "pipeline": 2}, LORA),
]


two, four = SharedRanks(2), SharedRanks(4)


@two
def on_two_ranks():
    return [train_on_layout(case) for case in TWO_RANKS]


@four
def on_four_ranks():
    return [train_on_layout(case) for case in FOUR_RANKS]


@pytest.mark.parametrize("index", range(len(TWO_RANKS)), ids=map(str, TWO_RANKS))
def test_two_ranks_match_one_plain_process(index):
    assert_matches_plain([rank[index] for rank in two[on_two_ranks]], TWO_RANKS[index])


@pytest.mark.parametrize("index", range(len(FOUR_RANKS)), ids=map(str, FOUR_RANKS))
def test_four_ranks_match_one_plain_process(index):
    assert_matches_plain([rank[index] for rank in four[on_four_ranks]], FOUR_RANKS[index])
