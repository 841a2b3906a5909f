"""Measure what a forward pass keeps for the backward pass, by running it on tensors that have no data."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

import torch
from composer import ComposerModel
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.models.experts import EvenRouting
from foundry_ext.models.structure import split_style
from foundry_ext.training.planner.memory import SavedActivations, Stack

_TRACED_BLOCKS = 2  # a stack's first block can be special; the second stands for all the others
_PLACES = ("norms", "entry", "repeated", "split")  # as in SavedActivations


def trace_activations(
    model: ComposerModel, lengths: dict[str, int], dtype: torch.dtype | None
) -> tuple[list[Stack], SavedActivations]:
    """What each stack of blocks keeps, and what the rest of the model does, under autocast to `dtype`.

    `lengths` are those of a batch's columns. This uses `model` up: it loses its weights and most blocks.
    """
    block_lists = describe(model).block_lists
    depths = [len(blocks) for blocks in block_lists]
    for blocks in block_lists:
        del blocks[_TRACED_BLOCKS:]
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), EvenRouting(model.config):
            _make_weights_fake(model)
            # Two batch sizes tell what grows with the rows from what doesn't, such as copies of weights.
            two, four = (_trace(model, rows, lengths, dtype) for rows in (2, 4))
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException) as error:
        raise ConfigError(
            f"The memory of a {model.config.model_type} model can't be estimated, as its shapes depend on "
            f"the data ({error.func}). It still trains, given a number for device_train_microbatch_size."
        ) from None

    def kept(owner: nn.Module) -> SavedActivations:
        per_row = {place: (four[owner][place] - two[owner][place]) / 2 for place in _PLACES}
        fixed = sum(two[owner][place] - 2 * per_row[place] for place in _PLACES)
        return SavedActivations(**per_row, weight_copies=max(fixed, 0))

    stacks = [
        Stack(depth, kept(blocks[-1]), two[blocks[-1]]["input"] / 2, two[blocks[-1]]["products"] / 2)
        for blocks, depth in zip(block_lists, depths, strict=True)
        if depth
    ]
    return stacks, kept(model)


def _make_weights_fake(model: nn.Module) -> None:
    """Autocast ignores the meta device, so the weights must claim to be on the CPU."""
    fakes = {
        p: nn.Parameter(torch.empty(p.shape, dtype=p.dtype), p.requires_grad) for p in model.parameters()
    }
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module._parameters[name] = fakes[parameter]


def _trace(
    model: ComposerModel, rows: int, lengths: dict[str, int], dtype: torch.dtype | None
) -> dict[nn.Module, Counter[str]]:
    """For each block, and for the model outside them: bytes by place, and of its `input` and `products`."""
    description = describe(model)
    batch = {name: torch.zeros(rows, length, dtype=torch.int64) for name, length in lengths.items()}
    sizes: dict[nn.Module, Counter[str]] = defaultdict(Counter)
    seen: dict[int, Tensor] = {each.untyped_storage()._cdata: each for each in model.parameters()}
    owner: nn.Module = model
    place, last_input = "norms", None

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in seen:
            seen[storage._cdata] = tensor
            sizes[owner][place] += storage.nbytes()
        return tensor

    def enter_block(block: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal owner
        owner = block
        sizes[block]["input"] = args[0].nbytes if args else 0

    def leave_block(*_: object) -> None:
        nonlocal owner
        owner = model

    def enter_colwise(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal place, last_input
        place = "repeated" if args[0] is last_input else "entry"
        last_input = args[0]

    def leave_layer(style: str | None, layer: nn.Module, args: object, output: Tensor) -> None:
        nonlocal place
        if isinstance(layer, nn.Linear):
            sizes[owner]["products"] += output.nbytes
        if style:
            place = "split" if style == "colwise" else "norms"

    with ExitStack() as hooks:
        for block in (block for blocks in description.block_lists for block in blocks):
            hooks.enter_context(block.register_forward_pre_hook(enter_block))
            hooks.enter_context(block.register_forward_hook(leave_block))
            for name, layer in block.named_modules():
                style = split_style(name, description.tensor_plan)
                hooks.enter_context(layer.register_forward_hook(partial(leave_layer, style)))
                if style == "colwise":
                    hooks.enter_context(layer.register_forward_pre_hook(enter_colwise))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor))
        hooks.enter_context(torch.autocast("cpu", dtype, enabled=dtype is not None))
        model.train()
        if description.fuses_head:
            record(model.hidden_states(batch))  # the fused loss reads label values, and is sized by formula
        else:
            model.loss(model(dict(batch)), batch)
    return sizes
