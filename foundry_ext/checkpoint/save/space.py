"""Whether a checkpoint fits on its disk. `check` and `train` both ask."""

import shutil
from pathlib import Path

from composer.core import State
from composer.utils import dist

from foundry_ext import quantities
from foundry_ext.checkpoint import live_run
from foundry_ext.checkpoint.save.snapshot import saves_adapter_only
from foundry_ext.checkpoint.storage.catalog import save_location
from foundry_ext.config import RunConfig
from foundry_ext.errors import CheckpointError
from foundry_ext.optim.base import state_bytes
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.storage import is_remote


def disk_share(config: RunConfig, run_dir: Path, size: int, hosts: int) -> tuple[Path, int]:
    """The existing folder under which this host writes a checkpoint of `size` bytes, and how many of them."""
    location = save_location(dict(config), run_dir)
    folder = Path(location).expanduser()
    if is_remote(location):  # Each host holds its own part until that is uploaded.
        folder, size = run_dir, size // hosts
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()), size


def check_space(config: RunConfig, run_dir: Path, state: State, ranks: Ranks) -> None:
    """Refuse a run whose first save would fail."""
    moments = {weight: size for each in state.optimizers for weight, size in state_bytes(each).items()}
    adapter_only = saves_adapter_only(config) and live_run.has_adapter(state.model)
    sizes = {}  # by name, since pipeline stages hold different weights
    for tensor, names in live_run.names_by_tensor(live_run.named_tensors(state.model)).items():
        if tensor.requires_grad or not adapter_only:
            optimizer = 0 if config.save_weights_only else moments.get(tensor, 0)
            sizes[names[0]] = tensor.numel() * tensor.element_size() + optimizer
    for theirs in ranks.gather(sizes):
        sizes = sizes | theirs

    def compare() -> None:
        hosts = max(dist.get_world_size() // dist.get_local_world_size(), 1)
        folder, size = disk_share(config, run_dir, sum(sizes.values()), hosts)
        free = shutil.disk_usage(folder).free
        if 0 < free < size:  # Some network file systems report no size at all.
            raise CheckpointError(
                f"A checkpoint takes {quantities.memory(size)}, and {folder} has {quantities.memory(free)} "
                "free. Free some space, or choose another save_folder or run_dir."
            )

    ranks.on_first(compare)
