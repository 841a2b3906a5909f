"""Bound a config's size. Aliases and `${...}` let a few lines stand for billions of values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from foundry_ext.config.keys import Key
from foundry_ext.config.problems import Problems

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 40
MAX_REFERENCES = 100  # in one value
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Check that no block holds itself."
TOO_LARGE = (
    f"with aliases and ${{...}} expanded, the config passes the limit of {MAX_VALUES:,} values or "
    f"{MAX_FILE_BYTES:,} characters. Use fewer."
)


@dataclass
class Budget:
    """Counts values as they are made, and stops at the first one past a limit."""

    problems: Problems
    values: int = 0
    characters: int = 0

    def spend(self, key: Key, value: object = None) -> None:
        self.values += 1
        self.characters += len(value) if isinstance(value, str | bytes) else 0
        if len(key) > MAX_DEPTH:
            raise self.problems.error(key[:3], TOO_DEEP)
        if self.values > MAX_VALUES or self.characters > MAX_FILE_BYTES:
            raise self.problems.error(key[:3], TOO_LARGE)


def bounded_copy(value: object, budget: Budget, key: Key = ()) -> Any:
    """A copy made of dicts and lists, in which no two keys share a block. `${...}` is left as it is."""
    budget.spend(key, value)
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping):
        return {name: bounded_copy(child, budget, (*key, name)) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [bounded_copy(child, budget, (*key, index)) for index, child in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
