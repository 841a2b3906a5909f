"""The GPU's attention kernels in Triton's interpreter, against the definition in float64."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from foundry_ext.ops.attention import flash, gpu
from foundry_ext.ops.attention.chunked import chunked_attention
from foundry_ext.ops.attention.pattern import Pattern
from tests.support.attention import (
    assert_matches_reference,
    encoder_decoder_call,
    random_call,
    reference_attention,
)

pytest.importorskip("triton")
CPU = torch.device("cpu")
EXTRAS = ("bias", "key_mask", "documents", "softcap", "dropout")


def use_tiles(size, step):
    flash.tiling_for = lambda *_: flash._tiling(*[(size, step, 4, 1)] * 3, (size, size, 4, 1))


def random_calls_match():
    flash._BIAS_GROUPS = 2  # of up to three rows
    for seed in range(15):
        use_tiles(*[(64, 32), (32, 64), (64, 64)][seed % 3])
        states, pattern = random_call(seed, torch.float32, width=[16, 48][seed % 2])
        assert_matches_reference(flash.flash_attention, states, pattern, 2e-5)
    for seed in range(3):
        states, pattern = encoder_decoder_call(seed, torch.float32, "window", width=16)
        assert_matches_reference(flash.flash_attention, states, pattern, 2e-5)


def hidden_tiles_are_never_read():
    """A NaN value would spread to any query whose program loaded it."""
    use_tiles(32, 32)
    query, key, value = torch.randn(3, 1, 1, 128, 16)
    value[:, :, :32] = value[:, :, 96:] = torch.nan
    for change in ({"causal": True, "window": 33}, {"documents": (torch.arange(128)[None] + 32) // 64}):
        assert flash.flash_attention(query, key, value, Pattern(1.0, **change))[:, :, 64:96].isfinite().all()
    assert flash.flash_attention(query, key, value, Pattern(1.0)).isnan().all()


def dropout_is_one_mask_in_every_pass():
    """With the identity as values, the output is the weights, which shows the mask."""
    use_tiles(64, 32)
    torch.manual_seed(0)
    query, key = (torch.randn(2, 2, 96, 96, requires_grad=True) for _ in range(2))
    value, bias = torch.eye(96).repeat(2, 2, 1, 1).requires_grad_(), torch.randn(2, 191, requires_grad=True)
    pattern = Pattern(0.1, bias=bias, dropout=0.25)
    output, again = (flash.flash_attention(query, key, value, pattern) for _ in range(2))
    kept = output.detach() != 0
    expected = (reference_attention(query, key, value.detach(), pattern)[0].float() * kept / 0.75) @ value
    grad, leaves = torch.randn_like(output), (query, key, value, bias)
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each, leaves, grad)] for each in (output, expected))
    )
    assert kept.double().mean() == pytest.approx(0.75, abs=0.01)
    for other in (again != 0, kept.mT, *(kept.roll(1, dim) for dim in range(4))):
        assert (kept & other).double().mean() == pytest.approx(0.75**2, abs=0.012)


def the_trial_passes_in_16_bits():
    use_tiles(128, 64)
    gpu.compare_with_definition(flash.flash_attention, CPU, torch.float16, 64, EXTRAS)


@pytest.mark.slow
def test_the_kernels_give_the_definition_in_the_interpreter():
    # A new process, since Triton chooses its interpreter when it is imported.
    command = [sys.executable, "-m", "tests.ops.test_flash"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True)
    assert result.stdout.strip() == b"compared", result.stderr.decode()[-3000:]


@pytest.mark.parametrize("extra", EXTRAS[:-1])
def test_a_kernel_that_is_wrong_on_the_card_is_not_used(extra, monkeypatch):
    def choice(kernel):
        gpu._passes_trial.cache_clear()
        monkeypatch.setattr(gpu, "flash_attention", kernel)
        with torch.no_grad(), torch.autocast("cpu"):
            return gpu._works("Triton", CPU, torch.bfloat16, 64, (extra,))

    def careless(query, key, value, pattern):
        wrong = pattern.bias * 0.9 + pattern.bias.detach() * 0.1 if extra == "bias" else None
        return chunked_attention(query, key, value, replace(pattern, **{extra: wrong}))

    assert choice(chunked_attention)
    with pytest.warns(UserWarning, match="failed its trial.*not close"):
        assert not choice(careless)


def test_a_trial_inside_a_recomputed_block_leaves_its_dropout_alone(monkeypatch):
    monkeypatch.setattr(gpu, "flash_attention", chunked_attention)
    gpu._passes_trial.cache_clear()

    def block(inputs):
        assert gpu._works("Triton", CPU, torch.float32, 16, ("dropout",))
        return torch.nn.functional.dropout(inputs, 0.5)

    ones = torch.ones(100, requires_grad=True)
    output = checkpoint(block, ones, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(ones.grad, output)


def test_pytorchs_kernel_is_called_within_one_compiled_graph():
    call = (torch.randn(1, 4, 8, 16), *torch.randn(2, 1, 2, 8, 16), Pattern(0.5, causal=True))
    compiled = torch.compile(gpu.torch_attention, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*call), chunked_attention(*call))


if __name__ == "__main__":
    from triton.runtime import interpreter

    # It would patch Triton anew in every nested call, and check every integer sum: most of its time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    interpreter._patch_lang(interpreter.tl.standard.sum.fn)
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    random_calls_match()
    hidden_tiles_are_never_read()
    dropout_is_one_mask_in_every_pass()
    the_trial_passes_in_16_bits()
    print("compared")
