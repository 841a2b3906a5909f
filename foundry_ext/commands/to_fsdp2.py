"""`foundry-ext to-fsdp2`: convert a config file, and write the result atomically."""

import json
import logging
import os
import warnings
from pathlib import Path

from foundry_ext.commands.yaml_editing import edit_yaml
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
    if converted != original:
        _replace(target, _edited(text, original, converted, source))
        log.info("Wrote %s", target)
    elif target.resolve() != source.resolve():
        _replace(target, text)
        log.info("Copied it to %s", target)
    for note in notes:
        warnings.warn(note, stacklevel=2)


def _edited(text: str, original: Block, converted: Block, source: Path) -> str:
    try:
        json.loads(text)
    except ValueError:
        edited = edit_yaml(text, original, converted, _RENAMED_KEYS)
    else:
        edited = json.dumps(converted, indent=2) + "\n"  # Accelerate reads JSON configs too
    if edited is None:
        raise ConfigError(
            f"{source}: fsdp_config can't be edited in place, so nothing was written. "
            "Write its keys out one to a line, without aliases (`*name`, `<<`), and try again."
        )
    return edited


def _replace(target: Path, text: str) -> None:
    try:
        write_atomically(target.resolve(), text.encode())  # write through a symlink, not over it
    except OSError as error:
        raise ConfigError(f"{target}: can't be written ({error.strerror}). Nothing was changed.") from None
