"""Weights, optimizer state and configs of transformers 4. tests/released has whole runs."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from foundry_ext import train
from foundry_ext.checkpoint.export.portable import with_older_keys, with_published_names
from foundry_ext.checkpoint.export.weights import Weight
from foundry_ext.checkpoint.load.changes import tokenizer_changes
from foundry_ext.checkpoint.load.migrations import FUSED, RENAMED, corrections, migrate_weights
from foundry_ext.checkpoint.load.reader import SavedState, read_box
from foundry_ext.data.batches import SeekableLoader
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.local_shards import Box
from tests.support.checkpoints import saved_tensors
from tests.support.runs import tiny_config

SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
EXPERTS = {"moe_intermediate_size": 6, "num_experts": 11, "num_experts_per_tok": 2}
OWN = {
    "deepseek_v3": {"moe_intermediate_size": 6, "n_routed_experts": 16, "first_k_dense_replace": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 4},
    "qwen3_moe": EXPERTS,
}


@pytest.mark.parametrize("kind", sorted({*RENAMED, *FUSED}))
def test_names_and_shapes_convert_both_ways_as_in_transformers(kind, tmp_path):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **OWN.get(kind, {})))
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(tmp_path)  # with the older names
    old, new, config = load_file(tmp_path / "model.safetensors"), model.state_dict(), {"model_type": kind}
    assert old.keys() != new.keys()

    saved = SavedState("old", {"model": dict(old)})
    for _ in ("converts", "changes nothing more"):
        migrate_weights(saved, config)
        found = {name: read_box(each) for name, each in saved.state["model"].items()}
        torch.testing.assert_close(found, dict(new), rtol=0, atol=0)
    for name, tensor in new.items():  # as a rank reads its shard
        box = Box((1,) * tensor.ndim, tuple(size - 1 for size in tensor.shape))
        assert read_box(saved.state["model"][name], box).equal(tensor[box.slices])

    weights = {name: Weight(each.shape, each.dtype, each.clone) for name, each in new.items()}
    exported = {name: weight.load() for name, weight in with_published_names(weights, config).items()}
    torch.testing.assert_close(exported, old, rtol=0, atol=0)


def test_an_expert_that_no_token_reached_gets_zero_moments():
    names = [f"mlp.experts.{index}.down_proj.weight" for index in range(3)]
    slots = {names[step]: {"exp_avg": torch.ones(2, 4), "step": torch.tensor(step)} for step in (1, 2)}
    state = {"model": dict.fromkeys(names, torch.ones(2, 4)), "optimizers": {"AdamW": {"state": slots}}}
    migrate_weights(SavedState("old", state), {"model_type": "deepseek_v3"})
    fused = state["optimizers"]["AdamW"]["state"]["mlp.experts.down_proj"]
    assert read_box(fused["exp_avg"]).mean((1, 2)).tolist() == [0, 1, 1] and fused["step"] == 2


def test_adafactor_on_experts_that_were_fused_already_is_a_correction_that_keeps_its_state():
    rows, columns = torch.rand(3, 8), torch.rand(3, 5)
    slots = {"a_moe.input_linear.weight": {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}}
    saved = SavedState("old", {"optimizers": {"Adafactor": {"state": slots}}})
    migrate_weights(saved, {"model_type": "granitemoe"})
    found = saved.state["optimizers"]["Adafactor"]["state"]["a_moe.experts.gate_up_proj"]
    assert found["exp_avg_sq_row"][:, 1].equal(rows[:, 4:]) and found["exp_avg_sq_col"][:, 1].equal(columns)
    run = {"train_loader": {}, "optimizer": {"name": "adafactor"}}
    assert corrections(saved, run, "granitemoe", None) and not corrections(saved, run, "mixtral", None)


def test_only_an_old_mixture_of_nothing_but_shards_has_a_new_order():
    def corrected(second, **state):
        run = {"train_loader": {"dataset": {"streams": {"a": {"local": "a"}, "b": second}}}}
        loader = SeekableLoader.__new__(SeekableLoader)
        return corrections(SavedState("old", state), run | {"optimizer": {"name": "muon"}}, "llama", loader)

    assert corrected({"remote": "b"}) and not corrected({"remote": "b"}, revision=2)
    assert not corrected({"path": "b"}) and not corrected({"hf_name": "b"})


def test_an_adapter_on_single_experts_is_refused_with_the_remedy():
    name = "model.layers.0.block_sparse_moe.experts.1.w1.lora_A.default.weight"
    with pytest.raises(CheckpointError, match="Export it with --merge-lora under"):
        migrate_weights(SavedState("old", {"model": {name: torch.ones(1)}}), {"model_type": "mixtral"})


@pytest.mark.slow
def test_an_adapter_on_a_router_that_was_saved_today_resumes(tmp_path):
    config = AutoConfig.for_model("mixtral", **SIZES, num_local_experts=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    model = {
        "name": "hf_decoder",
        "pretrained_model_name_or_path": str(tmp_path / "base"),
        "allow_embedding_resizing": True,
        "peft_config": {"r": 2, "target_modules": "all-linear"},
    }
    for run, duration in (("whole", "2ba"), ("run", "1ba"), ("run", "2ba")):
        train(tiny_config("llama", tmp_path, model=model, max_duration=duration, run_dir=str(tmp_path / run)))
    resumed = saved_tensors(tmp_path / "run")
    assert any(".gate.lora_" in name for name in resumed)
    torch.testing.assert_close(resumed, saved_tensors(tmp_path / "whole"), rtol=0, atol=0)


def test_a_chat_template_is_compared_wherever_it_is_kept():
    old = {"tokenizer_config.json": json.dumps({"chat_template": "a"}).encode()}
    same, other = ({"tokenizer_config.json": b"{}", "chat_template.jinja": text} for text in (b"a", b"b"))
    assert not tokenizer_changes(old, same, True) and tokenizer_changes(old, other, True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_theta": 99.0}),
        ("llama", {"rope_theta": 99.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
        ("gpt_neox", {"rotary_emb_base": 99.0, "rotary_pct": 0.5}),
        (
            "gemma3_text",
            {
                "rope_theta": 99.0,
                "rope_local_base_freq": 7.0,
                "sliding_window_pattern": 2,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_an_export_has_the_older_keys_and_means_the_same_with_them(kind, settings):
    config = AutoConfig.for_model(kind, **SIZES, **json.loads(json.dumps(settings)))
    fields = with_older_keys(json.loads(config.to_json_string()))
    assert {key: fields[key] for key in settings} == settings
    assert type(config).from_dict(fields).rope_parameters == config.rope_parameters
