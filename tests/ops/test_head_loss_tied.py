import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from foundry_ext.ops.loss.fused import head_loss
from foundry_ext.ops.loss.tied import sharing_gradient
from tests.support.plain_loss import plain_loss

VOCABULARY, WIDTH = 5000, 32
IDS = torch.tensor([[0, 7, 7, 4999, 12, 7]])


class TwoLookups(nn.Module):
    """Like T5: separate modules that share a Parameter."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = (nn.Embedding(VOCABULARY, WIDTH, padding_idx=pad) for pad in (0, None))
        self.second.weight = self.first.weight

    def forward(self, ids):
        return checkpoint(torch.tanh, self.first(ids) * self.second(ids.flip(1)), use_reentrant=False)


def shared_loss(model):
    with sharing_gradient(model.first.weight, model) as weight:
        hidden = model(IDS)
    return head_loss(hidden, weight, IDS.roll(1), z_loss=0.1).total


def test_the_gradient_is_dense_and_right_over_microbatches():
    model, plain = TwoLookups().double(), TwoLookups().double()
    for scale in (1, 0.3):
        (scale * shared_loss(model)).backward()
        (scale * plain_loss(plain(IDS), plain.first.weight, IDS.roll(1), z_loss=0.1)[0]).backward()
    torch.testing.assert_close(model.first.weight.grad, plain.first.weight.grad, rtol=1e-10, atol=1e-10)


def test_backward_allocates_no_second_dense_gradient():
    def bytes_allocated(total):
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            total.backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)

    plain, dense = TwoLookups(), VOCABULARY * WIDTH * 4
    assert bytes_allocated(head_loss(plain(IDS), plain.first.weight, IDS, z_loss=0).total) >= dense
    assert bytes_allocated(shared_loss(TwoLookups())) < dense / 10


def test_lookups_are_dense_again_afterwards_and_when_untied():
    model = TwoLookups()
    with pytest.raises(IndexError), sharing_gradient(model.first.weight, model):
        model(IDS + VOCABULARY)
    with sharing_gradient(nn.Parameter(torch.zeros(VOCABULARY, WIDTH)), model):
        model(IDS).sum().backward()
    assert not model.first.weight.grad.is_sparse
