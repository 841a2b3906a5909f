import random
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from foundry_ext.ops.loss import fused as module
from foundry_ext.ops.loss import kernels as head_loss_kernels
from foundry_ext.ops.loss import tiled as head_loss_tiled
from foundry_ext.ops.loss.fused import head_loss
from foundry_ext.ops.loss.static import static_loss
from foundry_ext.ops.loss.terms import LossOptions
from tests.support.plain_loss import head_problem, plain_loss, relative_error


@pytest.fixture(params=["tiled", "small tiles", "static"])
def variant(request, monkeypatch):
    """Each implementation. The one for XLA is plain tensor code, so it runs here too."""
    if request.param == "small tiles":
        monkeypatch.setattr(head_loss_tiled, "CPU_TILING", head_loss_tiled.Tiling(5, 2**20, 5 * 128))
    if request.param == "static":
        monkeypatch.setattr(module, "tiled_loss", static_loss)
    return request.param


def assert_same_gradients(actual, expected, inputs, **options):
    for got, want in zip(
        torch.autograd.grad(actual, inputs, **options),
        torch.autograd.grad(expected, inputs, **options),
        strict=True,
    ):
        torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_match_the_plain_loss(variant, seed):
    pick = random.Random(seed).choice
    hidden, weight, bias, targets = head_problem(
        seed, batch=pick([1, 3]), time=pick([1, 7, 40]), vocabulary=pick([2, 128, 129, 700])
    )
    options = {"z_loss": pick([0, 0.3]), "softcap": pick([None, 2.0]), "bias": pick([None, bias])}
    actual = head_loss(hidden, weight, targets, **options)
    expected = plain_loss(hidden, weight, targets, **options)
    torch.testing.assert_close(tuple(actual), expected, check_dtype=False, rtol=1e-10, atol=1e-10)
    inputs = [hidden, weight] + ([] if options["bias"] is None else [bias])
    assert_same_gradients(actual.total * 0.37, expected[0] * 0.37, inputs)


