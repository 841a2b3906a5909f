"""TrainSpec, which names everything that a run needs to train one family of models, and its registry."""

import copy
import importlib.metadata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from foundry_ext.errors import ConfigError, nearest_hint

ENTRY_POINT_GROUP = "foundry_ext.train_specs"
# Gives the built-in specs and default functions. They depend on this module and take seconds to import, so
# the package's __init__ supplies this.
built_ins: Callable[[], Any]


@dataclass
class BaseModelArgs:
    """What a model is built from: a flavor's size, and then the run's options and tokenizer."""

    # A Hugging Face config with its `model_type`. Without a `vocab_size`, the tokenizer's is used.
    hf_config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    tokenizer: Any = None

    def update_from_config(self, job_config: Any, tokenizer: Any) -> None:
        """Take the `model` section of a run's config, which is a RunConfig or a mapping."""
        section = job_config["model"] if isinstance(job_config, Mapping) else job_config.model
        self.options = {**self.options, **copy.deepcopy(dict(section))}
        self.tokenizer = tokenizer

    def get_nparams_and_flops(self, model: Any, seq_len: int) -> tuple[int, int]:
        """Parameters, and training FLOPs per input token when inputs and targets are `seq_len` long."""
        return model.n_total_params, sum(model.flops_by_part(seq_len, seq_len).values()) // seq_len


@runtime_checkable
class ModelProtocol(Protocol):
    """A ComposerModel class that a TrainSpec can build."""

    @classmethod
    def from_model_args(cls, args: BaseModelArgs) -> Any: ...


def _built_in(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(built_ins(), name)(*args, **kwargs)  # noqa: F821

    call.__name__ = call.__qualname__ = name
    return call


def build_loss(model: Any, config: Any) -> Callable[[Any, Any], Any]:
    return model.loss


@dataclass
class TrainSpec:
    """How to train one family. docs/models.md gives each function's arguments."""

    name: str
    cls: type[ModelProtocol]
    config: Mapping[str, BaseModelArgs] = field(default_factory=dict)
    parallelize_fn: Callable[..., Any] = _built_in("parallelize")  # noqa: RUF009
    pipelining_fn: Callable[..., Any] | None = _built_in("split_into_stages")  # noqa: RUF009
    build_optimizers_fn: Callable[..., Any] = _built_in("build_optimizer")  # noqa: RUF009
    build_lr_schedulers_fn: Callable[..., Any] = _built_in("build_scheduler")  # noqa: RUF009
    build_dataloader_fn: Callable[..., Any] = _built_in("build_dataloader")  # noqa: RUF009
    build_tokenizer_fn: Callable[..., Any] | None = _built_in("build_tokenizer")  # noqa: RUF009
    build_loss_fn: Callable[..., Any] = build_loss
    build_metrics_processor_fn: Callable[..., Any] | None = None


_specs: dict[str, TrainSpec] = {}
_installed_specs_loaded = False


def train_specs() -> dict[str, TrainSpec]:
    """Every spec by name: ours, those of installed packages, and those registered since."""
    global _installed_specs_loaded
    if not _installed_specs_loaded:
        _specs.update({spec.name: spec for spec in built_ins().SPECS})  # noqa: F821
        # Set before plugins load, since one may call register_train_spec as it is imported.
        _installed_specs_loaded = True
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            loaded = entry_point.load()
            if isinstance(loaded, TrainSpec) and _specs.get(loaded.name) is not loaded:
                register_train_spec(loaded)
    return _specs


def register_train_spec(spec: TrainSpec) -> None:
    if spec.name in train_specs():
        raise ConfigError(
            f"A TrainSpec named '{spec.name}' is already registered. Choose another name, "
            "or change the existing spec with apply_to_train_specs."
        )
    _specs[spec.name] = spec


def get_train_spec(name: str) -> TrainSpec:
    specs = train_specs()
    if name not in specs:
        raise ConfigError(
            f"No TrainSpec named '{name}' is registered; there are {', '.join(specs)}."
            + nearest_hint(name, specs)
        )
    return specs[name]


def apply_to_train_specs(func: Callable[[TrainSpec], TrainSpec]) -> None:
    """Replace each registered spec with `func(spec)`."""
    replaced = {name: func(spec) for name, spec in train_specs().items()}
    for name, spec in replaced.items():
        if not isinstance(spec, TrainSpec):
            raise ConfigError(
                f"apply_to_train_specs: the function gave {type(spec).__name__} for '{name}'. "
                "Return a TrainSpec, for example with dataclasses.replace."
            )
    _specs.update(replaced)


def spec_for_model_type(model_type: str) -> TrainSpec | None:
    """The spec whose wrapper takes Hugging Face configs of this type."""
    matching = (spec for spec in train_specs().values() if model_type in getattr(spec.cls, "model_types", ()))
    return next(matching, None)
