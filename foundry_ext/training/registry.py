"""Find the class that a config names: ours, else Composer's, and only then one that needs Foundry."""

from collections.abc import Callable
from typing import Any

from composer import algorithms, callbacks, loggers, optim

from foundry_ext import foundry
from foundry_ext.config.components import REGISTRIES
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.optim.build import OPTIMIZERS, SCHEDULERS

Constructor = Callable[..., Any]
OURS: dict[str, dict[str, Constructor]] = {"optimizer": OPTIMIZERS, "scheduler": SCHEDULERS}
# Under Foundry's names for them. A test compares this with its registries.
COMPOSERS: dict[str, dict[str, Constructor]] = {
    "scheduler": {
        "constant_with_warmup": optim.ConstantWithWarmupScheduler,
        "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
        "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
    },
    "algorithm": {"gradient_clipping": algorithms.GradientClipping},
    "callback": {
        "lr_monitor": callbacks.LRMonitor,
        "memory_monitor": callbacks.MemoryMonitor,
        "optimizer_monitor": callbacks.OptimizerMonitor,
        "runtime_estimator": callbacks.RuntimeEstimator,
        "speed_monitor": callbacks.SpeedMonitor,
    },
    "logger": {"tensorboard": loggers.TensorboardLogger, "wandb": loggers.WandBLogger},
}


def may_be_a_plugins(kind: str, name: str) -> bool:
    return any(foundry.may_have_plugin(registry, name=name) for registry in REGISTRIES[kind])


def find_without_foundry(kind: str, name: str) -> Constructor | None:
    """A plugin may replace one of Composer's classes in Foundry's registry, but not one of ours."""
    if ours := OURS.get(kind, {}).get(name):
        return ours
    return None if may_be_a_plugins(kind, name) else COMPOSERS.get(kind, {}).get(name)


def find(kind: str, name: str) -> Constructor | None:
    if constructor := find_without_foundry(kind, name):
        return constructor
    from foundry_ext.foundry import optim, registry

    return (optim.OPTIMIZERS.get(name) if kind == "optimizer" else None) or registry.find(kind, name)


def names(kind: str) -> set[str]:
    from foundry_ext.foundry import registry

    return {*OURS.get(kind, ()), *registry.names(kind)}


def require(kind: str, name: Any) -> Constructor:
    if isinstance(name, str) and (constructor := find(kind, name)):
        return constructor
    known = sorted(names(kind))
    raise ConfigError(
        f"{kind}.name: there is no {kind} called {name!r}.{nearest_hint(name, known)} "
        f"Choose from {', '.join(known)}."
    )
