"""Put an opened checkpoint into a live run, whatever layout either has."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from composer import Trainer
from composer.core import State
from composer.loggers import Logger
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.live_run import find_name, names_by_tensor
from foundry_ext.checkpoint.load.reader import SavedState, StoredTensor, read_box
from foundry_ext.checkpoint.load.start import Start
from foundry_ext.checkpoint.state_tree import is_matched
from foundry_ext.config import RunConfig
from foundry_ext.errors import CheckpointError
from foundry_ext.optim.base import HostCountedOptimizer
from foundry_ext.parallel.local_shards import fill, finish_pending_work
from foundry_ext.parallel.ranks import Ranks

Ties = list[list[str]]
ShardState = Callable[[torch.optim.Optimizer], None]


class Unrestorable(CheckpointError):
    """Some state can't be loaded, and the config doesn't ask to leave it out.

    Args:
        reason: What is wrong, as a clause.
        globs: What `load_ignore_keys` needs in order to go on without it.
    """

    def __init__(self, reason: str, globs: list[str]) -> None:
        super().__init__(reason, globs)
        self.reason, self.globs = reason, globs

    def __str__(self) -> str:
        return (
            f"The checkpoint can't be loaded whole, because {self.reason}. To go on without that state, add "
            f"{', '.join(self.globs)} to load_ignore_keys. To start at step 0, set load_weights_only: true."
        )


def forget_progress(state: State) -> None:
    """Prepare a run that has trained to load an earlier step, as a new process would."""
    state.previous_timestamp = None
    for optimizer in state.optimizers:
        optimizer.zero_grad(set_to_none=True)
        optimizer.state.clear()
    loader = live_run.train_loader(state)
    if isinstance(loader, DataLoader):
        loader._iterator = None  # ends persistent workers
        if hasattr(loader.dataset, "next_epoch"):  # A streaming dataset ignores a position in a past epoch.
            loader.dataset.next_epoch = 0


def restore(start: Start, trainer: Trainer, config: RunConfig, ranks: Ranks, shard_state: ShardState) -> None:
    """Load `start.saved` on every rank. `shard_state` lays the optimizer's new tensors out on the devices."""
    saved, state = start.saved, trainer.state
    assert saved is not None
    if start.continues or not config.load_weights_only:
        # load_ignore_keys is for load_path, and says nothing about the run's own checkpoints.
        unloaded = [] if start.continues else config.load_ignore_keys or []
        _check_parts(saved, state.optimizers[0], [*(config.save_ignore_keys or []), *unloaded])
    live = live_run.named_tensors(state.model)
    ties = live_run.tied_names(live, ranks)
    # A checkpoint of a LoRA run may hold only the adapter, and any may lack a subclass's frozen teacher.
    # The model has already loaded those.
    adapted = live_run.has_adapter(state.model)
    frozen = {
        name
        for name, tensor in live.items()
        if (adapted or name.startswith(live_run.ADDED)) and not tensor.requires_grad
    }
    _check_weights(saved, live, ties, ranks, config.load_strict_model_weights, start.ignored_weights | frozen)

    def load() -> None:
        weights = saved.state.get("model", {})
        names = {tensor: find_name(own, ties, weights) for tensor, own in names_by_tensor(live).items()}
        _fill({tensor: weights[name] for tensor, name in names.items() if name is not None})
        _restore_optimizer(saved, state.optimizers[0], live, ties, shard_state)
        _restore_progress(saved, state, trainer.logger)

    ranks.each(load)
    state.load_path = saved.uri


def _check_parts(saved: SavedState, optimizer: torch.optim.Optimizer, left_out: list[str]) -> None:
    """Refuse a checkpoint that lacks the optimizer's state or a callback's, unless `left_out` names it."""
    name, stored = type(optimizer).__qualname__, saved.state.get("optimizers", {})
    if name not in stored and not is_matched(f"state/optimizers/{name}", left_out):
        found = f"the state of {first_few(stored)}" if stored else "no optimizer's state"
        raise Unrestorable(f"it has {found}, and the run has {name}", ["state/optimizers"])
    if parts := [part for part in saved.state.get("unstorable", []) if not is_matched(part, left_out)]:
        raise Unrestorable(f"{first_few(parts)} could not be saved", parts)


