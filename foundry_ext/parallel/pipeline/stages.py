"""Cuts a model down to one pipeline stage, without knowing its family.

Every stage runs the model's own forward method, so masks, rotary angles and scaling are those of the whole
model. Blocks of earlier stages answer with what the previous stage sent, and the first block of a later
stage ends the pass. Parameters keep their names.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foundry_ext.config import RunConfig
from foundry_ext.errors import ConfigError, TrainingError
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss

# What crosses a stage boundary: the last block's output, and by number those of finished stacks (encoders).
Carry = dict[int | str, Any]
_BLOCK = "block"


def split_into_stages(model: Any, runtime: Any, config: RunConfig) -> None:
    """Keep only this rank's stage of `model`. Call it before the weights are materialised."""
    if not isinstance(model, HuggingFaceModelWithZLoss):
        raise ConfigError(
            f"parallelism.pipeline needs one of this package's model wrappers, and {type(model).__name__} "
            "is not one. Set parallelism.pipeline to 1; replicate and shard work with any model."
        )
    runtime.plan_token_split(model)  # now, so that all stages decide alike
    runtime.adopt_stage(Stage(model, runtime.stage_index, runtime.layout.pipeline))


def stages_of_blocks(block_count: int, stage_count: int) -> list[int]:
    """Each block's stage. Where they don't divide evenly the last stages, with the head, get fewer."""
    return [block * stage_count // block_count for block in range(block_count)]


class _EndOfStage(Exception):
    pass


class FunctionModule(nn.Module):
    """A module without weights. One stands in the place of each module that another stage holds."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class Stage:
    """One rank's part of a model. Making it removes the other parts from the model."""

    def __init__(self, model: Any, index: int, count: int) -> None:
        self.model = model
        self.index = index
        self.count = count
        self.is_first = index == 0
        self.is_last = index == count - 1
        self._received: Carry | None = None
        self._outgoing: Carry = {}

        block_lists = model.block_lists()
        stacks = _stacks_of(model, block_lists)
        flat = iter(stages_of_blocks(sum(map(len, block_lists)), count))
        owners = [[next(flat) for _ in blocks] for blocks in block_lists]
        holders = self._find_holders(block_lists, stacks, owners)
        self._check_every_stage_trains(holders)
        # The names of parameters that several stages hold, with those stages. The same on every rank.
        self.shared = {name: holders[p] for name, p in model.named_parameters() if len(holders[p]) > 1}

        for number, (blocks, stack) in enumerate(zip(block_lists, stacks, strict=True)):
            self._cut_stack(number, stack, blocks, owners[number])
        self._remove_ends({parameter for parameter, stages in holders.items() if index not in stages})
        if not self.is_last:
            # Caught inside the model's forward method, so that FSDP2's hooks around it see the result.
            model.forward = functools.partial(self._forward_to_boundary, model.forward)
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.register_forward_pre_hook(_ask_for_dense_gradient)

    def run(self, batch: Any, received: Carry) -> Any:
        """This stage's forward pass: the model's output on the last one, and otherwise a Carry."""
        self._received = received
        self._outgoing = {key: value for key, value in received.items() if key != _BLOCK}
        try:
            return self.model(batch)
        finally:
            self._received, self._outgoing = None, {}

    def _find_holders(
        self, block_lists: Sequence[nn.ModuleList], stacks: Sequence[Any], owners: list[list[int]]
    ) -> dict[nn.Parameter, tuple[int, ...]]:
        """The stages that keep each parameter.

        Small ones outside the blocks stay on all stages, because nothing says when the model uses them.
        """
        hf_model = self.model.hf_model
        users: list[tuple[nn.Module, int]] = []
        for blocks, stack, stages in zip(block_lists, stacks, owners, strict=True):
            users += zip(blocks, stages, strict=True)
            embedding = stack.get_input_embeddings() if hasattr(stack, "get_input_embeddings") else None
            if embedding is not None:
                users.append((embedding, stages[0]))
        users.append((hf_model.get_output_embeddings(), self.count - 1))

        stages_using: dict[nn.Parameter, set[int]] = {}
        for module, stage in users:
            for parameter in module.parameters():
                stages_using.setdefault(parameter, set()).add(stage)
        return {p: tuple(sorted(stages_using.get(p, range(self.count)))) for p in self.model.parameters()}

    def _check_every_stage_trains(self, holders: dict[nn.Parameter, tuple[int, ...]]) -> None:
        training = {stage for p, stages in holders.items() if p.requires_grad for stage in stages}
        idle = sorted(set(range(self.count)) - training)
        if idle:
            raise ConfigError(
                f"Pipeline stage {idle[0]} (of 0 to {self.count - 1}) would have nothing to train. "
                "Train layers in every stage, or lower parallelism.pipeline."
            )

    def _cut_stack(self, number: int, stack: Any, blocks: nn.ModuleList, owners: list[int]) -> None:
        for position, owner in enumerate(owners):
            if owner < self.index:
                blocks[position] = FunctionModule(functools.partial(self._recall, _BLOCK))
            elif owner > self.index:
                blocks[position] = FunctionModule(self._stop)
            elif position + 1 < len(owners) and owners[position + 1] != owner:
                blocks[position].register_forward_hook(functools.partial(self._remember, _BLOCK))
        if owners[-1] < self.index:
            stack.forward = functools.partial(self._recall, number)
        elif owners[-1] == self.index and not self.is_last:
            stack.register_forward_hook(functools.partial(self._remember, number))

    def _remove_ends(self, absent: set[nn.Parameter]) -> None:
        """Drop embeddings and heads. A tied one stays under all its names, which optimizers go by."""
        for parameter in absent:
            self.model.weights.pending.pop(parameter, None)
            parameter.data = parameter.new_empty(0)  # frees it, whatever else refers to the parameter
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter in absent:
                    module.register_parameter(name, None)
        for parent in list(self.model.modules()):
            for name, child in list(parent._modules.items()):
                base = getattr(child, "base_layer", getattr(child, "original_module", child))
                if isinstance(base, nn.Embedding) and base.weight is None:
                    setattr(parent, name, FunctionModule(functools.partial(self._blank, base.embedding_dim)))

    def _blank(self, width: int, tokens: Tensor) -> Tensor:
        """Vectors that nothing reads but for their shape and type."""
        dtype = next(self.model.parameters()).dtype
        return torch.zeros((), dtype=dtype, device=tokens.device).expand(*tokens.shape, width)

    def _recall(self, key: int | str, *args: Any, **kwargs: Any) -> Any:
        return self._incoming()[key]

    @torch.compiler.disable
    def _remember(self, key: int | str, module: nn.Module, args: Any, output: Any) -> None:
        self._outgoing[key] = output

    def _stop(self, *args: Any, **kwargs: Any) -> None:
        self._incoming()
        raise _EndOfStage

    def _forward_to_boundary(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Carry:
        try:
            forward(*args, **kwargs)
        except _EndOfStage:
            return self._outgoing
        raise TrainingError(
            f"{type(self.model).__name__}.forward didn't call all of its blocks, so it can't be pipelined. "
            "Set parallelism.pipeline to 1."
        )

    def _incoming(self) -> Carry:
        if self._received is None:
            raise TrainingError(
                "Under parallelism.pipeline a rank holds only part of the model, so callbacks can't call it "
                "or generate from it. Export the model and use that, or set parallelism.pipeline to 1."
            )
        return self._received


def _ask_for_dense_gradient(embedding: nn.Embedding, args: Any) -> None:
    """The wrapper makes a tied embedding's gradient sparse, to add it to a head that isn't run here."""
    embedding.sparse = False


def _stacks_of(model: nn.Module, block_lists: Sequence[nn.ModuleList]) -> list[nn.Module]:
    """The module that loops over each list."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    stacks = [parents[blocks] for blocks in block_lists]
    if len(set(stacks)) < len(stacks):
        raise ConfigError(
            f"{type(model).__name__} has several lists of blocks in one module, so it can't be cut into "
            "stages. Set parallelism.pipeline to 1."
        )
    return stacks
