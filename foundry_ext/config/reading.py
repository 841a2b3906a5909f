"""Turn YAML text into plain values, remembering the line of every key."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from foundry_ext.config.problems import Key, Origins, Problems
from foundry_ext.errors import ConfigError, nearest_hint

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 20_000  # after aliases and ${...} are expanded
MAX_DEPTH = 40

# UTF-32's marks come first, because one of them begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_TAG = "tag:yaml.org,2002:"


class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads scalars as Foundry does through OmegaConf: `3e-4` is a number and a date is text."""


Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
Loader.add_constructor(f"{_TAG}timestamp", Loader.construct_yaml_str)
Loader.add_constructor(f"{_TAG}value", Loader.construct_yaml_str)  # a bare `=`


def read_text(path: Path) -> str:
    """The text of a config file, with its line ends as they are."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        neighbours = [str(other) for other in path.parent.glob("*.y*ml")]
        raise ConfigError(f"{path}: no such file.{nearest_hint(path, neighbours)}") from None
    except OSError as error:
        raise ConfigError(f"{path}: can't be read ({error.strerror}). Give a YAML file's path.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_FILE_BYTES:,} bytes. Is it the config?")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), "utf-8")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}:{line}: byte 0x{raw[error.start]:02x} isn't {error.encoding.upper()} text. "
            "Save the file as UTF-8."
        ) from None


def read_mapping(text: str, problems: Problems) -> dict[Any, Any]:
    """The settings in a file's text. Fills in the lines of `problems.origins`."""
    file = problems.origins.file
    values = _read(text, problems)
    if values is None or values == {}:
        raise ConfigError(f"{file}: the file is empty. It should hold lines of `key: value`.")
    if not isinstance(values, dict):
        found = "a list" if isinstance(values, list) else "plain text"
        raise ConfigError(f"{file}: expected lines of `key: value`, but found {found}.")
    return values


def read_value(text: str) -> Any:
    """One value in YAML's notation, as typed on the command line."""
    problems = Problems(Origins(file="the value"))
    value = _read(text, problems)
    problems.raise_if_any()
    return value


def _read(text: str, problems: Problems) -> Any:
    file = problems.origins.file
    try:
        _refuse_deep_nesting(text)
        loader = Loader(text)
        root = loader.get_single_node()
        return None if root is None else _Builder(loader, problems).build(root, ())
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{file}:{_explain_syntax(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{file}:{line}: holds a control character. Save it as UTF-8 text.") from None


def _refuse_deep_nesting(text: str) -> None:
    """libyaml builds nodes recursively and can overflow the C stack; its events come from a loop."""
    depth = 0
    for event in yaml.parse(text, Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _fault(event, f"nested deeper than the limit of {MAX_DEPTH} levels")


def _fault(where: Any, problem: str) -> yaml.MarkedYAMLError:
    return _Unacceptable(problem=problem, problem_mark=where.start_mark)


class _Unacceptable(yaml.MarkedYAMLError):
    """Valid YAML that we refuse; the message is complete."""


def _explain_syntax(error: yaml.MarkedYAMLError, text: str) -> str:
    """The line and the fault. The line's text is left out, because it may hold a secret."""
    index = error.problem_mark.line if error.problem_mark else 0
    if isinstance(error, _Unacceptable):
        return f"{index + 1}: {error.problem}."
    line = "".join(text.splitlines()[index : index + 1])
    if re.match(r" *\t", line):
        return f"{index + 1}: indented with a tab. YAML allows only spaces there."
    if "another document" in str(error.problem):
        return f"{index + 1}: `---` starts a second document. Keep one config in a file."
    began = ""
    if error.context and error.context_mark and error.context_mark.line != index:
        began = f" {error.context} that began on line {error.context_mark.line + 1}"
    return (
        f"{index + 1}: not valid YAML ({error.problem}{began}). "
        "Check the indentation, and put quotes round text that holds `: `, `{` or `*`."
    )


class _Builder:
    """Builds values from YAML's node graph. Every alias is copied, and counted against the limit."""

    def __init__(self, loader: Loader, problems: Problems) -> None:
        self._loader = loader
        self._problems = problems
        self._count = 0
        self._open: list[yaml.Node] = []
        self._checked: set[yaml.Node] = set()

    def build(self, node: yaml.Node, key: Key) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise _fault(
                node, f"with aliases expanded the file passes the limit of {MAX_VALUES:,} values. Use fewer"
            )
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if node.tag not in (f"{_TAG}map", f"{_TAG}seq"):
            raise _fault(node, f"the tag {node.tag} isn't supported. Write a plain value")
        if node in self._open:
            raise _fault(node, "an alias refers to the block that holds it. Move it outside")
        if len(self._open) > MAX_DEPTH:
            raise _fault(node, f"aliases nest deeper than the limit of {MAX_DEPTH} levels")
        self._open.append(node)
        value = self._mapping(node, key) if isinstance(node, yaml.MappingNode) else self._list(node, key)
        self._open.pop()
        return value

    def _scalar(self, node: yaml.Node) -> Any:
        try:
            return self._loader.construct_object(node)
        except (yaml.constructor.ConstructorError, ValueError, KeyError):
            raise _fault(node, f"can't be read as {node.tag}. Write a plain value, or quote it") from None

    def _list(self, node: yaml.Node, key: Key) -> list[Any]:
        for index, item in enumerate(node.value):
            self._problems.origins.lines[(*key, index)] = item.start_mark.line + 1
        return [self.build(item, (*key, index)) for index, item in enumerate(node.value)]

    def _mapping(self, node: yaml.Node, key: Key) -> dict[Any, Any]:
        values: dict[Any, Any] = {}
        for name_node, value_node in node.value:
            if name_node.tag == f"{_TAG}merge":
                values.update(self._merged(value_node, key))

        first_visit = node not in self._checked
        self._checked.add(node)
        first_lines: dict[Any, int] = {}
        for name_node, value_node in node.value:
            if name_node.tag == f"{_TAG}merge":
                continue
            name = self._scalar(name_node) if isinstance(name_node, yaml.ScalarNode) else None
            if name is None:
                raise _fault(name_node, "a key must be a plain name. Quote text that starts with `{` or `[`")
            line = name_node.start_mark.line + 1
            if name in first_lines and first_visit:
                message = f"duplicate key, first set on line {first_lines[name]}. Keep one of them."
                self._problems.add((*key, name), message, line)
            first_lines.setdefault(name, line)
            self._problems.origins.lines[(*key, name)] = line
            values[name] = self.build(value_node, (*key, name))
        return values

    def _merged(self, node: yaml.Node, key: Key) -> dict[Any, Any]:
        """What `<<` brings in. Of several blocks, the first wins."""
        merged: dict[Any, Any] = {}
        for block in reversed(node.value if isinstance(node, yaml.SequenceNode) else [node]):
            if not isinstance(block, yaml.MappingNode):
                raise _fault(block, "`<<` takes a block of keys, or a list of them")
            merged.update(self.build(block, key))
        return merged
