"""Cuts a decoder's rows into consecutive parts: one for each context rank, and within it each tensor rank.

Context ranks keep their part throughout, and meet only in attention (context.py). Tensor ranks keep theirs in
the norms and the residual stream, and join them for each attention and MLP (tensor.py).
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional
from torch.utils import _pytree as pytree

from foundry_ext.attention.backbone import backbone_of
from foundry_ext.attention.blockwise import no_padding, row_mask
from foundry_ext.errors import TrainingError
from foundry_ext.models.structure import find_block_lists, split_style
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.ops.attention.pattern import masked_score
from foundry_ext.parallel import collectives
from foundry_ext.parallel.compile import CACHE_ARGUMENTS

# What torch hands to a module's hooks.
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def runs_transformers_code(module: nn.Module) -> bool:
    """Whether the module runs transformers' own code, in which we know where tokens are mixed."""
    return type(module).forward.__module__.startswith("transformers.models.")


def can_split_norms(model: Any) -> bool:
    """Whether nothing but norms and sums lies between a decoder's tensor-parallel layers.

    Anything else, a hook included, may expect whole rows. Such a model keeps them on every tensor rank.
    """
    if not isinstance(model, HuggingFaceModelWithZLoss) or model.config.is_encoder_decoder:
        return False
    backbone = backbone_of(model.hf_model)
    block_lists = find_block_lists(backbone)
    if (
        len(block_lists) != 1
        or not runs_transformers_code(backbone)
        or not _is_norm(getattr(backbone, "norm", None))
    ):
        return False
    known = (backbone.get_input_embeddings(), block_lists[0], backbone.norm)
    if any(list(child.parameters()) for child in backbone.children() if child not in known):
        return False
    if any(part._forward_hooks or part._forward_pre_hooks for part in block_lists[0].modules()):
        return False
    return all(_has_only_norms_and_regions(block, model.tensor_plan) for block in block_lists[0])


def _has_only_norms_and_regions(block: nn.Module, plan: Mapping[str, str]) -> bool:
    def is_region(name: str, module: nn.Module) -> bool:
        unplanned = [part for key, part in module.named_children() if not split_style(f"{name}.{key}", plan)]
        width = getattr(module, "head_dim", None)  # a query's or a key's norm sees one head at a time
        return (
            runs_transformers_code(module)
            and len(unplanned) < len(list(module.children()))
            and all(weight.shape == (width,) for part in unplanned for weight in part.parameters())
        )

    return (
        runs_transformers_code(block)
        and not list(block.parameters(recurse=False))
        and all(
            _is_norm(child) or (isinstance(child, nn.Dropout) and not child.p) or is_region(name, child)
            for name, child in block.named_children()
        )
    )


def _is_norm(module: object) -> bool:
    if not isinstance(module, nn.Module) or module._forward_hooks or list(module.children()):
        return False
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__.endswith("RMSNorm")


class SequenceSplit:
    """Hooks on a decoder's backbone, whose callers still give and get whole rows.

    Rows are padded on the right to a length that the ranks divide; under a causal mask that changes nothing.
    """

    def __init__(self, context: ProcessGroup | None, tensor: ProcessGroup | None) -> None:
        self.context, self.tensor = context, tensor
        # False only during a pass with a key-value cache. No such pass is recomputed in a backward pass.
        self.is_active = True
        # While this is set, the backbone returns just this context rank's part.
        self.leaves_context_split = False
        self._parts = (context.size() if context else 1) * (tensor.size() if tensor else 1)
        self._length = 0

    def attach(self, backbone: nn.Module) -> None:
        backbone.register_forward_pre_hook(self._split_inputs, with_kwargs=True)
        backbone.register_forward_hook(self._join_outputs, always_call=True)
        if self.tensor:
            find_block_lists(backbone)[0][0].register_forward_pre_hook(self._split_residual_stream)

    def own_part(self, rows: Tensor, fill: float = 0) -> Tensor:
        """This context rank's columns of [batch, length, ...], padded with `fill`."""
        padding = (0, 0) * (rows.ndim - 2) + (0, -rows.shape[1] % self._parts)
        rows = functional.pad(rows, padding, value=fill) if any(padding) else rows
        return collectives.own_columns(rows, self.context) if self.context else rows

    def whole_rows(self, part: Tensor, length: int) -> Tensor:
        """Undo `own_part`."""
        return (collectives.gather(part, self.context) if self.context else part)[:, :length]

    def _split_inputs(
        self, backbone: nn.Module, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, Keywords] | None:
        names = list(inspect.signature(type(backbone).forward).parameters)[1:]
        inputs = dict(zip(names, args, strict=False)) | kwargs
        has_cache = any(inputs.get(name) is not None for name in CACHE_ARGUMENTS)
        if has_cache and torch.is_grad_enabled():
            raise TrainingError(
                "Under parallelism.context or parallelism.tensor, a pass with a cache can't be "
                "trained. Run it under torch.no_grad(), or use parallelism.shard."
            )
        if has_cache or (inputs.get("use_cache") is not False and not torch.is_grad_enabled()):
            self.is_active = False
            return None

        source = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
        self._length = length = inputs[source].shape[1]
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(length, device=inputs[source].device)[None]
        inputs |= {source: self.own_part(inputs[source]), "position_ids": self.own_part(positions)}
        inputs |= {"use_cache": False}
        if inputs.get("attention_mask") is not None:
            # transformers also takes a mapping, with a mask for each type of layer.
            pad = functools.partial(self._padded_mask, padding=-length % self._parts)
            inputs["attention_mask"] = pytree.tree_map_only(Tensor, pad, inputs["attention_mask"])
        elif self.context:
            inputs["attention_mask"] = no_padding(positions)
        return (), inputs

    def _padded_mask(self, mask: Tensor, padding: int) -> Tensor:
        """A mask covers whole rows on every rank, as attention does."""
        if mask.ndim == 4:
            if self.context:
                raise TrainingError(
                    "parallelism.context takes no 4-D attention_mask. Give a 2-D one, and sequence_id to "
                    "keep documents apart."
                )
            if padding:
                mask = functional.pad(mask, (0, padding), value=masked_score(mask.dtype))
                mask = functional.pad(mask, (0, 0, 0, padding))
            return mask
        mask = functional.pad(mask, (0, padding)) if padding else mask
        return row_mask(mask != 0) if self.context and mask.ndim == 2 else mask

    def _split_residual_stream(self, block: nn.Module, args: Arguments) -> Arguments | None:
        if not self.is_active:
            return None
        return (_in_compute_type(collectives.split, args[0], self.tensor), *args[1:])

    def _join_outputs(self, backbone: nn.Module, args: Arguments, output: Arguments | None) -> object:
        was_active, self.is_active = self.is_active, True
        if output is None or not was_active:  # None when a pipeline stage has ended the pass
            return None
        last = output[0]

        def join(hidden: Tensor) -> Tensor:
            if hidden.ndim != 3:
                return hidden
            if self.tensor and hidden is last:
                hidden = _in_compute_type(collectives.join, hidden, self.tensor)
            elif self.tensor and hidden.shape == last.shape:  # one of `output_hidden_states`
                hidden = collectives.join(hidden, self.tensor)
            return hidden if self.leaves_context_split else self.whole_rows(hidden, self._length)

        return pytree.tree_map_only(Tensor, join, output)


def _in_compute_type(move: Callable[..., Tensor], tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    return move(collectives.to_compute_type(tensor), group).to(tensor.dtype)
