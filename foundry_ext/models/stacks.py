"""Parameters that hold the weights of all a layer's experts, and the matrices inside them."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class ExpertStack:
    """The layout of a parameter whose first dimension runs over the experts.

    Attributes:
        fused_dim: The dimension in which each expert has both its gate and its up projection, if any.
        is_interleaved: Whether those alternate along it. Otherwise the gate comes first.
    """

    fused_dim: int | None = None
    is_interleaved: bool = False

    def split(self, tensor: Tensor) -> Tensor:
        """A view [experts, projections, rows, columns] of such a tensor. A bias has no columns."""
        if self.fused_dim is None:
            return tensor.unsqueeze(1)
        half = tensor.shape[self.fused_dim] // 2
        sizes = (half, 2) if self.is_interleaved else (2, half)
        return tensor.unflatten(self.fused_dim, sizes).movedim(self.fused_dim + self.is_interleaved, 1)

    def join(self, tensor: Tensor) -> Tensor:
        """The inverse of `split`."""
        if self.fused_dim is None:
            return tensor.squeeze(1)
        return tensor.movedim(1, self.fused_dim + self.is_interleaved).flatten(
            self.fused_dim, self.fused_dim + 1
        )


def find_expert_stacks(model: nn.Module) -> dict[nn.Parameter, ExpertStack]:
    """By the names that transformers gives every family's fused experts."""
    stacks: dict[nn.Parameter, ExpertStack] = {}
    for path, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        if "down_proj" in parameters and parameters["down_proj"].ndim == 3:
            stacks |= _fused_experts(parameters, is_interleaved=not vars(module).get("is_concatenated", True))
        elif "num_experts" in vars(module) and "weight" in parameters and parameters["weight"].ndim == 3:
            is_gated = path.endswith("mlp.input_linear")  # JetMoE has a module for each projection
            stacks[parameters["weight"]] = ExpertStack(1 if is_gated else None)
    return stacks


def _fused_experts(
    parameters: dict[str, nn.Parameter], is_interleaved: bool
) -> dict[nn.Parameter, ExpertStack]:
    stacks = {}
    for name, parameter in parameters.items():
        if name == "gate_up_proj":
            # Most families store [experts, outputs, inputs]. Llama 4 and gpt-oss store the transpose.
            has_outputs_first = parameter.shape[1] == 2 * parameters["down_proj"].shape[2]
            stacks[parameter] = ExpertStack(1 if has_outputs_first else 2, is_interleaved)
        elif name == "gate_up_proj_bias":
            stacks[parameter] = ExpertStack(1, is_interleaved)
        elif parameter.ndim > 1:
            stacks[parameter] = ExpertStack()
    return stacks


def unknown_expert_weights(model: nn.Module) -> list[str]:
    """The names of trained weights that hold several experts in another layout, as DBRX's do."""
    stacks = find_expert_stacks(model)
    return [
        name
        for name, parameter in model.named_parameters()
        if ".experts." in name
        and not name.endswith(".weight")
        and parameter.ndim > 1
        and parameter.requires_grad
        and parameter not in stacks
    ]
