"""Checkpoints of a few numbers, written by the product's own saver."""

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from foundry_ext.checkpoint.load.migrations import open_checkpoint
from foundry_ext.checkpoint.load.reader import read_box
from foundry_ext.checkpoint.save.saver import BackgroundSaver
from foundry_ext.checkpoint.save.snapshot import Snapshot
from foundry_ext.checkpoint.save.writer import stage
from foundry_ext.checkpoint.state_tree import encode
from foundry_ext.checkpoint.storage.catalog import locate
from foundry_ext.checkpoint.storage.folder import LocalFolder
from foundry_ext.checkpoint.storage.manifest import Manifest
from foundry_ext.checkpoint.storage.stores import Store
from foundry_ext.config import RunConfig
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.training.run import train
from tests.support.runs import read_metrics


def local_folder(root, name=None, keep=-1, overwrite=False):
    settings = {"save_filename": name, "save_num_checkpoints_to_keep": keep, "save_overwrite": overwrite}
    return LocalFolder(Store(root, None), RunConfig.model_construct(**settings), root)


def save_step(root, step, *, name=None, run_id="run", model=None, assets=None, folder=None, **settings):
    """Save a model whose one weight is filled with `step`, and return where it went."""
    name = name or f"ba{step}"
    folder = folder or local_folder(root, name, **settings)
    tensors = {}
    tree = encode(
        {"model": model or {"w": torch.full((3, 4), float(step))}, "tied": [], "ignored_weights": {}},
        (),
        tensors,
    )
    shards = stage(tensors, {}, Ranks())
    sequence = 1 + max((each.sequence for each in folder.catalog().manifests.values()), default=0)
    manifest = Manifest(name, run_id, sequence, step, True, {"model": {}}, {})
    saver = BackgroundSaver(folder)
    saver.start(Snapshot(tree, shards, shards, assets or {}), manifest)
    saver.wait()
    return saver.last_uri


def opened(location):
    return open_checkpoint(locate(str(location), None, Ranks()))


def step_at(location):
    """The step whose weights `location` yields."""
    return int(read_box(opened(location).state["model"]["w"])[0, 0])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Payload:
    """Unpickling this makes the folder `path`, which shows that a file's code has run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        import os

        return os.mkdir, (self.path,)


def curve(run_dir):
    """metrics.jsonl without its timings."""
    return [{k: v for k, v in record.items() if k != "step_seconds"} for record in read_metrics(run_dir)]


def exit_code(config):
    """Train in this process, and return what it would exit with."""
    try:
        train(config)
    except SystemExit as stop:
        return stop.code
    return 0


def exit_codes(configs):
    return [exit_code(config) for config in configs]


def saved_tensors(location):
    """Every weight and optimizer tensor of a checkpoint, by path."""
    state = opened(location).state
    leaves, _ = tree_flatten_with_path({key: state[key] for key in ("model", "optimizers")})
    return {keystr(path): read_box(leaf) for path, leaf in leaves if hasattr(leaf, "shape")}
