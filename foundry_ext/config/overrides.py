"""Apply the command line's `dotted.key=value` arguments to a file's settings."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from foundry_ext.config.interpolation import look_up, split_key, walk
from foundry_ext.config.problems import Key, Problems, dotted
from foundry_ext.config.reading import read_value
from foundry_ext.errors import ConfigError, nearest_hint


def apply_overrides(values: dict[Any, Any], overrides: Sequence[str], problems: Problems) -> None:
    """Change `values` in place. As in Foundry, a mapping merges into the one it meets."""
    declared = list(values["variables"]) if isinstance(values.get("variables"), dict) else []
    for override in overrides:
        name, equals, text = override.partition("=")
        key = split_key(name.strip())
        try:
            if not equals or not key:
                raise ConfigError("write an override as dotted.key=value, with no spaces round the `=`.")
            _assign(values, key, read_value(text), problems)
        except ConfigError as error:
            problems.origins.overridden.add(key)
            problems.add(key, str(error))
    _refuse_unused_variables(values, declared, problems)


def _assign(values: dict[Any, Any], key: Key, value: Any, problems: Problems) -> None:
    parent: Any = values
    name: Any
    for depth, name in enumerate(key):
        if isinstance(parent, list) and not (isinstance(name, int) and name < len(parent)):
            raise ConfigError(f"{dotted(key[:depth])} is a list of {len(parent)}; number its items from 0.")
        current = parent[name] if isinstance(parent, list) else parent.get(name)
        is_last = depth == len(key) - 1
        if is_last and not isinstance(value, dict):
            break
        # The block may be `${another.block}`: change a copy, and leave the other alone.
        if isinstance(current, str) and (reference := re.fullmatch(r"\$\{([\w.\-]+)\}", current)):
            current = parent[name] = copy.deepcopy(look_up(values, split_key(reference[1])))
        if is_last and isinstance(current, dict):
            for inner_name, inner_value in value.items():
                _assign(values, (*key, inner_name), inner_value, problems)
            return
        if is_last:
            break
        if not isinstance(current, dict | list):
            parent[name] = {}
            problems.origins.overridden.add(key[: depth + 1])
        parent = parent[name]
    parent[key[-1]] = value
    problems.origins.lines = {
        other: line for other, line in problems.origins.lines.items() if other[: len(key)] != key
    }
    problems.origins.overridden.add(key)


def _refuse_unused_variables(values: dict[Any, Any], declared: list[Any], problems: Problems) -> None:
    """`variables` takes any name, so a misspelt override of one would otherwise do nothing."""
    if not isinstance(values.get("variables"), dict):
        return
    texts = [value for _, value in walk(values) if isinstance(value, str)]
    for name in values["variables"]:
        use = re.compile(rf"\$\{{.*\b{re.escape(str(name))}\b")
        if name not in declared and not any(use.search(text) for text in texts):
            hint = nearest_hint(name, map(str, declared))
            problems.add(("variables", name), f"the file has no such variable, and nothing uses it.{hint}")
