"""The step loop that our optimizers share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foundry_ext.models.stacks import ExpertStack

Group = dict[str, Any]  # one of an optimizer's `param_groups`
Scalar = float | Tensor
Factors = Sequence[Scalar]  # what `HostCountedOptimizer.factors` gave, as tensors on XLA


class StepPart(NamedTuple):
    """Parameters of one group, device and type, which have all taken as many steps."""

    parameters: list[Tensor]
    group: Group
    step: int
    factors: Sequence[float] | Tensor


class HostCountedOptimizer(torch.optim.Optimizer):
    """Keeps each parameter's step count on the host, so that a step never reads from the device."""

    counts_steps = True
    # The parameters that hold several experts. A rule that looks at a whole matrix takes each one's apart.
    stacks: Mapping[Tensor, ExpertStack] = MappingProxyType({})
    plan: list[StepPart] | None = None  # from `plan_step` until the step is taken

    def initial_state(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """The state of a parameter before its first step, laid out like it."""
        raise NotImplementedError

    def factors(self, group: Group, step: int) -> Sequence[float]:
        """All that `update` derives from the rate or the step's number. On XLA it may use no other."""
        raise NotImplementedError

    def update(self, parameters: list[Tensor], group: Group, step: int, factors: Factors) -> None:
        """Take step number `step` (from 1) on parameters of one group, device and type."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():  # Composer runs forward and backward inside the closure.
                loss = closure()
        plan, self.plan = self.plan_step(), None
        for parameters, group, step, factors in plan:
            self.update(
                parameters, group, step, factors.unbind()[:-1] if isinstance(factors, Tensor) else factors
            )
        return loss

    def plan_step(self) -> list[StepPart]:
        """The host's part of the next step, done once: make missing state, count, and find the factors."""
        if self.plan is not None:
            return self.plan
        plan = []
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None or not parameter.requires_grad:
                    continue
                if parameter.grad.is_sparse:
                    raise ValueError(f"{type(self).__name__} needs dense gradients: set sparse=False.")
                alike[self._count_step(parameter, group), parameter.device, parameter.dtype].append(parameter)
            for (step, _, _), parameters in alike.items():
                plan.append(
                    StepPart(parameters, group, step, _placed(self.factors(group, step), parameters[0]))
                )
        self.plan = plan
        return plan

    def _count_step(self, parameter: Tensor, group: Group) -> int:
        state = self.state[parameter]
        if not state:
            state.update(self.initial_state(parameter, group))
        if not self.counts_steps:
            return 0
        # A new tensor each time, as Composer moves all optimizer state to the device when it loads any.
        step = int(state.get("step", 0)) + 1
        state["step"] = torch.tensor(step, device="cpu")
        return step


def state_bytes(optimizer: torch.optim.Optimizer) -> dict[Tensor, int]:
    """Over all ranks. Ours can describe their state. Any other is taken to keep two values, as Adam does."""
    sizes = {}
    for group in optimizer.param_groups:
        for parameter in (each for each in group["params"] if each.requires_grad):
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            if isinstance(optimizer, HostCountedOptimizer):
                sizes[parameter] = sum(each.nbytes for each in optimizer.initial_state(whole, group).values())
            else:
                sizes[parameter] = 2 * whole.nbytes
    return sizes


def _placed(factors: Sequence[float], like: Tensor) -> Sequence[float] | Tensor:
    """XLA would compile some Python numbers in (0, 1 and any `alpha=`), and a replay would keep all."""
    if like.device.type != "xla":
        return factors
    dtype = torch.promote_types(like.dtype, torch.float32)
    # XLA compiles a one-element tensor in as a constant, so send at least two.
    return torch.tensor([*factors, 0.0], dtype=dtype).to(like.device)


def decoupled_decay(group: Group) -> float:
    """The share of a weight that Composer's decay takes: it follows the schedule but not the lr's size."""
    initial_lr = group.setdefault("initial_lr", group["lr"])
    return group["weight_decay"] * (group["lr"] / initial_lr if initial_lr else 1.0)


def check_range(name: str, value: object, low: float, below: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value < below:
        limit = f" and below {below:g}" if below != float("inf") else ""
        raise ValueError(f"{name} must be a number that is at least {low:g}{limit}, not {value!r}.")
