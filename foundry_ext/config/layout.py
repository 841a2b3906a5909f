"""How many devices each kind of parallelism gets, and whether that can work."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from foundry_ext.config.schema import ParallelismConfig
from foundry_ext.errors import ConfigError

REMAINING = -1

BATCH_AXES = ("replicate", "shard")  # the mesh axes that a batch is split over


@dataclass(frozen=True)
class Layout:
    """The size of each axis of the device mesh."""

    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def data_size(self) -> int:
        """How many different slices of a batch are worked on at once."""
        return self.replicate * self.shard

    @property
    def weight_shards(self) -> int:
        """How many parts FSDP2 cuts a weight into. Context ranks take one each, as data ranks do."""
        return self.shard * self.context

    @property
    def devices(self) -> int:
        return self.data_size * self.context * self.tensor * self.pipeline

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in asdict(self).items() if size > 1) or "one device"


def heads_per_context_rank(heads: int, key_heads: int, ranks: int) -> tuple[int, int]:
    """The query heads and key-value heads that each context rank attends with.

    A key-value head whose queries lie on several ranks is repeated on each.
    """
    own = math.ceil(heads / ranks)
    return own, own // math.gcd(own, heads // key_heads)


def resolve_layout(parallelism: ParallelismConfig, device_count: int) -> Layout:
    """Give the axis set to -1 the remaining devices, and refuse sizes that don't use exactly all of them."""
    sizes = {axis: getattr(parallelism, axis) for axis in asdict(Layout())}
    open_axes = [axis for axis, size in sizes.items() if size == REMAINING]
    if len(open_axes) > 1:
        raise ConfigError(
            f"Only one size under parallelism can be -1, but {' and '.join(open_axes)} are. "
            f"Set parallelism.{open_axes[-1]} to a number, such as 1."
        )

    fixed = {axis: size for axis, size in sizes.items() if size > 1}
    needed = math.prod(fixed.values())
    if open_axes and device_count % needed == 0:
        return Layout(**{**sizes, open_axes[0]: device_count // needed})
    if needed == device_count:
        return Layout(**sizes)

    asked = f"parallelism ({Layout(**fixed)})"
    products = _either(_divisors(device_count)) if open_axes else str(device_count)
    if needed > device_count:
        raise ConfigError(
            f"{asked} needs {needed} devices, but the run has {device_count}. Start it on {needed} "
            f"(`composer -n {needed} ...`), or choose sizes whose product is {products}."
        )
    remedy = "" if open_axes else ", or set parallelism.shard to -1 to use the remaining ones"
    raise ConfigError(
        f"{asked} doesn't fill the run's {device_count} devices. "
        f"Choose sizes whose product is {products}{remedy}."
    )


@dataclass(frozen=True)
class SplitLimits:
    """What decides how far tensor, pipeline and context parallelism can split a model."""

    name: str
    can_split: bool
    has_pipelining_fn: bool
    head_counts: Mapping[str, int]  # by config key, the numbers that tensor parallelism has to divide
    block_count: int
    refusals: Mapping[str, str] = field(default_factory=dict)  # by axis, why the model can't be split on it


def check_layout(
    layout: Layout, model: SplitLimits | None, global_batch_size: int, microbatch_size: int | str | None
) -> None:
    """Refuse a layout that doesn't fit the model or the batch, naming values that would work."""
    if model is not None:
        _check_model_splits(layout, model)
    if global_batch_size % layout.data_size:
        below = global_batch_size - global_batch_size % layout.data_size
        raise ConfigError(
            f"global_train_batch_size ({global_batch_size}) can't be split evenly between "
            f"{layout.data_size} data-parallel devices (replicate {layout.replicate} × shard {layout.shard})."
            f" Use {_either(size for size in (below, below + layout.data_size) if size)}."
        )
    stages, rows = layout.pipeline, global_batch_size // layout.data_size
    needs = f"parallelism.pipeline ({stages}) needs at least {stages} microbatches a step"
    if rows < stages:
        raise ConfigError(
            f"{needs}, but each pipeline gets a batch of {rows}. "
            f"Use a global_train_batch_size of at least {stages * layout.data_size}."
        )
    if isinstance(microbatch_size, int) and math.ceil(rows / microbatch_size) < stages:
        raise ConfigError(
            f"{needs}, but device_train_microbatch_size ({microbatch_size}) cuts a batch of {rows} into "
            f"{math.ceil(rows / microbatch_size)}. Use at most {rows // stages}."
        )


def _check_model_splits(layout: Layout, model: SplitLimits) -> None:
    head_counts, block_count = model.head_counts, model.block_count
    if layout.pipeline > 1 and not model.has_pipelining_fn:
        raise ConfigError(f"{model.name} has no pipelining_fn. Set parallelism.pipeline to 1.")
    if layout.tensor * layout.pipeline > 1 and not model.can_split:
        raise ConfigError(
            f"Tensor and pipeline parallelism need one of our wrappers with a plain linear head, which "
            f"this {model.name} lacks. Use parallelism.replicate or parallelism.shard."
        )
    for axis, size in asdict(layout).items():
        if size > 1 and axis in model.refusals:
            raise ConfigError(
                f"parallelism.{axis} doesn't work with this model: {model.refusals[axis]}. "
                "Use parallelism.replicate or parallelism.shard."
            )
    undivided = {key: count for key, count in head_counts.items() if count % layout.tensor}
    if undivided:
        counts = " or ".join(f"{key} ({count})" for key, count in undivided.items())
        raise ConfigError(
            f"parallelism.tensor ({layout.tensor}) doesn't divide the model's {counts}. "
            f"Use {_either(_divisors(math.gcd(*head_counts.values())))}."
        )
    if layout.pipeline > max(block_count, 1):
        raise ConfigError(
            f"parallelism.pipeline ({layout.pipeline}) is more than the model's {block_count} blocks, and "
            f"each stage needs one. Use at most {max(block_count, 1)}."
        )


def _divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def _either(values: Iterable[int]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
