"""Copy what a checkpoint holds out of a live run, so that training can go on while it is written."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from composer.core import State

from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.fingerprints import weight_fingerprints
from foundry_ext.checkpoint.save.writer import Buffers, Shard, stage
from foundry_ext.checkpoint.state_tree import REVISION, NotPlainData, TreePath, drop_matching, encode
from foundry_ext.config import RunConfig
from foundry_ext.data.batches import SeekableLoader
from foundry_ext.errors import CheckpointError
from foundry_ext.parallel.ranks import Ranks


@dataclass(frozen=True)
class Snapshot:
    """One rank's copy of everything to be saved."""

    tree: dict[str, Any]
    shards: list[Shard]
    must_be_finite: list[Shard]
    assets: dict[str, bytes]
    refusal: CheckpointError | None = None  # set if some state that can't be stored is missing from it


def saves_adapter_only(config: RunConfig) -> bool:
    """Weights from load_path exist nowhere else that a resumed run would look."""
    return bool(config.model.options.should_save_peft_only and not config.load_path)


class SnapshotTaker:
    """Takes the snapshots of one run, as its `save_*` settings ask. Call `prepare` first."""

    def __init__(self, config: RunConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._ignore_keys = list(config.save_ignore_keys or [])
        self.buffers: Buffers = {}

    def prepare(self, state: State, data_fingerprint: str | None) -> None:
        """Gather what never changes, so that no save stalls for it, and refuse state that can't be stored."""
        tensors = live_run.named_tensors(state.model)
        self._assets = live_run.model_assets(state.model) if self._ranks.is_first else {}
        self._trainable_only = saves_adapter_only(self._config) and live_run.has_adapter(state.model)
        frozen = {name: tensor for name, tensor in tensors.items() if _is_frozen(tensor)}
        self._constants = {
            "revision": REVISION,
            "tied": live_run.tied_names(tensors, self._ranks),
            "data_fingerprint": data_fingerprint,
            "base_weights": weight_fingerprints(frozen, self._ranks) if self._trainable_only else {},
        }
        if isinstance(loader := live_run.train_loader(state), SeekableLoader):
            self._constants["phase_starts"] = loader.schedule.phase_starts
        if not self._config.save_weights_only:
            tree = _component_states(state)
            drop_matching(tree, self._ignore_keys)
            if faults := self._drop_unstorable(tree):
                raise _refusal(faults)

    def take(self, state: State, is_mid_step: bool = False) -> Snapshot:
        """Of the last finished step. The last snapshot's memory is reused, so it must be written by now."""
        tree = _collect(state, self._config.save_weights_only, self._trainable_only, is_mid_step)
        weights = list(tree["model"])
        if self._ignore_keys:
            unmatched = self._ranks.gather(drop_matching(tree, self._ignore_keys))  # differs between stages
            for glob in sorted(set(self._ignore_keys).intersection(*unmatched)):
                warnings.warn(f"save_ignore_keys: {glob} matches nothing.", stacklevel=2)
        faults = self._drop_unstorable(tree)
        tree["unstorable"] = sorted(faults)
        tree["ignored_weights"] = {name: True for name in weights if name not in tree.get("model", {})}
        tensors: dict[TreePath, torch.Tensor] = {}
        encoded = encode({**tree, **self._constants}, (), tensors)
        shards = stage(tensors, self.buffers, self._ranks)
        # Buffers and callbacks may hold infinities on purpose.
        trained = [s for s in shards if s.path[0] == "optimizers" or tensors[s.path].requires_grad]
        return Snapshot(encoded, shards, trained, self._assets, _refusal(faults) if faults else None)

    def _drop_unstorable(self, tree: dict[str, Any]) -> dict[str, str]:
        """Remove each component's state that only pickle could store on some rank. Returns why, by path."""
        faults = {}
        for kind in ("optimizers", "algorithms", "callbacks"):
            for name, own in tree.get(kind, {}).items():
                if fault := _fault(own, name):
                    faults[f"state/{kind}/{name}"] = fault
        for theirs in self._ranks.gather(faults):
            faults = faults | theirs
        drop_matching(tree, faults)
        return faults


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
        "schedulers": {type(each).__qualname__: _storable(each.state_dict()) for each in state.schedulers},
        **_component_states(state),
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
            groups[members[0]] = {**_storable({**group, "params": None}), "params": members}
    slots = {names[parameter]: dict(own) for parameter, own in optimizer.state.items() if own}
    return {"state": slots, "param_groups": groups}


def _component_states(state: State) -> dict[str, Any]:
    tree = {}
    for kind, components in live_run.components(state).items():
        states = {name: component.state_dict() for name, component in components.items()}
        tree[kind] = {name: own for name, own in states.items() if own}
    return tree


def _storable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without objects such as functions, which the config makes again."""
    return {key: value for key, value in settings.items() if not _fault(value, key)}


def _refusal(faults: dict[str, str]) -> CheckpointError:
    return CheckpointError(
        f"Checkpoints hold no pickled objects, and {'; '.join(faults.values())}. Keep that state in numbers, "
        f"strings, lists, dicts and tensors, or add {', '.join(faults)} to save_ignore_keys."
    )


def _fault(value: Any, name: str) -> str | None:
    """Why `value` can't be stored, if it can't."""
    try:
        encode(value, (name,), {})
    except NotPlainData as fault:
        return str(fault)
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
