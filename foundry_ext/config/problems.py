"""Collect a config's mistakes, and report them together with where each was written."""

from dataclasses import dataclass, field

from foundry_ext.errors import ConfigError

Key = tuple[str | int, ...]

_MOST_SHOWN = 25


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@dataclass
class Origins:
    """Where each key was written. Two configs with the same values are equal wherever they came from."""

    file: str | None = field(default=None, compare=False)
    lines: dict[Key, int] = field(default_factory=dict, compare=False)
    overridden: set[Key] = field(default_factory=set, compare=False)

    def place(self, key: Key) -> tuple[str | None, int]:
        """The source and line of the key, or of its nearest parent when the key itself is missing."""
        for length in range(len(key), 0, -1):
            if key[:length] in self.overridden:
                return "command line", 0
            if key[:length] in self.lines:
                return self.file, self.lines[key[:length]]
        return self.file, 0


class Problems:
    """The mistakes found so far. A key is reported once, since later faults of it follow from the first."""

    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self._messages: list[tuple[int, str]] = []
        self._settled: set[Key] = set()

    def add(self, key: Key, message: str, line: int | None = None) -> None:
        """Record a mistake. One with its own `line` is about the text there and hides no other."""
        if line is not None:
            source = self.origins.file
        elif self.covers(key):
            return
        else:
            source, line = self.origins.place(key)
            self.settle(key)
        where = f"{source}:{line}" if line else source
        self._messages.append((line, ": ".join(part for part in (where, dotted(key), message) if part)))

    def settle(self, key: Key) -> None:
        """Say nothing more about this key: another message explains it."""
        if key:
            self._settled.add(key)

    def covers(self, key: Key) -> bool:
        return any(key[:length] in self._settled for length in range(1, len(key) + 1))

    def raise_if_any(self) -> None:
        messages = [message for _, message in sorted(self._messages, key=lambda entry: entry[0])]
        if len(messages) == 1:
            raise ConfigError(messages[0])
        if messages:
            shown = messages[:_MOST_SHOWN]
            if len(messages) > len(shown):
                shown.append(f"and {len(messages) - len(shown)} more")
            raise ConfigError("\n  ".join([f"{len(messages)} mistakes in the config:", *shown]))
