"""What a run's `save_*` keys come to."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from composer.core import Timestamp
from composer.utils import format_name_with_dist, format_name_with_dist_and_time, partial_format

from foundry_ext.checkpoint.storage.folder import LocalFolder, RemoteFolder, Retention
from foundry_ext.checkpoint.storage.manifest import is_inside
from foundry_ext.checkpoint.storage.stores import LocalStore, RemoteStore, is_remote
from foundry_ext.config import RunConfig
from foundry_ext.errors import ConfigError

_ARCHIVES = (".tar", ".tgz", ".gz", ".bz2", ".lzma", ".lz4", ".xz", ".zst")


@dataclass(frozen=True)
class Settings:
    run_name: str
    folder: LocalFolder | RemoteFolder
    unsent: LocalFolder  # where a checkpoint waits until it has been uploaded
    scratch: Path  # for downloads
    pattern: str
    latest: str
    retention: Retention
    autoresume: bool

    @classmethod
    def of(cls, config: RunConfig, run_dir: Path) -> "Settings":
        run_name = config.run_name or run_dir.name
        pattern = _within_folder("save_filename", config.save_filename or "ep{epoch}-ba{batch}", run_name)
        if pattern.endswith(_ARCHIVES):
            warnings.warn(
                f"save_filename: a checkpoint is a folder, so {pattern} will not be compressed.", stacklevel=2
            )
        location = (
            expand(config.save_folder, run_name) if config.save_folder else str(run_dir / "checkpoints")
        )
        scratch = run_dir / ".downloads"
        depth = pattern.count("/") + 1
        return cls(
            run_name=run_name,
            folder=RemoteFolder(RemoteStore(location, scratch), depth)
            if is_remote(location)
            else LocalFolder(LocalStore(Path(location).expanduser()), depth),
            unsent=LocalFolder(LocalStore(run_dir / "unsent")),
            scratch=scratch,
            pattern=pattern,
            latest=_within_folder("save_latest_filename", config.save_latest_filename or "latest", run_name),
            retention=Retention(config.save_num_checkpoints_to_keep, config.save_overwrite),
            autoresume=_autoresume(config),
        )

    @property
    def saves(self) -> bool:
        """Keeping no checkpoints on the disk, with nowhere to upload them, means making none."""
        return self.retention.keep != 0 or isinstance(self.folder, RemoteFolder)

    def name_at(self, timestamp: Timestamp) -> str:
        return format_name_with_dist_and_time(self.pattern, self.run_name, timestamp)


def expand(text: str, run_name: str) -> str:
    """Fill in Composer's placeholders. All ranks share one checkpoint, so it is named as on the first."""
    return format_name_with_dist(partial_format(text, rank=0, local_rank=0, node_rank=0), run_name)


def _within_folder(key: str, name: str, run_name: str) -> str:
    name = Path(expand(name, run_name).lstrip("/")).as_posix()
    if name == "." or not is_inside(name):
        raise ConfigError(f"{key} must name something inside save_folder, but is {name!r}.")
    return name


def _autoresume(config: RunConfig) -> bool:
    if config.autoresume and config.save_weights_only:
        raise ConfigError(
            "autoresume needs the optimizer and the data position, which save_weights_only leaves out. "
            "Turn one of them off."
        )
    if config.autoresume is not None:
        return config.autoresume
    has_a_home = any((config.run_name, config.run_dir, config.save_folder))
    return has_a_home and not config.save_overwrite and not config.save_weights_only
