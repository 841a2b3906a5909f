"""Triton's interpreter runs the kernels' logic, and its compiler builds them for a GPU that isn't here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from foundry_ext.ops.loss import kernels as head_loss_kernels
from foundry_ext.ops.loss import tiled as head_loss_tiled
from foundry_ext.ops.loss.fused import head_loss
from tests.support.plain_loss import head_problem, plain_loss, relative_error

triton = pytest.importorskip("triton")


def compare_in_the_interpreter():
    def triton_kernels(weight, options, _):
        return head_loss_kernels.checked_triton_kernels(weight.device, weight.dtype, options.softcap)

    head_loss_tiled.kernels_for = triton_kernels
    head_loss_tiled.CPU_TILING = head_loss_tiled.Tiling(4, 2**30, 4 * 5120)  # tiles of two Triton blocks
    # The reference gets the same 16-bit logits, whose rounding would hide the kernels' own error.
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1.5e-2)]:
        for softcap in (None, 4.0):
            hidden, weight, bias, targets = head_problem(batch=1, time=9, vocabulary=11000, dtype=dtype)
            bias = bias.detach().masked_fill(torch.arange(11000) < 5200, -torch.inf)
            targets = targets.where(targets >= 5200, -100)
            totals = [
                loss(hidden, weight, targets, z_loss=0.1, softcap=softcap, bias=bias)[0]
                for loss in (head_loss, plain_loss)
            ]
            results = [(total, *torch.autograd.grad(total, [hidden, weight])) for total in totals]
            for actual, expected in zip(*results, strict=True):
                assert relative_error(actual, expected) < tolerance, (dtype, softcap)
            spoilt = hidden * torch.nan
            assert head_loss(spoilt, weight, targets, z_loss=0, softcap=softcap).total.isnan()
    print("compared")


@pytest.mark.slow
def test_the_kernels_give_the_plain_loss_in_the_interpreter():
    # A new process, since Triton chooses its interpreter when it is imported.
    result = subprocess.run(
        [sys.executable, "-m", "tests.ops.test_head_loss_triton"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "compared", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("tile_type", "capped"), [("*bf16", True), ("*fp32", False)])
@pytest.mark.parametrize("name", ["scan_rows", "finish_rows"])
def test_the_kernels_compile_for_an_h100(name, tile_type, capped, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from foundry_ext.ops.loss import triton_kernels as head_loss_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(head_loss_triton, name)
    types = [tile_type, "*fp32", "*fp32", "i32", "fp32", "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(
        kernel,
        dict(zip(kernel.arg_names, types, strict=True)),
        {"capped": capped, "block": head_loss_triton.BLOCK},
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": head_loss_triton.WARPS})
    assert compiled.asm["cubin"]


def test_kernels_that_cannot_run_are_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="runs without Triton"):
        assert head_loss_kernels.checked_triton_kernels(torch.device("cpu"), torch.float32, 1.5) is None


if __name__ == "__main__":
    compare_in_the_interpreter()
