"""The only code that imports LLM Foundry, which takes seconds. Import its modules where they are needed."""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from foundry_ext.errors import ConfigError

if TYPE_CHECKING:
    from torchmetrics import Metric

INSTALL_COMMAND = "python -m foundry_ext.install foundry"


def is_installed() -> bool:
    return is_loaded() or ("llmfoundry" not in sys.modules and bool(importlib.util.find_spec("llmfoundry")))


def require(what: str) -> None:
    """Refuse `what`, a setting that needs Foundry, where Foundry is missing."""
    if not is_installed():
        raise ConfigError(f"{what} needs LLM Foundry, which isn't installed. Add it with: {INSTALL_COMMAND}")


def is_loaded() -> bool:
    return sys.modules.get("llmfoundry") is not None


def may_have_plugin(registry: str, **selection: Any) -> bool:
    """Whether anything but Foundry itself could have put an entry in this registry."""
    return is_loaded() or bool(importlib.metadata.entry_points(group=f"llmfoundry_{registry}", **selection))


def is_instance(callback: object, class_name: str) -> bool:
    """Whether it is one of Foundry's callbacks of this class, without importing Foundry to ask."""
    return is_loaded() and isinstance(callback, getattr(sys.modules["llmfoundry.callbacks"], class_name))


def build_metrics(names: Sequence[str]) -> "list[Metric]":
    """The metrics with these names in Foundry's registry."""
    require(f"The metric '{names[0]}'")
    from foundry_ext.foundry import registry

    return registry.build_metrics(names)
