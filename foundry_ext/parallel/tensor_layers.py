"""Layers that hold one tensor rank's part of a weight as a DTensor, and compute on the local part.

torch's ColwiseParallel and RowwiseParallel assume even splits, and spend an all-reduce on every
projection. These take any size, and leave the communication of linear layers to their caller.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from foundry_ext.optim.shards import local
from foundry_ext.parallel import collectives
from foundry_ext.parallel.collectives import to_compute_type


def _mesh_of(parameter: Tensor) -> DeviceMesh:
    return cast(DTensor, parameter).device_mesh


def part_of(size: int, mesh: DeviceMesh) -> tuple[int, int]:
    """The start and length of this rank's part of a dimension, as DTensor's Shard cuts it."""
    longest = -(-size // mesh.size())
    start = min(longest * mesh.get_local_rank(), size)
    return start, min(longest, size - start)


def split_parameter(parameter: Tensor, dim: int, mesh: DeviceMesh) -> nn.Parameter:
    """This rank's part of a parameter that all ranks hold, in storage of its own."""
    part = parameter.detach().narrow(dim, *part_of(parameter.shape[dim], mesh))
    part = part.clone(memory_format=torch.contiguous_format)
    whole = DTensor.from_local(part, mesh, [Shard(dim)], shape=parameter.shape, stride=parameter.stride())
    return nn.Parameter(whole, requires_grad=parameter.requires_grad)


def compute_as(module: nn.Module, layer: type[nn.Module]) -> None:
    """Put `layer` between the module's class and torch's, so that a subclass's own forward still runs."""
    own = type(module)
    module.__class__ = layer if issubclass(layer, own) else type(own.__name__, (own, layer), {})


class ColumnLinear(nn.Linear):
    """Gives this rank's output features."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, local(self.weight), local(self.bias))


class RowLinear(nn.Linear):
    """Takes this rank's input features, and gives its term of the sum."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias / _mesh_of(self.weight).size()
        return functional.linear(input, local(self.weight), bias)


class ColumnEmbedding(nn.Embedding):
    """Gives this rank's columns of each row, such as its heads' position bias."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, local(self.weight), self.padding_idx)


class VocabularyEmbedding(nn.Embedding):
    """Holds some of the tokens' rows, and gives every token's vector on every rank."""

    def forward(self, input: Tensor) -> Tensor:
        mesh = _mesh_of(self.weight)
        start, length = part_of(self.num_embeddings, mesh)
        # An id outside the whole vocabulary stays out of range, so that it fails as on one device.
        below, above = input < start, input >= start + length
        elsewhere = (below & (input >= 0)) | (above & (input < self.num_embeddings))
        padding = self.padding_idx
        padding = padding - start if padding is not None and start <= padding < start + length else None
        vectors = functional.embedding((input - start).masked_fill(elsewhere, 0), local(self.weight), padding)
        own = to_compute_type(vectors.masked_fill(elsewhere.unsqueeze(-1), 0))
        return collectives.reduce_from_ranks(own, mesh.get_group()).to(vectors.dtype)


class VocabularyHead(nn.Linear):
    """Holds some of the tokens' rows, and gives all logits on every rank. The fused loss never calls it."""

    def forward(self, input: Tensor) -> Tensor:
        mesh = _mesh_of(self.weight)
        start, length = part_of(self.out_features, mesh)
        input = collectives.copy_to_ranks(to_compute_type(input), mesh.get_group())
        logits = functional.linear(input, local(self.weight), local(self.bias))
        padded = functional.pad(logits, (start, self.out_features - start - length))
        return collectives.reduce_from_ranks(padded, mesh.get_group())
