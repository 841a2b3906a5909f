"""TrainSpec, which names everything that a run needs to train one family of models, and its registry."""

import importlib.metadata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from composer import Callback, ComposerModel, DataSpec
from composer.optim import ComposerScheduler
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from foundry_ext.config import RunConfig
from foundry_ext.config.flavors import GEMMA_FLAVORS, LLAMA_FLAVORS, T5_FLAVORS, T5GEMMA_FLAVORS
from foundry_ext.config.keys import Block
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.errors import ConfigError, nearest_hint
from foundry_ext.models.decoder import ComposerHFDecoder
from foundry_ext.models.gemma import ComposerHFGemma
from foundry_ext.models.llama import ComposerHFLlama
from foundry_ext.models.t5 import ComposerHFT5
from foundry_ext.models.t5gemma import ComposerHFT5Gemma
from foundry_ext.parallel.parallelize import parallelize
from foundry_ext.parallel.pipeline import split_into_stages
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.spec import ENTRY_POINT_GROUP, BaseModelArgs, ModelProtocol
from foundry_ext.training import built_ins

LayoutFunction = Callable[[ComposerModel, Runtime, RunConfig], None]


@dataclass
class TrainSpec:
    """How to train one family of models. Each function has a default, which yours may call.

    Args:
        name: What a YAML gives as `model.name`.
        cls: The model's class. The run calls its `from_model_args`.
        config: The sizes that `model.flavor` can name.
        parallelize_fn: `(model, runtime, config)`. Materialises and shards the model, in place.
        pipelining_fn: `(model, runtime, config)`. Cuts the model down to this rank's stage, in place.
            None refuses `parallelism.pipeline`.
        build_optimizers_fn: `(model, optimizer section)`. Returns the optimizer.
        build_lr_schedulers_fn: `(scheduler section)`. Returns a Composer scheduler.
        build_dataloader_fn: `(loader section, tokenizer, context)`. Returns this process's batches.
        build_tokenizer_fn: `(tokenizer section)`. Returns the tokenizer. None stands for the default.
        build_loss_fn: `(model, config)`. Returns a function of the outputs and the batch.
        build_metrics_processor_fn: `(config)`. Returns a callback, which finds each step's figures in
            `state.step_record`.
    """

    name: str
    cls: type[ModelProtocol]
    config: Mapping[str, BaseModelArgs] = field(default_factory=dict)
    parallelize_fn: LayoutFunction = parallelize
    pipelining_fn: LayoutFunction | None = split_into_stages
    build_optimizers_fn: Callable[[ComposerModel, Block], Optimizer] = built_ins.build_optimizer
    build_lr_schedulers_fn: Callable[[Block], ComposerScheduler] = built_ins.build_scheduler
    build_dataloader_fn: Callable[[Block, PreTrainedTokenizerBase, LoaderContext], DataSpec] = (
        built_ins.build_dataloader
    )
    build_tokenizer_fn: Callable[[Block], PreTrainedTokenizerBase] | None = built_ins.build_tokenizer
    build_loss_fn: Callable[[ComposerModel, RunConfig], built_ins.LossFunction] = built_ins.build_loss
    build_metrics_processor_fn: Callable[[RunConfig], Callback] | None = None


_specs = {
    "hf_t5": TrainSpec("hf_t5", ComposerHFT5, T5_FLAVORS),
    "hf_llama": TrainSpec("hf_llama", ComposerHFLlama, LLAMA_FLAVORS),
    "hf_gemma": TrainSpec("hf_gemma", ComposerHFGemma, GEMMA_FLAVORS),
    "hf_t5gemma": TrainSpec("hf_t5gemma", ComposerHFT5Gemma, T5GEMMA_FLAVORS),
    "hf_decoder": TrainSpec("hf_decoder", ComposerHFDecoder),
}
_installed_specs_loaded = False


def train_specs() -> dict[str, TrainSpec]:
    """Every spec by name: ours, those of installed packages, and those registered since."""
    global _installed_specs_loaded
    if not _installed_specs_loaded:
        # Set before plugins load, since one may call register_train_spec as it is imported.
        _installed_specs_loaded = True
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            loaded = entry_point.load()
            if isinstance(loaded, TrainSpec) and _specs.get(loaded.name) is not loaded:
                register_train_spec(loaded)
    return _specs


def register_train_spec(spec: TrainSpec) -> None:
    """Make a family available to YAMLs.

    Args:
        spec: The family. A name that is registered already raises a ValueError.
    """
    if spec.name in train_specs():
        raise ConfigError(
            f"A TrainSpec named '{spec.name}' is already registered. Choose another name, "
            "or change the existing spec with apply_to_train_specs."
        )
    _specs[spec.name] = spec


def get_train_spec(name: str) -> TrainSpec:
    """Look up a registered spec.

    Args:
        name: Its name, such as `hf_llama`. An unknown one raises a ValueError.
    """
    specs = train_specs()
    if name not in specs:
        raise ConfigError(
            f"No TrainSpec named '{name}' is registered; there are {', '.join(specs)}."
            + nearest_hint(name, specs)
        )
    return specs[name]


def apply_to_train_specs(func: Callable[[TrainSpec], TrainSpec]) -> None:
    """Change every registered spec, or none if `func` fails for one.

    Args:
        func: Takes a spec and returns its replacement, as `dataclasses.replace` makes one.
    """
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
