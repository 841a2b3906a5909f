"""The only code that imports LLM Foundry, which takes seconds. Import its modules where they are needed."""

import importlib.metadata
import sys
from typing import Any


def is_loaded() -> bool:
    return sys.modules.get("llmfoundry") is not None


def may_have_plugin(registry: str, **selection: Any) -> bool:
    """Whether anything but Foundry itself could have put an entry in this registry."""
    return is_loaded() or bool(importlib.metadata.entry_points(group=f"llmfoundry_{registry}", **selection))


def is_instance(callback: object, class_name: str) -> bool:
    """Whether it is one of Foundry's callbacks of this class, without importing Foundry to ask."""
    return is_loaded() and isinstance(callback, getattr(sys.modules["llmfoundry.callbacks"], class_name))
