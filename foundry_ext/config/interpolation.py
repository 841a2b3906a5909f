"""Resolve `${...}` with OmegaConf, as Foundry does, but key by key so that every failure is reported."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from foundry_ext.config.problems import Key, Problems, dotted
from foundry_ext.config.reading import MAX_FILE_BYTES, MAX_VALUES
from foundry_ext.errors import nearest_hint

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w\-.\[\]]+)\s*\}")
_ABSENT = object()


def split_key(text: str) -> Key:
    """`a.b[0].c` or `a.b.0.c` as a key."""
    return tuple(int(part) if part.isdecimal() else part for part in re.split(r"[.\[\]]", text) if part)


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value below `value` and the value itself, each with its key."""
    yield key, value
    for name, child in _children(value):
        yield from walk(child, (*key, name))


def look_up(values: Any, key: Key, default: Any = None) -> Any:
    for name in key:
        in_list = isinstance(values, list) and isinstance(name, int) and name < len(values)
        if not in_list and not (isinstance(values, dict) and name in values):
            return default
        values = values[name]
    return values


def escape(value: Any) -> Any:
    """A copy that resolves to `value`, even where its text holds `${`."""
    if isinstance(value, dict):
        return {name: escape(child) for name, child in value.items()}
    if isinstance(value, list):
        return [escape(child) for child in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolve(values: dict[Any, Any], problems: Problems) -> None:
    """Replace each `${...}` in place. One that fails is reported, and left as it is."""
    texts = {key: value for key, value in walk(values) if isinstance(value, str)}
    for key, text in texts.items():
        if text == "???":
            problems.add(key, f"has no value yet (???). Set it in the file, or pass {dotted(key)}=VALUE.")
    templates = {key: text for key, text in texts.items() if "${" in text}
    if not templates:
        return
    _refuse_huge_expansion(values, templates, problems)

    for key, text in list(templates.items()):
        try:
            OmegaConf.create([text])
        except OmegaConfBaseException:
            problems.add(key, r"has a malformed ${...}. Close it with }, or write \${ for the plain text.")
            look_up(values, key[:-1])[key[-1]] = "???"
            del templates[key]

    tree = OmegaConf.create(values, flags={"allow_objects": True})
    resolved, failures = {}, {}
    for key in templates:
        try:
            resolved[key] = _resolved(tree, key)
        except (OmegaConfBaseException, RecursionError) as error:
            failures[key] = error
    broken = [*failures, *(key for key, value in walk(values) if isinstance(value, str) and value == "???")]
    for key, failure in failures.items():
        if _is_circular(failure):
            problems.add(key, f"{templates[key]} leads back to itself. Give one of its keys a plain value.")
        elif any(
            other != key and other[: len(target)] == target
            for target in _references(key, templates[key])
            for other in broken
        ):
            problems.settle(key)  # the fault is in the key that it refers to, and is reported there
        else:
            problems.add(key, _explain(failure, key, values, templates))
    for key, value in resolved.items():
        look_up(values, key[:-1])[key[-1]] = value


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _resolved(tree: Any, key: Key) -> Any:
    for name in key:
        tree = tree[name]
    return OmegaConf.to_container(tree, resolve=True) if OmegaConf.is_config(tree) else tree


def _references(key: Key, text: str) -> list[Key]:
    """The keys that `text` names outright. Each leading dot goes up a level from `key`."""
    return [
        (*key[: -len(dots)], *split_key(name)) if dots else split_key(name)
        for dots, name in _REFERENCE.findall(text)
    ]


def _is_circular(error: Exception) -> bool:
    return isinstance(error, RecursionError) or bool(re.search("[Rr]ecursi|parent node", str(error)))


def _explain(error: Exception, key: Key, values: dict[Any, Any], templates: dict[Key, str]) -> str:
    for target in _references(key, templates[key]):
        through_template = any(target[:length] in templates for length in range(1, len(target)))
        if look_up(values, target, _ABSENT) is _ABSENT and not through_template:
            others = [dotted(other) for other, _ in walk(values) if other not in ((), key)]
            variable = f"variables.{target[-1]}"
            hint = nearest_hint(variable if variable in others else dotted(target), others)
            return f"${{{dotted(target)}}} refers to a key that isn't set.{hint}"
    reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
    return f"{templates[key]} can't be resolved: {reason}."


def _refuse_huge_expansion(values: dict[Any, Any], templates: dict[Key, str], problems: Problems) -> None:
    """Measure the result before building it: references to references grow exponentially."""
    sizes: dict[Key, tuple[int, int]] = {}

    def size(key: Key) -> tuple[int, int]:
        if key not in sizes:
            sizes[key] = (0, 0)  # ends a cycle, which is reported when it is resolved
            value = look_up(values, key)
            parts = [(*key, name) for name, _ in _children(value)] + _references(key, templates.get(key, ""))
            measured = [(1, len(value) if isinstance(value, str) else 0), *map(size, parts)]
            sizes[key] = (sum(count for count, _ in measured), sum(length for _, length in measured))
        return sizes[key]

    try:
        count, length = size(())
    except RecursionError:
        count, length = MAX_VALUES + 1, 0
    if count > MAX_VALUES or length > MAX_FILE_BYTES:
        problems.add(
            max(templates, key=lambda key: sizes.get(key, (0, 0))),
            f"with ${{...}} expanded the config passes the limit of {MAX_VALUES:,} values or "
            f"{MAX_FILE_BYTES:,} characters. Refer to fewer blocks.",
        )
        problems.raise_if_any()
