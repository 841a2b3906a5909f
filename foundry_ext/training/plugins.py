"""Import a run's own code, then check every name and key against what is really registered."""

import contextlib
import dataclasses
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator

from composer import Callback

from foundry_ext import foundry
from foundry_ext.config import RunConfig, built_in
from foundry_ext.config.checks import check_model_options
from foundry_ext.config.components import Component, check_keys, components
from foundry_ext.config.datasets import DatasetOptions
from foundry_ext.config.environment import check_code_paths, check_extras
from foundry_ext.config.keys import Key
from foundry_ext.config.model import ModelOptions
from foundry_ext.config.problems import Problems
from foundry_ext.config.sections import LoaderSection, ModelSection, Section
from foundry_ext.errors import ConfigError, FoundryExtError
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.training import registry
from foundry_ext.training.specs import TrainSpec, train_specs

# Constructor arguments that the run supplies.
_SUPPLIED = {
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
    if foundry.is_installed() and foundry.may_have_plugin("config_transforms"):
        from foundry_ext.foundry.registry import refuse_config_transforms

        refuse_config_transforms()
    if to_train:
        check_extras(config, problems)
    if config.icl_tasks or config.icl_tasks_str:
        with _reported_at(("icl_tasks" if config.icl_tasks else "icl_tasks_str",), problems):
            foundry.require("in-context evaluation")
    for component in components(dict(config), problems):
        builder = _SPEC_BUILDERS.get(component.kind)
        if spec and builder and getattr(spec, builder) is not getattr(TrainSpec, builder):
            continue  # the spec's own builder decides what its names mean
        with _reported_at(component.name_key, problems):
            if isinstance(component.block, ModelSection):
                _check_model(component, component.block, spec, problems)
            elif isinstance(component.block, LoaderSection):
                _check_loader(component, component.block, problems)
            else:
                _check_against_constructor(component, problems)
    problems.raise_if_any()


@contextlib.contextmanager
def _reported_at(key: Key, problems: Problems) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problems.add(key, str(error))


def _check_model(part: Component, model: ModelSection, spec: TrainSpec | None, problems: Problems) -> None:
    if part.name in built_in.NAMES["model"]:
        return  # ours are checked already, and Foundry's pass on whatever they are given
    if spec is None:
        constructor = registry.require("model", part.name, train_specs())
        check_keys(part, constructor_keys(constructor, "model"), problems)
        return
    # A class that declares no options, but has its own constructor, may take more and checks them itself.
    schema = spec.cls.Options if issubclass(spec.cls, HuggingFaceModelWithZLoss) else ModelOptions
    if schema is not ModelOptions or spec.cls.__init__ is HuggingFaceModelWithZLoss.__init__:
        check_model_options(model, spec.config, problems, schema)


def _check_loader(part: Component, loader: LoaderSection, problems: Problems) -> None:
    if loader.options is not None:
        return  # ours, and checked already
    is_also_ours = part.name in ("text", "finetuning")
    if is_also_ours:
        foundry.require(f"`{part.name}` with Foundry's own keys or over MDS shards")
    keys = constructor_keys(registry.require("loader", part.name, built_in.NAMES["loader"]), "loader")
    if part.name in built_in.NAMES["loader"]:  # we give defaults to the other keys that these require
        keys = ["dataset!", *(key.rstrip("!") for key in keys)]
    check_keys(part, keys, problems)
    if is_also_ours:
        from foundry_ext.foundry.registry import dataset_keys

        # Our keys pass too: the loader says which of them it can honour for Foundry's shards.
        ours = DatasetOptions.model_fields if part.name == "text" else ["path"]
        dataset = dataclasses.replace(part, kind="dataset", key=(*part.key, "dataset"), block=loader.dataset)
        check_keys(dataset, {*dataset_keys(part.name), *ours}, problems)


def _check_against_constructor(part: Component, problems: Problems) -> None:
    constructor = registry.require(part.kind, part.name)
    check_keys(part, constructor_keys(constructor, part.kind), problems)
    if isinstance(part.block, Section):
        optional = [each for each in _parameters(constructor) if each.default is not each.empty]
        part.block.defaults = {each.name: each.default for each in optional}


def constructor_keys(constructor: registry.Constructor, kind: str) -> list[str]:
    """The keys that a constructor takes from the config, in the notation of `check_keys`."""
    keys = []
    for parameter in _parameters(constructor):
        if parameter.kind is parameter.VAR_KEYWORD:
            keys.append("*")
        elif parameter.kind is not parameter.VAR_POSITIONAL and parameter.name not in _SUPPLIED.get(kind, ()):
            keys.append(parameter.name + ("!" if parameter.default is parameter.empty else ""))
    return keys


def _parameters(constructor: registry.Constructor) -> list[inspect.Parameter]:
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
    if version in _imported:
        return
    source = importlib.util.spec_from_file_location("python_code", path)  # Foundry's name for it
    assert source is not None and source.loader is not None
    # pydantic and dataclasses resolve a class's annotations through sys.modules.
    module = sys.modules[source.name] = importlib.util.module_from_spec(source)
    try:
        source.loader.exec_module(module)
    except FoundryExtError as error:  # for a bug in the user's code, the traceback is the best message
        raise type(error)(f"{path}: {error}") from error
    except ModuleNotFoundError as error:
        if str(error.name).startswith("llmfoundry"):
            foundry.require(path)
        raise
    _imported.add(version)
