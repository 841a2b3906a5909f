"""Import a run's own code, then check every name and key against what is really registered."""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

from composer import Callback
from llmfoundry import registry
from llmfoundry.utils.registry_utils import import_file

from foundry_ext.config import RunConfig, built_in
from foundry_ext.config.components import REGISTRIES, Component, check_keys, components, refuse_name
from foundry_ext.config.environment import check_code_paths, check_extras
from foundry_ext.config.problems import Problems
from foundry_ext.config.sections import check_model_options
from foundry_ext.errors import FoundryExtError
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.spec import TrainSpec, train_specs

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

    for name, transform in registry.config_transforms.get_all().items():
        if not transform.__module__.startswith("llmfoundry."):
            warnings.warn(
                f"The config transform '{name}' is not applied. Put its changes in the config.", stacklevel=2
            )
    if to_train:
        check_extras(config, problems)
    spec = train_specs().get(config.model["name"])
    for component in components(config.to_dict(), problems):
        if component.name not in built_in.KEYS[component.kind]:
            _check_plugin(component, spec, problems)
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
        try:
            import_file(path)
        except RuntimeError as error:
            if isinstance(error.__cause__, FoundryExtError):
                raise type(error.__cause__)(f"{path}: {error.__cause__}") from error
            raise  # a bug in the user's code, for which the traceback is the best message
        _imported.add(version)


def _check_plugin(component: Component, spec: TrainSpec | None, problems: Problems) -> None:
    if spec and component.kind == "model":
        # A class with its own constructor may take more options, and then answers for them itself.
        if spec.cls.__init__ is HuggingFaceModelWithZLoss.__init__:
            check_model_options(component, spec.config, problems)
        return
    builder = _SPEC_BUILDERS.get(component.kind)
    if spec and builder and getattr(spec, builder) is not getattr(TrainSpec, builder):
        return  # the spec's own builder decides what its names mean

    registries = [getattr(registry, name) for name in REGISTRIES[component.kind]]
    for candidates in registries:
        if component.name in candidates:
            keys = constructor_keys(candidates.get(component.name), component.kind)
            check_keys(component, keys, {}, problems)
            return
    names = {*built_in.KEYS[component.kind], *(name for each in registries for name in each.get_all())}
    refuse_name(component, {*names, *train_specs()} if component.kind == "model" else names, problems)
