"""The only code that imports LLM Foundry, which takes seconds. Import its modules where they are needed."""

import importlib.metadata
import importlib.util
import sys
from typing import Any

from foundry_ext.errors import ConfigError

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
