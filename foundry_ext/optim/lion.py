"""Foundry's Lion, in a form that XLA compiles once."""

from typing import Any

import llmfoundry.optim
import torch
from torch import Tensor

from foundry_ext.optim.base import HostCountedOptimizer, changing_numbers, decoupled_decay
from foundry_ext.optim.shards import local, local_gradient


# Composer files an optimizer's state and learning rate under the class's name, so the name stays.
class DecoupledLionW(HostCountedOptimizer, llmfoundry.optim.DecoupledLionW):
    """Foundry's rule and state."""

    counts_steps = False

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(parameter)}

    def update(self, parameters: list[Tensor], group: dict[str, Any], step: int) -> None:
        beta1, beta2 = group["betas"]
        lr, keep = changing_numbers(parameters[0], group["lr"], 1 - decoupled_decay(group))
        for parameter in parameters:
            weight, gradient = local(parameter), local_gradient(parameter)
            momentum = local(self.state[parameter]["exp_avg"])
            if group["weight_decay"]:
                weight.mul_(keep)
            weight.sub_(momentum.lerp(gradient, 1 - beta1).sign_().mul_(lr))
            momentum.lerp_(gradient, 1 - beta2)
