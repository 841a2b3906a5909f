"""Gather what a checkpoint holds from a live run. The tensors are still the run's own."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from composer.core import State

from foundry_ext.checkpoint.encoding import NotPlainData, encode
from foundry_ext.checkpoint.names import named_tensors, names_by_tensor


def collect(state: State, weights_only: bool, trainable_only: bool) -> dict[str, Any]:
    """Shaped like Composer's `state`, so that ignore keys mean the same, with a tied weight held once."""
    names = {tensor: known[0] for tensor, known in names_by_tensor(named_tensors(state.model)).items()}
    model = {name: tensor for tensor, name in names.items() if tensor.requires_grad or not trainable_only}
    if weights_only:
        return {"model": model}
    return {
        "model": model,
        "optimizers": {type(each).__qualname__: _optimizer_state(each, names) for each in state.optimizers},
        "schedulers": _states(state.schedulers),
        "algorithms": _states(state.algorithms),
        "callbacks": _states(state.callbacks),
        "scaler": _states([state.scaler] if state.scaler else []),
        "timestamp": {"Timestamp": state.timestamp.state_dict()},
        "dataset_state": {"train": _dataset_position(state)},
        "skipped_steps": getattr(state, "skipped_steps", 0),
        # Every generator is seeded anew at each step from this, the step's number and the rank.
        "rng": {"seed": state.rank_zero_seed},
    }


def train_loader(state: State) -> Any:
    """The training DataLoader, from inside torch_xla's prefetching wrapper if need be."""
    return getattr(state.train_dataloader, "_loader", state.train_dataloader)


def _optimizer_state(optimizer: torch.optim.Optimizer, names: dict[torch.Tensor, str]) -> dict[str, Any]:
    groups = {}
    for group in optimizer.param_groups:
        if members := [names[parameter] for parameter in group["params"]]:
            # By first member and not by position, as each pipeline stage has groups of its own.
            groups[members[0]] = {**_plain_items(group), "params": members}
    slots = {names[parameter]: dict(own) for parameter, own in optimizer.state.items() if own}
    return {"state": _if_plain(type(optimizer).__qualname__, slots), "param_groups": groups}


def _plain_items(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params" and _fault(value, key) is None}


def _states(owners: Iterable[Any]) -> dict[str, Any]:
    states = {type(owner).__qualname__: owner.state_dict() for owner in owners}
    return {name: own for name, own in states.items() if own and _if_plain(name, own)}


def _if_plain(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """One object that can't be stored must not cost the whole checkpoint."""
    if fault := _fault(state, name):
        warnings.warn(
            f"Checkpoints leave out the state of {name}, because {fault} and they hold no pickled objects. "
            "Keep that state in numbers, strings, lists, dicts and tensors.",
            stacklevel=2,
        )
        return {}
    return state


def _fault(value: Any, name: str) -> NotPlainData | None:
    try:
        encode(value, (name,), {})
    except NotPlainData as fault:
        return fault
    return None


def _dataset_position(state: State) -> Any:
    """Only a streaming dataset has one. Other loaders are positioned from the timestamp."""
    dataset: Any = getattr(train_loader(state), "dataset", None)
    if not hasattr(dataset, "state_dict"):
        return None
    position = dataset.state_dict(int(state.timestamp.sample_in_epoch), True)
    between_epochs = state.previous_timestamp is not None and int(state.timestamp.batch_in_epoch) == 0
    if between_epochs and isinstance(position, dict) and "epoch" in position:
        # It reports the start of the epoch that has just ended, and a resumed run would repeat that.
        position["epoch"] += 1
    return position
