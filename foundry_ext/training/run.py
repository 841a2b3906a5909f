"""`train`, the way in for the command line and for Python."""

import contextlib
import gc
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from foundry_ext.config import RunConfig, parse_config
from foundry_ext.parallel.xla import prepare_pjrt_device

if TYPE_CHECKING:
    from foundry_ext.training.trainer import RuntimeTrainer


def train(config: RunConfig | Mapping[str, Any]) -> "RuntimeTrainer":
    """Start the run that `config` describes, or continue it, and return its Trainer."""
    checked = parse_config(config)

    # Imported only now, so that a mistake is reported at once and the libraries see their environment.
    with importing_libraries(checked):
        from foundry_ext.training.fit import fit

    return fit(checked)


def importing_libraries(config: RunConfig | None = None) -> contextlib.AbstractContextManager[None]:
    """Surrounds the first import of torch and Composer. A command that has no config gets the defaults."""
    _set_library_environment(config or RunConfig.model_construct())
    return _collector_paused()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The libraries' imports make a million lasting objects, which the collector would scan over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # together these move them to the oldest generation, with no scan
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _set_library_environment(config: RunConfig) -> None:
    prepare_pjrt_device(config.device)
    if config.compile_config is None:
        # Importing Foundry otherwise starts a pool of compiler processes, each of which imports torch.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    allocator = ["expandable_segments:True"] if config.expandable_segments else []
    if config.max_split_size_mb is not None:
        allocator.append(f"max_split_size_mb:{config.max_split_size_mb}")
    asked_for = {"expandable_segments", "max_split_size_mb"} & config.model_fields_set
    # torch 2.9's CUDA allocator reads only the older name, and torch warns unless the newer one is set too.
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    users_own = os.environ.get(names[0]) or os.environ.get(names[1])
    if users_own and not (allocator and asked_for):
        allocator = [users_own]
    if allocator:
        os.environ.update(dict.fromkeys(names, ",".join(allocator)))
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch refuses cuBLAS without it
    if config.cuda_load_lazy:
        os.environ["CUDA_MODULE_LOADING"] = "LAZY"
