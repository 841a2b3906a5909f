"""Find values in nested dicts and lists by their keys, such as ("optimizer", "betas", 1)."""

import re
from collections.abc import Iterator
from typing import Any

Key = tuple[str | int, ...]
Block = dict[str, Any]  # a YAML mapping, whose values no schema has typed


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def split_key(text: str) -> Key:
    """`a.b[0].c` or `a.b.0.c` as a key."""
    return tuple(int(part) if part.isdecimal() else part for part in re.split(r"[.\[\]]", text) if part)


def walk(value: object, key: Key = ()) -> Iterator[tuple[Key, object]]:
    """The value itself and every value below it, each with its key."""
    yield key, value
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(child, (*key, name))


def look_up(values: Any, key: Key, default: object = None) -> Any:
    for name in key:
        in_list = isinstance(values, list | tuple) and isinstance(name, int) and name < len(values)
        if not in_list and not (isinstance(values, dict) and name in values):
            return default
        values = values[name]
    return values


def put(values: object, key: Key, value: object) -> None:
    look_up(values, key[:-1])[key[-1]] = value
