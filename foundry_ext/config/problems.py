"""Collect a config's mistakes, and report them together with where each was written."""

import re
from dataclasses import dataclass, field

from foundry_ext.config.keys import Key, dotted
from foundry_ext.errors import ConfigError
from foundry_ext.redaction import HIDDEN, hide_in_text

_MOST_REPORTED = 25  # checking stops here, since each "Did you mean" takes time
# `token:abc`, typed without its space or `=`, is read as one key.
_VALUE_IN_KEY = re.compile(r"(token|key|secret|password)[:\s].+", re.IGNORECASE)


@dataclass
class Origins:
    """Where each key was written. Two configs with the same values are equal wherever they came from."""

    file: str | None = field(default=None, compare=False)
    lines: dict[Key, int] = field(default_factory=dict, compare=False)
    overridden: set[Key] = field(default_factory=set, compare=False)
    numerals: dict[Key, str] = field(default_factory=dict, compare=False, repr=False)  # as they were typed
    # For each key whose value holds a secret, that value and what may be shown of it.
    secrets: dict[Key, tuple[str, str]] = field(default_factory=dict, compare=False, repr=False)

    def place(self, key: Key) -> tuple[str | None, int]:
        """The source and line of the key, or of its nearest parent when the key itself is missing."""
        parents = [key[:length] for length in range(len(key), 0, -1)]
        if self.overridden.intersection(parents):
            return "command line", 0
        return self.file, next((self.lines[parent] for parent in parents if parent in self.lines), 0)


class Problems:
    """The mistakes found so far. A key is reported once, since later faults of it follow from the first."""

    def __init__(self, origins: Origins | None = None) -> None:
        self.origins = origins or Origins()
        self.messages: list[tuple[int, str]] = []  # each with its line
        self._settled: set[Key] = set()

    def add(self, key: Key, message: str, line: int | None = None) -> None:
        """Record a mistake, and raise if there are too many. With `line`, the key may get a second one."""
        if line is None:
            if self.covers(key):
                return
            self.settle(key)
        self.messages.append((line or self.origins.place(key)[1], str(self.error(key, message, line))))
        if len(self.messages) > _MOST_REPORTED:
            self.raise_if_any()

    def error(self, key: Key, message: str, line: int | None = None) -> ConfigError:
        """The error for one mistake, with its place and without secrets."""
        source, line = (self.origins.file, line) if line else self.origins.place(key)
        secrets = [value for other, (value, _) in self.origins.secrets.items() if other[: len(key)] == key]
        parts = (
            f"{source}:{line}" if line else source,
            hide_in_text(_VALUE_IN_KEY.sub(rf"\1:{HIDDEN}", dotted(key))),
            hide_in_text(message, filter(None, secrets)),
        )
        return ConfigError(": ".join(filter(None, parts)))

    def settle(self, key: Key) -> None:
        """Say nothing more about this key: another message explains it."""
        if key:
            self._settled.add(key)

    def covers(self, key: Key) -> bool:
        """Whether this key, or a block that holds it, is reported already."""
        return any(key[:length] in self._settled for length in range(1, len(key) + 1))

    def raise_if_any(self) -> None:
        messages = [message for _, message in sorted(self.messages, key=lambda entry: entry[0])]
        if len(messages) == 1:
            raise ConfigError(messages[0])
        if messages:
            count = len(messages) if len(messages) <= _MOST_REPORTED else f"More than {_MOST_REPORTED}"
            raise ConfigError("\n  ".join([f"{count} mistakes in the config:", *messages[:_MOST_REPORTED]]))
