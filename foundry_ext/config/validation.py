"""Validate a block against a pydantic schema, and word pydantic's findings for a user."""

import difflib
import re
import typing
from collections.abc import Iterable, Iterator
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from foundry_ext.config.keys import Block, Key, dotted, look_up, put, walk
from foundry_ext.config.problems import Problems
from foundry_ext.errors import nearest_hint
from foundry_ext.redaction import hide_in_text, is_secret

Schema = TypeVar("Schema", bound=BaseModel)

_EXPECTED = {
    "bool": "true or false",
    "dict": "a block of `key: value` lines",
    "model": "a block of `key: value` lines",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "tuple": "a list",
    "string": "text",
}
_MOST_NAMES_LISTED = 12


def validate(schema: type[Schema], values: Block, key: Key, problems: Problems) -> Schema | None:
    """Validate the block found at `key`. Quoted numbers and flags in it are replaced by their values."""
    try:
        validated = schema.model_validate(values)
        if _write_back(values, validated, key, problems.origins.numerals):
            validated = schema.model_validate(values)
    except ValidationError as failure:
        _report(schema, failure.errors(), values, key, problems)
        return None
    return validated


def validate_or_raise(schema: type[Schema], values: Block, key: Key = ()) -> Schema:
    """Validate a block that comes from no file."""
    problems = Problems()
    validated = validate(schema, values, key, problems)
    problems.raise_if_any()
    assert validated is not None
    return validated


def choices(name: object, valid: Iterable[str]) -> str:
    """The nearest valid name or, when none is near, a short list of them."""
    names = sorted(valid)
    listed = f" Choose from {', '.join(names)}." if 0 < len(names) <= _MOST_NAMES_LISTED else ""
    return nearest_hint(name, names) or listed


def _report(
    schema: type[BaseModel], errors: list[ErrorDetails], values: Block, base: Key, problems: Problems
) -> None:
    by_key: dict[Key, list[ErrorDetails]] = {}
    for error in errors:
        by_key.setdefault(_written_key(error, values), []).append(error)
    parents = {key[:length] for key in by_key for length in range(len(key))}
    # Unknown keys go first: a misspelt key explains why the right one is missing.
    for key, found in sorted(by_key.items(), key=lambda item: item[1][0]["type"] != "extra_forbidden"):
        kind = found[0]["type"]
        if problems.covers((*base, *key)):
            continue
        if kind in ("extra_forbidden", "invalid_key"):
            message = _explain_unknown(schema, key, base)
            for other in by_key:
                if by_key[other][0]["type"] == "missing" and f"'{other[-1]}'?" in message:
                    problems.settle((*base, *other))
        elif kind == "missing":
            message = "the list is too short." if isinstance(key[-1], int) else "required, but not set."
        elif len(found) < 2 or key not in parents:
            message = _explain_value(
                found, any(map(is_secret, key)) or (*base, *key) in problems.origins.secrets
            )
        else:
            continue  # a union: the member that fits best reports a key further in
        problems.add((*base, *key), message)


def _written_key(error: ErrorDetails, values: Block) -> Key:
    """The error's location without the labels that pydantic adds for the members of a union."""
    key: Key = ()
    absent = object()
    for name in error["loc"]:
        if look_up(values, (*key, name), absent) is not absent:
            key = (*key, name)
    return (*key, error["loc"][-1]) if error["type"] == "missing" else key


def _explain_unknown(schema: type[BaseModel], key: Key, base: Key) -> str:
    everywhere = list(_schema_keys(schema))
    # List positions and names of the user's own, such as a stream's, aren't part of a schema's keys.
    parent: Key = ()
    for name in key[:-1]:
        parent = (*parent, name) if (*parent, name) in everywhere else parent
    siblings = [str(known[-1]) for known in everywhere if known[:-1] == parent]
    elsewhere = [known for known in everywhere if known[-1] == key[-1]]
    if elsewhere:
        return f"unknown key here. Did you mean '{dotted((*base, *elsewhere[0]))}'?"
    # Older Foundry YAMLs kept variables at the top level, so say where they go unless a key is very close.
    if len(base) + len(key) == 1 and not difflib.get_close_matches(str(key[-1]), siblings, cutoff=0.7):
        return f"unknown key.{choices(key[-1], siblings)} Values of your own go under `variables`."
    return f"unknown key.{choices(key[-1], siblings)}"


def _schema_keys(annotation: object, key: Key = ()) -> Iterator[Key]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*key, field.alias or name)
            yield from _schema_keys(field.annotation, (*key, field.alias or name))
    for argument in typing.get_args(annotation):
        yield from _schema_keys(argument, key)


def _explain_value(errors: list[ErrorDetails], secret: bool) -> str:
    value = errors[0]["input"]
    wanted, hint = [], ""
    for error in errors:
        kind, _, detail = error["type"].partition("_")
        message = error["msg"].removeprefix("Value error, ")
        if kind in _EXPECTED and detail in ("type", "parsing", "from_float"):
            wanted.append(_EXPECTED[kind])
        elif match := re.match(r"(?:Input should be|expected) (.*)", message):
            wanted.append(
                match[1]
                .replace("greater than or equal to", "at least")
                .replace("less than or equal to", "at most")
            )
            if kind == "literal":
                hint = nearest_hint(value, re.findall(r"'([^']*)'", match[1]))
        else:
            return message if message.endswith((".", "?")) else f"{message}."
    return f"expected {' or '.join(dict.fromkeys(wanted))}, but found {_describe(value, secret)}.{hint}"


def _describe(value: object, secret: bool) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a block"
    if secret:
        return "another value"
    text = str(value).lower() if isinstance(value, bool) else hide_in_text(repr(value))
    return text if len(text) <= 60 else f"{text[:57]}..."


def _write_back(values: Block, validated: BaseModel, base: Key, numerals: dict[Key, str]) -> bool:
    """Give each scalar in `values` its validated type. Returns whether `validated` is now out of date.

    That happens where the schema wants text and YAML read a number: `1.10` and `007` keep their spelling.
    """
    parsed_values = validated.model_dump(warnings=False)
    is_outdated = False
    for key, written in walk(values):
        parsed = look_up(parsed_values, key)
        typed = numerals.get((*base, *key), str(written))
        if (
            isinstance(written, int | float)
            and typed != str(written)
            and parsed in (str(written), [str(written)])
        ):
            put(values, key, typed)
            is_outdated = True
        elif isinstance(written, str | float) and isinstance(parsed, int | float | str):
            put(values, key, parsed)
    return is_outdated
