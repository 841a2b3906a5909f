"""Every kernel that can run on a CPU, against the definition in float64."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from foundry_ext.ops.attention import chunked as attention_chunked
from foundry_ext.ops.attention.chunked import chunked_attention
from foundry_ext.ops.attention.cpu import cpu_attention
from foundry_ext.ops.attention.dispatch import attention, sdpa_attention
from foundry_ext.ops.attention.pattern import Pattern
from tests.support.attention import (
    assert_matches_reference,
    encoder_decoder_call,
    random_call,
    reference_attention,
)

KERNELS = {"cpu": cpu_attention, "sdpa": sdpa_attention, "plain": chunked_attention}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(attention_chunked, "CPU_CHUNK", 48)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-5)])
def test_random_calls_match_the_definition(kernel, dtype, tolerance):
    for seed in range(60 if kernel == "cpu" else 25):
        assert_matches_reference(KERNELS[kernel], *random_call(seed, dtype), tolerance)


@pytest.mark.parametrize("kernel", [attention, sdpa_attention, chunked_attention])
@pytest.mark.parametrize("kind", ["window", "cross", "merged"])
def test_the_patterns_of_encoder_decoders_match_the_definition(kernel, kind):
    for seed in range(20 if kernel is attention else 8):
        assert_matches_reference(kernel, *encoder_decoder_call(seed, torch.float64, kind), 1e-10)


@pytest.mark.parametrize("count", [2, 3])
def test_threads_may_share_a_head(count, threads):
    threads(count)
    for seed in range(8):
        assert_matches_reference(cpu_attention, *random_call(seed, torch.float64), 1e-10)


def test_on_the_cpu_a_query_that_sees_nothing_averages_all_values_as_in_transformers():
    states = [torch.randn(1, 2, 150, 8, dtype=torch.float64) for _ in range(3)]
    output = cpu_attention(*states, Pattern(1.0, causal=True, key_mask=torch.arange(150)[None] >= 70))
    torch.testing.assert_close(output[:, :, :70], states[2].mean(2, keepdim=True).expand(-1, -1, 70, -1))


@pytest.mark.parametrize("softcap", [None, 0.01, 50.0])
@pytest.mark.parametrize("size", [1e-3, 30.0])
def test_tiny_and_huge_scores(size, softcap):
    torch.manual_seed(0)
    states = [torch.randn(1, 1, 130, 1) * size, torch.randn(1, 1, 130, 1), torch.randn(1, 1, 130, 4)]
    pattern = Pattern(1.0, softcap=softcap)
    expected = reference_attention(*states, pattern)[0]
    torch.testing.assert_close(cpu_attention(*states, pattern).double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("softcap", [None, 1.0])
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_is_passed_on(spoiled, softcap):
    states = [torch.randn(1, 1, 200, 8) for _ in range(3)]
    states[spoiled][0, 0, 5, 0] = torch.nan
    assert cpu_attention(*states, Pattern(1.0, softcap=softcap))[0, 0, 5].isnan().any()


@pytest.mark.parametrize("kernel", KERNELS)
def test_dropout_is_the_same_mask_in_both_passes(kernel):
    """With the identity as values, the output is the weights, which shows the mask."""
    torch.manual_seed(0)
    length = 130
    query, key = (torch.randn(2, 2, length, 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
    value = torch.eye(length, dtype=torch.float64).repeat(2, 2, 1, 1).requires_grad_()
    bias = torch.randn(2, 2 * length - 1, dtype=torch.float64, requires_grad=True)
    pattern = Pattern(0.3, bias=bias, dropout=0.25)
    output = KERNELS[kernel](query, key, value, pattern)
    kept = output.detach() != 0
    weights = reference_attention(query, key, value.detach(), pattern)[0]
    expected = (weights * kept / 0.75) @ value
    torch.testing.assert_close(output, expected)
    grad, leaves = torch.randn_like(output), (query, key, value, bias)
    torch.testing.assert_close(*(torch.autograd.grad(result, leaves, grad) for result in (output, expected)))

    assert kept.double().mean() == pytest.approx(0.75, abs=0.01)
    again = KERNELS[kernel](query, key, value, pattern) != 0
    for other in (again, *(kept.roll(1, dim) for dim in range(4))):
        assert (kept & other).double().mean() == pytest.approx(0.75**2, abs=0.01)


def test_dropout_follows_torchs_seed_and_not_the_thread_count(threads):
    states, pattern = random_call(3, torch.float32)
    outputs = []
    for count in (1, 2):
        threads(count)
        torch.manual_seed(5)
        outputs.append(cpu_attention(*states, replace(pattern, dropout=0.5)))
    assert torch.equal(*outputs)
    assert not cpu_attention(*states, replace(pattern, dropout=1.0)).any()


def test_autocast_makes_mixed_inputs_bfloat16():
    def mixed(query, key, value, pattern):
        with torch.autocast("cpu", torch.bfloat16):
            output = attention(query, key, value.bfloat16(), pattern)
        assert output.dtype == torch.bfloat16
        return output

    for seed in range(6):
        assert_matches_reference(mixed, *random_call(seed, torch.float32), 4e-2)


def test_any_memory_layout_is_read_correctly():
    def rearranged(query, key, value, pattern):
        bias = None if pattern.bias is None else pattern.bias.t().contiguous().t()
        states = (query.mT.contiguous().mT, key.transpose(1, 2).contiguous().transpose(1, 2), value)
        return cpu_attention(*states, replace(pattern, bias=bias)).mT.contiguous().mT

    for seed in range(6):
        assert_matches_reference(rearranged, *random_call(seed, torch.float64), 1e-10)


@pytest.mark.parametrize("kernel", KERNELS)
def test_what_is_kept_for_the_backward_pass_is_linear_in_the_length(kernel):
    def saved_bytes(length):
        states = [torch.randn(2, 2, length, 4, requires_grad=True) for _ in range(3)]
        bias = torch.randn(2, 2 * length - 1, requires_grad=True)
        pattern = Pattern(1.0, bias=bias, key_mask=torch.ones(2, length, dtype=torch.bool))
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            KERNELS[kernel](*states, pattern)
        return sum(storages.values())

    assert 0 < saved_bytes(400) < 4.1 * saved_bytes(100)


def test_the_flop_counter_sees_what_eager_attention_does():
    states, pattern = random_call(1, torch.float64)
    counts = []
    for function in (cpu_attention, lambda *call: reference_attention(*call)[0]):
        with FlopCounterMode(display=False) as counter:
            function(*states, pattern).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_declare_their_results_truly(dtype, threads):
    threads(2)
    states = [torch.randn(1, heads, 70, 8, dtype=dtype, requires_grad=True) for heads in (2, 1, 1)]
    bias = torch.randn(2, 139, requires_grad=True)
    arguments = (*states, bias, None, None, None, torch.tensor(1), 0.5, True, 9, 2.0, 0.1, None, None)
    torch.library.opcheck(torch.ops.foundry_ext.cpu_attention, arguments)
    with torch.no_grad():
        output, statistics = torch.ops.foundry_ext.cpu_attention(*arguments)
        backward = torch.ops.foundry_ext.cpu_attention_backward
        torch.library.opcheck(
            backward, (output, output, statistics, *arguments), test_utils="test_faketensor"
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "as many queries as keys"),
        ({"window": 2}, "positive and causal"),
        ({"documents": torch.zeros(2, 5)}, "don't fit 3 queries"),
        ({"causal": True, "shared_from": 4}, "Shared keys follow"),
        ({"dropout": 1.5}, "between 0 and 1"),
        ({"softcap": 0.0}, "positive or None"),
        ({"key_mask": torch.ones(2, 4, dtype=torch.bool)}, r"should be \(2, 5\)"),
        ({"bias": torch.zeros(8, 7)}, "split the bias table by head"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(changes, message):
    query, key = torch.zeros(2, 4, 3, 8), torch.zeros(2, 2, 5, 8)
    with pytest.raises(ValueError, match=message):
        attention(query, key, key, Pattern(1.0, **changes))
    with pytest.raises(ValueError, match="don't fit together"):
        attention(query, key, key[:, :, :4], Pattern(1.0))
