"""The fused loss across vocabulary shards, against the plain loss over the whole vocabulary."""

import itertools

import pytest
import torch
import torch.distributed as dist

from foundry_ext.ops.loss import tiled as head_loss_tiled
from foundry_ext.ops.loss.fused import VocabShard, head_loss
from tests.support.plain_loss import head_problem, plain_loss
from tests.support.processes import run_ranks

EDGES = {"uneven": (0, 301, 650, 700), "one is empty": (0, 350, 350, 700)}


def compare_on_this_rank():
    dist.init_process_group("gloo")
    # A byte limit that, taken from each shard's own size, would give the ranks different blocks.
    head_loss_tiled.CPU_TILING = head_loss_tiled.Tiling(64, 2**14, 1024)
    compared = 0
    for edges, softcap, term in itertools.product(EDGES.values(), (None, 2.0), (0, 2)):
        own = slice(*edges[dist.get_rank() :][:2])
        shard = VocabShard(dist.group.WORLD, own.start)
        hidden, weight, bias, targets = head_problem()
        rows, own_bias = (tensor[own].detach().requires_grad_() for tensor in (weight, bias))
        actual = head_loss(hidden, rows, targets, z_loss=0.1, softcap=softcap, bias=own_bias, shard=shard)
        expected = plain_loss(hidden, weight, targets, z_loss=0.1, softcap=softcap, bias=bias)
        torch.testing.assert_close(tuple(actual), expected, check_dtype=False, rtol=1e-10, atol=1e-10)
        whole = torch.autograd.grad(0.3 * expected[term], [hidden, weight, bias])
        torch.testing.assert_close(
            torch.autograd.grad(0.3 * actual[term], [hidden, rows, own_bias]),
            (whole[0], whole[1][own], whole[2][own]),
            rtol=1e-9,
            atol=1e-10,
        )
        compared += 1

    tied = head_loss(hidden, rows * 0, torch.tensor([[0, 350] * 11 + [0]] * 3), z_loss=0, shard=shard)
    nothing = head_loss(hidden, rows, torch.full_like(targets, -100), z_loss=0.1, shard=shard).total
    with pytest.raises(ValueError, match="vocabulary of 700"):
        head_loss(hidden, rows, torch.full_like(targets, 700), z_loss=0, shard=shard)
    return compared, tied.correct.item(), torch.autograd.grad(nothing, hidden)[0].abs().max().item()


@pytest.mark.slow
def test_every_rank_gets_the_whole_loss_and_its_own_gradients():
    assert run_ranks(compare_on_this_rank, 3, timeout=200) == [(8, 36, 0)] * 3