def _check_weights(
    saved: SavedState,
    live: dict[str, torch.Tensor],
    ties: Ties,
    ranks: Ranks,
    strict: bool,
    optional: Collection[str],
) -> None:
    """Refuse, on every rank, weights that don't fit the model. Those in `optional` may be absent."""
    weights = saved.state.get("model", {})
    missing, misshapen = [], []
    for tensor, names in names_by_tensor(live).items():
        if (name := find_name(names, ties, weights)) is None:
            if set(names).isdisjoint(optional):
                missing.append(names[0])
        elif weights[name].shape != tensor.shape:
            misshapen.append(f"{name} is {list(weights[name].shape)} there and {list(tensor.shape)} here")
    reports = ranks.gather((list(live), missing, misshapen))
    known, missing, misshapen = (list(chain(*parts)) for parts in zip(*reports, strict=True))
    if misshapen:
        raise CheckpointError(
            f"{saved.uri} is of another model: {first_few(misshapen)}. Use the same model settings, or "
            "leave those weights out with load_ignore_keys, as in ['state/model/*lm_head*']."
        )
    unexpected = sorted(set(weights) - set(known).union(*ties))
    unexpected = [name for name in unexpected if not name.startswith(live_run.ADDED)]
    faults = []
    if missing:
        faults.append(f"lacks {first_few(missing)}")
    if unexpected:
        faults.append(f"has {first_few(unexpected)}, which the model doesn't")
    message = f"{saved.uri} {' and '.join(faults)}."
    if faults and strict:
        raise CheckpointError(f"{message} To load the rest, set load_strict_model_weights: false.")
    if faults:
        warnings.warn(message, stacklevel=2)


def _fill(sources: dict[torch.Tensor, StoredTensor | torch.Tensor]) -> None:
    finish_pending_work(sources)
    for tensor, source in sources.items():
        fill(tensor, partial(read_box, source))
    finish_pending_work(sources)


def _restore_optimizer(
    saved: SavedState,
    optimizer: torch.optim.Optimizer,
    live: dict[str, torch.Tensor],
    ties: Ties,
    shard_state: ShardState,
) -> None:
    """The config's settings stay; the moments, the step counts and the schedule's progress are loaded."""
    own = saved.state.get("optimizers", {}).get(type(optimizer).__qualname__, {})
    names = names_by_tensor(live)
    slots, weights = own.get("state", {}), saved.state.get("model", {})
    groups = {
        name: group for group in own.get("param_groups", {}).values() for name in group.get("params", [])
    }
    to_fill, unfit = [], []
    for group in optimizer.param_groups:
        members = [name for parameter in group["params"] for name in names[parameter]]
        if "timestamp" in saved.state:
            _restore_group(group, groups.get(find_name(members, ties, groups) or ""), saved)
        for parameter in group["params"]:
            name = find_name(names[parameter], ties, slots)
            # A weight that wasn't loaded is new, and the old one's moments would mislead.
            if name is not None and slots[name] and (not weights or find_name([name], ties, weights)):
                own_slots = _allocate(optimizer, parameter, group, slots[name])
                to_fill += [(parameter, slot, slots[name][slot]) for slot in own_slots]
                if not _fits(slots[name], optimizer.state[parameter]):
                    unfit.append(name)
    if unfit:
        globs = [f"state/optimizers/*/state/{re.sub(r'[.][0-9]+[.]', '.*.', name)}" for name in unfit]
        reason = f"{type(optimizer).__qualname__} now keeps another kind of state for {first_few(unfit)}"
        raise Unrestorable(reason, list(dict.fromkeys(globs)))
    shard_state(optimizer)
    _fill({optimizer.state[parameter][slot]: source for parameter, slot, source in to_fill})


