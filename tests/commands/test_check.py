import re
import shlex

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foundry_ext.commands.check.command import check, choose_hardware, planned_devices
from foundry_ext.commands.check.plan import make_plan
from foundry_ext.commands.listing import shipped_yaml
from foundry_ext.config import load_config, parse_config
from foundry_ext.config.hardware import peak_flops
from foundry_ext.errors import ConfigError, DataError
from foundry_ext.parallel.start import find_devices
from foundry_ext.training.planner.model_summary import summarize_model
from foundry_ext.training.resolve import resolve_run
from tests.support.runs import FAMILIES, tiny_config
from tests.support.stand_ins import saved_model

pytestmark = pytest.mark.filterwarnings("ignore:.*The plan goes on without it")


def llama_8b(*overrides):
    return load_config(shipped_yaml("llama_3_1_8b"), ["tokenizer.name=./not-granted", *overrides])


class LargestAllocation(TorchDispatchMode):
    """Of host memory. Pages that `empty` reserves and nothing writes to cost nothing."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        writes = not func.is_view and func is not torch.ops.aten.empty.memory_format
        if writes and isinstance(result, torch.Tensor) and result.untyped_storage().device.type == "cpu":
            self.size = max(self.size, result.nbytes)
        return result


@pytest.mark.slow
def test_a_plan_for_llama_8b_has_the_figures_worked_out_by_hand(capsys):
    with LargestAllocation() as largest:
        assert check(llama_8b(), 16, "H100")
    assert largest.size < 4096 * 1024 * 4  # its smallest matrix

    parameters, tokens = 8_030_261_248, 512 * 8192
    flops = tokens * (6 * (parameters - 128256 * 4096) + 12 * 32 * 4096 * 8192)
    printed = capsys.readouterr().out
    for expected in (
        f"{parameters:,}",
        f"{tokens:,} a step; 168B in 40,000 steps",
        f"{flops:.3g} a step",
        "shard 16; 32 × 1 rows",
        "blockwise",
        f"{parameters * 4 / 16 / 2**30:.2f} GiB  weights",
        f"{parameters * 8 / 16 / 2**30:.2f} GiB  optimizer",
        f"{flops / (16 * 989.5e12 * 0.4):.3g} s a step, at 40%",
    ):
        assert expected in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "devices", "hardware"),
    [("3.1-8b", 1, "a100-40gb"), ("3.1-70b", 8, "v5p"), ("3.1-8b", 8, "h100")],
)
def test_the_suggested_layout_fits(capsys, flavor, devices, hardware):
    greedy = [f"model.flavor={flavor}", "activation_checkpointing=false", "device_train_microbatch_size=4"]
    greedy += ["parallelism.replicate=-1", "parallelism.shard=1"]
    assert not check(llama_8b(*greedy), devices, hardware)
    _, suggested, *overrides = shlex.split(re.search(r"--devices.*", capsys.readouterr().out)[0])
    assert check(llama_8b(*greedy, *overrides), int(suggested), hardware)


@pytest.mark.slow
def test_llama_8b_at_128k_tokens_fits_64_h100s_with_the_suggested_context(capsys):
    assert not check(llama_8b("max_seq_len=131072"), 64, "h100")
    _, devices, *overrides = shlex.split(re.search(r"--devices.*", capsys.readouterr().out)[0])
    assert devices == "64" and any(word.startswith("parallelism.context=") for word in overrides)
    assert check(llama_8b("max_seq_len=131072", *overrides), 64, "h100")


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_traced_activations_are_those_of_a_real_pass(tmp_path, family, precision):
    layers = {"num_layers" if family == "t5" else "num_hidden_layers": 5}
    config = parse_config(tiny_config(family, tmp_path, model__config_overrides=layers, precision=precision))
    run = resolve_run(config, find_devices)
    summary = summarize_model(run)
    footprint, rows = summary.footprint, 3
    expected = footprint.saved_outside_blocks.size(rows, 1, True)
    expected += sum(stack.depth * stack.saved_per_block.size(rows, 1, True) for stack in footprint.stacks)

    model = run.spec.cls.from_model_args(run.model_args(run.tokenizer))
    batch = {"input_ids": torch.ones(rows, 32).long(), "labels": torch.ones(rows, summary.target_len).long()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", torch.bfloat16, enabled=precision != "fp32"):
        keep(model.hidden_states(batch))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    assert expected == pytest.approx(
        sum(tensor.untyped_storage().nbytes() for tensor in kept.values()), rel=0.03
    )


def test_frozen_weights_and_a_small_optimizer_need_less(tmp_path):
    def parts(**changes):
        config = parse_config(tiny_config("llama", tmp_path, **changes))
        a100 = choose_hardware("a100")
        return make_plan(config, a100, planned_devices(config, a100, 1)).model.footprint.blocks

    adam = parts()
    assert adam.optimizer == 2 * adam.gradients == 2 * adam.weights
    assert parts(optimizer={"name": "adafactor"}).optimizer < adam.optimizer / 20
    frozen = parts(optimizer__disable_grad="layers")
    assert (frozen.weights, frozen.gradients, frozen.optimizer) == (adam.weights, 0, 0)


def test_an_example_is_shown_where_the_data_is(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abcdefghij" * 20)
    config = tiny_config("t5", tmp_path, train_loader__dataset__path=str(tmp_path / "a.txt"))
    assert check(parse_config(config))
    printed = capsys.readouterr().out
    assert re.search(r"Example input +a[a-j]* ?<extra_id_0>", printed)
    assert re.search(r"Example target +<extra_id_0> ?[a-j]+", printed)

    (tmp_path / "a.txt").write_text("")
    with pytest.raises(DataError):
        check(parse_config(config))
    (tmp_path / "a.txt").unlink()
    assert check(parse_config(config))
    assert "the run will need its data" in capsys.readouterr().out


def test_the_datas_escape_sequences_are_spelt_out(tmp_path, capsys):
    (tmp_path / "a\x1b[2J.txt").write_text("a\x1b]0;title\x07\x9b31m" * 20)
    assert check(parse_config(tiny_config("llama", tmp_path, train_loader__dataset__path=f"{tmp_path}/a*")))
    printed = capsys.readouterr().out
    assert "a\\x1b]0;title\\x07\\x9b31m" in printed and printed.replace("\n", "").isprintable()


def test_a_model_of_foundrys_is_planned_too(tmp_path, capsys):
    folder = str(saved_model(tmp_path, "qwen2"))
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": folder}
    assert check(parse_config(tiny_config("llama", tmp_path, model=model)), 2, "a100")
    count = 2 * 359 * 32 + 32 + 2 * (2 * 32 * 32 + 2 * 32 * 16 + 64 + 3 * 32 * 48 + 2 * 32)
    assert f"{count:,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "hardware", "message"),
    [
        ({"parallelism": {"tensor": 4}}, "a100", "doesn't divide the model's num_key_value_heads"),
        ({"parallelism": {"pipeline": 2}}, "v4", "pipeline is not available on XLA"),
        ({"parallelism": {"context": 2}}, "v4", "context is not available on XLA"),
        ({"parallelism": {"context": 2}, "model__flash_attn": "disabled"}, "a100", "flash_attn: auto"),
        (
            {"parallelism": {"context": 2}, "model__name": "hf_t5", "train_loader__name": "text_denoising"},
            "a100",
            "built for decoder-only",
        ),
        ({"global_train_batch_size": 6}, "v4", "can't be split evenly"),
        ({"model__config_overrides": {"hiden_size": 8}}, "v4", "hidden_size"),
        ({"tokenizer": {"name": "./absent"}}, "v4", "tokenizer.name"),
    ],
)
def test_what_the_run_would_refuse_is_refused(tmp_path, changes, hardware, message):
    with pytest.raises(ConfigError, match=message):
        check(parse_config(tiny_config("llama", tmp_path, **changes)), 4, hardware)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("TPU v4", 275),
        ("TPU v5 lite", 197),
        ("v5litepod", 197),
        ("tpu-v5p", 459),
        ("TPU v6e", 918),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA H100 80GB HBM3", 989.5),
        ("NVIDIA H100 PCIe", 756.5),
        ("NVIDIA H200", 989.5),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", None),
        ("TPU7x", 2307 / 2),
        ("TPU tpu7x", 2307 / 2),
        ("Ironwood", 2307 / 2),
        ("NVIDIA RTX A1000", None),
        ("CPU", None),
    ],
)
def test_devices_are_known_by_their_drivers_names(name, teraflops):
    assert peak_flops(name, "amp_bf16") == (teraflops and teraflops * 1e12)
