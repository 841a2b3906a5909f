"""Resolve `${...}` with OmegaConf, as Foundry does, but key by key so that every failure is reported."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import Any
from unittest.mock import patch

from omegaconf import Container, OmegaConf, ValueNode, grammar_parser
from omegaconf.errors import GrammarParseError, InterpolationToMissingValueError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from foundry_ext.config.limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LARGE, Budget, bounded_copy
from foundry_ext.config.problems import Key, Problems, dotted
from foundry_ext.errors import nearest_hint
from foundry_ext.redaction import is_secret

_NAME = re.compile(r"\$\{\s*(?:oc\.env:|oc\.select:)?[\s'\"]*([\w.\-\[\]]*)")  # the key or variable read
_MOST_HINT_KEYS = 300


def split_key(text: str) -> Key:
    """`a.b[0].c` or `a.b.0.c` as a key."""
    return tuple(int(part) if part.isdecimal() else part for part in re.split(r"[.\[\]]", text) if part)


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value below `value` and the value itself, each with its key."""
    yield key, value
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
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
    """Replace each `${...}` in place. One that fails is reported, and becomes `???`."""
    resolver = _Resolver(values, problems)
    templates = [key for key, text in walk(values) if isinstance(text, str) and resolver.check(key, text)]
    if not templates:
        return
    tree = OmegaConf.create(values, flags={"allow_objects": True})
    with resolver.watching():
        for key in templates:
            parent = functools.reduce(lambda block, name: block[name], key[:-1], tree)
            look_up(values, key[:-1])[key[-1]] = resolver.expand(parent, key)
    resolver.finish()


class _Resolver:
    """Watches OmegaConf evaluate each `${...}`: counts it, and notes what it read and why it failed."""

    def __init__(self, values: dict[Any, Any], problems: Problems) -> None:
        self._parse = functools.cache(grammar_parser.parse)
        self._values, self._problems = values, problems
        self._result, self._work = Budget(problems), Budget(problems)
        bounded_copy(values, self._result)  # overrides and Python mappings are not yet counted
        self._written = 0  # how many `${` the config holds
        self._key: Key = ()
        self._failed = ""  # the innermost `${...}` that raised
        self._reads: list[tuple[Key, str, str]] = []  # the key being resolved, a `${...}`, its value
        self._consequences: dict[Key, str] = {}  # failures that another key's failure should explain

    def check(self, key: Key, text: str) -> bool:
        """Whether the text has a `${...}` to resolve. Reports one that can't be parsed."""
        if text == "???":
            self._problems.add(
                key, f"has no value yet (???). Set it in the file, or pass {dotted(key)}=VALUE."
            )
        if "${" not in text:
            return False
        # The parser is slow and recursive, so its input is bounded first.
        self._written += text.count("${")
        depths = accumulate(
            re.findall(r"\$\{|\}", text),
            lambda depth, mark: max(depth - 1, 0) if mark == "}" else depth + 1,
            initial=0,
        )
        if self._written > MAX_VALUES or max(depths) > MAX_DEPTH:
            raise self._problems.error(key, TOO_LARGE if self._written > MAX_VALUES else TOO_DEEP)
        try:
            self._parse(text)
        except (GrammarParseError, RecursionError):
            self._problems.add(
                key, r"has a malformed ${...}. Close it with }, or write \${ for the plain text."
            )
            look_up(self._values, key[:-1])[key[-1]] = "???"
            return False
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """OmegaConf has no limit or hook for `${...}`, and evaluates a key anew each time that it is read."""
        visit, evaluate = GrammarVisitor.visitInterpolation, Container.resolve_parse_tree
        known: dict[tuple[int, object], tuple[Any, list[tuple[Key, str, str]], object]] = {}

        def visit_counted(visitor: GrammarVisitor, reference: Any) -> Any:
            try:
                result = visit(visitor, reference)
            except Exception:
                self._failed = self._failed or reference.getText()
                raise
            value = bounded_copy(
                result._value() if isinstance(result, ValueNode) else result, self._work, self._key
            )
            is_text = isinstance(value, str | int) and not isinstance(value, bool)
            self._reads.append((self._key, reference.getText(), str(value) if is_text else ""))
            return result

        def evaluate_once(block: Container, parse_tree: Any, node: Any, **options: Any) -> Any:
            if (id(node), parse_tree) not in known:
                start = len(self._reads)
                result = evaluate(block, parse_tree, node, **options)
                known[id(node), parse_tree] = result, self._reads[start:], node  # keeps the id in use
                return result
            result, reads, _ = known[id(node), parse_tree]
            self._reads += [(self._key, reference, text) for _, reference, text in reads]
            self._work.values += len(reads)
            return result

        with (
            patch.object(GrammarVisitor, "visitInterpolation", visit_counted),
            patch.object(Container, "resolve_parse_tree", evaluate_once),
            patch("omegaconf.base.parse", self._parse),
        ):
            yield

    def expand(self, parent: Any, key: Key) -> Any:
        """The value at the last name of `key` in `parent`, as plain values with nothing left to resolve."""
        self._key, self._failed = key, ""
        try:
            value = parent[key[-1]]
        except (OmegaConfBaseException, RecursionError) as error:
            self._work.spend(key)  # OmegaConf wraps the error of a limit, so raise that again
            self._report(key, error)
            return "???"
        self._result.spend(key, value)
        if isinstance(value, Mapping):
            return {name: self.expand(value, (*key, name)) for name in value}
        if isinstance(value, list) or OmegaConf.is_config(value):
            return [self.expand(value, (*key, index)) for index in range(len(value))]
        return value

    def finish(self) -> None:
        reads = {
            (key, _NAME.findall(reference)[0], text) for key, reference, text in set(self._reads) if text
        }
        # A variable that a secret key reads is a secret, whatever its name.
        logins = {
            (name, text)
            for key, name, text in reads
            if any(map(is_secret, key))
            and len(text) >= 8
            and (name.startswith("variables") or name.isupper())
        }
        for key, name, text in reads:
            if (name, text) in logins or is_secret(name, text) or any(map(is_secret, split_key(name))):
                for holder in (key, split_key(name)):
                    self._problems.origins.secrets.setdefault(holder, set()).add(text)
        for key, message in self._consequences.items():
            if not self._problems.messages:
                self._problems.add(key, message)
            self._problems.settle(key)

    def _report(self, key: Key, error: Exception) -> None:
        written = look_up(self._values, key, "")
        reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
        # Once a value has been read, OmegaConf's words may quote it, and it may be a secret.
        may_quote = self._failed.count("${") > 1 and self._reads and self._reads[-1][0] == key
        message = (
            f"{self._failed} can't be resolved: {'check the values that it reads' if may_quote else reason}."
        )
        if isinstance(error, RecursionError) or re.search("[Rr]ecursi|parent node", str(error)):
            message = "leads back to itself, or through too many other keys. Give one of them a plain value."
        elif (
            self._failed not in written
            or not self._failed
            or isinstance(error, InterpolationToMissingValueError)
        ):
            self._consequences[key] = message
            return
        elif missing := re.fullmatch(r"Interpolation key .*'(.+)'(?:\)| not found)", reason):
            others = [
                dotted(other) for other, _ in islice(walk(self._values), 1, _MOST_HINT_KEYS) if other != key
            ]
            variable = f"variables.{missing[1].rpartition('.')[2]}"
            hint = nearest_hint(variable if variable in others else missing[1], others)
            message = f"{self._failed} refers to a key that isn't set.{hint}"
        self._problems.add(key, message)
