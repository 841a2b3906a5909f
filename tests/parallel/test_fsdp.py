"""Memory, precision, models that aren't ours, and the differences between gloo and NCCL."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from foundry_ext import ComposerHFLlama
from foundry_ext.parallel import gloo
from foundry_ext.parallel.distributed import DistributedRuntime
from tests.support.layouts import (
    Z_LOSS,
    Case,
    SharedRanks,
    assert_matches_plain,
    build_wrapper,
    error_of,
    lay_out,
    one_step,
    slope_along_gradient,
    train_on_layout,
    train_plainly,
    whole,
)

pytestmark = pytest.mark.slow
ranks = SharedRanks(4)


def bytes_of_live_tensors():
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    parts = [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    storages = [part.untyped_storage() for part in parts if not part.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@ranks
def shares_of_the_model_held():
    """Counts every tensor in the process: at most while the model is laid out, and afterwards."""
    shares, materialise = {}, DistributedRuntime.materialise
    for axis, init_device in (
        ("shard", "meta"),
        ("shard", "mixed"),
        ("tensor", "meta"),
        ("pipeline", "mixed"),
    ):
        before, held = bytes_of_live_tensors(), []

        def measuring(*args, held=held):
            materialise(*args)
            held.append(bytes_of_live_tensors())

        case = Case("llama_biased", {axis: 4}, {"init_device": init_device}, {"num_hidden_layers": 8})
        with mock.patch.object(DistributedRuntime, "materialise", measuring):
            wrapper = lay_out(case)[0]
        size = 4 * wrapper.n_total_params
        shares[axis, init_device] = [
            (count - before) / size for count in (max(held), bytes_of_live_tensors())
        ]
        del wrapper
    return shares


def test_only_the_reader_ever_holds_the_whole_model():
    for rank, shares in enumerate(ranks[shares_of_the_model_held]):
        for (axis, init_device), (peak, kept) in shares.items():
            assert 0.2 < kept < 0.3, (rank, axis, init_device)
            if rank > 0 or init_device == "meta":
                assert peak < 0.4, (rank, axis, init_device)  # its quarter, and one block of eight


HSDP = {"replicate": 2, "shard": 2}


@ranks
def trained_where_the_backend_averages():
    """NCCL's path, with an old gloo made to average, and CPU streams to give the events that HSDP needs."""

    def averaging(collective):
        def call(*args, op=dist.ReduceOp.SUM, group=None, **kwargs):
            collective(*args, group=group, **kwargs)
            if op == dist.ReduceOp.AVG:
                (args[0] if args else kwargs["output"]).div_(dist.get_world_size(group))

        return call

    with contextlib.ExitStack() as patches:
        if not gloo.reduce_scatter_averages(torch.device("cpu")):
            for name in ("reduce_scatter_tensor", "all_reduce"):
                patches.enter_context(mock.patch.object(dist, name, averaging(getattr(dist, name))))
            patches.enter_context(
                mock.patch.object(torch.cpu.Stream, "record_event", return_value=torch.cpu.Event())
            )
        placements = next(lay_out(Case("llama", HSDP))[0].parameters()).placements
        runs = [train_on_layout(Case("llama", sizes)) for sizes in (HSDP, {"replicate": 2, "pipeline": 2})]
    return [placement.is_replicate() for placement in placements], runs


def test_gradients_are_right_whether_or_not_the_backend_averages():
    results = ranks[trained_where_the_backend_averages]
    replicated_axes, _ = results[0]
    assert replicated_axes == [True, False]
    for run in zip(*(runs for _, runs in results), strict=True):
        assert_matches_plain(run, Case("llama", {}))


@ranks
def step_in_float64():
    return slope_along_gradient(Case("llama", HSDP))


def test_gradients_are_right_in_a_type_that_fsdp_averages_by_itself():
    for step in ranks[step_in_float64]:
        assert step["norm"] == pytest.approx(step["slope"], rel=1e-3)


@ranks
def step_with_rows_split_twice():
    return one_step(*lay_out(Case("llama_biased", {"shard": 2, "tensor": 2})), 0)


def test_the_norm_counts_a_strided_shard_once():
    for step in ranks[step_with_rows_split_twice]:
        expected = torch.cat([gradient.flatten() for gradient in step["gradients"].values()]).double().norm()
        assert step["norm"] == pytest.approx(expected.item(), rel=1e-6)


@ranks
def one_step_twice_on_replicas():
    wrapper, runtime = lay_out(Case("llama", {"replicate": 4}))
    return [one_step(wrapper, runtime, 0)["gradients"] for _ in range(2)]


def test_replicas_round_alike_in_a_first_step_and_later():
    first, later = ranks[one_step_twice_on_replicas][0]
    torch.testing.assert_close(first, later, rtol=0, atol=0)


