"""`check --compile`, with the TPU's real compiler. Its tracing needs none."""

import contextlib
import importlib.util
import io
import json
import re

import pytest

from foundry_ext.commands.check.command import check, choose_hardware, planned_devices
from foundry_ext.commands.check.tpu.compiler import compile_in_child, without_network
from foundry_ext.commands.check.tpu.costs import read_costs
from foundry_ext.config import parse_config
from foundry_ext.errors import ConfigError
from tests.support.processes import run_ranks
from tests.support.runs import tiny_config

needs_compiler = pytest.mark.skipif(
    not (importlib.util.find_spec("libtpu") and importlib.util.find_spec("jax") and without_network()),
    reason="needs the tpu-compile extra, and unshare to keep it from the network",
)

PROGRAM = """HloModule example

%product (a: bf16[8,8]) -> bf16[8,8] {
  %gathered = bf16[8,8]{1,0} all-gather(%a), channel_id=1, replica_groups={{0,1}}
  ROOT %c = bf16[8,8]{1,0} convolution(%gathered, %a), backend_config={"estimated_cycles":"1000"}
}

%body (p: (s32[], bf16[8,8])) -> (s32[], bf16[8,8]) {
  %fusion.1 = bf16[8,8]{1,0} fusion(%p), calls=%product, backend_config={"estimated_cycles":"10"}
  ROOT %fusion.2 = bf16[8,8]{1,0} fusion(%p), calls=%product, backend_config={"estimated_cycles":"20"}
}

%below (p: (s32[], bf16[8,8])) -> pred[] {
  %limit = s32[]{:T(128)} constant(4)
  ROOT %less = pred[] compare(%i, %limit), direction=LT
}

ENTRY %main (x: f32[4]) -> f32[2] {
  %while.1 = (s32[], bf16[8,8]{1,0}) while(%t), condition=%below, body=%body
  %copy.3 = f32[4]{0} copy(%x), backend_config={"estimated_cycles":"7"}
  ROOT %r = f32[2]{0} reduce-scatter(%x), channel_id=2, replica_groups={{0,1}}, to_apply=%add
}
"""


