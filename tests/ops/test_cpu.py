import contextlib
import multiprocessing
import platform
import random
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from foundry_ext.ops import cpu
from foundry_ext.ops.cpu import tuned_cpu
from tests.support.processes import run_ranks

MB = 2**20
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")


@pytest.fixture
def slow_mkl(monkeypatch):
    """Any processor then tries oneDNN, and one that would round to bf16 must decline it."""
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: True)


def whole_numbers(rng, rows, columns, transposed=False):
    """Their matmuls are exact in any order. NaN surrounds them, so that a stray read or write shows."""
    if transposed:
        return whole_numbers(rng, columns, rows).T
    surroundings = torch.full((rows + 2, columns + rng.choice([0, 3, 16])), torch.nan)
    return surroundings[1:-1, :columns].copy_(torch.randint(-8, 9, (rows, columns)))


@pytest.mark.parametrize("seed", range(60))
def test_every_form_of_matmul_is_exact_on_whole_numbers(slow_mkl, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, k, n = (rng.choice([1, 32, 257, rng.randint(2, 130), rng.randint(32, 600)]) for _ in "mkn")
    left, right, start = (
        whole_numbers(rng, *shape, rng.random() < 0.5) for shape in [(m, k), (k, n), (m, n)]
    )
    product, before = (left.double() @ right.double()).float(), start.clone()
    with tuned_cpu():
        assert torch.equal(left @ right, product)
        assert torch.equal(torch.bmm(left.expand(3, m, k), right.expand(3, k, n))[2], product)
        assert torch.equal(torch.addmm(start, left, right), before + product)
        assert torch.equal(torch.addmm(start[0], left, right, beta=0.5, alpha=0.5), (before[0] + product) / 2)
        assert torch.equal(start.addmm_(left, right, alpha=-2), before - 2 * product)
        assert torch.equal(start.fill_(torch.nan).addmm_(left, right, beta=0, alpha=0.25), product / 4)
        assert torch.equal(torch.addmm(before, left, right, out=start), before + product)
    assert start._base.isnan().sum() == start._base.numel() - start.numel()


def test_a_layers_gradients_keep_float32s_precision_and_repeat_exactly(slow_mkl):
    torch.manual_seed(0)
    *inputs, upstream = map(torch.randn, [(3, 211, 700), (333, 700), (333,), (3, 211, 333)])

    def results(dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = torch.nn.functional.linear(*leaves)
        return [output, *torch.autograd.grad(output, leaves[:2], upstream.to(dtype))]

    with tuned_cpu():
        ours, again = results(torch.float32), results(torch.float32)
    for mine, repeated, default, exact in zip(
        ours, again, results(torch.float32), results(torch.float64), strict=True
    ):
        assert torch.equal(mine, repeated)
        assert (mine - exact).norm() < 2 * (default - exact).norm()


@pytest.mark.skipif(not cpu._mkl_is_slow(), reason="needs an AMD processor with AVX-512")
def test_onednn_runs_the_matmuls_within_the_block_only(capfd):
    def runs_on_onednn():
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            torch.ones(64, 64) @ torch.ones(64, 64)
        return "exec,cpu,matmul" in capfd.readouterr().out

    with pytest.raises(KeyboardInterrupt), tuned_cpu():
        with tuned_cpu():
            pass
        assert runs_on_onednn()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(40, 40) @ torch.ones(41, 40)
        assert torch.get_float32_matmul_precision() == "highest"
        raise KeyboardInterrupt
    assert not runs_on_onednn()
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_matmul_that_rounds_to_bf16_is_declined(slow_mkl, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.bfloat16().float().mm(b))
    before = torch._C._dispatch_dump("aten::mm")
    with tuned_cpu():
        assert torch._C._dispatch_dump("aten::mm") == before


def test_a_compiled_layer_serves_every_length_with_one_graph(slow_mkl):
    layer, counter = torch.nn.Linear(64, 48), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, dynamic=True, fullgraph=True)
    for rows in (5, 100):
        inputs = torch.randn(rows, 64)
        with tuned_cpu():
            actual = torch.autograd.grad(compiled(inputs).square().mean(), layer.weight)
        torch.testing.assert_close(actual, torch.autograd.grad(layer(inputs).square().mean(), layer.weight))
    assert counter.frame_count == 1


def test_a_precision_that_the_user_chose_stays(slow_mkl):
    with tuned_cpu():
        torch.set_float32_matmul_precision("high")
        try:
            torch.ones(64, 64) @ torch.ones(64, 64)
            assert torch.get_float32_matmul_precision() == "high"
        finally:
            torch.set_float32_matmul_precision("highest")


def kept_memory():
    """Resident memory after a large tensor has gone: in the block, at its end, and after another."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    torch.ones(MB)
    with contextlib.suppress(KeyboardInterrupt), tuned_cpu():
        start = resident()
        torch.ones(256 * MB, dtype=torch.uint8)
        within = resident() - start
        worker = multiprocessing.get_context("fork").Process(target=sys.exit, args=[2])  # as a loader does
        worker.start()
        worker.join()
        raise KeyboardInterrupt
    at_the_end = resident() - start
    torch.ones(256 * MB, dtype=torch.uint8)
    return within, at_the_end, resident() - start, worker.exitcode


@needs_glibc
@pytest.mark.slow
def test_freed_memory_is_kept_within_the_block_only():
    ((within, at_the_end, afterwards, exit_code),) = run_ranks(kept_memory, 1)
    assert within > 200 * MB and at_the_end < 16 * MB and afterwards < 16 * MB
    assert exit_code == 2


@needs_glibc
@pytest.mark.slow
def test_the_users_own_malloc_settings_stay():
    ((within, *_),) = run_ranks(kept_memory, 1, env={"MALLOC_MMAP_MAX_": "65536"})
    assert within < 16 * MB
