"""`foundry-ext to-fsdp2`: convert a config file, keeping its comments and order, and write it atomically."""

import contextlib
import io
import json
import logging
import os
import re
import warnings
from pathlib import Path

from ruamel.yaml import YAML, CommentedMap, YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from foundry_ext.config.convert import convert
from foundry_ext.config.fsdp import OUR_NAMES
from foundry_ext.config.keys import Block
from foundry_ext.config.problems import Origins, Problems
from foundry_ext.config.reading import read_mapping, read_text
from foundry_ext.errors import ConfigError
from foundry_ext.files import write_atomically

log = logging.getLogger(__name__)

# An old key's line, with its comment, passes to the key that replaces it.
_RENAMED_KEYS = {
    "fsdp_sharding_strategy": "fsdp_reshard_after_forward",
    "fsdp_config": "parallelism",
    "sharding_strategy": "reshard_after_forward",
    **OUR_NAMES,
}
# ruamel deletes the comments that follow a key along with it. So such a key only gets this prefix, and is
# cut from the text afterwards.
_DELETED = "DELETED-"
_DELETED_ENTRY = re.compile(rf"^ *{_DELETED}\S+:( null)?\n|{_DELETED}\S+:( null)? *", re.MULTILINE)


def convert_file(config_file: str, output_file: str | None, overwrite: bool) -> None:
    source = Path(os.path.expanduser(config_file))
    target = Path(os.path.expanduser(output_file)) if output_file else source
    text = read_text(source)
    if not output_file and not overwrite:
        raise ConfigError(f"Give --output_file, or --overwrite to convert {source} in place.")
    if os.path.lexists(target) and not overwrite:
        raise ConfigError(f"{target} already exists. Add --overwrite to replace it, or choose another name.")

    problems = Problems(Origins(file=str(source)))
    original = read_mapping(text, problems)
    converted, notes = convert(original, problems)
    is_changed = converted != original
    if is_changed:
        try:
            json.loads(text)
        except ValueError:
            text = _edited_yaml(text, original, converted, source)
        else:
            text = json.dumps(converted, indent=2) + "\n"  # Accelerate reads JSON configs too
    if is_changed or target.resolve() != source.resolve():
        try:
            write_atomically(target.resolve(), text.encode())  # write through a symlink, not over it
        except OSError as error:
            raise ConfigError(
                f"{target}: can't be written ({error.strerror}). Nothing was changed."
            ) from None
        log.info("Wrote %s" if is_changed else "Copied it to %s", target)
    for note in notes:
        warnings.warn(note, stacklevel=2)


def _edited_yaml(text: str, old: Block, new: Block, source: Path) -> str:
    """`text`, which holds `old`, changed to hold `new`."""
    body = text.replace("\r\n", "\n")
    start = re.search(r"^---.*\n", body, re.MULTILINE)  # ruamel would drop the comments above this line
    header = body[: start.end()] if start else ""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 2**30
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    output = io.StringIO()
    with contextlib.suppress(YAMLError, ConfigError):
        root, list_indent, dash_offset = load_yaml_guess_indent(body.removeprefix(header), yaml=yaml)
        blocks = [
            each for each in root.values() if isinstance(each, CommentedMap) and not each.fa.flow_style()
        ]
        yaml.indent(mapping=blocks[0].lc.col if blocks else 2, sequence=list_indent, offset=dash_offset)
        _edit(root, old, new)
        yaml.dump(root, output)
        edited = header + _DELETED_ENTRY.sub("", output.getvalue())
        if read_mapping(edited, Problems()) == new:
            return edited.replace("\n", "\r\n") if "\r\n" in text else edited
    raise ConfigError(
        f"{source}: fsdp_config can't be edited in place, so nothing was written. "
        "Write its keys out one to a line, without aliases (`*name`, `<<`), and try again."
    )


def _edit(block: CommentedMap, old: Block, new: Block) -> None:
    for position, (name, value) in enumerate(list(block.non_merged_items())):
        if name in new:
            new_name = name
        elif _RENAMED_KEYS.get(name) in new and _RENAMED_KEYS[name] not in block:
            new_name = _RENAMED_KEYS[name]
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
            _edit(value, old.get(name, {}), wanted or {})
        elif wanted != old.get(name):
            block[new_name] = wanted
    # The comments that follow a block belong to its last key, so new keys go above the first changed one.
    first_changed = next((position for position, name in enumerate(block) if name not in old), 0)
    added = [name for name in new if name not in block]
    for position, name in enumerate(added, start=first_changed):
        block.insert(position, name, new[name])