@ranks
def steps_in_bf16():
    steps = []
    for family, sizes in (("t5_v1_1", {"shard": 2, "pipeline": 2}), ("gemma2", {"shard": 2, "tensor": 2})):
        wrapper, runtime = lay_out(Case(family, sizes, run={"precision": "amp_bf16"}))
        used = set()
        for module in wrapper.block_lists()[0].modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(lambda layer, *_, used=used: used.add(layer.weight.dtype))
        steps.append((family, one_step(wrapper, runtime, 0), used))
    return steps


def test_mixed_precision_gathers_in_bf16_and_keeps_float32_gradients():
    for family, seen, used in ranks[steps_in_bf16][0]:
        expected = train_plainly(Case(family, {}))["steps"][0]
        assert used == {torch.bfloat16}
        assert seen["loss"] == pytest.approx(expected["loss"], rel=1e-2)
        for name, gradient in seen["gradients"].items():
            assert gradient.dtype == torch.float32
            assert (gradient - expected["gradients"][name]).norm() < 0.1 * gradient.norm(), name


@ranks
def layer_norm_in_bf16():
    model = nn.Module()
    model.blocks = nn.ModuleList([nn.LayerNorm(4)])
    model.forward = model.blocks[0].__call__
    model, runtime = lay_out(Case("", {"shard": 4}, run={"precision": "amp_bf16"}), wrapper=model)
    with runtime.autocast():
        return model(torch.arange(4.0)).detach()


def test_a_layer_norm_works_on_the_cpu_in_mixed_precision():
    torch.testing.assert_close(
        ranks[layer_norm_in_bf16][0], nn.functional.layer_norm(torch.arange(4.0), (4,))
    )


class OwnLoss(ComposerHFLlama):
    def loss(self, outputs, batch):
        counted = self.targets(batch) != -100
        logits, targets = outputs["logits"][counted], self.targets(batch)[counted]
        total = nn.functional.cross_entropy(logits, targets, reduction="sum")
        return {"total": (total + Z_LOSS * logits.logsumexp(-1).square().sum()) / max(len(targets), 1)}


OWN_LOSS = Case("llama", {"shard": 2, "pipeline": 2, "pipeline_schedule": "gpipe"})


@ranks
def trained_with_a_loss_from_logits():
    return train_on_layout(OWN_LOSS, OwnLoss)


def test_a_loss_from_logits_finds_the_head_gathered():
    assert_matches_plain(ranks[trained_with_a_loss_from_logits], OWN_LOSS)


def continuation(wrapper):
    return wrapper.eval().generate(torch.tensor([[5, 50, 9]]), max_new_tokens=4, min_new_tokens=4)


@ranks
def generated_on_shards():
    wrapper, runtime = lay_out(Case("llama", {"shard": 2, "tensor": 2}))
    stored = list(map(id, wrapper.parameters()))
    tokens = continuation(wrapper)
    restored = [list(map(id, wrapper.parameters())) == stored]
    with torch.no_grad():
        wrapper({"input_ids": tokens})
    runtime.end_step(optimizer=None)
    return tokens, [*restored, list(map(id, wrapper.parameters())) == stored]


def test_a_callback_can_use_a_sharded_model_and_leaves_nothing_gathered():
    expected = continuation(build_wrapper(Case("llama", {}), "cpu"))
    for tokens, restored in ranks[generated_on_shards]:
        assert torch.equal(tokens, expected)
        assert restored == [True, True]


class Foreign(nn.Module):
    """Two of its blocks share a weight, and one is a container."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList([nn.Linear(6, 6) for _ in range(3)])
        self.blocks[2].weight = self.blocks[0].weight
        self.blocks.append(nn.ModuleDict({"norm": nn.LayerNorm(6)}))
        self.register_buffer("offset", torch.randn(6))
        self.register_buffer("kept", torch.rand(6) > 0.3)

    def forward(self, rows):
        for block in self.blocks[:3]:
            rows = block(rows).tanh()
        return (self.blocks[3]["norm"](rows) - self.offset)[..., self.kept].square().sum()


class OneRow:
    batches = (None,)

    def __init__(self, model):
        self.run = lambda _: model(torch.eye(6)[dist.get_rank()]).backward()


@ranks
def gradients_of_a_foreign_model():
    results = []
    for sizes in ({"replicate": 4}, {"shard": 4}, HSDP):
        model, runtime = lay_out(Case("", sizes), wrapper=Foreign(seed=dist.get_rank()))
        runtime.forward_backward(model, OneRow(model))
        results.append({name: whole(parameter.grad) for name, parameter in model.named_parameters()})
    return results


def test_any_model_can_be_replicated_or_sharded_from_the_first_ranks_weights():
    model = Foreign(seed=0)
    model(torch.eye(6)[:4]).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    for results in ranks[gradients_of_a_foreign_model]:
        for gradients in results:
            torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


@ranks
def refusal_of_an_odd_width():
    case = Case("t5", {"shard": 2, "tensor": 2}, sizes={"d_model": 33})
    return error_of(lay_out, case, wrapper=build_wrapper(case, "meta"))


def test_a_weight_that_cannot_be_split_twice_is_refused():
    assert "shape [42, 33]" in ranks[refusal_of_an_odd_width][0]
