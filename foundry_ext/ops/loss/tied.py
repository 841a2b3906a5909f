"""One dense gradient for a weight that is both the embedding and the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def sharing_gradient(weight: Tensor, model: nn.Module) -> Iterator[Tensor]:
    """Run `model`'s body inside this, then pass the yielded weight, not `weight`, to `head_loss`.

    Left alone, each lookup in a tied embedding makes a zeroed vocabulary × width gradient, to be added to
    the head's. Here lookups give sparse gradients, and autograd adds those to the head's in place. The
    result is the same dense gradient.
    """
    # In 16 bits, adding a frequent token's rows one by one would lose more than the dense kernel does.
    applies = (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.device.type in ("cpu", "cuda")
        and weight.dtype in (torch.float32, torch.float64)
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
    )
    lookups = [
        module
        for module in (model.modules() if applies else ())
        if isinstance(module, nn.Embedding)
        and module.weight is weight
        and not (module.sparse or module.scale_grad_by_freq)
    ]
    if lookups and _make_dense not in (weight._post_accumulate_grad_hooks or {}).values():
        weight.register_post_accumulate_grad_hook(_make_dense)
    for module in lookups:
        module.sparse = True
    try:
        yield _DelayGradient.apply(weight) if lookups else weight
    finally:
        for module in lookups:
            module.sparse = False


def _make_dense(weight: Tensor) -> None:
    """A loss that doesn't use the head leaves only the lookups' sparse gradients."""
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()


class _DelayGradient(torch.autograd.Function):
    """An identity that is applied before the lookups, so that its backward runs after theirs.

    Autograd adds in place when the dense gradient comes after the sparse ones, and copies otherwise.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
