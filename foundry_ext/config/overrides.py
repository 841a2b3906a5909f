"""Apply the command line's `dotted.key=value` overrides.

`OmegaConf.update` would follow `eval_loader: ${train_loader}` and change the training loader too.
"""

import re
from collections.abc import Sequence
from typing import Any

from foundry_ext.config.keys import Block, Key, dotted, look_up, split_key, walk
from foundry_ext.config.limits import Budget, bounded_copy
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.reading import read_value
from foundry_ext.errors import ConfigError, nearest_hint


def apply_overrides(values: Block, overrides: Sequence[str], problems: Problems) -> None:
    """Change `values` in place. As in Foundry, a mapping merges into the one it meets."""
    declared = set(values["variables"]) if isinstance(values.get("variables"), dict) else set()
    budget = Budget(Problems())

    def assign(parent: Any, key: Key, rest: Key, value: object) -> None:
        """Set `rest` below `key`, whose last name is in `parent`."""
        budget.spend(key)
        name = key[-1]
        if isinstance(parent, list) and not (isinstance(name, int) and name < len(parent)):
            raise ConfigError(f"{dotted(key[:-1])} is a list of {len(parent)}; number its items from 0.")
        current = look_up(parent, (name,))
        reference = isinstance(current, str) and re.fullmatch(r"\$\{([\w.\-]+)\}", current)
        if reference and (rest or isinstance(value, dict)):
            current = parent[name] = bounded_copy(look_up(values, split_key(reference[1])), budget, key)
        if rest:
            if not isinstance(current, dict | list):
                parent[name] = {}
                problems.origins.overridden.add(key)
            assign(parent[name], (*key, rest[0]), rest[1:], value)
        elif isinstance(value, dict) and isinstance(current, dict):
            for inner_name, inner_value in value.items():
                assign(current, (*key, inner_name), (), inner_value)
        else:
            parent[name] = bounded_copy(value, budget, key)
            problems.origins.numerals.pop(key, None)
            problems.origins.overridden.add(key)

    for number, override in enumerate(overrides, start=1):
        name, equals, text = override.partition("=")
        key = split_key(name.strip())
        try:
            if not equals or not key:
                key = (f"override {number}",)  # its text may be a secret that lost its key
                raise ConfigError("write an override as dotted.key=value, with no spaces round the `=`.")
            in_value = Problems(Origins(file="the value"))
            assign(values, key[:1], key[1:], read_value(text, in_value))
            in_value.raise_if_any()
            numerals = problems.origins.numerals
            numerals.update({(*key, *inner): typed for inner, typed in in_value.origins.numerals.items()})
        except ConfigError as error:
            problems.origins.overridden.add(key)
            problems.add(key, str(error))

    # `variables` takes any name, so a misspelt override of one would otherwise do nothing.
    if isinstance(values.get("variables"), dict):
        texts = (text for _, text in walk(values) if isinstance(text, str))
        references = "\n".join(text.partition("${")[2] for text in texts)
        for name in values["variables"]:
            if name not in declared and not re.search(rf"\b{re.escape(str(name))}\b", references):
                hint = nearest_hint(name, map(str, declared))
                problems.add(
                    ("variables", name), f"the file has no such variable, and nothing uses it.{hint}"
                )
