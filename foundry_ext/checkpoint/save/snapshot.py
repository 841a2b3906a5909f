"""Copy what a checkpoint holds out of a live run, so that training can go on while it is written."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from composer.core import State

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.fingerprints import WeightPrints, weight_prints
from foundry_ext.checkpoint.save.writer import Shard, StagingBuffers
from foundry_ext.checkpoint.state_tree import NotPlainData, TreePath, drop_matching, encode
from foundry_ext.parallel.ranks import Ranks


@dataclass(frozen=True)
class Snapshot:
    """One rank's copy of everything to be saved."""

    tree: dict[str, Any]
    shards: list[Shard]
    must_be_finite: list[Shard]
    assets: dict[str, bytes]


@dataclass
class SnapshotTaker:
    ranks: Ranks
    weights_only: bool
    adapter_only: bool  # leaves out the frozen weights of a model that has an adapter
    ignore_keys: list[str]

    def __post_init__(self) -> None:
        self._buffers = StagingBuffers()

    def prepare(
        self, state: State, data_fingerprint: str | None, legacy_config: dict[str, Any] | None
    ) -> None:
        """Gather what never changes. Done ahead, it spares the first save a longer stall than the others."""
        tensors = live_run.named_tensors(state.model)
        self._assets = live_run.model_assets(state.model) if self.ranks.is_first else {}
        self._trainable_only = self.adapter_only and live_run.has_adapter(state.model)
        base: WeightPrints = {}
        if self._trainable_only:
            frozen = {name: tensor for name, tensor in tensors.items() if _is_frozen(tensor)}
            base = weight_prints(frozen, self.ranks)
        self._constants = {
            "tied": live_run.tied_names(tensors, self.ranks),
            "data_fingerprint": data_fingerprint,
            "base_weights": base,
            **({} if legacy_config is None else {"legacy_config": legacy_config}),
        }

    def take(self, state: State, is_mid_step: bool = False) -> Snapshot:
        """Of the last finished step. The last snapshot's memory is reused, so it must be written by now."""
        tree = _collect(state, self.weights_only, self._trainable_only, is_mid_step)
        weights = list(tree["model"])
        if self.ignore_keys:
            unmatched = self.ranks.gather(drop_matching(tree, self.ignore_keys))  # differs between stages
            for glob in sorted(set(self.ignore_keys).intersection(*unmatched)):
                warnings.warn(f"save_ignore_keys: {glob} matches nothing.", stacklevel=2)
        tree["ignored_weights"] = {name: True for name in weights if name not in tree.get("model", {})}
        tensors: dict[TreePath, torch.Tensor] = {}
        encoded = encode({**tree, **self._constants}, (), tensors)
        shards = self._buffers.copy(tensors, self.ranks)
        # Buffers and callbacks may hold infinities on purpose.
        trained = [s for s in shards if s.path[0] == "optimizers" or tensors[s.path].requires_grad]
        return Snapshot(encoded, shards, trained, self._assets)

    def free_memory(self) -> None:
        self._buffers = StagingBuffers()


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad


def _may_change(name: str, tensor: torch.Tensor) -> bool:
    """A subclass's buffers, such as running means, change without a gradient."""
    return tensor.requires_grad or (name.startswith(live_run.ADDED) and not _is_frozen(tensor))


def _collect(state: State, weights_only: bool, trainable_only: bool, is_mid_step: bool) -> dict[str, Any]:
    """Shaped like Composer's `state`, so that ignore keys mean the same, with a tied weight held once."""
    aliases = live_run.names_by_tensor(live_run.named_tensors(state.model))
    names = {tensor: known[0] for tensor, known in aliases.items()}
    model = {
        name: tensor for tensor, name in names.items() if not trainable_only or _may_change(name, tensor)
    }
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
        "dataset_state": {"train": _dataset_position(state, is_mid_step)},
        "skipped_steps": getattr(state, "skipped_steps", 0),
        # Every generator is seeded anew at each step from this, the step's number and the rank.
        "rng": {"seed": state.rank_zero_seed},
    }


def _optimizer_state(optimizer: torch.optim.Optimizer, names: dict[torch.Tensor, str]) -> dict[str, Any]:
    groups = {}
    for group in optimizer.param_groups:
        if members := [names[parameter] for parameter in group["params"]]:
            # By first member and not by position, as each pipeline stage has groups of its own.
            plain = {key: own for key, own in group.items() if key != "params" and not _fault(own, key)}
            groups[members[0]] = {**plain, "params": members}
    slots = {names[parameter]: dict(own) for parameter, own in optimizer.state.items() if own}
    return {"state": _if_plain(type(optimizer).__qualname__, slots), "param_groups": groups}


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


def _dataset_position(state: State, is_mid_step: bool) -> Any:
    """Only a streaming dataset has one. Other loaders are positioned from the timestamp."""
    dataset: Any = getattr(live_run.train_loader(state), "dataset", None)
    if not hasattr(dataset, "state_dict"):
        return None
    position = dataset.state_dict(int(state.timestamp.sample_in_epoch), True)
    between_epochs = state.previous_timestamp is not None and int(state.timestamp.batch_in_epoch) == 0
    if between_epochs and not is_mid_step and isinstance(position, dict) and "epoch" in position:
        # It reports the start of the epoch that has just ended, and a resumed run would repeat that.
        position["epoch"] += 1
    return position
