"""Resolve `${...}` with OmegaConf, as Foundry does, but key by key so that every failure is reported."""

import copy
import functools
import operator
import os
import re
from itertools import islice
from typing import Any

from omegaconf import MissingMandatoryValue, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationToMissingValueError, OmegaConfBaseException

from foundry_ext.config.keys import Block, Key, dotted, look_up, put, split_key, walk
from foundry_ext.config.limits import MAX_REFERENCES, Budget, bounded_copy
from foundry_ext.config.problems import Problems
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.redaction import HIDDEN, is_secret

_MISSING = "???"
_MOST_HINT_KEYS = 300
_SHORTEST_SECRET = 8
_NESTED = re.compile(r"\$\{[^}]*(?<!\\)\$\{")
_ENVIRONMENT = re.compile(r"oc\.env:[\s'\"]*(\w+)['\"]?")
OmegaConf.register_resolver("foundry_ext.hidden", lambda *_: HIDDEN, replace=True)


def escape(value: Any) -> Any:
    """A copy that resolves to `value`, even where its text holds `${`."""
    if isinstance(value, dict):
        return {name: escape(child) for name, child in value.items()}
    if isinstance(value, list):
        return [escape(child) for child in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolve(values: Block, problems: Problems) -> None:
    """Replace each `${...}` in place. One that fails is reported, and becomes `???`.

    To learn which values took in a secret, a copy whose secrets are hidden is resolved too, and compared.
    """
    written = bounded_copy(values, Budget(problems))
    _Resolver(values, problems).resolve()
    masked = _mask_secrets(written, values)
    if masked == written:
        return
    _Resolver(masked, Problems()).resolve()
    for key, value in walk(values):
        masked_text = str(look_up(masked, key, _MISSING))
        if masked_text == _MISSING:  # it can't be resolved without the secret
            masked_text = HIDDEN
        if type(value) in (str, int) and HIDDEN in masked_text:
            problems.origins.secrets[key] = (str(value), masked_text)


def _mask_secrets(written: Block, resolved: Block) -> Block:
    """A copy of `written` that hides secret keys, secret environment variables, and what those keys read."""
    masked = copy.deepcopy(written)
    hidden_variables = {name for name, value in os.environ.items() if is_secret(name, value)}
    for key, template in walk(written):
        value = look_up(resolved, key)
        if type(value) not in (str, int) or not (any(map(is_secret, key)) or is_secret(key[-1], value)):
            continue
        put(masked, key, HIDDEN)
        if len(str(value)) >= _SHORTEST_SECRET:  # a shorter one may be a word such as `true` or `none`
            hidden_variables.update(_ENVIRONMENT.findall(str(template)))
            for source in map(split_key, re.findall(r"\$\{(variables\.[\w.\-]+)\}", str(template))):
                if isinstance(look_up(masked, source), str):
                    put(masked, source, HIDDEN)

    def hide(lookup: re.Match[str]) -> str:
        return f"foundry_ext.hidden:{lookup[1]}" if lookup[1] in hidden_variables else lookup[0]

    for key, text in walk(masked):
        if isinstance(text, str):
            put(masked, key, _ENVIRONMENT.sub(hide, text))
    return masked


class _Resolver:
    """Has OmegaConf evaluate each template (a text with `${...}`) once, and within the size limits.

    OmegaConf evaluates a template anew each time that it is read, so a few lines can take forever. In the
    tree that it sees, each template is therefore a call to `_evaluate`, which leaves the value in its place.
    """

    def __init__(self, values: Block, problems: Problems) -> None:
        self._values, self._problems = values, problems
        self._budget = Budget(problems)
        self._fatal_error: ConfigError | None = None
        self._evaluated: set[int] = set()
        self._templates: list[tuple[Key, str]] = []
        for key, text in walk(values):
            if text == _MISSING:
                problems.add(key, f"has no value yet (???). Set it in the file, or pass {dotted(key)}=VALUE.")
            elif isinstance(text, str) and "${" in text:
                if text.count("${") > MAX_REFERENCES:
                    raise problems.error(key, f"passes the limit of {MAX_REFERENCES} ${{...}} in one value.")
                put(values, key, f"${{foundry_ext.evaluate:{len(self._templates)}}}")
                self._templates.append((key, text))
        self._tree = OmegaConf.create(values if self._templates else {}, flags={"allow_objects": True})

    def resolve(self) -> None:
        OmegaConf.register_resolver("foundry_ext.evaluate", lambda index: self._evaluate(index), replace=True)
        for index in range(len(self._templates)):
            if index not in self._evaluated:
                self._evaluate(index)

    def _evaluate(self, index: int) -> object:
        self._evaluated.add(index)
        key, text = self._templates[index]
        parent, name = functools.reduce(operator.getitem, key[:-1], self._tree), key[-1]
        try:
            parent[name] = text
            value = bounded_copy(parent[name], self._budget, key, resolve=True)
        except ConfigError as error:  # a limit; OmegaConf wraps it on its way out of an outer template
            self._fatal_error = error
            raise
        except (OmegaConfBaseException, RecursionError) as error:
            if self._fatal_error:
                raise self._fatal_error from None
            self._report(key, text, error)
            value = _MISSING
        put(self._values, key, value)
        parent[name] = escape(value)
        return parent[name] if isinstance(value, dict | list) else value

    def _report(self, key: Key, text: str, error: Exception) -> None:
        reference = text[text.index("${") : text.rfind("}") + 1]
        reason = str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')
        absent = re.search(r"Interpolation key .*'(.+)'(?:\)| not found)", reason)
        if isinstance(error, MissingMandatoryValue | InterpolationToMissingValueError):
            if self._problems.messages:  # it reads a key whose own failure is reported
                self._problems.settle(key)
            message = f"{reference} has no value yet (???)."
        elif isinstance(error, GrammarParseError):
            message = r"has a malformed ${...}. Close it with }, or write \${ for the plain text."
        elif isinstance(error, RecursionError) or re.search("[Rr]ecursi|parent node", str(error)):
            message = "leads back to itself, or through too many other keys. Give one of them a plain value."
        elif _NESTED.search(text):  # OmegaConf's reason may quote the inner value, which may be a secret
            message = f"{reference} can't be resolved: check the values that it reads."
        elif absent:
            others = [
                dotted(other) for other, _ in islice(walk(self._values), _MOST_HINT_KEYS) if other != key
            ]
            variable = f"variables.{absent[1].rpartition('.')[2]}"
            hint = nearest_hint(variable if variable in others else absent[1], others)
            message = f"${{{absent[1]}}} refers to a key that isn't set.{hint}"
        else:
            message = f"{reference} can't be resolved: {reason}."
        self._problems.add(key, message)
