"""Change some keys in a YAML file's text, and keep its comments and order."""

import io
import re
from collections.abc import Mapping

from ruamel.yaml import YAML, CommentedMap, YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from foundry_ext.config.keys import Block
from foundry_ext.config.problems import Problems
from foundry_ext.config.reading import read_mapping
from foundry_ext.errors import ConfigError

# ruamel deletes the comments that follow a key along with it. So such a key only gets this prefix, and is
# cut from the text afterwards.
_DELETED = "DELETED-"
_DELETED_ENTRY = re.compile(rf"^ *{_DELETED}\S+:( null)?\n|{_DELETED}\S+:( null)? *", re.MULTILINE)


def edit_yaml(text: str, old: Block, new: Block, renames: Mapping[str, str]) -> str | None:
    """`text`, which holds `old`, changed to hold `new`; None if aliases prevent that.

    A key that `renames` maps to a new one passes its place and its comment on to it.
    """
    body = text.replace("\r\n", "\n")
    start = re.search(r"^---.*\n", body, re.MULTILINE)  # ruamel would drop the comments above this line
    header = body[: start.end()] if start else ""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 2**30
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    output = io.StringIO()
    try:
        root, list_indent, dash_offset = load_yaml_guess_indent(body.removeprefix(header), yaml=yaml)
        blocks = [
            each for each in root.values() if isinstance(each, CommentedMap) and not each.fa.flow_style()
        ]
        yaml.indent(mapping=blocks[0].lc.col if blocks else 2, sequence=list_indent, offset=dash_offset)
        _edit(root, old, new, renames)
        yaml.dump(root, output)
        edited = header + _DELETED_ENTRY.sub("", output.getvalue())
        if read_mapping(edited, Problems()) != new:
            return None
    except (YAMLError, ConfigError):
        return None
    return edited.replace("\n", "\r\n") if "\r\n" in text else edited


def _edit(block: CommentedMap, old: Block, new: Block, renames: Mapping[str, str]) -> None:
    for position, (name, value) in enumerate(list(block.non_merged_items())):
        if name in new:
            new_name = name
        elif renames.get(name) in new and renames[name] not in block:
            new_name = renames[name]
        elif block.fa.flow_style():
            del block[name]
            continue
        else:
            new_name = f"{_DELETED}{name}"
        if new_name != name:
            block.insert(position, new_name, block.pop(name))
            if name in block.ca.items:
                block.ca.items[new_name] = block.ca.items.pop(name)
        wanted = new.get(new_name)
        if isinstance(value, CommentedMap) and (wanted or not value.fa.flow_style()):
            _edit(value, old.get(name, {}), wanted or {}, renames)
        elif wanted != old.get(name):
            block[new_name] = wanted
    # The comments that follow a block belong to its last key, so new keys go above the first changed one.
    first_changed = next((position for position, name in enumerate(block) if name not in old), 0)
    added = [name for name in new if name not in block]
    for position, name in enumerate(added, start=first_changed):
        block.insert(position, name, new[name])
