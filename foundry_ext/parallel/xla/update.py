"""An optimizer step that the device itself takes or leaves out, so that the host needn't wait to decide."""

import copy
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor


@torch.no_grad()
def step_where(accepted: Tensor, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """Step any optimizer, and keep the old weights and state where `accepted` is false.

    The result puts back what the host holds, such as step counts: call it if the step was left out.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    # A lazy tensor's clone only names the old value, and the selection is fused into the update.
    old_weights = [parameter.clone() for parameter in parameters]
    old_states = [{k: _copy(v) for k, v in optimizer.state.get(p, {}).items()} for p in parameters]
    optimizer.step()
    for parameter, weight, state in zip(parameters, old_weights, old_states, strict=True):
        parameter.copy_(torch.where(accepted, parameter, weight))
        for key, old in state.items():
            if _is_on_device(old):
                state[key] = new = optimizer.state[parameter][key]
                new.copy_(torch.where(accepted, new, old))

    def undo() -> None:
        for parameter, state in zip(parameters, old_states, strict=True):
            optimizer.state.pop(parameter, None)
            if state:
                optimizer.state[parameter] = state

    return undo


def _is_on_device(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.device.type == "xla"


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)
