"""Real training steps on the stub GPU: what crashes, which kernels are chosen, and what is counted."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from foundry_ext.errors import ConfigError
from tests.support import stub_gpu
from tests.support.runs import FAMILIES, saved_corpus, tiny_config
from tests.support.stub_gpu import A100, H100, SM_86, T4

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(stub_gpu.why_unavailable()), reason=str(stub_gpu.why_unavailable())),
]
needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs the float8 extra")
# Narrow models with their family's real head width.
SIZES = {"t5": {"d_kv": 64}, "llama": {"head_dim": 128}, "gemma": {"head_dim": 256, "sliding_window": 64}}


@pytest.fixture(scope="module")
def gpu():
    with stub_gpu.StubGpu() as gpu:
        yield gpu


def config(family, folder, length=128, **changes):
    settings = {
        "device": "gpu",
        "max_seq_len": length,
        "train_loader__dataset__max_seq_len": length,
        "train_loader__dataset__mask_documents": family == "llama",
        "model__config_overrides": dict(SIZES[family]),
        "device_train_microbatch_size": 2,
        "global_train_batch_size": 2,
        "max_duration": "2ba",
        "save_interval": "0ba",
    }
    if family == "t5":
        del settings["train_loader__dataset__mask_documents"]
    saved_corpus(folder, documents=1000)
    return tiny_config(family, folder, **settings | changes)


def count(run):
    from tests.support.stub_gpu.counting import count_run

    return count_run(run)


@pytest.mark.parametrize("card", [H100, A100, SM_86], ids=lambda card: f"sm_{card.sm}")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_steps_on_each_card_with_flash_kernels_in_bf16(gpu, family, card, tmp_path):
    step = gpu.run(card, count, config(family, tmp_path))
    assert step.attention == (
        {"triton", "flash"} if family == "t5" else {"triton"}
    )  # unpadded cross-attention
    assert set(step.flops) == {"bf16"}  # rotary angles too go through no product
    assert step.kernels["flash_bias_gradient"] == 4 * (family == "t5")


@pytest.mark.parametrize(
    ("family", "optimizer"), [("t5", "adafactor"), ("llama", "adamw_scaled"), ("gemma", "decoupled_adamw")]
)
def test_one_rank_of_eight_gathers_in_bf16_and_has_few_all_reduces(gpu, family, optimizer, tmp_path):
    run = config(family, tmp_path, global_train_batch_size=16, optimizer__name=optimizer)
    step = gpu.run(replace(H100, ranks=8), count, run)
    assert {kind for name, kind in step.traffic if "gather" in name} == {"bfloat16"}
    assert {kind for name, kind in step.traffic if "scatter" in name} == {"float32"}
    assert 3 <= step.collectives["all_reduce"] <= 5


def test_deterministic_replicas_have_fixed_buffers_and_never_average_over_one_rank(gpu, tmp_path):
    run = config("gemma", tmp_path, deterministic=True, global_train_batch_size=16, parallelism__replicate=8)
    assert gpu.run(replace(H100, ranks=8), count, run).collectives["reduce_scatter_tensor"] == 3


def test_context_and_tensor_ranks_step_with_cudnn_on_whole_rows(gpu, tmp_path):
    run = config("llama", tmp_path, 1024, parallelism={"context": 2, "tensor": 2}, global_train_batch_size=4)
    run["train_loader"]["dataset"]["mask_documents"] = False
    assert gpu.run(replace(H100, ranks=8), count, run).attention == {"cudnn"}


@pytest.mark.parametrize(("card", "precision"), [(H100, "fp32"), (T4, None)])
def test_fp32_is_not_tf32_and_is_the_default_without_bf16(gpu, card, precision, tmp_path):
    assert set(gpu.run(card, count, config("llama", tmp_path, precision=precision)).flops) == {"fp32"}


def kernels_of_calls():
    from foundry_ext.ops.attention.dispatch import attention
    from foundry_ext.ops.attention.pattern import Pattern
    from tests.support.stub_gpu.counting import take_counts

    def counts(length, **extras):
        states = [
            torch.zeros(1, length, n, 128, device="cuda").bfloat16().requires_grad_() for n in (4, 2, 2)
        ]
        call = (*(tensor.transpose(1, 2) for tensor in states), Pattern(1.0, causal=True, **extras))
        attention(*call)  # The first has the trial.
        take_counts()
        attention(*call)
        return take_counts()

    def padded(length):
        return counts(length, key_mask=torch.ones(1, length, dtype=torch.bool, device="cuda"))

    # As newer torch does by itself.
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        short = counts(128)
    return short, counts(2048), [padded(length) for length in range(500, 512)]


def test_plain_rows_take_flash_or_cudnn_without_copies_and_padded_ones_ours_at_any_length(gpu):
    short, long, padded = gpu.run(H100, kernels_of_calls)
    assert (short.attention, short.launches) == ({"flash"}, 1)
    assert long.attention == {"cudnn"}
    assert all(call.kernels == {"flash_forward": 1} for call in padded)


def test_selective_checkpointing_saves_memory_and_repeats_no_product(gpu, tmp_path):
    run = config("gemma", tmp_path, 1024)
    run["model"]["config_overrides"] |= {"intermediate_size": 4096, "num_hidden_layers": 3}
    kept, selective, whole = (
        gpu.run(H100, count, run | {"activation_checkpointing": setting})
        for setting in (False, "selective", True)
    )
    assert kept.flops == selective.flops and whole.flops["bf16"] > 1.1 * kept.flops["bf16"]
    assert [step.kernels["flash_forward"] for step in (kept, selective, whole)] == [3, 3, 6]
    assert whole.peak_bytes < selective.peak_bytes < kept.peak_bytes


@needs_torchao
def test_float8_is_compiled_sharded_and_checkpointed(gpu, tmp_path):
    settings = {"precision": "amp_fp8", "compile_config": {"fullgraph": True}, "global_train_batch_size": 16}
    run = config("llama", tmp_path, 1024, activation_checkpointing="selective", **settings)
    run["train_loader"]["dataset"]["mask_documents"] = False
    step = gpu.run(replace(H100, ranks=8), count, run)
    block_weights = 64 * (2 * 512 + 2 * 256 + 3 * 128)
    assert step.flops["fp8"] == 6 * 2 * block_weights * 2 * 1024 and set(step.flops) == {"fp8", "bf16"}
    assert step.kernels["cudnn_attention"] == 4  # forward and backward, and none again


def refusal(run):
    with pytest.raises(ConfigError) as caught:
        count(run)
    return str(caught.value)


@needs_torchao
def test_float8_is_refused_on_a_card_without_it(gpu, tmp_path):
    assert "Stub A100 lacks" in gpu.run(A100, refusal, config("llama", tmp_path, precision="amp_fp8"))


def test_a_card_that_torch_has_no_kernels_for_is_refused(gpu, tmp_path):
    assert "has no kernels for" in gpu.run(replace(T4, sm=35), refusal, config("llama", tmp_path))


def test_flex_attention_steps_in_bf16_at_gemmas_width_on_the_smallest_card(gpu, tmp_path):
    run = config("gemma", tmp_path, model__flash_attn="flex_attention", max_duration="1ba")
    run["model"]["config_overrides"]["num_hidden_layers"] = 1
    assert gpu.run(SM_86, count, run).attention == {"flex"}


def pinned_for(rows):
    from foundry_ext.parallel.local_shards import copy_to_host
    from tests.support.stub_gpu.counting import take_counts

    buffer = copy_to_host(torch.empty(rows, 1024, device="cuda"), None)
    assert buffer.untyped_storage().nbytes() == buffer.nbytes  # or the writer would copy it again
    held = take_counts().events
    del buffer
    return held["pinned bytes"], held["unpinned"], take_counts().events["unpinned"]


def test_save_buffers_are_pinned_at_their_own_size_until_they_are_dropped(gpu):
    assert gpu.run(H100, pinned_for, 1100) == (1100 * 4096, 0, 1)


def test_auto_fits_the_microbatch_to_the_card_and_halves_it_when_the_allocator_runs_out(gpu, tmp_path):
    run = config("gemma", tmp_path, global_train_batch_size=256, device_train_microbatch_size="auto")
    assert gpu.run(H100, count, run).microbatch == 256
    assert 1 < gpu.run(H100, count_with_little_left, run).microbatch < 256


def count_with_little_left(run):
    taken = torch.empty(int((H100.gib - 0.4) * 2**30), dtype=torch.uint8, device="cuda")
    with pytest.warns(UserWarning, match="ran out of memory"):
        step = count(run)
    del taken
    return step
