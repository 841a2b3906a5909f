"""What shared code may know of a model: our wrappers describe themselves, and one adapter does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from foundry_ext.models.structure import find_block_lists, matrices_in_blocks
from foundry_ext.models.weights import Weights

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class ModelDescription:
    """A model as it is when it is described. Describe it again after cutting it into stages.

    Attributes:
        network: The module that holds the blocks: a wrapper's transformers model, without LoRA's wrapper
            and without what a subclass keeps beside it. For any other model, the model itself.
        config: Its transformers config, if it has one.
        block_lists: A decoder's layers, or an encoder's and then a decoder's.
        hidden_matrices: Gives the parameters that Muon orthogonalises.
        targets: Gives the token that each position of a batch should predict. None if that isn't known.
        flops_per_batch: Gives a batch's training FLOPs. None if they aren't known.
        weights: The parameters that are still to be materialised. None if the model made its own, which
            may then differ from rank to rank.
        fuses_head: Whether the head is a linear layer that the fused loss stands in for.
        tensor_plan: By a glob of a layer's name in its block, `colwise` or `rowwise`.
        head_counts: What tensor parallelism must divide, by the config's name for it.
        split_refusals: By axis of `parallelism`, why the model can't be split along it.
        has_own_loss: Whether it is a subclass of a wrapper that overrides `loss` or `forward`.
        mean_over: What its loss is a mean of: `tokens` or `rows`.
        parameters_as_built: By name, whether each parameter was trainable, those of other stages included.
    """

    network: nn.Module
    config: PreTrainedConfig | None
    block_lists: list[nn.ModuleList]
    hidden_matrices: Callable[[], list[nn.Parameter]]
    targets: Callable[[Batch], Tensor] | None = None
    flops_per_batch: Callable[[Batch], int] | None = None
    weights: Weights | None = None
    fuses_head: bool = False
    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    head_counts: Mapping[str, int] = field(default_factory=dict)
    split_refusals: Mapping[str, str] = field(default_factory=dict)
    has_own_loss: bool = False
    mean_over: str = "tokens"
    parameters_as_built: Mapping[str, bool] = field(default_factory=dict)

    @property
    def is_encoder_decoder(self) -> bool:
        return self.config is not None and self.config.is_encoder_decoder


class DescribesItself(ABC):
    @abstractmethod
    def describe(self) -> ModelDescription:
        """What parallelism, the optimizer and the planner need to know of this model."""


def describe(model: nn.Module) -> ModelDescription:
    """Describe one of our wrappers, or any other ComposerModel or module."""
    if isinstance(model, DescribesItself):
        return model.describe()
    # Another model may offer these members, under the names that our wrappers give them.
    config = getattr(model, "config", None)
    return ModelDescription(
        network=model,
        config=config if isinstance(config, PreTrainedConfig) else None,
        block_lists=find_block_lists(model),
        hidden_matrices=getattr(model, "hidden_matrices", partial(matrices_in_blocks, model)),
        targets=getattr(model, "targets", None),
        flops_per_batch=getattr(model, "flops_per_batch", None),
        tensor_plan=getattr(model, "tensor_plan", {}),
    )


def blocks_of_other_models(model: nn.Module) -> list[nn.Module]:
    """The blocks of the transformers models, such as a teacher or a vision tower, beside a wrapper's own."""
    own = {block for blocks in describe(model).block_lists for block in blocks}
    others = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    blocks = (block for other in others for blocks in find_block_lists(other) for block in blocks)
    return [block for block in dict.fromkeys(blocks) if block not in own]
