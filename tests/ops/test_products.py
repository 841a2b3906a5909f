"""The kernel is built for any processor, so these also run where a training run would leave it off."""

import random

import pytest
import torch

from foundry_ext.ops.cpu_build import cpu_library
from foundry_ext.ops.products import fastest_products, mkl_is_slow_here, products_from

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def library():
    return cpu_library("products", links_torch=True)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def whole_numbers(rng, rows, columns, transposed=False):
    """Their products are exact in any order. NaN surrounds them, so that a stray read or write shows."""
    if transposed:
        return whole_numbers(rng, columns, rows).T
    surroundings = torch.full((rows + 2, columns + rng.choice([0, 3, 16])), torch.nan)
    return surroundings[1:-1, :columns].copy_(torch.randint(-8, 9, (rows, columns)))


def random_operands(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, inner, columns = (
        rng.choice([32, 64, 257, rng.randint(32, 130), rng.randint(32, 1200)]) for _ in "mkn"
    )
    left, right = (
        whole_numbers(rng, *shape, rng.random() < 0.5) for shape in [(rows, inner), (inner, columns)]
    )
    return left, right, whole_numbers(rng, rows, columns)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_form_of_the_product_is_exact_on_whole_numbers(library, threads, count):
    threads(count)
    for seed in range(30 * count, 30 * count + 30):
        left, right, start = random_operands(seed)
        product, before = (left.double() @ right.double()).float(), start.clone()
        with products_from(library):
            assert torch.equal(left @ right, product)
            assert torch.equal(torch.addmm(start, left, right), before + product)
            assert torch.equal(torch.addmm(start[0], left, right, alpha=0.5), before[0] + product / 2)
            assert torch.equal(start, before)
            assert torch.equal(start.addmm_(left, right, alpha=-2), before - 2 * product)
            assert torch.equal(start.fill_(torch.nan).addmm_(left, right, beta=0), product)
            assert torch.equal(torch.mm(left, right, out=start.fill_(torch.nan)), product)
            assert torch.equal(torch.addmm(before, left, right, out=start), before + product)
        assert start._base.isnan().sum() == start._base.numel() - start.numel()


def test_a_layers_gradients_are_as_near_to_float64_as_torchs_for_any_number_of_threads(library, threads):
    torch.manual_seed(0)
    inputs, upstream = (
        [torch.randn(3, 211, 700), torch.randn(333, 700), torch.randn(333)],
        torch.randn(3, 211, 333),
    )

    def results(dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        output = torch.nn.functional.linear(*leaves)
        return [output, *torch.autograd.grad(output, leaves[:2], upstream.to(dtype))]

    with products_from(library):
        ours = results(torch.float32)
        threads(5)
        again = results(torch.float32)
    threads(1)
    for mine, repeated, torchs, exact in zip(
        ours, again, results(torch.float32), results(torch.float64), strict=True
    ):
        assert torch.equal(mine, repeated)
        assert (mine - exact).norm() < 2 * (torchs - exact).norm()


def test_a_non_finite_value_reaches_its_row_and_no_other(library):
    left, right = torch.ones(50, 40), torch.zeros(40, 35)
    left[7, 39] = torch.inf
    with products_from(library):
        is_nan = (left @ right).isnan()
    assert is_nan[7].all() and is_nan.sum() == 35


OTHER_CALLS = {
    "float64": lambda a, b: a.double() @ b.double(),
    "bfloat16": lambda a, b: a.bfloat16() @ b.bfloat16(),
    "one row": lambda a, b: a[:1] @ b,
    "empty": lambda a, b: a[:, :0] @ b[:0],
    "every other column": lambda a, b: a[:, ::2] @ b[::2],
    "a repeated row": lambda a, b: a[0].expand(80, 80) @ b[:, :1].expand(80, 80),
    "beta": lambda a, b: torch.addmm(a, a, b, beta=0.5),
    "a column to add": lambda a, b: torch.addmm(a[:, :1], a, b),
    "a transposed result": lambda a, b: a.clone().T.addmm_(a, b),
    "a result to resize": lambda a, b: torch.mm(a, b, out=torch.empty(0)),
}


@pytest.mark.parametrize("call", OTHER_CALLS)
def test_other_calls_give_what_torch_gives(library, call):
    operands = [whole_numbers(random.Random(0), 80, 80) for _ in range(2)]
    expected = OTHER_CALLS[call](*operands)
    with products_from(library):
        torch.testing.assert_close(OTHER_CALLS[call](*operands), expected, rtol=0, atol=0)


def test_mistakes_get_torchs_errors(library):
    square = torch.ones(40, 40)
    with products_from(library):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            square @ torch.ones(41, 40)
        with pytest.raises(RuntimeError, match="same dtype"):
            square @ square.double()
        with pytest.raises(RuntimeError, match="size"):
            torch.addmm(torch.ones(41), square, square)


def kernel_of_mm():
    return next(line for line in torch._C._dispatch_dump("aten::mm").splitlines() if line.startswith("CPU:"))


def test_torchs_kernel_returns_at_the_end_of_the_outermost_block(library, capfd):
    torchs = kernel_of_mm()
    with products_from(library):
        with fastest_products():
            pass
        assert "products_cpu.cpp" in kernel_of_mm()
    assert kernel_of_mm() == torchs
    with fastest_products():
        assert (kernel_of_mm() != torchs) == mkl_is_slow_here()
    assert not capfd.readouterr().err
