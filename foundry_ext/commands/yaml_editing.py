"""Change some keys in a YAML file's text, and leave every other character as it is.

A round-trip library would indent the whole file anew, and lose the comments that follow a deleted key.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.reading import read_mapping
from foundry_ext.errors import ConfigError

Edit = tuple[int, int, str]  # the start and end of a stretch of text, and its replacement

_COMMENT = re.compile(r"(?:^|\s)(#.*?)\r?$", re.MULTILINE)


def edit_yaml(
    text: str, old: Mapping[Any, Any], new: Mapping[Any, Any], renames: Mapping[str, str]
) -> str | None:
    """`text`, which holds `old`, changed to hold `new`; None if aliases prevent that.

    Every comment is kept. A key that `renames` maps to a new one is renamed on its own line.
    """
    newline = "\r\n" if "\r\n" in text else "\n"
    edited = text if text.endswith("\n") else text + newline
    try:
        # libyaml's positions don't count characters, so this takes the Python loader.
        root: Any = yaml.compose(edited, yaml.SafeLoader)
        edits = sorted(_edits(edited, root, old, new, renames), key=lambda edit: edit[:2])
        for start, end, replacement in reversed(edits):
            edited = edited[:start] + replacement.replace("\n", newline) + edited[end:]
        return edited if read_mapping(edited, Problems(Origins())) == new else None
    except (yaml.YAMLError, ConfigError):
        return None


def _edits(
    text: str, node: yaml.Node, old: Mapping[Any, Any], new: Mapping[Any, Any], renames: Mapping[str, str]
) -> Iterator[Edit]:
    indent = " " * node.value[0][0].start_mark.column
    entries = {key.value: (key, value) for key, value in node.value if key.value in old}
    new_names = {name: name for name in entries if name in new}
    new_names |= {
        name: new_name
        for name, new_name in renames.items()
        if name in entries and name not in new and new_name in new and new_name not in new_names.values()
    }

    ends = {}
    for name, (key, value) in entries.items():
        start, end = _line_start(text, key), text.index("\n", _end(value) - 1) + 1
        if name not in new_names:
            yield start, end, "".join(f"{indent}{comment}\n" for comment in _COMMENT.findall(text[start:end]))
            continue
        new_name = new_names[name]
        ends[new_name] = end
        if new_name != name:
            yield key.start_mark.index, key.end_mark.index, new_name
        if old[name] == new[new_name]:
            continue
        if isinstance(value, yaml.MappingNode) and not value.flow_style and new[new_name]:
            yield from _edits(text, value, old[name], new[new_name], renames)
        else:
            yield key.end_mark.index, _end(value), f": {_dump([new[new_name]], flow=True).strip()[1:-1]}"

    position = _line_start(text, node.value[0][0])
    for name, value in new.items():
        if name in ends:
            position = ends[name]
        elif name not in old:
            lines = _dump({name: value}, flow=False).splitlines(keepends=True)
            yield position, position, "".join(indent + line for line in lines)


def _line_start(text: str, node: yaml.Node) -> int:
    return text.rfind("\n", 0, node.start_mark.index) + 1


def _end(node: yaml.Node) -> int:
    """Where the node's last value ends. A block's own end lies beyond the comments that follow it."""
    if isinstance(node, yaml.ScalarNode) or getattr(node, "flow_style", False):
        return node.end_mark.index
    return _end(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])


def _dump(value: Any, flow: bool) -> str:
    return yaml.safe_dump(value, default_flow_style=flow, sort_keys=False, width=2**30)