def _fits(saved: dict[str, Any], state: dict[str, Any]) -> bool:
    """Whether the saved slots fill a parameter's state. Some settings, and corrections, change its slots."""
    tensors = [slot for slot, each in state.items() if isinstance(each, torch.Tensor) and slot != "step"]
    return all(slot in saved and saved[slot].shape == state[slot].shape for slot in tensors)


def _restore_progress(saved: SavedState, state: State, logger: Logger) -> None:
    """Time, data position, and the state of schedulers, algorithms and callbacks."""
    if timestamp := saved.state.get("timestamp", {}).get("Timestamp"):
        state.timestamp = state.timestamp.copy()
        state.timestamp.load_state_dict({**state.timestamp.state_dict(), **timestamp})
        state.skipped_steps = saved.state.get("skipped_steps", 0)
        for scheduler in state.schedulers:
            counts = saved.state.get("schedulers", {}).get(type(scheduler).__qualname__, {})
            # Only the counters: the rest is per parameter group, and groups differ between layouts.
            vars(scheduler).update(
                {key: counts[key] for key in ("last_epoch", "_step_count") if key in counts}
            )

    dataset: Any = getattr(live_run.train_loader(state), "dataset", None)
    position = saved.state.get("dataset_state", {}).get("train")
    if position and hasattr(dataset, "load_state_dict"):
        dataset.load_state_dict(_in_memory(position))
        state.dataset_resumption["train"] = True

    for kind, components in live_run.components(state).items():
        for name, component in components.items():
            if not (own := saved.state.get(kind, {}).get(name)):
                continue
            values = _in_memory(own)
            try:
                component.load_state_dict(values)
            except Exception as error:  # A plugin's code may raise anything.
                reason = f"{name} failed to load its state ({type(error).__name__}: {error})"
                raise Unrestorable(reason, [f"state/{kind}/{name}"]) from error
            if kind == "callbacks":
                component.after_load(state, logger)  # Composer fired this event before the state was loaded.


def _restore_group(group: dict[str, Any], old: dict[str, Any] | None, saved: SavedState) -> None:
    if old is None:  # Every group follows the one schedule, so any other tells how far along it is.
        others = saved.state.get("optimizers", {}).values()
        groups = [each for other in others for each in other.get("param_groups", {}).values()]
        old = {key: value for key, value in (groups or [{}])[0].items() if key in ("lr", "initial_lr")}
    old = _in_memory(old)
    if "lr" in old and old.get("initial_lr") == group.get("initial_lr"):
        group["lr"] = old["lr"]
    elif "lr" in old and old.get("initial_lr") and "initial_lr" in group:
        group["lr"] = group["initial_lr"] * old["lr"] / old["initial_lr"]
    for key, value in old.items():  # Some optimizers add running values to their groups.
        group.setdefault(key, value)


def _allocate(
    optimizer: torch.optim.Optimizer, parameter: torch.Tensor, group: dict[str, Any], slots: dict[str, Any]
) -> list[str]:
    """Make a parameter's state, and return the slots that are still to be read into it."""
    state = optimizer.initial_state(parameter, group) if isinstance(optimizer, HostCountedOptimizer) else {}
    optimizer.state[parameter], unread = state, []
    for slot, value in slots.items():
        is_tensor = isinstance(value, StoredTensor | torch.Tensor)
        if is_tensor and slot != "step" and (slot in state or value.shape == parameter.shape):
            if slot not in state:
                state[slot] = torch.zeros_like(parameter, dtype=value.dtype)
            unread.append(slot)
        elif is_tensor and (slot != "step" or group.get("fused") or group.get("capturable")):
            state[slot] = read_box(value).to(parameter.device)
        else:
            state[slot] = _in_memory(value)
    return unread


def _in_memory(tree: Any) -> Any:
    return tree_map_only((StoredTensor, torch.Tensor), read_box, tree)


def first_few(items: Iterable[str]) -> str:
    items = list(dict.fromkeys(items))
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")
