"""Turn YAML text into plain values with OmegaConf's loader, and note the line of every key."""

import re
from pathlib import Path

import yaml
from omegaconf._yaml import get_yaml_loader  # OmegaConf.create would stop at the first malformed ${...}

from foundry_ext.config.keys import Block, Key
from foundry_ext.config.limits import MAX_DEPTH, MAX_FILE_BYTES, TOO_DEEP, Budget, bounded_copy
from foundry_ext.config.problems import Problems
from foundry_ext.errors import ConfigError, nearest_hint

_TAG = "tag:yaml.org,2002:"
_Loader = get_yaml_loader(max_yaml_expanded_nodes=None)  # `_note_lines` applies our limits first
# OmegaConf alone reads `.5e3` as text, and refuses a bare `=`.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\.\d+[eE][-+]?\d+$"), list("-+."))
_Loader.add_constructor(f"{_TAG}value", _Loader.construct_yaml_str)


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
    try:
        # PyYAML decodes as the YAML standard says: UTF-8, or UTF-16 with a byte order mark.
        return yaml.reader.Reader(raw).buffer.removeprefix("\ufeff").removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}:{line}: 0x{error.character:02x} isn't UTF-8 text. Save the file as UTF-8."
        ) from None


def read_mapping(text: str, problems: Problems) -> Block:
    """The settings in a file's text. Fills in the lines of `problems.origins`."""
    file = problems.origins.file
    # YAML takes a non-breaking space for a letter, so one beside a key can make a valid, wrong file.
    pasted = re.search(r"(?m)^( *\u00a0[ \u00a0]*[\w.]+:| *[\w.]+:\u00a0)", text)
    if pasted:
        message = "has a non-breaking space, as text from a web page can. Retype its spaces."
        raise problems.error((), message, text.count("\n", 0, pasted.start()) + 1)
    values = read_value(text, problems)
    if values is None or values == {}:
        raise ConfigError(f"{file}: the file is empty. It should hold lines of `key: value`.")
    if not isinstance(values, dict):
        found = "a list" if isinstance(values, list) else "plain text"
        raise ConfigError(f"{file}: expected lines of `key: value`, but found {found}.")
    return values


def read_value(text: str, problems: Problems) -> object:
    """Whatever the YAML text holds, with each alias copied."""
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # a loop, whereas `compose` can overflow the C stack
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise problems.error((), TOO_DEEP, event.start_mark.line + 1)  # type: ignore[union-attr]
        root = yaml.compose(text, _Loader)
        if root is None:
            return None
        _note_lines(root, (), Budget(problems))
        return bounded_copy(_Loader("").construct_document(root), Budget(problems))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise problems.error((), _explain_syntax(error, text, line), line) from None
    except yaml.reader.ReaderError as error:
        raise problems.error(
            (), f"holds the control character {chr(error.character)!r}. Remove it."
        ) from None


def _note_lines(node: yaml.Node, key: Key, budget: Budget) -> None:
    """Record each key's line. Report a duplicate and drop its first value, so that checking goes on."""
    budget.spend(key)
    problems = budget.problems
    if isinstance(node, yaml.ScalarNode):
        if node.tag in (f"{_TAG}int", f"{_TAG}float"):
            problems.origins.numerals[key] = node.value
        _scalar(node, problems)
    elif node.tag not in (f"{_TAG}map", f"{_TAG}seq"):
        raise problems.error(key, f"the tag {node.tag} isn't supported. Write a plain value.")
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            problems.origins.lines[(*key, index)] = item.start_mark.line + 1
            _note_lines(item, (*key, index), budget)
    else:
        entries: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
        for position, (name_node, value) in enumerate(node.value):
            line = name_node.start_mark.line + 1
            is_merge = name_node.tag == f"{_TAG}merge"
            name = f"<<{position}" if is_merge else _scalar(name_node, problems)
            if name is None:
                raise problems.error(key, "a key must be a name. Quote text that starts with `{`.", line)
            if name in entries:
                first = entries[name][0].start_mark.line + 1
                problems.add(
                    (*key, name), f"duplicate key, first set on line {first}. Keep one of them.", line
                )
            entries[name] = name_node, value
            problems.origins.lines[(*key, name)] = line
            _note_lines(value, (*key, name), budget)
        node.value = list(entries.values())


def _scalar(node: yaml.Node, problems: Problems) -> str | int | None:
    try:
        return _Loader("").construct_object(node) if isinstance(node, yaml.ScalarNode) else None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):
        message = f"can't be read as {node.tag}. Write a plain value, or quote it."
        raise problems.error((), message, node.start_mark.line + 1) from None


def _explain_syntax(error: yaml.MarkedYAMLError, text: str, line: int) -> str:
    """The line's text is left out, because it may hold a secret."""
    if re.match(r" *\t", "".join(text.splitlines()[line - 1 : line])):
        return "indented with a tab. YAML allows only spaces there."
    if "another document" in str(error.problem):
        return "`---` starts a second document. Keep one config in a file."
    began = ""
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        began = f" {error.context} that began on line {error.context_mark.line + 1}"
    return (
        f"not valid YAML ({error.problem}{began}). "
        "Check the indentation, and put quotes round text that holds `: `, `{` or `*`."
    )
