"""Measure what a forward pass keeps for the backward pass, by running it on tensors that have no data."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)

from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.models.experts import EvenRouting
from foundry_ext.models.structure import split_style
from foundry_ext.training.planner.memory import SavedActivations, Stack

_TRACED_BLOCKS = 2  # a stack's first block can be special; the second stands for all the others


@dataclass
class _Tally:
    """Bytes by where they were saved: in `norms`, which is all outside the tensor-parallel layers, at the
    `entry` to those, at a `repeated` entry with the same input, or `split` between their ranks."""

    saved: Counter[str] = field(default_factory=Counter)
    input_bytes: int = 0
    product_bytes: int = 0


def trace_activations(
    model: Any, input_len: int, target_len: int, dtype: torch.dtype | None
) -> tuple[list[Stack], SavedActivations]:
    """What each stack of blocks keeps, and what the rest of the model does, under autocast to `dtype`.

    This uses `model` up: its weights are replaced, and its blocks cut down.
    """
    block_lists = describe(model).block_lists
    depths = [len(blocks) for blocks in block_lists]
    for blocks in block_lists:
        del blocks[_TRACED_BLOCKS:]
    with FakeTensorMode(allow_non_fake_inputs=True), EvenRouting(model.config), _needing_only_shapes(model):
        _make_weights_fake(model)
        # Two batch sizes tell what grows with the rows from what doesn't, such as 16-bit copies of weights.
        two, four = (
            _trace(model, block_lists, _batch(rows, input_len, target_len), dtype) for rows in (2, 4)
        )

    def kept(owner: nn.Module) -> SavedActivations:
        norms, entry, repeated, split = (
            (four[owner].saved[place] - two[owner].saved[place]) / 2
            for place in ("norms", "entry", "repeated", "split")
        )
        whole = norms + entry + repeated
        fixed = two[owner].saved.total() - 2 * (whole + split)
        return SavedActivations(whole, split, max(fixed, 0), norms, repeated)

    stacks = [
        Stack(depth, kept(blocks[-1]), two[blocks[-1]].input_bytes / 2, two[blocks[-1]].product_bytes / 2)
        for blocks, depth in zip(block_lists, depths, strict=True)
        if depth
    ]
    return stacks, kept(model)


def _batch(rows: int, input_len: int, target_len: int) -> dict[str, Tensor]:
    return {
        "input_ids": torch.zeros(rows, input_len, dtype=torch.int64),
        "labels": torch.zeros(rows, target_len, dtype=torch.int64),
    }


@contextmanager
def _needing_only_shapes(model: Any) -> Iterator[None]:
    try:
        yield
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise ConfigError(
            f"The memory of a {model.config.model_type} model can't be estimated, as its shapes depend on "
            f"the data ({error.func}). It still trains, given a number for device_train_microbatch_size."
        ) from None


def _make_weights_fake(model: nn.Module) -> None:
    """Autocast ignores the meta device, so the weights must claim to be on the CPU."""
    fakes: dict[int, nn.Parameter] = {}
    originals = list(model.parameters())  # keeps their ids in use
    for parameter in originals:
        fake = torch.empty(parameter.shape, dtype=parameter.dtype)
        fakes[id(parameter)] = nn.Parameter(fake, parameter.requires_grad)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module._parameters[name] = fakes.get(id(parameter), parameter)


def _trace(
    model: Any, block_lists: list[nn.ModuleList], batch: Mapping[str, Tensor], dtype: torch.dtype | None
) -> dict[nn.Module, _Tally]:
    """Bytes by the block that saved them. What is saved outside the blocks goes under the model."""
    blocks = [block for block_list in block_lists for block in block_list]
    tallies = {owner: _Tally() for owner in (model, *blocks)}
    seen = {parameter.untyped_storage()._cdata: parameter for parameter in model.parameters()}
    owner, place, last_input = model, "norms", None

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in seen:
            seen[storage._cdata] = tensor
            tallies[owner].saved[place] += storage.nbytes()
        return tensor

    def enter(block: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal owner
        owner = block
        tallies[block].input_bytes = args[0].nbytes if args else 0

    def leave(*_: Any) -> None:
        nonlocal owner
        owner = model

    def enter_layer(layer: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal place, last_input
        place, last_input = "repeated" if args[0] is last_input else "entry", args[0]

    def move_to(new_place: str) -> Any:
        def hook(*_: Any) -> None:
            nonlocal place
            place = new_place

        return hook

    def count_product(layer: nn.Module, args: Any, output: Tensor) -> None:
        tallies[owner].product_bytes += output.nbytes

    with ExitStack() as hooks:
        for block in blocks:
            for linear in (layer for layer in block.modules() if isinstance(layer, nn.Linear)):
                hooks.enter_context(linear.register_forward_hook(count_product))
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave))
            # Tensor parallelism divides what lies between a column-wise layer and the next row-wise one.
            for layer, style in _planned_layers(block, describe(model).tensor_plan):
                if style == "colwise":
                    hooks.enter_context(layer.register_forward_pre_hook(enter_layer))
                hooks.enter_context(
                    layer.register_forward_hook(move_to("split" if style == "colwise" else "norms"))
                )
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor))
        hooks.enter_context(torch.autocast("cpu", dtype, enabled=dtype is not None))
        model.train()
        if describe(model).fuses_head:
            record(model.hidden_states(batch))  # the fused loss reads label values, and is sized by formula
        else:
            model.loss(model(copy.copy(batch)), batch)
    return tallies


def _planned_layers(block: nn.Module, plan: Mapping[str, str]) -> Iterator[tuple[nn.Module, str]]:
    for name, layer in block.named_modules():
        if style := split_style(name, plan):
            yield layer, style
