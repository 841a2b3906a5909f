"""The output head: the fused loss where it is exact, and whole logits for whatever needs them."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_utils import no_init_weights

from foundry_ext.models.structure import find_block_lists
from foundry_ext.ops.loss.fused import HeadLoss, VocabShard, head_loss
from foundry_ext.ops.loss.terms import IGNORE_INDEX


def fused_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, z_loss: float, softcap: float | None
) -> HeadLoss:
    shard = None
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        rows_per_rank = -(-len(weight) // mesh.size())
        shard = VocabShard(mesh.get_group(), mesh.get_local_rank() * rows_per_rank)
        weight, bias = weight.to_local(), bias.to_local() if isinstance(bias, DTensor) else bias
    return head_loss(hidden, weight, targets, z_loss=z_loss, softcap=softcap, bias=bias, shard=shard)


def whole_logits(head: nn.Linear, softcap: float | None, hidden: Tensor) -> Tensor:
    weight, bias = (t.full_tensor() if isinstance(t, DTensor) else t for t in (head.weight, head.bias))
    logits = functional.linear(hidden.to(weight.dtype), weight, bias)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def loss_from_logits(logits: Tensor, targets: Tensor, z_loss: float) -> HeadLoss:
    """The same sums as the fused loss gives, for a head that it can't stand in for."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    counted = targets != IGNORE_INDEX
    normaliser = logits.logsumexp(-1)
    cross_entropy = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    z_term = z_loss * torch.where(counted, normaliser.square(), 0).sum()
    correct = (logits.argmax(-1) == targets).sum().to(logits.dtype)
    return HeadLoss(cross_entropy + z_term, cross_entropy, z_term, correct, counted.sum().to(logits.dtype))


def reproduces_logits(model: PreTrainedModel, logits_of: Callable[[PreTrainedModel, Any], Tensor]) -> bool:
    """Whether `logits_of` gives what the model's own forward does, tried on a copy without blocks.

    Some families scale or cap around their head. The fused loss would then be silently wrong.
    """
    tokens = torch.arange(8).unsqueeze(0)
    batch = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            twin = _twin_without_blocks(model, vocab_size=8)
            expected = twin(**batch, use_cache=False).logits
            return torch.allclose(logits_of(twin, batch), expected, rtol=1e-4, atol=1e-3)
        except Exception:  # any family may come here, and the unfused loss is right for all of them
            return False


def _twin_without_blocks(model: PreTrainedModel, vocab_size: int) -> PreTrainedModel:
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = config.num_decoder_layers = 1
    config.vocab_size, config.pad_token_id, config.decoder_start_token_id = vocab_size, 0, 0
    with init_empty_weights(include_buffers=False), no_init_weights():
        twin = type(model)(config)
    for blocks in find_block_lists(twin):
        del blocks[:]
    for module in twin.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module._parameters[name] = nn.Parameter(torch.randn(parameter.shape))  # large enough to hit a cap
    return twin.eval()
