"""The parts of a run that a config chooses by name: model, loaders, optimizer, callbacks and so on."""

import difflib
import importlib.metadata
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from foundry_ext.config.built_in import NAMES
from foundry_ext.config.keys import Block, Key
from foundry_ext.config.problems import Problems
from foundry_ext.config.validation import choices
from foundry_ext.spec import ENTRY_POINT_GROUP

# For each kind, Foundry's registries. Each also loads the entry points in the group llmfoundry_<registry>.
REGISTRIES = {
    "model": ("models",),
    "loader": ("dataloaders",),
    "tokenizer": ("tokenizers",),
    "optimizer": ("optimizers",),
    "scheduler": ("schedulers",),
    "algorithm": ("algorithms",),
    "callback": ("callbacks_with_config", "callbacks"),
    "logger": ("loggers",),
}
# The keys that the run takes for itself, before it calls the part's constructor.
_RUN_KEYS = {
    "optimizer": ("name", "disable_grad", "param_groups"),
    "scheduler": ("name",),
    "model": ("name", "master_weights_dtype"),
    "loader": ("name", "label"),
}


@dataclass(frozen=True)
class Component:
    kind: str
    name: str
    name_key: Key
    key: Key
    block: Block


def components(values: Block, problems: Problems) -> Iterator[Component]:
    """Every part that `values` names. A block of the wrong shape is left for the top-level schema."""
    named: list[tuple[str, Key, object]] = [
        (kind, (kind,), values.get(kind)) for kind in ("model", "optimizer", "scheduler")
    ]
    for section in ("train_loader", "eval_loader", "eval_loaders"):
        block = values.get(section)
        if isinstance(block, list) and section != "train_loader":
            named += [("loader", (section, index), loader) for index, loader in enumerate(block)]
        else:
            named.append(("loader", (section,), block))
    for kind, key, block in named:
        if isinstance(block, dict) and isinstance(block.get("name"), str):
            yield Component(kind, block["name"], (*key, "name"), key, block)
        elif isinstance(block, dict):
            problems.add((*key, "name"), f"required: the {kind}'s name, such as {NAMES[kind][0]}.")

    for kind in ("algorithm", "callback", "logger"):
        section_values = values.get(f"{kind}s")
        for name, block in section_values.items() if isinstance(section_values, dict) else ():
            key = (f"{kind}s", name)
            if block is None or isinstance(block, dict):
                yield Component(kind, str(name), key, key, block or {})
            else:
                problems.add(key, "expected a block of `key: value` lines, or {} for none.")


def check_keys(component: Component, keys: Collection[str], problems: Problems) -> None:
    """Report unknown and missing keys. In `keys`, `key!` is required and `*` allows any other."""
    known = [*(key.rstrip("!") for key in keys), *_RUN_KEYS.get(component.kind, ())]
    unknown = [] if "*" in keys else [str(name) for name in component.block if name not in known]
    for name in unknown:
        problems.add((*component.key, name), f"unknown key.{choices(name, known)}")
    for name in (key.removesuffix("!") for key in keys if key.endswith("!")):
        is_misspelt = difflib.get_close_matches(name, unknown)
        if name not in component.block and not is_misspelt:
            problems.add((*component.key, name), "required, but not set.")


def may_come_from_a_plugin(component: Component, values: Block) -> bool:
    """Whether a name that isn't built in could still be registered by the time that the run needs it."""
    installed = importlib.metadata.entry_points()
    if values.get("code_paths") or installed.select(group=ENTRY_POINT_GROUP):
        return True
    registries = REGISTRIES[component.kind]
    if any(installed.select(group=f"llmfoundry_{name}", name=component.name) for name in registries):
        return True
    # A script may have registered the name before it called us. If so, it has imported these.
    loaded = sys.modules.get("llmfoundry.registry")
    if loaded and any(component.name in getattr(loaded, name) for name in registries):
        return True
    return component.kind == "model" and "composer" in sys.modules
