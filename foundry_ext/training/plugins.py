"""Import a run's own code, then check every name and key against what is really registered."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from composer import Callback

from foundry_ext import foundry
from foundry_ext.config import RunConfig, built_in
from foundry_ext.config.checks import check_model_options
from foundry_ext.config.components import Component, check_keys, components, refuse_name
from foundry_ext.config.environment import check_code_paths, check_extras
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.problems import Problems
from foundry_ext.errors import FoundryExtError
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.spec import TrainSpec, train_specs
from foundry_ext.training import registry

# Constructor arguments that the run supplies.
SUPPLIED = {
    "model": {"tokenizer", "om_model_config"},
    "loader": {"tokenizer", "device_batch_size"},
    "optimizer": {"params"},
    "callback": {"train_config"},
}
_SPEC_BUILDERS = {
    "loader": "build_dataloader_fn",
    "optimizer": "build_optimizers_fn",
    "scheduler": "build_lr_schedulers_fn",
}
_imported: set[tuple[str, int]] = set()


def load_plugins(config: RunConfig, *, to_train: bool = True) -> None:
    """Raise one ConfigError for all that is wrong. Extras are needed only `to_train`, not to plan."""
    problems = Problems(config.origins)
    check_code_paths(config, problems)
    problems.raise_if_any()
    for path in config.code_paths or ():
        _import_once(path)

    spec = train_specs().get(config.model.name)
    if foundry.may_have_plugin("config_transforms"):
        from foundry_ext.foundry.registry import warn_about_config_transforms

        warn_about_config_transforms()
    if to_train:
        check_extras(config, problems)
    for component in components(dict(config), problems):
        builder = _SPEC_BUILDERS.get(component.kind)
        if spec and builder and getattr(spec, builder) is not getattr(TrainSpec, builder):
            continue  # the spec's own builder decides what its names mean
        if component.name not in built_in.KEYS[component.kind]:
            _check_plugin(component, spec, problems)
        if component.kind in ("optimizer", "scheduler") and not problems.covers(component.name_key):
            parameters = _parameters(registry.require(component.kind, component.name))
            component.block.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    problems.raise_if_any()


def constructor_keys(constructor: Callable[..., Any], kind: str) -> str:
    """The keys that a constructor takes from the config, in the notation of `built_in.KEYS`."""
    words = []
    for parameter in _parameters(constructor):
        if parameter.kind is parameter.VAR_KEYWORD:
            words.append("*")
        elif parameter.kind is not parameter.VAR_POSITIONAL and parameter.name not in SUPPLIED.get(kind, ()):
            words.append(parameter.name + ("!" if parameter.default is parameter.empty else ""))
    return " ".join(words)


def _parameters(constructor: Callable[..., Any]) -> list[inspect.Parameter]:
    if not inspect.isclass(constructor):
        return list(inspect.signature(constructor).parameters.values())
    initialiser = constructor.__init__
    if not inspect.isfunction(initialiser) or initialiser is Callback.__init__:
        return []  # these take any arguments, and drop them
    # Foundry's @experimental_class hides the real signature behind (*args, **kwargs).
    if initialiser.__name__ == "new_init":
        initialiser = inspect.getclosurevars(initialiser).nonlocals.get("original_init", initialiser)
    return list(inspect.signature(initialiser).parameters.values())[1:]


def _import_once(path: str) -> None:
    """A second run in the same process must not register the file's TrainSpecs again."""
    version = (os.path.realpath(path), os.stat(path).st_mtime_ns)
    if version not in _imported:
        source: Any = importlib.util.spec_from_file_location("python_code", path)  # Foundry's name for it
        # pydantic and dataclasses resolve a class's annotations through sys.modules.
        module = sys.modules[source.name] = importlib.util.module_from_spec(source)
        try:
            source.loader.exec_module(module)
        except FoundryExtError as error:  # for a bug in the user's code, the traceback is the best message
            raise type(error)(f"{path}: {error}") from error
        _imported.add(version)


def _check_plugin(component: Component, spec: TrainSpec | None, problems: Problems) -> None:
    if spec and component.kind == "model":
        # A class that declares no options, but has its own constructor, may take more and checks them itself.
        schema = spec.cls.Options if issubclass(spec.cls, HuggingFaceModelWithZLoss) else ModelOptions
        if schema is not ModelOptions or spec.cls.__init__ is HuggingFaceModelWithZLoss.__init__:
            check_model_options(component, spec.config, problems, schema)
        return
    if constructor := registry.find(component.kind, component.name):
        check_keys(component, constructor_keys(constructor, component.kind), {}, problems)
        return
    names = {*built_in.KEYS[component.kind], *registry.names(component.kind)}
    refuse_name(component, {*names, *train_specs()} if component.kind == "model" else names, problems)
