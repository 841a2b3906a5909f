"""What a config comes to, decided in one place for `train`, `check` and `prepare`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from composer import DataSpec
from composer.optim import ComposerScheduler
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from foundry_ext.config import RunConfig
from foundry_ext.config.datasets import FinetuningDataset
from foundry_ext.config.hardware import Devices
from foundry_ext.config.keys import Block, look_up
from foundry_ext.config.layout import SplitLimits
from foundry_ext.config.placement import Placement, place_run
from foundry_ext.config.problems import Problems
from foundry_ext.config.sections import LoaderSection, Section
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.models import hub
from foundry_ext.models.description import describe
from foundry_ext.models.hf_config import find_flavor
from foundry_ext.models.wrapper import HuggingFaceModelWithZLoss
from foundry_ext.optim.schedule import check_times
from foundry_ext.parallel.context import context_obstacle
from foundry_ext.spec import BaseModelArgs
from foundry_ext.training import registry
from foundry_ext.training.plugins import load_plugins
from foundry_ext.training.specs import TrainSpec, spec_for_model_type, train_specs


@dataclass
class ResolvedRun:
    """The tokenizer and the placement are made on first use, since not every command needs both."""

    config: RunConfig
    spec: TrainSpec
    find_devices: Callable[[RunConfig], Devices]

    @cached_property
    def placement(self) -> Placement:
        return place_run(self.config, self.find_devices(self.config))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        build = self.spec.build_tokenizer_fn or TrainSpec.build_tokenizer_fn
        assert build is not None
        section, model = self.config.tokenizer.without(), self.config.model.options
        if model.revision and section["name"] == model.pretrained_model_name_or_path:
            section["kwargs"] = {"revision": model.revision, **self.config.tokenizer.kwargs}
        return build(section)

    @property
    def model_name(self) -> str:
        name = f"{self.spec.name} {self.config.model.source}".strip()
        overrides = self.config.model.get("config_overrides") or {}
        changes = ", ".join(f"{key}={value}" for key, value in overrides.items())
        return f"{name} (changed to {changes})" if changes else name

    def model_args(self, tokenizer: PreTrainedTokenizerBase | None) -> BaseModelArgs:
        flavor = self.config.model.options.flavor
        args = BaseModelArgs() if flavor is None else copy.deepcopy(find_flavor(flavor, self.spec.config))
        args.update_from_config(self.config, tokenizer)
        if self.config.load_trust_pickle and issubclass(self.spec.cls, HuggingFaceModelWithZLoss):
            args.options["load_trust_pickle"] = True
        return args

    def split_limits(self, model: nn.Module) -> SplitLimits:
        description = describe(model)
        obstacle = context_obstacle(model)
        return SplitLimits(
            self.spec.name,
            description.fuses_head,
            has_pipelining_fn=self.spec.pipelining_fn is not None,
            head_counts=description.head_counts,
            block_count=sum(map(len, description.block_lists)),
            refusals=dict(description.split_refusals) | ({"context": obstacle} if obstacle else {}),
        )

    def build_loader(self, section: LoaderSection, context: LoaderContext) -> DataSpec:
        return self.spec.build_dataloader_fn(
            self._section_for("build_dataloader_fn", section), self.tokenizer, context
        )

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return self.spec.build_optimizers_fn(
            model, self._section_for("build_optimizers_fn", self.config.optimizer)
        )

    def build_scheduler(self) -> ComposerScheduler:
        def build() -> ComposerScheduler:
            return self.spec.build_lr_schedulers_fn(
                self._section_for("build_lr_schedulers_fn", self.config.scheduler)
            )

        check_times(build(), self.config.max_duration)  # on one of its own, since a plugin's may keep state
        return build()

    def _section_for(self, function: str, section: Section) -> Block:
        """A plugin gets a plain copy: it may edit that and pass it to our function, which parses it."""
        return section if getattr(self.spec, function) is getattr(TrainSpec, function) else section.without()


def resolve_run(
    config: RunConfig, find_devices: Callable[[RunConfig], Devices], *, to_train: bool = False
) -> ResolvedRun:
    load_plugins(config, to_train=to_train)
    return ResolvedRun(config, _find_spec(config), find_devices)


def _find_spec(config: RunConfig) -> TrainSpec:
    model, specs = config.model, train_specs()
    spec = specs.get("hf_t5" if model.name == "ext_hf_t5" else model.name)
    if model.name == "hf_decoder" or (model.name == "hf_causal_lm" and spec is None):
        hf_config = hub.load_config(model.options)
        family = spec_for_model_type(hf_config.model_type)
        if family and not hf_config.is_encoder_decoder:
            return family
        if model.options.loads_weights:  # Foundry can't load weights under transformers 5
            return specs["hf_decoder"]
    if spec:
        return spec
    registry.require("model", model.name, specs)
    _refuse_shared_rows(config)
    from foundry_ext.foundry.models import FoundryModel

    return TrainSpec(name=model.name, cls=FoundryModel, pipelining_fn=None)


def _refuse_shared_rows(config: RunConfig) -> None:
    """Foundry's models drop a batch's `sequence_id`, which keeps the texts in a row apart, without a word."""
    model = config.model
    if model.name == "hf_causal_lm":
        remedy = "Use model.name: hf_decoder."
    elif model.name == "mpt_causal_lm" and not look_up(model, ("attn_config", "attn_uses_sequence_id")):
        remedy = "Set model.attn_config.attn_uses_sequence_id: true."
    else:
        return
    fault = f"{model.name} lets the texts in a row attend to one another. {remedy}"
    problems = Problems(config.origins)
    for key, loader in config.loaders().items():
        dataset = loader.options.dataset if loader.options else None
        if isinstance(dataset, FinetuningDataset) and dataset.packs:
            problems.add((*key, "dataset", "packing" if dataset.packing else "packing_ratio"), fault)
        elif loader.dataset.get("mask_documents"):
            problems.add((*key, "dataset", "mask_documents"), fault)
    problems.raise_if_any()
