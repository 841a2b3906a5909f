"""How a TPU slice's chips are wired, and which of them the mesh should make neighbours."""

import math
from collections.abc import Sequence

from foundry_ext.errors import ConfigError

Coordinates = Sequence[int]

_PLANES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16")
_SHAPES = {"v4": _CUBES, "v5e": _PLANES, "v5p": _CUBES, "v6e": _PLANES}


def slice_shape(generation: str, chips: int) -> str:
    """Such as 2x4."""
    shapes = {math.prod(map(int, shape.split("x"))): shape for shape in _SHAPES[generation]}
    if chips not in shapes:
        sizes = ", ".join(map(str, shapes))
        raise ConfigError(f"--devices is {chips}, but a slice of {generation} has one of {sizes} chips.")
    return shapes[chips]


def device_order(chips: Sequence[tuple[int, Coordinates]], mesh_shape: Sequence[int]) -> list[int]:
    """The mesh's devices, as positions in `chips`, which holds each one's slice and coordinates.

    The last axis has the most traffic and gets the smallest blocks of chips. Slices are crossed last.
    """
    extents = [max(along) + 1 for along in zip(*(place for _, place in chips), strict=True)]
    blocks = []
    for size in reversed(mesh_shape[1:]):
        blocks.append(_compact_block(extents, size))
        extents = [extent // side for extent, side in zip(extents, blocks[-1], strict=True)]

    def key(index: int) -> list[int]:
        slice_index, place = chips[index]
        positions = []
        for block in (*blocks, extents):
            positions.append(_snake([at % side for at, side in zip(place, block, strict=True)], block))
            place = [at // side for at, side in zip(place, block, strict=True)]
        return [slice_index, *reversed(positions)]

    return sorted(range(len(chips)), key=key)


def _compact_block(extents: Sequence[int], size: int) -> list[int]:
    """The sides of a block that tiles `extents`, with as many of `size` chips as fit."""
    sides, factor = [1] * len(extents), 2
    while factor <= size:
        axes = [axis for axis, side in enumerate(sides) if extents[axis] % (side * factor) == 0]
        if size % factor or not axes:
            factor += 1
        else:
            sides[min(axes, key=sides.__getitem__)] *= factor
            size //= factor
    return sides


def _snake(place: Coordinates, block: Sequence[int]) -> int:
    """The position on a walk that steps only between neighbours. On two columns it closes into a ring."""
    position = 0
    for at, side in zip(place, block, strict=True):
        position = position * side + (side - 1 - at if position % 2 else at)
    return position
