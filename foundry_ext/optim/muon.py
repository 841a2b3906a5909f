"""Muon: each hidden matrix steps along its momentum, orthogonalised. The other parameters take AdamW."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from foundry_ext.optim.adamw import ScaledAdamW
from foundry_ext.optim.base import Factors, Group, Scalar, check_range
from foundry_ext.optim.shards import local, local_gradient, root_mean_square_of_each, root_mean_squares
from foundry_ext.optim.whole_matrices import WholeMatrices

# Keller Jordan's quintic, as in torch.optim.Muon. It takes singular values to about 0.7-1.2, not to 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2  # the usual size of AdamW's update, which lets both rules share a learning rate


class Muon(ScaledAdamW):
    """A group with `use_muon` holds matrices; see `assign_matrices`.

    Under `scale_parameter` every step is also multiplied by the parameter's RMS, as in `adamw_scaled`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        momentum: float = 0.95,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        scale_parameter: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
        self.defaults |= {"momentum": momentum, "scale_parameter": scale_parameter, "use_muon": False}
        self.param_groups = [self.defaults | group for group in self.param_groups]
        for group in self.param_groups:
            check_range("momentum", group["momentum"], 0, below=1)
        self.whole_matrices = WholeMatrices()  # how the devices share the work; a run sets its runtime's

    def assign_matrices(self, matrices: Iterable[nn.Parameter]) -> None:
        """Move `matrices` into groups of their own, each with the settings of the group that it left."""
        chosen = set(matrices)
        groups = []
        for group in self.param_groups:
            for use_muon in (True, False):
                members = [each for each in group["params"] if (each in chosen) == use_muon]
                groups.append({**group, "params": members, "use_muon": use_muon})
        self.param_groups = groups

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        if group["use_muon"]:
            return {"momentum_buffer": torch.zeros_like(parameter)}
        return super().initial_state(parameter, group)

    def factors(self, group: Group, step: int) -> Sequence[float]:
        decay = group["lr"] * group["weight_decay"]
        if group["use_muon"]:
            return group["lr"], 1 - decay
        if group["scale_parameter"]:
            return super().factors(group, step)
        return self.adamw_factors(group, step, decay)

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        if group["use_muon"]:
            self._update_matrices(parameters, group, *factors)
        elif group["scale_parameter"]:
            super().update(parameters, group, step, factors)
        else:
            self.adamw_update(parameters, group, step, factors, group["lr"] * group["weight_decay"])

    def _update_matrices(self, parameters: list[Tensor], group: Group, lr: Scalar, keep: Scalar) -> None:
        def nesterov(matrix: Tensor) -> Tensor:
            gradient, buffer = local_gradient(matrix), local(self.state[matrix]["momentum_buffer"])
            buffer.lerp_(gradient, 1 - group["momentum"])
            return gradient.lerp(buffer, group["momentum"])

        def take_step(parameter: Tensor, change: Tensor) -> None:
            if group["weight_decay"]:
                local(parameter).mul_(keep)
            local(parameter).sub_(change)

        # Sharding leaves each expert whole on some rank, so nothing is sent for these.
        for parameter in (each for each in parameters if each in self.stacks):
            stack = self.stacks[parameter]
            weights = stack.split(local(parameter))
            momenta = stack.split(nesterov(parameter)).flatten(0, 1)
            directions = self.whole_matrices.apply_here(orthogonalise, momenta).view(weights.shape)
            size = lr * (_ADAMW_RMS * max(weights.shape[2:]) ** 0.5)
            if group["scale_parameter"]:
                size = size * root_mean_square_of_each(weights).clamp(min=self.SMALLEST_SCALE)
            take_step(parameter, stack.join(directions.to(weights) * size))

        matrices = [each for each in parameters if each not in self.stacks]
        scales: dict[Tensor, Tensor] = {}
        if matrices and group["scale_parameter"]:
            sizes = root_mean_squares([local(matrix) for matrix in matrices], matrices)
            scales = dict(zip(matrices, torch._foreach_clamp_min(sizes, self.SMALLEST_SCALE), strict=True))
        for matrix, direction in self.whole_matrices.apply(orthogonalise, matrices, nesterov):
            size = lr * (_ADAMW_RMS * max(matrix.shape) ** 0.5) * scales.get(matrix, 1)
            take_step(matrix, direction.to(local(matrix)) * size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """For each U S Vᵀ in a batch, nearly U Vᵀ. Zeros stay zeros."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    exact = matrices.to(torch.promote_types(x.dtype, torch.float32))
    norms = torch.linalg.vector_norm(exact, dim=2, keepdim=True).square().sum(1, keepdim=True).sqrt()
    x = x / norms.clamp(min=1e-7).to(x.dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