@pytest.mark.parametrize("softcap", [None, 0.5, 30.0])
@pytest.mark.parametrize(("vocabulary", "size"), [(5, 1), (700, 0.01), (4099, 1), (4099, 30)])
@pytest.mark.parametrize("compiled", [True, False])
def test_fp32_matches_float64_with_and_without_the_compiled_kernels(
    compiled, vocabulary, size, softcap, monkeypatch
):
    if not compiled:
        monkeypatch.setattr(head_loss_kernels, "cpu_library", lambda name: None)
    elif not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(head_loss_tiled, "CPU_TILING", head_loss_tiled.Tiling(32, 2**20, 2**16))
    hidden, weight, bias, targets = head_problem(vocabulary=vocabulary, dtype=torch.float32)
    kernels = head_loss_kernels.kernels_for(weight, LossOptions(0, softcap, torch.float32), 1)
    assert isinstance(kernels, head_loss_kernels.CpuKernels) == compiled
    masked = bias.masked_fill(torch.arange(vocabulary) < vocabulary // 2, -torch.inf)
    targets = targets.where(targets >= vocabulary // 2, -100)
    options = {"z_loss": 1e-3, "softcap": softcap}
    actual = head_loss(hidden * size, weight, targets, bias=masked, **options)
    expected = plain_loss((hidden * size).double(), weight.double(), targets, bias=masked.double(), **options)
    torch.testing.assert_close(tuple(actual), expected, check_dtype=False, rtol=1e-5, atol=0)
    inputs = [hidden, weight, bias]
    gradients = [torch.autograd.grad(terms[0], inputs, retain_graph=True) for terms in (actual, expected)]
    for got, want in zip(*gradients, strict=True):
        assert relative_error(got, want) < 5e-5
    assert head_loss(hidden * torch.nan, weight, targets, **options).total.isnan()
    one_nan = bias.index_fill(0, torch.tensor([1]), torch.nan)
    assert head_loss(hidden, weight, targets, bias=one_nan, **options).total.isnan()


@pytest.mark.parametrize("mix", [(0, 1, 0), (0, 0, 1), (2, -3, 0), (0.5, 2, 7)])
def test_the_terms_are_differentiable_apart(variant, mix):
    hidden, weight, bias, targets = head_problem()
    losses = [
        sum(scale * term for scale, term in zip(mix, terms, strict=False) if scale)
        for terms in (
            loss(hidden, weight, targets, z_loss=0.1, softcap=3.0, bias=bias)
            for loss in (head_loss, plain_loss)
        )
    ]
    assert_same_gradients(*losses, [hidden, weight, bias])


def test_repeated_backward_passes_and_microbatches_add_up(variant):
    gradients = []
    for loss in (head_loss, plain_loss):
        hidden, weight, _, targets = head_problem()
        first = loss(hidden[:1], weight, targets[:1], z_loss=0.1)[0]
        second = loss(hidden[1:], weight, targets[1:], z_loss=0.1)[0]
        for scale in (3, 5, 0.25):
            (scale * first).backward(retain_graph=True)
        (7 * second).backward()
        gradients.append((hidden.grad, weight.grad))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    hidden, weight, _, targets = head_problem()
    total = checkpoint(
        lambda h, w: head_loss(h, w, targets, z_loss=0.1).total, hidden, weight, use_reentrant=reentrant
    )
    (2 * total).backward()
    expected = torch.autograd.grad(2 * plain_loss(hidden, weight, targets, z_loss=0.1)[0], [hidden, weight])
    torch.testing.assert_close((hidden.grad, weight.grad), expected)


def test_a_second_derivative_is_refused():
    hidden, weight, _, targets = head_problem()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(head_loss(hidden, weight, targets, z_loss=0).total, hidden, create_graph=True)


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_accurate_as_plain_autocast(variant, dtype, softcap):
    hidden, weight, _, targets = head_problem(time=200, vocabulary=300, dtype=torch.float32)
    options = {"z_loss": 1e-3, "softcap": softcap}
    exact = plain_loss(hidden.double(), weight.double(), targets, **options)[0]
    with torch.autocast("cpu", dtype):
        fused, plain = (loss(hidden, weight, targets, **options)[0] for loss in (head_loss, plain_loss))
    assert fused.dtype == torch.float32
    assert 0 < relative_error(fused, exact) < 1e-3
    gradients = [torch.autograd.grad(total / 3, [hidden, weight]) for total in (fused, plain, exact)]
    for ours, theirs, truth in zip(*gradients, strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours, truth) < 1.5 * relative_error(theirs, truth)


@pytest.mark.parametrize(("size", "loss_scale"), [(3000.0, 2.0**-10), (1e-7, 2.0**12)])
def test_a_loss_scale_keeps_float16_gradients_in_range(variant, size, loss_scale):
    hidden = torch.full((1, 64, 4), size).half().float()
    weight = torch.zeros(50, 4, requires_grad=True)
    targets = torch.zeros(1, 64, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        total = head_loss(hidden, weight, targets, z_loss=0).total
    (actual,) = torch.autograd.grad(total * loss_scale, weight)
    (expected,) = torch.autograd.grad(plain_loss(hidden, weight, targets, z_loss=0)[0] * loss_scale, weight)
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=0)


def test_no_counted_token_gives_zeros(variant):
    hidden, weight, bias, targets = head_problem()
    result = head_loss(hidden, weight, torch.full_like(targets, -100), z_loss=0.1, bias=bias)
    assert [term.item() for term in result] == [0] * 5
    assert all((g == 0).all() for g in torch.autograd.grad(result.total, [hidden, weight, bias]))


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_nan_shows_at_a_counted_position_only(variant, softcap):
    hidden, weight, _, targets = head_problem()
    spoilt = hidden.masked_fill((targets == -100)[..., None], torch.nan)
    options = {"z_loss": 0.1, "softcap": softcap}
    totals = (
        head_loss(spoilt, weight, targets, **options)[0],
        plain_loss(hidden, weight, targets, **options)[0],
    )
    assert_same_gradients(*totals, [hidden, weight])
    total = head_loss(spoilt, weight, targets.clamp(min=0), **options).total
    assert total.isnan() and torch.autograd.grad(total, weight)[0].isnan().any()


def test_huge_logits_and_masked_columns(variant):
    hidden, weight, bias, targets = head_problem()
    bias = bias.detach().masked_fill(torch.arange(700) < 300, -torch.inf)
    targets = targets.where(targets >= 300, -100)
    actual, expected = (
        loss(hidden * 500, weight, targets, z_loss=1e-4, bias=bias)[0] for loss in (head_loss, plain_loss)
    )
    torch.testing.assert_close(actual, expected)
    for got, want in zip(
        *(torch.autograd.grad(t, [hidden, weight]) for t in (actual, expected)), strict=True
    ):
        assert relative_error(got, want) < 1e-9


def test_among_equal_logits_the_first_is_the_prediction(variant):
    targets = torch.tensor([[0, 0, 1, 128, 256, 699]])
    assert head_loss(torch.ones(1, 6, 4), torch.zeros(700, 4), targets, z_loss=0).correct == 2


def count_matmuls(hidden, weight, targets):
    """The work of a forward and backward pass, in matmuls of all counted tokens with the head."""

    def in_place(_, left, right, **options):
        return 2 * left[0] * left[1] * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as counter:
        total = head_loss(hidden, weight, targets, z_loss=0.1).total
        if total.requires_grad:
            total.backward()
    return counter.get_total_flops() / (2 * weight.numel() * int((targets != -100).sum()))


def test_no_work_is_repeated_or_done_for_ignored_labels_or_unwanted_gradients():
    hidden, weight, _, targets = head_problem()
    assert count_matmuls(hidden, weight, targets) == 3
    assert count_matmuls(hidden, weight.detach(), targets) == 2
    with torch.no_grad():
        assert count_matmuls(hidden, weight, targets) == 1


def test_the_whole_matrix_of_logits_is_never_held():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    hidden, weight, _, targets = head_problem(batch=4, time=1024, width=4, vocabulary=2000)
    with Largest() as largest:
        head_loss(hidden, weight, targets.clamp(min=0), z_loss=0.1, softcap=3.0).total.backward()
    assert largest.size <= 4096 * 2000 / 8


@pytest.mark.parametrize("label", [700, -1])
def test_a_label_outside_the_vocabulary_is_never_passed_over(variant, label):
    hidden, weight, _, targets = head_problem()
    targets[0, 0] = label
    if variant == "static":
        assert head_loss(hidden, weight, targets, z_loss=0).total.isnan()
    else:
        with pytest.raises(ValueError, match=f"Label {label} is outside the model's vocabulary of 700"):
            head_loss(hidden, weight, targets, z_loss=0)


def test_the_static_loss_refuses_a_shard(monkeypatch):
    monkeypatch.setattr(module, "tiled_loss", static_loss)
    hidden, weight, _, targets = head_problem()
    with pytest.raises(ValueError, match="the compiler shards the vocabulary"):
        head_loss(hidden, weight, targets, z_loss=0, shard=module.VocabShard(None, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z_loss": -1}, "z_loss must be"),
        ({"softcap": 0}, "softcap must be"),
        ({"bias": torch.zeros(3)}, "bias must have"),
        ({"targets": torch.zeros(3, 22, dtype=torch.long)}, "head_loss needs"),
        ({"targets": torch.zeros(3, 23)}, "integer"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    hidden, weight, _, targets = head_problem()
    with pytest.raises(ValueError, match=message):
        head_loss(hidden, weight, **{"targets": targets, "z_loss": 0, **change})
