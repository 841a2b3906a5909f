"""`diagnostics_interval`: the size of each block's activations, attention logits, weights and updates.

Activations come from a forward pass of their own over the step's batch, without dropout or gradients. So the
step itself is the same as without diagnostics, however it is compiled, recomputed or replayed. Weights and
gradients are read as a checkpoint reads them, each shard on one rank.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from composer.core import DataSpec, State
from composer.utils import model_eval_mode
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from foundry_ext.checkpoint.save.writer import assign_boxes
from foundry_ext.checkpoint.state_tree import TreePath
from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.ops.attention.pattern import Pattern, repeat_heads, visible_keys
from foundry_ext.ops.loss.terms import IGNORE_INDEX
from foundry_ext.ops.observers import observers
from foundry_ext.parallel.local_shards import Box, finish_pending_work, local_data
from foundry_ext.parallel.runtime import Runtime, squared_norm

_QUERIES_SAMPLED = 32  # of a row of max_seq_len tokens


class Diagnostics:
    """Measures one step. Every rank calls `forward`, `before_update` and `after_update`, in that order.

    Args:
        state: Its `batch` is the step's.
        runtime: The devices and ranks.
    """

    def __init__(self, state: State, runtime: Runtime) -> None:
        self._state, self._runtime = state, runtime
        self._blocks = named_blocks(state.model)
        # By figure and block, this rank's sums and their counts. For a maximum, candidates for it.
        self._parts: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        self._unread: list[tuple[str, str, Tensor, Tensor]] = []  # the same, still on the device
        self._block: str | None = None  # the one that is running
        self._old_weights: dict[tuple[TreePath, Box], Tensor] = {}

    def forward(self, data: DataSpec) -> None:
        state, runtime = self._state, self._runtime
        rows = state.device_train_microbatch_size * runtime.devices_per_slice
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(model_eval_mode(state.model))
            if runtime.config.compile_config is not None:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, block in self._blocks.items():
                if next(block.parameters(), None) is not None:  # or it stands in for another stage's
                    stack.enter_context(block.register_forward_pre_hook(partial(self._enter, name)))
                    stack.enter_context(block.register_forward_hook(partial(self._leave, name)))
            observers.append(self)
            stack.callback(observers.remove, self)
            for batch in data.split_batch(state.batch, min(rows, data.get_num_samples_in_batch(state.batch))):
                copy = tree_map_only(Tensor, torch.clone, batch)  # Composer's models shift labels in place.
                self._batch = data.microbatch_transforms(state.device.batch_to_device(copy))
                runtime.evaluate(state.model, dict(self._batch))
                for figure, name, value, count in self._unread:
                    self._parts[figure, name].append((float(value), float(count)))
                self._unread = []

    def _enter(self, name: str, block: nn.Module, inputs: object) -> None:
        self._block = name
        # What a model computes for padding depends on the layout and the attention backend.
        if name.startswith("decoder"):
            self._is_real = self._batch["labels"] != IGNORE_INDEX
        elif "attention_mask" in self._batch:
            self._is_real = self._batch["attention_mask"] > 0
        else:
            self._is_real = torch.ones_like(self._batch["input_ids"], dtype=torch.bool)

    def _leave(self, name: str, block: nn.Module, inputs: object, output: Tensor | tuple[Tensor]) -> None:
        self._block = None
        hidden = output if isinstance(output, Tensor) else output[0]
        squares = hidden.float().square().mean(-1)
        is_real = self._runtime.own_tokens(self._is_real)
        if is_real.shape != squares.shape:  # A few families' blocks don't give one vector for each token.
            is_real = torch.ones_like(squares, dtype=torch.bool)
        self._unread.append(("activation_rms", name, squares.where(is_real, 0).sum(), is_real.sum()))

    def see_attention(self, query: Tensor, key: Tensor, pattern: Pattern) -> None:
        if self._block is None:
            return
        stride, length = max(self._runtime.config.max_seq_len // _QUERIES_SAMPLED, 1), query.shape[2]
        keys = repeat_heads(key, query.shape[1])
        with torch.autocast(query.device.type, enabled=False):
            logits = query[:, :, ::stride].float() @ keys.float().mT * pattern.scale
        # Ranks that share a row pad it to a length that they divide.
        is_real = nn.functional.pad(self._is_real, (0, length - self._is_real.shape[1]))
        counted = is_real[:, None, ::stride, None]
        visible = visible_keys(pattern, range(0, length, stride), range(key.shape[2]), query.device)
        if visible is not None:
            counted = counted & visible
        largest = logits.where(counted, -math.inf).max()
        self._unread.append(("max_attention_logit", self._block, largest, counted.any()))

    def see_head(self, log_sum_exp: Tensor, counted: Tensor | None = None) -> None:
        if counted is None:
            counted = torch.ones_like(log_sum_exp, dtype=torch.bool)
        self._unread.append(("log_sum_exp", "", log_sum_exp.where(counted, 0).sum(), counted.sum()))

    def before_update(self, loss_scale: float) -> None:
        weights = self._weights()
        for path, box, part in self._own_parts(weights):
            self._parts["weight_rms", path[0]].append((float(squared_norm(part)), box.volume))
            if weights[path].requires_grad:
                self._old_weights[path, box] = part.to("cpu", copy=True)  # The device may have no room.
                self._parts["gradient_rms", path[0]].append((0, box.volume))  # No gradient counts as zeros.
        gradients = {path: weight.grad for path, weight in weights.items() if weight.grad is not None}
        for path, _, part in self._own_parts(gradients):
            self._parts["gradient_rms", path[0]].append((float(squared_norm(part)) / loss_scale**2, 0))

    def after_update(self) -> dict[str, float]:
        """The figures for the step's line, each from the first block to the last."""
        for path, box, part in self._own_parts(self._weights()):
            if (path, box) in self._old_weights:
                change = part.float() - self._old_weights.pop((path, box)).to(part.device)
                self._parts["update_rms", path[0]].append((float(squared_norm(change)), box.volume))

        by_rank = self._runtime.ranks.gather(dict(self._parts))
        figures = {}
        for figure in sorted({figure for theirs in by_rank for figure, _ in theirs}):
            for block in ("", *self._blocks):
                parts = [part for theirs in by_rank for part in theirs.get((figure, block), ())]
                values, counts = np.reshape(parts, (-1, 2)).T
                if not counts.any():
                    continue
                value = values.max() if figure == "max_attention_logit" else values.sum() / counts.sum()
                name = f"{figure}/{block}" if block else figure
                figures[name] = math.sqrt(value) if figure.endswith("rms") else float(value)
        return figures

    def _weights(self) -> dict[TreePath, Tensor]:
        return {
            (name, key): weight
            for name, block in self._blocks.items()
            for key, weight in block.named_parameters()
        }

    def _own_parts(self, tensors: dict[TreePath, Tensor]) -> Iterator[tuple[TreePath, Box, Tensor]]:
        finish_pending_work(tensors.values())
        for path, boxes in assign_boxes(tensors, self._runtime.ranks).items():
            values = local_data(tensors[path])
            for box in boxes:
                yield path, box, values[box]


def named_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """`block.0` and so on, or `encoder.0` and `decoder.0`."""
    description = describe(model)
    if description.is_encoder_decoder:
        stacks = dict(zip(("encoder", "decoder"), map(list, description.block_lists), strict=False))
    else:
        stacks = {"block": [block for blocks in description.block_lists for block in blocks]}
    named = {f"{stack}.{index}": each for stack in stacks for index, each in enumerate(stacks[stack])}
    if not named:
        raise ConfigError(
            f"diagnostics_interval: {type(model).__name__} has no blocks to measure. Remove it."
        )
    return named
