"""Bound a config's size. Aliases and `${...}` let a few lines stand for billions of values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import ListConfig, OmegaConf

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


def bounded_copy(value: object, budget: Budget, key: Key = (), resolve: bool = False) -> Any:
    """A copy made of dicts and lists, sharing no block. With `resolve`, OmegaConf evaluates its `${...}`."""
    budget.spend(key, value)
    if OmegaConf.is_config(value) and not resolve:
        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping):
        return {name: bounded_copy(value[name], budget, (*key, name), resolve) for name in value}
    if isinstance(value, list | tuple | ListConfig):
        return [bounded_copy(value[index], budget, (*key, index), resolve) for index in range(len(value))]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
