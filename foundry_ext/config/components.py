"""The parts of a run that a config chooses by name: model, loaders, optimizer, callbacks and so on."""

import importlib.metadata
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, create_model

from foundry_ext.config import built_in
from foundry_ext.config.problems import Key, Problems
from foundry_ext.config.validation import choices, validate
from foundry_ext.spec import ENTRY_POINT_GROUP, train_specs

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


@dataclass(frozen=True)
class Component:
    kind: str
    name: str
    name_key: Key
    key: Key
    block: Any  # a Section, or a dict under callbacks, loggers and algorithms


def components(values: Mapping[str, Any], problems: Problems) -> Iterator[Component]:
    """Every part that `values` names. A block of the wrong shape is left for the top-level schema."""
    named: list[tuple[str, Key, Any]] = [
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
            problems.add((*key, "name"), f"required: the {kind}'s name, such as {_example(kind)}.")

    for kind in ("algorithm", "callback", "logger"):
        section_values = values.get(f"{kind}s")
        for name, block in section_values.items() if isinstance(section_values, dict) else ():
            key = (f"{kind}s", name)
            if block is None or isinstance(block, dict):
                yield Component(kind, str(name), key, key, block or {})
            else:
                problems.add(key, "expected a block of `key: value` lines, or {} for none.")


def check_keys(component: Component, keys: str, types: Mapping[str, Any], problems: Problems) -> None:
    """Check a component's block against keys in the notation of `built_in.KEYS`."""
    words = f"{keys} {built_in.BUILDER_KEYS.get(component.kind, '')}".split()
    fields: dict[str, Any] = {
        word.rstrip("!"): (types.get(word.rstrip("!"), Any), ... if word.endswith("!") else None)
        for word in words
        if word != "*"
    }
    settings = ConfigDict(extra="allow" if "*" in words else "forbid", protected_namespaces=())
    validate(create_model("Keys", __config__=settings, **fields), component.block, component.key, problems)


def refuse_name(component: Component, valid: Iterable[str], problems: Problems) -> None:
    hint = choices(component.name, valid) or " Load a plugin's file with `code_paths`."
    problems.add(component.name_key, f"unknown {component.kind} '{component.name}'.{hint}")


def may_come_from_a_plugin(component: Component, values: Mapping[str, Any]) -> bool:
    """Whether a name that isn't built in could still be registered by the time that the run needs it."""
    if values.get("code_paths"):
        return True
    installed = importlib.metadata.entry_points()
    registries = REGISTRIES[component.kind]
    if any(installed.select(group=f"llmfoundry_{name}", name=component.name) for name in registries):
        return True
    # A plugin of ours can register any number of names as it is imported.
    if installed.select(group=ENTRY_POINT_GROUP):
        return True
    # A script may have registered the name before it called us. If so, it has imported these.
    loaded = sys.modules.get("llmfoundry.registry")
    if loaded and any(component.name in getattr(loaded, name) for name in registries):
        return True
    return component.kind == "model" and "composer" in sys.modules and component.name in train_specs()


def _example(kind: str) -> str:
    return next(iter(built_in.KEYS[kind]))
