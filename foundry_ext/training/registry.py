"""Find the class that a config names: ours, else Composer's, and only then one that needs Foundry."""

from collections.abc import Callable, Iterable
from typing import Any

from composer import algorithms, callbacks, loggers, optim

from foundry_ext import foundry
from foundry_ext.config.built_in import NAMES
from foundry_ext.config.components import REGISTRIES
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.optim.build import OPTIMIZERS, SCHEDULERS

Constructor = Callable[..., Any]
OURS: dict[str, dict[str, Constructor]] = {"optimizer": OPTIMIZERS, "scheduler": SCHEDULERS}
# Composer's classes, under Foundry's names for them. A test compares this with its registries.
COMPOSERS: dict[str, dict[str, Constructor]] = {
    "scheduler": {
        "constant_with_warmup": optim.ConstantWithWarmupScheduler,
        "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
        "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
    },
    "algorithm": {"gradient_clipping": algorithms.GradientClipping},
    "callback": {
        "early_stopper": callbacks.EarlyStopper,
        "generate_callback": callbacks.Generate,
        "lr_monitor": callbacks.LRMonitor,
        "memory_monitor": callbacks.MemoryMonitor,
        "memory_snapshot": callbacks.MemorySnapshot,
        "nan_monitor": callbacks.NaNMonitor,
        "oom_observer": callbacks.OOMObserver,
        "optimizer_monitor": callbacks.OptimizerMonitor,
        "runtime_estimator": callbacks.RuntimeEstimator,
        "speed_monitor": callbacks.SpeedMonitor,
        "system_metrics_monitor": callbacks.SystemMetricsMonitor,
    },
    "logger": {
        "in_memory_logger": loggers.InMemoryLogger,
        "inmemory": loggers.InMemoryLogger,
        "mlflow": loggers.MLFlowLogger,
        "tensorboard": loggers.TensorboardLogger,
        "wandb": loggers.WandBLogger,
    },
}


def plugin_may_register(kind: str, name: str) -> bool:
    """Whether a plugin could have put this name in Foundry's registry. Doesn't import Foundry."""
    registries = REGISTRIES[kind]
    return foundry.is_installed() and any(foundry.may_have_plugin(each, name=name) for each in registries)


def find_without_foundry(kind: str, name: str) -> Constructor | None:
    """A plugin may replace one of Composer's classes in Foundry's registry, but not one of ours."""
    if name in OURS.get(kind, {}):
        return OURS[kind][name]
    return None if plugin_may_register(kind, name) else COMPOSERS.get(kind, {}).get(name)


def find(kind: str, name: str) -> Constructor | None:
    constructor = find_without_foundry(kind, name)
    if constructor or not foundry.is_installed():
        return constructor
    from foundry_ext.foundry import optim, registry

    if kind == "optimizer" and name in optim.OPTIMIZERS:
        return optim.OPTIMIZERS[name]
    return registry.find(kind, name)


def require(kind: str, name: str, other_names: Iterable[str] = ()) -> Constructor:
    """The constructor, or an error with the nearest name (of `other_names` too) or the missing install."""
    constructor = find(kind, name) if isinstance(name, str) else None
    if constructor:
        return constructor
    known = {*OURS.get(kind, ()), *COMPOSERS.get(kind, ()), *other_names}
    if name in NAMES.get(kind, ()):
        foundry.require(f"the {kind} '{name}'")
    foundry.require(f"there is no {kind} called {name!r} here.{nearest_hint(name, known)} Any other {kind}")
    from foundry_ext.foundry import registry

    known |= registry.names(kind)
    raise ConfigError(
        f"there is no {kind} called {name!r}.{nearest_hint(name, known)} "
        f"Choose from {', '.join(sorted(known))}."
    )
