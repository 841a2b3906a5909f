"""Every layout against plain transformers in float64 in one process: loss and unclipped gradients."""

import functools

import pytest

from tests.support.layouts import FAMILIES, Case, assert_matches_plain, train_on_layouts
from tests.support.processes import run_ranks

pytestmark = pytest.mark.slow

MAIN = ("t5", "t5_v1_1", "llama", "gemma2")
GPIPE = {"pipeline_schedule": "gpipe"}
RECOMPUTED = {"activation_checkpointing": True}
LORA = {"peft_config": {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}}
ADAPTED_ENDS = {
    "peft_config": {"r": 2, "target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
}

TWO_RANKS = [
    *(Case(family, {axis: 2}) for axis in ("replicate", "shard") for family in MAIN),
    *(Case(family, {axis: 2}) for axis in ("tensor", "pipeline") for family in FAMILIES),
    *(Case(family, {"pipeline": 2, **GPIPE}, microbatch_size=5) for family in MAIN),
    *(Case("t5", {axis: 2}, {"flash_attn": "disabled"}) for axis in ("shard", "tensor", "pipeline")),
    *(Case("llama", {axis: 2}, LORA) for axis in ("replicate", "shard", "tensor", "pipeline")),
    *(Case("llama_biased", {axis: 2}, ADAPTED_ENDS) for axis in ("shard", "tensor", "pipeline")),
    *(Case("t5_v1_1", {axis: 2}, {"init_device": "mixed"}) for axis in ("shard", "tensor", "pipeline")),
    Case("llama", {"pipeline": 2}, {"init_device": "cpu"}),
    Case("gemma3", {"shard": 2, "reshard_after_forward": False}, run={"activation_checkpointing": 2}),
    Case("t5", {"shard": 2, "cpu_offload": True}, run=RECOMPUTED),
    Case("llama", {"replicate": 2, "cpu_offload": True}),
    Case("gemma", {"replicate": 2}, run=RECOMPUTED),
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


@functools.cache
def results_on(world_size):
    """All cases share one set of processes."""
    return run_ranks(train_on_layouts, world_size, {2: TWO_RANKS, 4: FOUR_RANKS}[world_size])


@pytest.mark.parametrize(
    ("world_size", "index"),
    [
        pytest.param(world_size, index, id=str(case))
        for world_size, cases in ((2, TWO_RANKS), (4, FOUR_RANKS))
        for index, case in enumerate(cases)
    ],
)
def test_layout_matches_one_plain_process(world_size, index):
    case = {2: TWO_RANKS, 4: FOUR_RANKS}[world_size][index]
    assert_matches_plain([results[index] for results in results_on(world_size)], case)
