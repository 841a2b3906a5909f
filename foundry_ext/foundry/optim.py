"""Foundry's Lion optimizers, mended for XLA and for our checkpoints."""

from types import SimpleNamespace
from typing import Any

import llmfoundry.optim
import torch
from llmfoundry.optim.outlier_detection import OutlierDetector
from torch import Tensor

from foundry_ext.optim.base import Factors, Group, HostCountedOptimizer, decoupled_decay
from foundry_ext.optim.shards import local, local_gradient


# Composer files an optimizer's state and learning rate under the class's name, so the name stays.
class DecoupledLionW(HostCountedOptimizer, llmfoundry.optim.DecoupledLionW):
    """Foundry's rule and state, in a form that XLA compiles once."""

    counts_steps = False

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(parameter)}

    def factors(self, group: Group, step: int) -> tuple[float, float]:
        return group["lr"], 1 - decoupled_decay(group)

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        beta1, beta2 = group["betas"]
        lr, keep = factors
        for parameter in parameters:
            weight, gradient = local(parameter), local_gradient(parameter)
            momentum = local(self.state[parameter]["exp_avg"])
            if group["weight_decay"]:
                weight.mul_(keep)
            weight.sub_(momentum.lerp(gradient, 1 - beta1).sign_().mul_(lr))
            momentum.lerp_(gradient, 1 - beta2)


class _RestoresDetectors(torch.optim.Optimizer):
    """A checkpoint names no class, so it gives an outlier detector back as its bare attributes."""

    def step(self, closure: Any = None) -> Any:
        for state in self.state.values():
            for key, saved in state.items():
                if isinstance(saved, SimpleNamespace):
                    state[key] = OutlierDetector()
                    vars(state[key]).update(vars(saved))
        return super().step(closure)


class DecoupledAdaLRLion(_RestoresDetectors, llmfoundry.optim.DecoupledAdaLRLion):
    pass


class DecoupledClipLion(_RestoresDetectors, llmfoundry.optim.DecoupledClipLion):
    pass


OPTIMIZERS = {
    "decoupled_lionw": DecoupledLionW,
    "adalr_lion": DecoupledAdaLRLion,
    "clip_lion": DecoupledClipLion,
}
