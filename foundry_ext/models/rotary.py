"""Exact rotary angles.

Older releases of transformers 5, and models that bring their own code, may multiply positions by frequencies
with a matrix product. Under TF32, which Composer turns on, that rounds both to 11 bits, so positions from
2,048 on run together (transformers#48428).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def make_rotary_exact(model: nn.Module) -> None:
    for module in model.modules():
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            module.forward = partial(_without_matrix_units, module.forward)


def _without_matrix_units(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _OuterProductsAsMultiplication():
        return forward(*args, **kwargs)


class _OuterProductsAsMultiplication(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_matrices = func in _MATMULS and not kwargs and args[0].dim() > 1 and args[1].dim() > 1
        if has_matrices and args[0].shape[-1] == 1:
            return args[0] * args[1]
        return func(*args, **(kwargs or {}))