def test_loops_count_by_their_trips_and_an_overlapped_collective_once():
    costs = read_costs(PROGRAM)
    assert costs.cycles == {"matmul bf16[8,8]": 120, "copy f32[4]": 7}
    assert costs.collectives == {"all-gather": 4, "reduce-scatter": 1}
    assert costs.collective_bytes == {"all-gather": 4 * 128, "reduce-scatter": 16}
    assert read_costs(PROGRAM.replace("direction=LT", "direction=NE")).uncounted_loops == 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((8, "h100"), {"compiles": True}, "is for TPUs"),
        ((6, "v5e"), {"compiles": True}, "one of 1, 4, 8, 16"),
        ((8, "v5e"), {"keep": "out"}, "Add --compile"),
    ],
)
def test_what_cannot_be_compiled_is_refused(arguments, options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        check(parse_config(tiny_config("llama", tmp_path)), *arguments, **options)


def traced_programs(folder):
    """By precision and name: each program's runs in a step, kernels, text, and inputs to overwrite."""
    from jaxlib.xla_client import XlaComputation

    from foundry_ext.commands.check.plan import make_plan
    from foundry_ext.commands.check.tpu.tracing import trace_programs
    from foundry_ext.parallel.xla.runtime import start_spmd

    common = {"max_seq_len": 128, "train_loader__dataset__max_seq_len": 128, "device": "tpu"}
    t5 = {"num_layers": 1, "num_heads": 2, "d_kv": 64}
    gemma = {"activation_checkpointing": True, "device_train_microbatch_size": 1}
    configs = {
        "fp32": tiny_config("t5", folder, model__config_overrides=t5, **common),
        "amp_bf16": tiny_config("gemma", folder, model__config_overrides={"num_hidden_layers": 1}, **common)
        | gemma,
    }
    results, hardware = {}, choose_hardware("v5e")
    for precision, settings in configs.items():
        config = parse_config({**settings, "precision": precision})
        devices = planned_devices(config, hardware, start_spmd(config.parallelism))
        for program in trace_programs(make_plan(config, hardware, devices), devices, folder):
            text = XlaComputation(program.path.read_bytes()).as_hlo_text()
            donors = json.loads(program.path.with_suffix(".donors").read_text())
            results[precision, program.path.stem] = (
                program.runs_per_step,
                program.kernel_flops,
                text,
                donors,
            )
    return results


@pytest.mark.slow
@pytest.mark.xla
def test_a_run_is_traced_with_the_tpus_kernels_and_precision(tmp_path):
    pytest.importorskip("jax")
    (programs,) = run_ranks(traced_programs, 1, tmp_path)
    assert [runs for runs, *_ in programs.values()] == [1, 1, 0, 2, 1, 0]
    # T5's 28 targets are too few for a kernel. Gemma's block is recomputed.
    for precision, kernel, calls in [("fp32", "short", 2), ("amp_bf16", "splash", 3)]:
        _, flops, text, _ = programs[precision, "microbatch"]
        assert set(flops) == {f"{kernel} attention, forward", f"{kernel} attention, backward"}
        assert text.count('"tpu_custom_call"') == calls
        matmuls = [line for line in text.splitlines() if " dot(" in line]
        assert {"{highest,highest}" in line for line in matmuls} == {precision == "fp32"}
        assert " dot(" not in programs[precision, "optimizer"][2]  # none of the passes has got into it
    # The later microbatches overwrite the gradients; the optimizer, also the weights and two moments.
    gradients, everything = (len(programs["amp_bf16", name][3]) for name in ("microbatch", "optimizer"))
    assert (gradients, everything) == (13, 4 * 13)


def printed_check(folder):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    settings = {"max_seq_len": 128, "train_loader__dataset__max_seq_len": 128, "device": "tpu"}
    config = tiny_config("gemma", folder, model__config_overrides=sizes, **settings)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        parsed = parse_config({**config, "device_train_microbatch_size": 1})
        assert check(parsed, 4, "v5e", compiles=True, keep=folder / "kept")
    return printed.getvalue()


@pytest.mark.slow
@pytest.mark.xla
@needs_compiler
def test_a_run_compiles_for_a_tpu_that_is_not_there(tmp_path):
    (printed,) = run_ranks(printed_check, 1, tmp_path)
    assert re.search(r"Fits +yes: .* by the compiler", printed)
    assert re.search(r"\d+ all-gather, .* a step", printed) and "Left out" in printed
    kept = {path.stem: path.read_text() for path in (tmp_path / "kept").iterdir()}
    assert set(kept) == {"microbatch", "optimizer", "evaluation"}
    assert kept["microbatch"].count('"tpu_custom_call"') == 2  # splash attention, forward and backward
    assert " all-to-all(" not in kept["microbatch"] and " while(" not in kept["microbatch"]
    assert "input_output_alias" in kept["microbatch"] and "input_output_alias" in kept["optimizer"]


def trace_attention(path):
    import torch
    import torch_xla

    from foundry_ext.attention import xla
    from foundry_ext.ops.attention.pattern import Pattern
    from tests.support.attention_xla import ROWS, start_mesh

    _, place = start_mesh()
    xla.kernels_without_tpu = "trace"
    bias = place(torch.zeros(4, 199), "tensor").requires_grad_()
    states = place(torch.zeros(2, 4, 100, 64, dtype=torch.bfloat16), ROWS, "tensor").requires_grad_()
    for dropout in (0.0, 0.1):  # the short kernel, then plain operations
        output = xla.xla_attention(states, states, states, Pattern(1.0, bias=bias, dropout=dropout))
        output.square().sum().backward()  # of a plain sum, the compiler would drop the forward kernel
    path.write_bytes(torch_xla._XLAC._get_xla_tensors_hlo_proto([states.grad, bias.grad]))
    path.with_suffix(".donors").write_text("[]")


@pytest.mark.slow
@pytest.mark.xla
@needs_compiler
def test_t5s_attention_paths_compile(tmp_path):
    run_ranks(trace_attention, 1, tmp_path / "attention.pb", env={"CPU_NUM_DEVICES": "4"})
    (path,) = compile_in_child("v4", (1, 2, 2), [tmp_path / "attention.pb"])
    program = path.with_suffix(".txt").read_text()
    assert program.count('"tpu_custom_call"') == 2
    assert set(read_costs(program).collectives) <= {"all-reduce"}  # the bias's gradient, over the batch
