"""Mixtures of experts: the load-balancing loss, idle experts, and how much of each expert a token uses."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.models.stacks import find_expert_stacks

# Each family has its own name for these.
_WEIGHT = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_COUNT = ("num_experts_per_tok", "moe_top_k", "top_k_experts")


@dataclass(frozen=True)
class Balancing:
    """A family's own load-balancing loss, computed outside its forward pass.

    Inside, it would be given the mask that keeps packed documents apart, and it takes only padding.
    """

    function: Callable[[tuple[Tensor, ...], int, int, Tensor | None], Tensor]
    weight: float
    experts: int
    active: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        """None unless the config asks for this loss, as transformers does, with `output_router_logits`."""
        function = getattr(sys.modules.get(type(model).__module__), "load_balancing_loss_func", None)
        settings = [_first(model, names) for names in (_WEIGHT, _EXPERT_COUNT, _ACTIVE_COUNT)]
        if not getattr(model.config, "output_router_logits", False) or function is None or None in settings:
            return None
        return cls(function, *settings)

    @contextlib.contextmanager
    def recording(self, model: PreTrainedModel) -> Iterator[list[Tensor]]:
        """Gives the routers' logits of a forward pass that runs inside it, through the head or not."""
        recorded: list[Tensor] = []

        def ask(module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            return args, {**kwargs, "output_router_logits": True}

        def record(module: nn.Module, args: tuple, output: ModelOutput) -> ModelOutput:
            recorded.extend(logits for logits in output.get("router_logits", ()) if logits is not None)
            return replace(output, router_logits=None)  # some families compute the loss if they see these

        backbone, asked = backbone_of(model), model.config.output_router_logits
        with (
            backbone.register_forward_pre_hook(ask, with_kwargs=True),
            backbone.register_forward_hook(record),
        ):
            model.config.output_router_logits = False  # or the model would compute the loss itself
            try:
                yield recorded
            finally:
                model.config.output_router_logits = asked

    def loss(self, router_logits: list[Tensor], attention_mask: Tensor | None) -> Tensor:
        if not router_logits:  # every layer is dense
            return torch.zeros(())
        real = None
        if attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask != 0
            real = real | ~real.any()  # rows of nothing but padding would give 0 / 0
        logits = tuple(each if each.dtype.itemsize >= 4 else each.float() for each in router_logits)
        return self.weight * self.function(logits, self.experts, self.active, real)


def routes_by_value(model: nn.Module) -> bool:
    """Whether each expert takes only its own tokens, in tensors whose shapes depend on the data."""
    return any(
        _has_expert_backends(module)
        or (name.endswith(".experts") and isinstance(module, nn.ModuleList | nn.ModuleDict))
        for name, module in model.named_modules()
    )


def loop_over_experts(model: nn.Module) -> None:
    """Run the experts one by one, where transformers would use one grouped matrix product."""
    for module in model.modules():
        if _has_expert_backends(module):
            vars(module)["config"]._experts_implementation = "eager"


def fits_grouped_product(model: nn.Module) -> bool:
    """torch's grouped product needs rows that start at multiples of 16 bytes, in bfloat16 too."""
    return all(size % 8 == 0 for stack in find_expert_stacks(model) for size in stack.shape[1:])


def _has_expert_backends(module: nn.Module) -> bool:
    return "is_concatenated" in vars(module)  # set by transformers' `use_experts_implementation`


def run_idle_experts(model: nn.Module) -> None:
    """Give an expert that is a module of its own a gradient of zero when it gets no token, and not none.

    Ranks would otherwise reduce different sets of gradients, and FSDP2 add up those of different experts.
    """
    for layer in model.modules():
        if isinstance(experts := layer._modules.get("experts"), nn.ModuleList):
            idle = _IdleExperts(experts)
            for expert in experts:
                expert.register_forward_pre_hook(idle.note_run)
            layer.register_forward_pre_hook(idle.start)
            layer.register_forward_hook(idle.add_to_output)


class _IdleExperts:
    """Hooks that run one layer's idle experts on no tokens."""

    def __init__(self, experts: nn.ModuleList) -> None:
        self._experts = experts
        self._have_run: set[nn.Module] = set()

    def start(self, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._have_run.clear()

    def note_run(self, expert: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._have_run.add(expert)

    def add_to_output(
        self, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor | tuple[Tensor, ...]
    ) -> Tensor | tuple[Tensor, ...]:
        no_tokens = args[0].new_zeros(0, args[0].shape[-1])
        zero = sum(expert(no_tokens).sum() for expert in self._experts if expert not in self._have_run)
        return output + zero if isinstance(output, Tensor) else (output[0] + zero, *output[1:])


class EvenRouting(TorchFunctionMode):
    """Lets routers run on tensors that have only shapes, by giving each expert an equal share of tokens."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self._experts = _first(getattr(config, "ffn_config", config), _EXPERT_COUNT)
        config._experts_implementation = "grouped_mm"  # the loop over experts reads which of them were chosen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._experts and func is torch.where and len(args) == 1:  # the tokens that chose an expert
            (chosen,) = args
            count = -(-chosen.numel() // self._experts)
            return tuple(chosen.new_zeros(count, dtype=torch.long) for _ in chosen.shape)
        if getattr(func, "__name__", "") in ("grouped_mm", "_grouped_mm"):  # fake tensors take only bfloat16
            with torch.autocast("cpu", enabled=False):
                return args[0] @ args[1][0]
        return func(*args, **(kwargs or {}))


def share_of_tokens(config: PreTrainedConfig, name: str, weight: nn.Parameter) -> float:
    """The fraction of the tokens that pass through a block's matrix: less than 1 for a routed expert's."""
    config = getattr(config, "ffn_config", config)
    experts, active = _first(config, _EXPERT_COUNT), _first(config, _ACTIVE_COUNT)
    if not experts or not active:
        return 1
    is_stack_of_experts = weight.ndim == 3 and len(weight) == experts
    return active / experts if is_stack_of_experts or ".experts." in name else 1


def _first(owner: object, names: tuple[str, ...]) -> Any:
    return next((getattr(owner, name) for name in names if hasattr(owner, name)), None)
